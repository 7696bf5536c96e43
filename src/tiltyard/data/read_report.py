"""The account of a reading: what was left out, and what the user should know of the rest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.console import counted, say, warn

_LISTED = 12


@dataclass
class ReadReport:
    """Rows that were left out: how many for each reason, and where the first was."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """Each note, with the first place that it is about."""
    warnings: list[str] = field(default_factory=list)
    quiet: bool = False
    """For a second reading of the same data, whose notes were already said."""

    def add(self, reason: str, where: str) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, where)

    def note(self, text: str, where: str) -> None:
        """Said at once, and only the first time."""
        if text not in self.notes:
            self.notes[text] = where
            if not self.quiet:
                say(f"Note: {where}: {text}" if where else f"Note: {text}")

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        warn(text)

    def state(self) -> dict[str, Any]:
        """As JSON, so that a cached reading can give the same account."""
        counts = {reason: [count, self.first[reason]] for reason, count in self.counts.items()}
        return {
            "counts": counts,
            "notes": dict(self.notes),
            "warnings": [*self.warnings],
        }

    def join(self, state: dict[str, Any], quiet: bool = False) -> None:
        """Add another's account, and say what it said unless `quiet`."""
        for reason, (count, where) in state["counts"].items():
            self.counts[reason] += count
            self.first.setdefault(reason, where)
        for text, where in state["notes"].items():
            self.notes.setdefault(text, where) if quiet else self.note(text, where)
        for text in state["warnings"]:
            self.warnings.append(text) if quiet else self.warn(text)

    def lines(self) -> list[str]:
        return [f"{counted(n, 'row')} {reason} (first: {self.first[reason]})" for reason, n in self.counts.items()]

    def report(self) -> None:
        for line in self.lines():
            warn(f"dropped {line}.")


def listed(names: Iterable[object]) -> str:
    shown = [str(name)[:60] for name in names]
    return ", ".join(shown[:_LISTED]) + (f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else "")
