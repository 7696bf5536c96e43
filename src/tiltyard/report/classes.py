"""How well one side picked labels: each class, the confusions, and how far its confidence can be trusted."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

_BINS = 15
NO_LABEL = "(not a label)"


class Picked(NamedTuple):
    id: str
    truth: str
    label: str
    confidence: float | None


class Class(NamedTuple):
    name: str
    rows: int
    precision: float
    recall: float
    f1: float


@dataclass
class Classes:
    picks: list[Picked]

    @classmethod
    def of(cls, outcomes: Iterable[dict[str, Any]]) -> "Classes | None":
        """None unless the duel's metric was `label`."""
        details = [(one["id"], one["details"]) for one in outcomes if "truth" in one["details"]]
        picks = [
            Picked(name, own["truth"], own.get("label") or NO_LABEL, own.get("confidence")) for name, own in details
        ]
        return cls(picks) if picks else None

    def figures(self) -> dict[str, float]:
        # A label that is given and never true has an F1 of 0.
        labels = {label for one in self.picks for label in (one.truth, one.label)} - {NO_LABEL}
        found = {"macro-F1": sum(one.f1 for one in self.each()) / len(labels)}
        found["not a label"] = fmean(one.label == NO_LABEL for one in self.picks)
        return found | ({"calibration error": self._calibration_error()} if self._confident() else {})

    def each(self) -> list[Class]:
        """Every label that is true of a row, worst first."""
        true, given = Counter(one.truth for one in self.picks), Counter(one.label for one in self.picks)
        right = Counter(one.truth for one in self.picks if one.truth == one.label)
        found = [
            Class(
                name, rows, right[name] / (given[name] or 1), right[name] / rows, 2 * right[name] / (rows + given[name])
            )
            for name, rows in true.items()
        ]
        return sorted(found, key=lambda one: (one.f1, one.name))

    def confusions(self) -> list[tuple[tuple[str, str], list[str]]]:
        """((true label, label given), the items), commonest first."""
        found = defaultdict(list)
        for one in self.picks:
            if one.truth != one.label:
                found[one.truth, one.label].append(one.id)
        return sorted(found.items(), key=lambda pair: (-len(pair[1]), pair[0]))

    def coverage(self) -> list[tuple[float, float, float]]:
        """(threshold, share of the items at least that confident, their accuracy), from the highest threshold down."""
        points, answered, right = [], 0, 0
        for threshold, same in groupby(sorted(self._confident(), reverse=True), lambda pair: pair[0]):
            marks = [mark for _, mark in same]
            answered, right = answered + len(marks), right + sum(marks)
            points.append((threshold, answered / len(self.picks), right / answered))
        return points

    def _confident(self) -> list[tuple[float, bool]]:
        return [(one.confidence, one.truth == one.label) for one in self.picks if one.confidence is not None]

    def _calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over bins of equal width."""
        gaps = defaultdict[int, float](float)
        for confidence, right in (picks := self._confident()):
            gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - right
        return sum(map(abs, gaps.values())) / len(picks)
