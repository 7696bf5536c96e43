"""The commands that make and check plain weights."""

from pathlib import Path
from typing import Annotated, Any

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show
from tiltyard.exporting.settings import ExportSettings

_SHOWN_PROBLEMS = 5


def export(*, settings: Annotated[ExportSettings, FLAGS], json: Json = False) -> None:
    show_export(tiltyard.export(**settings.given()), json)


def show_export(result: Any, json: bool) -> None:
    lines = [
        f"Exported to {result.out}" + (f", with all {result.applied} adapter tensors applied." * bool(result.applied))
    ]
    if drift := result.drift:
        lines.append(
            f"Drift in log-probability: {drift.mean:.2g} nats a token on average, {drift.largest:.2g} at most."
        )
    if result.gguf:
        lines.append(f"Wrote {result.gguf} for llama.cpp, and {result.out / 'Modelfile'} for Ollama.")
    show(result, json, lines)


def check(*, path: Path, genesis: str, json: Json = False) -> int:
    """
    Parameters
    ----------
    path
        The exported model's folder.
    genesis
        The model that it must match in all but its numbers.
    """
    return show_check(tiltyard.check(path, genesis), json)


def show_check(result: Any, json: bool) -> int:
    lines = []
    for name, problems in result.problems.items():
        lines += [f"{'FAIL' if problems else 'ok':5}{name}", *(f"       {one}" for one in problems[:_SHOWN_PROBLEMS])]
        lines += [f"       and {more} more"] if (more := len(problems[_SHOWN_PROBLEMS:])) else []
    show(result, json, lines + result.notes)
    return 0 if result.ok else 1
