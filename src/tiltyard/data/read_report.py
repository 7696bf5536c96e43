"""The report of one reading of data: which rows were left out and why, and what the user should know of the rest.

No row is dropped without a count. So one `ReadReport`, which the code calls `dropped`, is passed through every step
that reads or filters rows, and is printed at the end.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.console import counted, say, warn

_MAX_LISTED_NAMES = 12
_MAX_NAME_CHARS = 60


@dataclass
class ReadReport:
    """The counts of dropped rows, and the notes and warnings that were printed along the way."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were dropped for each reason. A reason, such as "with every column empty", follows "3 rows"."""
    first: dict[str, str] = field(default_factory=dict)
    """For each reason, the location of the first row that was dropped for it."""
    notes: dict[str, str] = field(default_factory=dict)
    """Each note, with the first location that it is about."""
    warnings: list[str] = field(default_factory=list)
    quiet: bool = False
    """Whether to keep notes without printing them, as for a second reading of the same data."""

    def add(self, reason: str, where: str) -> None:
        """Count one dropped row."""
        self.counts[reason] += 1
        self.first.setdefault(reason, where)

    def note(self, text: str, where: str) -> None:
        """Print a note at once, unless the same text was noted before. `where` may be empty."""
        if text in self.notes:
            return
        self.notes[text] = where
        if not self.quiet:
            say(f"Note: {where}: {text}" if where else f"Note: {text}")

    def warn(self, text: str) -> None:
        """Print a warning, and keep it."""
        self.warnings.append(text)
        warn(text)

    def state(self) -> dict[str, Any]:
        """Return the report as JSON values, so that rows read from a cache can give the same report."""
        return {
            "counts": {reason: [count, self.first[reason]] for reason, count in self.counts.items()},
            "notes": dict(self.notes),
            "warnings": list(self.warnings),
        }

    def join(self, state: dict[str, Any], quiet: bool = False) -> None:
        """Add another report's `state` to this one, and print its notes and warnings unless `quiet`."""
        for reason, (count, where) in state["counts"].items():
            self.counts[reason] += count
            self.first.setdefault(reason, where)
        for text, where in state["notes"].items():
            if quiet:
                self.notes.setdefault(text, where)
            else:
                self.note(text, where)
        for text in state["warnings"]:
            if quiet:
                self.warnings.append(text)
            else:
                self.warn(text)

    def lines(self) -> list[str]:
        """Return a line for each reason, such as "3 rows with every column empty (first: a.csv, line 7)"."""
        return [
            f"{counted(count, 'row')} {reason} (first: {self.first[reason]})" for reason, count in self.counts.items()
        ]

    def report(self) -> None:
        """Print a warning for each reason that rows were dropped."""
        for line in self.lines():
            warn(f"dropped {line}.")


def listed(names: Iterable[object]) -> str:
    """Return names joined by commas for a message. A long list is cut short, and ends with a count of the rest."""
    shortened = [str(name)[:_MAX_NAME_CHARS] for name in names]
    text = ", ".join(shortened[:_MAX_LISTED_NAMES])
    if len(shortened) > _MAX_LISTED_NAMES:
        text += f" and {len(shortened) - _MAX_LISTED_NAMES:,} more"
    return text
