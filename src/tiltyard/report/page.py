"""One self-contained HTML page for a run, a duel or several of them, drawn from their folders alone.

This module reads the folders, and the Jinja templates in `assets` lay the page out, starting from `page.jinja`.
"""

import base64
import hashlib
import os
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from tiltyard.core import safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import DOUBTED_LABELS
from tiltyard.core.keys import HIDDEN, shown_settings
from tiltyard.core.migrations.files import old_report
from tiltyard.core.storage import read_log, read_record, write_text
from tiltyard.report import curves, wording
from tiltyard.report.items import read_items
from tiltyard.report.precision_recall import PrecisionRecall
from tiltyard.report.reviewed import judged_items

# The kinds of run whose recorded settings are the keywords of the Python function with the same name.
_KINDS_WITH_A_CALL = ("auto", "pretrain", "sft", "dpo", "kto", "reward")
# The kinds of run that the advice on curves applies to.
_KINDS_WITH_ADVICE = ("sft", "dpo", "kto", "reward", "distill", "custom")


@dataclass
class _Folder:
    """What the templates know of one run's or one duel's folder."""

    name: str
    run: dict[str, Any]
    """The contents of run.json. It is empty for a duel on its own."""
    metrics: list[dict[str, Any]]
    """The evaluation from before the first step, and then the rows of metrics.jsonl."""
    duel: dict[str, Any]
    """The contents of duel.json. It is empty for a run that has had no duel."""
    duel_path: Path
    doubted_labels: list[dict[str, str]]
    """The training rows whose label may be wrong, if the run listed any."""

    @property
    def is_training(self) -> bool:
        """Whether this is a run with steps still to take, or a race that has not ended."""
        if "racing" in self.run:
            return bool(self.run["racing"])
        return bool(self.run) and self.run.get("step", 0) < self.run.get("steps", 1)

    @property
    def result(self) -> dict[str, Any] | None:
        """The duel's result. A run that is training further has none, since its old verdict is about older weights."""
        return None if self.is_training else self.duel.get("result")

    @property
    def king_description(self) -> str:
        """What the headline calls the king."""
        if self.duel.get("names", {}).get("king") == "names":
            return "a list of the training names"
        if self.duel["settings"].get("king") or not self.run:
            return "the current system"
        return "the teacher" if self.run.get("kind") == "distill" else "the starting model"

    @property
    def label_in_question(self) -> str | None:
        """The label that the run's operating point or the duel's metric is about, if either is about one."""
        name, _, label = self.duel["metric"].partition(":")
        of_metric = label if name in ("f1", "recall") else None
        return self.run.get("operating_point", {}).get("label") or of_metric

    @property
    def advice(self) -> str | None:
        """What a finished run's curves suggest trying next, if anything."""
        if self.is_training or self.run.get("kind") not in _KINDS_WITH_ADVICE:
            return None
        return curves.advice(self.metrics)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings under dotted keys, without any value that may be a secret."""
        return _flattened(shown_settings(self.run or self.duel))

    @property
    def command(self) -> str | None:
        """The command as it was typed or, for a run that Python started, the call."""
        record = self.run or self.duel
        if record.get("command"):
            return str(record["command"])
        if self.run.get("kind") not in _KINDS_WITH_A_CALL:
            return None
        arguments = []
        for key, value in shown_settings(record).items():
            if value is None:
                continue
            # What was not stored appears as a variable, for the reader to fill in.
            was_stored = value != "<rows in memory>" and HIDDEN not in repr(value)
            arguments.append(f"{key}={value!r}" if was_stored else f"{key}={key}")
        return f"tiltyard.{self.run['kind']}({', '.join(arguments)})"


def write_report(*folders: str | Path, out: str | Path | None = None) -> Path:
    """Draw the report of a run or a duel, or overlay several. Return the page's path."""
    # A folder that is named twice, under any spelling, is drawn once.
    expanded = [Path(folder).expanduser() for folder in folders]
    paths = {path.resolve(): path for path in expanded}
    if not paths:
        raise TiltyardError("Name the folder of a run or a duel.")
    page_path = _page_path(list(paths.values()), out)

    # Each folder is called by as much of its path as tells it from the others.
    common_parent = os.path.commonpath([resolved.parent for resolved in paths])
    contents = [_read_folder(path, name=str(resolved.relative_to(common_parent))) for resolved, path in paths.items()]
    html = _render(contents)
    safe_files.adopt(*old_report(page_path))
    write_text(page_path, html)
    return page_path


def _page_path(folders: list[Path], out: str | Path | None) -> Path:
    if not out:
        return folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise TiltyardError(f"--out {path} must be a file whose name ends in .html.")
    return path


def _read_folder(path: Path, name: str) -> _Folder:
    is_run = (path / "run.json").exists()
    run = read_record(path / "run.json") if is_run else {}
    duel_path = path / "duel" if is_run else path
    duel = read_record(duel_path / "duel.json") if (duel_path / "duel.json").exists() else {}
    if not run and not duel:
        raise TiltyardError(f"{path} holds neither run.json nor duel.json. Give the --out of a run or a duel.")

    metrics = []
    if run:
        before_training = {"step": 0, **(run.get("before") or {})}
        metrics = [before_training, *read_log(path / "metrics.jsonl")]
    if duel:
        # A record raises `Damaged` for a key that it lacks, but a template would hide that and print nothing.
        for key in ("names", "metric"):
            _ = duel[key]
    return _Folder(name, run, metrics, duel, duel_path, read_log(path / DOUBTED_LABELS))


@cache
def _templates() -> Environment:
    """Return the page's templates. They are kept, since compiling them takes longer than filling them in."""
    templates = Environment(loader=PackageLoader("tiltyard.report", "assets"), autoescape=True, trim_blocks=True)
    templates.filters["percent"] = "{:.1%}".format
    templates.filters["thousands"] = "{:,}".format
    return templates


def _render(folders: list[_Folder]) -> str:
    from tiltyard.report import charts  # matplotlib is slow to import.

    # Items are listed only on the page of a single duel.
    items = None
    judged = None
    first = folders[0]
    if len(folders) == 1 and first.result and first.result.get("review"):
        judged = judged_items(first.duel_path, first.result["review"])
    elif len(folders) == 1 and first.result:
        items = read_items(first.duel_path, first.duel["lower_is_better"], first.duel["metric"])

    # The page's content security policy allows this one script, by its hash.
    script = (files("tiltyard.report") / "assets/filter.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()

    page = _templates().get_template("page.jinja")
    return page.render(
        folders=folders,
        several=len(folders) > 1,
        lines_by_chart=curves.lines_by_chart([folder.metrics for folder in folders]),
        differences=_differing_settings([folder.settings for folder in folders]),
        items=items,
        precision_recall=PrecisionRecall.of(items.classes, first.label_in_question)
        if items and items.classes
        else None,
        judged=judged,
        charts=charts,
        wording=wording,
        script=script,
        script_hash=script_hash,
    )


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, prefix=f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _differing_settings(settings_of_runs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return every run's value of each setting on which the runs differ, but for those that change no result."""
    keys = dict.fromkeys(key for settings in settings_of_runs for key in settings)
    differences = {}
    for key in keys:
        values = [settings.get(key) for settings in settings_of_runs]
        if key not in ("out", "overwrite") and any(value != values[0] for value in values):
            differences[key] = values
    return differences
