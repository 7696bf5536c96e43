"""What commands share: settings as flags, and results on standard output as text or as one JSON object."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tiltyard.core.console import counted, printable

# A parameter that is annotated with this becomes one flag for each field of its settings class.
FLAGS = Parameter(name="*")
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")]
Changes = Annotated[
    tuple[str, ...], Parameter(name="--set", show_default=False, help="Change a setting, as a.b=c. May be repeated.")
]
# The exit code of a duel that was not won. Every error exits with 1, so a script can tell the two apart.
NOT_WON = 2


def given(settings: Any) -> dict[str, Any]:
    """Return the values of the flags that were typed. If none were, the parser passes None for the settings."""
    return settings.given() if settings else {}


def show(result: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Print the dataclass `result` as JSON, or else the `lines` that describe it."""
    if as_json:
        print(json.dumps(asdict(result), default=str))
    else:
        print(printable("\n".join(lines)))


def show_duel(result: Any, as_json: bool) -> int:
    """Print a duel's result, and return the exit code."""
    show(result, as_json, [*result.lines(), report_line(result.out)])
    return 0 if result.verdict == "go" else NOT_WON


def show_training(result: Any, as_json: bool, *extra_lines: str) -> None:
    """Print a training run's result, with its duel's if it had one."""
    lines = [f"Trained {counted(result.steps, 'step')} into {result.out}. The last loss was {result.loss:.4f}."]
    if result.duel:
        lines += result.duel.lines()
    show(result, as_json, [*lines, *extra_lines, report_line(result.out)])


def report_line(folder: Path) -> str:
    """Return the line that ends a command's output, which says where its report is."""
    return f"Report: {folder / 'report.html'}"
