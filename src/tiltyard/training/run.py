"""A training run's folder, which is either started afresh or resumed.

run.json records the run's settings and the hashes of its inputs. A command that finds one there resumes the run if
they match its own, and otherwise refuses, so that repeating a command is always safe.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tiltyard import __version__
from tiltyard.core import ranks, safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import (
    AGREEMENT,
    CANDIDATES,
    CASCADE,
    CASCADE_ITEMS,
    DOUBTED_LABELS,
    ENCODER_PART,
    MODEL,
    RACE,
    STEP,
    present,
)
from tiltyard.core.keys import hidden
from tiltyard.core.migrations import runs as old_runs
from tiltyard.core.settings import Settings
from tiltyard.core.storage import Damaged, command, locked, read_record, write_record

# The names that every run needs. A foreign file with one of them would be replaced, or loaded as a part of the model.
_RESERVED_NAMES = (
    "run.json",
    "metrics.jsonl",
    "report.html",
    "reference.safetensors",
    "completions.jsonl",
    *MODEL,
    f"checkpoints/{STEP}",
)
# What a new run clears away, as far as Tiltyard wrote it.
_CLEARED_NAMES = (
    *_RESERVED_NAMES,
    "holdout.jsonl",
    DOUBTED_LABELS,
    "model.py",
    "squares.py",
    "pytorch_model.bin",
    "checkpoints",
    "duel",
    "tensorboard",
    "seeds",
    AGREEMENT,
    CASCADE,
    CASCADE_ITEMS,
    RACE,
)


@dataclass
class Run:
    """A training run's folder, held under its lock."""

    path: Path
    record: dict[str, Any]
    """The contents of run.json. Change it through `update`."""
    overwrote: bool = False
    """Whether the command was given --overwrite."""

    @property
    def checkpoints(self) -> Path:
        """The folder of the checkpoints."""
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        """The log that has one row for each step."""
        return self.path / "metrics.jsonl"

    def update(self, **fields: Any) -> None:
        """Set these fields of the record, and write it to run.json."""
        self.record |= fields
        write_record(self.path / "run.json", self.record)


@contextmanager
def open_run(
    out: Path,
    kind: str,
    settings: Settings,
    hashes: Mapping[str, str],
    resumable_keys: Collection[str],
    overwrite: bool,
    needed_files: Collection[str] = (),
) -> Iterator[Run]:
    """Lock `out`, and yield a new run in it or the run that is there.

    To resume, only the settings in `resumable_keys` may have changed. `needed_files` are the names that this run will
    write, beyond those of every run.
    """

    def resume_or_clear() -> dict[str, Any]:
        """Return the record of the run to resume, or clear the folder and return an empty one."""
        existing = present(out, [*_RESERVED_NAMES, *needed_files])
        # The made-up name "any" checks that `checkpoints` can be a folder.
        safe_files.require_free(out / "checkpoints" / "any", *existing)

        if not overwrite and (out / "run.json").exists():
            record = _record_to_resume(out, kind, settings, hashes, resumable_keys)
            if record:
                return record
        elif existing and not overwrite:
            raise TiltyardError(f"{out} already holds {existing[0].name}. Use another --out, or pass --overwrite.")

        for path in existing:
            if path.parent != out and path.parent.is_symlink():
                raise safe_files.ForeignFileError(
                    f"{path.parent} is a link to a run's files. Remove the link, or use another --out."
                )
        safe_files.remove(*present(out, _CLEARED_NAMES), *_folders_of_a_race(out, kind))
        return {}

    with locked(out, settings):
        run = Run(out, record=ranks.on_main(resume_or_clear), overwrote=overwrite)
        versions = {"tiltyard": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")}
        run.update(kind=kind, settings=settings.record(), hashes=hashes, versions=versions, command=command(settings))
        yield run


def _folders_of_a_race(out: Path, kind: str) -> list[Path]:
    """Return the folders that `auto` made in `out`. A user may well keep other runs under the same names."""
    folders = [out / ENCODER_PART] if safe_files.is_ours(out / ENCODER_PART) else []
    if kind == "auto" or safe_files.is_ours(out / RACE):
        folders.append(out / CANDIDATES)
    return folders


def _record_to_resume(
    out: Path, kind: str, settings: Settings, hashes: Mapping[str, str], resumable_keys: Collection[str]
) -> dict[str, Any]:
    """Return the record in `out` if it is of this run, and raise if it is of another.

    Another run that stopped before it saved anything is not worth keeping, and gives an empty record.
    """
    record = read_record(out / "run.json")
    if not isinstance(record["settings"], dict) or not isinstance(record["hashes"], dict):
        raise Damaged(f"{out / 'run.json'} is damaged. Restore it, or pass --overwrite to start again.")

    current_settings = settings.model_dump(mode="json")
    stored_settings = {}
    if record["kind"] == kind:
        stored_settings = settings.comparable_record(old_runs.comparable_settings(record, current_settings))
    stored = {"kind": record["kind"], **stored_settings}
    requested = {"kind": kind, **settings.record()}
    differences = changes(stored, requested, resumable_keys)

    changed_inputs = [name for name in hashes if record["hashes"].get(name) != hashes[name]]
    changed_by_upgrade = old_runs.changed_by_upgrade(record, changed_inputs, current_settings)
    differences += [f"the {name} changed" for name in changed_inputs if name not in changed_by_upgrade]

    has_trained = record.get("step") or any(out.glob(f"checkpoints/{STEP}"))
    if not has_trained and (differences or changed_inputs):
        return {}
    if differences:
        raise TiltyardError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Use another --out, or pass --overwrite to start again."
        )
    outdated_files = old_runs.resume(record, out, changed_by_upgrade)
    safe_files.remove(*outdated_files)
    return record


def changes(
    old: Mapping[str, Any], new: Mapping[str, Any], ignored_keys: Collection[str] = (), prefix: str = ""
) -> list[str]:
    """Return a phrase for each setting that differs between two records, but for the dotted `ignored_keys`."""
    # Dotted keys show that the settings come in sections, as GRPO's do. Any other mapping is compared whole.
    has_sections = not prefix and any("." in key for key in ignored_keys)
    phrases = []
    for key in sorted(old.keys() & new.keys()):
        if prefix + key in ignored_keys or old[key] == new[key]:
            continue
        if has_sections and isinstance(old[key], dict) and isinstance(new[key], dict):
            phrases += changes(old[key], new[key], ignored_keys, prefix=f"{key}.")
        else:
            phrases.append(_describe_change(prefix + key, old[key], new[key]))
    return phrases


def _describe_change(name: str, old: Any, new: Any) -> str:
    """Return a phrase for one changed setting, which quotes no value that may be a secret."""
    if hidden(old) == hidden(new):
        return f"a value in {name} has changed"
    return f"{name} was {hidden(old)!r} and is now {hidden(new)!r}"
