"""One self-contained page for a run, a duel or several of them, drawn from their folders alone."""

import base64
import hashlib
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from tiltyard.core import safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.keys import HIDDEN, shown_settings
from tiltyard.core.migrations.files import old_report
from tiltyard.core.storage import read_log, read_record, write_text
from tiltyard.report import wording
from tiltyard.report.advice import advice
from tiltyard.report.curves import find_lines
from tiltyard.report.items import read_items

# The functions whose keywords are the recorded settings.
_CALLABLE = ("pretrain", "sft", "dpo", "kto", "reward")


@dataclass
class _Folder:
    name: str
    run: dict[str, Any]
    """Empty for a duel on its own."""
    rows: list[dict[str, Any]]
    duel: dict[str, Any]
    duel_path: Path

    @property
    def training(self) -> bool:
        return bool(self.run) and self.run.get("step", 0) < self.run.get("steps", 1)

    @property
    def result(self) -> dict[str, Any] | None:
        """A run that is training further has outgrown its old verdict."""
        return None if self.training else self.duel.get("result")

    @property
    def names_a_king(self) -> bool:
        return bool(self.duel["settings"].get("king")) or not self.run

    @property
    def advice(self) -> str | None:
        return (
            None
            if self.training or self.run.get("kind") not in ("sft", "dpo", "kto", "reward", "distill", "custom")
            else advice(self.rows)
        )

    @property
    def settings(self) -> dict[str, Any]:
        return _flat(shown_settings(self.run or self.duel))

    @property
    def command(self) -> str | None:
        """As typed or, for a run that Python started, as a call."""
        settings = shown_settings(self.run or self.duel)
        if typed := (self.run or self.duel).get("command"):
            return str(typed)
        if self.run.get("kind") not in _CALLABLE:
            return None
        words = []
        for key, value in settings.items():
            # What was not stored appears as a variable, for the reader to fill in.
            stored = value != "<rows in memory>" and HIDDEN not in repr(value)
            if value is not None:
                words.append(f"{key}={repr(value) if stored else key}")
        return f"tiltyard.{self.run['kind']}({', '.join(words)})"


def write_report(*folders: str | Path, out: str | Path | None = None) -> Path:
    """Draw the report of a run or a duel, or overlay several. Returns the page's path."""
    from tiltyard.report import charts  # matplotlib is slow to import.

    paths = list({Path(folder).expanduser().resolve(): Path(folder).expanduser() for folder in folders}.values())
    if not paths:
        raise TiltyardError("Name the folder of a run or a duel.")
    target = Path(out).expanduser() if out else paths[0] / "report.html" if len(paths) == 1 else Path("comparison.html")
    if target.suffix.lower() not in (".html", ".htm"):
        raise TiltyardError(f"--out {target} must be a file whose name ends in .html.")
    parent = os.path.commonpath([path.resolve().parent for path in paths])
    opened = [_open(path, str(path.resolve().relative_to(parent))) for path in paths]
    only = opened[0] if len(opened) == 1 else None
    script = (files("tiltyard.report") / "assets/filter.js").read_text(encoding="utf-8")
    templates = Environment(loader=PackageLoader("tiltyard.report", "assets"), autoescape=True, trim_blocks=True)
    text = templates.get_template("page.jinja").render(
        folders=opened,
        several=not only,
        charts=charts,
        wording=wording,
        percent=lambda share: f"{share:.1%}",
        lines=find_lines([one.rows for one in opened]),
        differences=_differences([one.settings for one in opened]),
        items=read_items(only.duel_path, only.duel["lower_is_better"], only.duel["metric"])
        if only and only.result
        else None,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    safe_files.adopt(*old_report(target))
    write_text(target, text)
    return target


def _open(path: Path, name: str) -> _Folder:
    duel_path = path / "duel" if (path / "run.json").exists() else path
    run, duel = (read_record(file) if file.exists() else {} for file in (path / "run.json", duel_path / "duel.json"))
    if not run and not duel:
        raise TiltyardError(f"{path} holds neither run.json nor duel.json. Give the --out of a run or a duel.")
    rows = [{"step": 0, **(run.get("before") or {})}, *read_log(path / "metrics.jsonl")] if run else []
    # A template would take a missing key for an empty one, so these are asked for here.
    duel.update({key: duel[key] for key in ("names", "metric") if duel})
    return _Folder(name, run, rows, duel, duel_path)


def _flat(settings: dict[str, Any], at: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{at}{key}.") if isinstance(value, dict) else {at + key: value}
    return flat


def _differences(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for one in settings for key in one if key not in ("out", "overwrite"))
    rows = {key: [one.get(key) for one in settings] for key in keys}
    return {key: values for key, values in rows.items() if any(value != values[0] for value in values)}
