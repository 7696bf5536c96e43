"""A training run's folder: started afresh, or taken up where it stopped."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tiltyard import __version__
from tiltyard.core import ranks, safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import AGREEMENT, MODEL, STEP, present
from tiltyard.core.keys import hidden
from tiltyard.core.migrations import runs as old_runs
from tiltyard.core.settings import Settings
from tiltyard.core.storage import Damaged, command, locked, read_record, write_record

# A foreign file with one of these names would be replaced, or loaded as a part of the model.
_NEEDED = (
    *("run.json", "metrics.jsonl", "report.html", "reference.safetensors", "completions.jsonl", *MODEL),
    f"checkpoints/{STEP}",
)
# What a new run clears away, as far as Tiltyard wrote it.
_CLEARED = (
    *_NEEDED,
    "holdout.jsonl",
    "model.py",
    "squares.py",
    "pytorch_model.bin",
    "checkpoints",
    "duel",
    "tensorboard",
    "seeds",
    AGREEMENT,
)


def changes(old: Mapping[str, Any], new: Mapping[str, Any], free: Collection[str] = (), at: str = "") -> list[str]:
    """Settings that differ, in words, leaving out the dotted keys in `free`."""
    found, sectioned = [], not at and any("." in key for key in free)
    for key in sorted(old.keys() & new.keys()):
        if at + key in free or old[key] == new[key]:
            continue
        if sectioned and isinstance(old[key], dict) and isinstance(new[key], dict):
            found += changes(old[key], new[key], free, f"{key}.")
        else:
            found.append(_change(at + key, old[key], new[key]))
    return found


def _change(name: str, old: Any, new: Any) -> str:
    if hidden(old) == hidden(new):
        return f"a value in {name} has changed"
    return f"{name} was {hidden(old)!r} and is now {hidden(new)!r}"


@dataclass
class Run:
    """A training run's folder, held under its lock. `record` mirrors run.json."""

    path: Path
    record: dict[str, Any]
    overwrote: bool = False

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def update(self, **fields: Any) -> None:
        self.record |= fields
        write_record(self.path / "run.json", self.record)


@contextmanager
def open_run(
    out: Path,
    kind: str,
    settings: Settings,
    hashes: Mapping[str, str],
    free: Collection[str],
    overwrite: bool,
    writes: Collection[str] = (),
) -> Iterator[Run]:
    """Start a run in `out`, or take up the one there. Only the settings named in `free` may have changed."""

    def take_up() -> dict[str, Any]:
        needed = present(out, [*_NEEDED, *writes])
        safe_files.require_free(out / "checkpoints" / "any", *needed)
        if not overwrite and (out / "run.json").exists():
            if record := _resumable(out, kind, settings, hashes, free):
                return record
        elif needed and not overwrite:
            raise TiltyardError(f"{out} already holds {needed[0].name}. Use another --out, or pass --overwrite.")
        if linked := [path.parent for path in needed if path.parent != out and path.parent.is_symlink()]:
            raise safe_files.ForeignFileError(
                f"{linked[0]} is a link to a run's files. Remove the link, or use another --out."
            )
        safe_files.remove(*present(out, _CLEARED))
        return {}

    with locked(out, settings):
        run = Run(out, ranks.on_main(take_up), overwrite)
        versions = {"tiltyard": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")}
        run.record |= {"kind": kind, "settings": settings.record(), "hashes": hashes, "versions": versions}
        run.update(command=command(settings))
        yield run


def _resumable(
    out: Path, kind: str, settings: Settings, hashes: Mapping[str, str], free: Collection[str]
) -> dict[str, Any]:
    """The record to go on from. It is empty if another run stopped there before it saved anything."""
    record = read_record(out / "run.json")
    if not isinstance(record["settings"], dict) or not isinstance(record["hashes"], dict):
        raise Damaged(f"{out / 'run.json'} is damaged. Restore it, or pass --overwrite to start again.")
    current = settings.model_dump(mode="json")
    stored = settings.completed(old_runs.comparable_settings(record, current)) if record["kind"] == kind else {}
    differences = changes({"kind": record["kind"], **stored}, {"kind": kind, **settings.record()}, free)
    changed = [name for name in hashes if record["hashes"].get(name) != hashes[name]]
    excused = old_runs.changed_by_upgrade(record, changed, current)
    differences += [f"the {name} changed" for name in changed if name not in excused]
    has_trained = record.get("step") or any(out.glob(f"checkpoints/{STEP}"))
    if not has_trained and (differences or changed):
        return {}
    if differences:
        raise TiltyardError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Use another --out, or pass --overwrite to start again."
        )
    safe_files.remove(*old_runs.resume(record, out, excused))
    return record
