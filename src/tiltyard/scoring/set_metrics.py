"""Metrics of a whole set of items: `macro-f1`, `micro-f1`, `f1:LABEL` and `recall:LABEL`.

These are no mean of the items' scores. Each answer gives *counts* for each label: its true positives, false positives
and false negatives. The counts are summed over the items, and the metric is a function of the sums. A duel's test gives
the items random weights, so `SetMetric.value` takes many tables of sums at once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.data.answers.labels import label_key

T = TypeVar("T", bound=Hashable)

Counts = dict[str, Sequence[float]]
"""For each label that an answer or its reference has: its true positives, false positives and false negatives."""
TRUE_POSITIVES, FALSE_POSITIVES, FALSE_NEGATIVES = range(3)

SET_METRICS = ("macro-f1", "micro-f1", "f1:LABEL", "recall:LABEL")


@dataclass(frozen=True)
class SetMetric:
    """A function of the counts of a whole set of items."""

    kind: Literal["macro-f1", "micro-f1", "f1", "recall"]
    label: str | None = None
    """The one label that `f1` and `recall` are about."""

    @classmethod
    def named(cls, name: str) -> "SetMetric | None":
        """Return the metric with this name, or None if it is no metric of a whole set."""
        kind, _, label = name.partition(":")
        kind = kind.strip().lower().replace("_", "-")
        label = label.strip()
        if kind in ("macro-f1", "micro-f1") and not label:
            return cls("macro-f1" if kind == "macro-f1" else "micro-f1")
        # With no label, `f1` is the F1 of an answer's words.
        if kind in ("f1", "recall") and label:
            return cls("f1" if kind == "f1" else "recall", label)
        return None

    @property
    def name(self) -> str:
        """The name as a user gives it."""
        return self.kind if self.label is None else f"{self.kind}:{self.label}"

    def among(self, true_labels: Sequence[str]) -> Self:
        """Return this metric with its label spelt as the references spell it. Fails if none of them has it."""
        if self.label is None or self.label in true_labels:
            return self
        for label in true_labels:
            if label_key(label) == label_key(self.label):
                return replace(self, label=label)
        raise TiltyardError(
            f"--metric {self.name}: no reference has the label {self.label!r}. {suggest(self.label, true_labels)}"
        )

    def value(self, sums: NDArray[np.float64], labels: Sequence[str]) -> NDArray[np.float64]:
        """Return the metric of each table in `sums`, which is shaped [..., label, 3].

        `labels` are the true labels, which name the first rows. One more row holds all answers that are never true.
        Those are mistakes, but they are no classes that macro-F1 averages over.
        """
        if self.kind == "micro-f1":
            return _f1(sums.sum(axis=-2))
        if self.label is None:
            return np.asarray(_f1(sums[..., : len(labels), :]).sum(axis=-1) / max(1, len(labels)))
        of_label = sums[..., labels.index(self.label), :]
        return _f1(of_label) if self.kind == "f1" else _recall(of_label)


def count_matches(given: Iterable[T], true: Iterable[T], label_of: Callable[[T], str] = str) -> Counts:
    """Return the counts of one answer, from the things that it gives and those that are true, such as tags or spans."""
    given = set(given)
    true = set(true)
    things_by_count = {TRUE_POSITIVES: given & true, FALSE_POSITIVES: given - true, FALSE_NEGATIVES: true - given}
    counts: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for which, things in things_by_count.items():
        for thing in things:
            counts[label_of(thing)][which] += 1
    return dict(sorted(counts.items()))


def support(counts: Sequence[float]) -> float:
    """Return how often a label is true, from its counts."""
    return counts[TRUE_POSITIVES] + counts[FALSE_NEGATIVES]


def item_f1(counts: Counts) -> float:
    """Return the F1 of one answer over all its labels. It is 1 if the answer rightly gives nothing."""
    return float(_f1(np.sum(list(counts.values()), axis=0))) if counts else 1.0


def _f1(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    hits = counts[..., TRUE_POSITIVES]
    return _share(2 * hits, 2 * hits + counts[..., FALSE_POSITIVES] + counts[..., FALSE_NEGATIVES])


def _recall(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    hits = counts[..., TRUE_POSITIVES]
    return _share(hits, hits + counts[..., FALSE_NEGATIVES])


def _share(part: NDArray[np.float64], whole: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `part` over `whole`, which is 0 where the whole is."""
    return np.asarray(part / np.where(whole > 0, whole, 1))
