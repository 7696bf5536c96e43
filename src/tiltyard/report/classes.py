"""Classification metrics for one side of a duel: scores by class, confusions, and how far confidence can be trusted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

_CALIBRATION_BINS = 15
# What stands for an answer that is none of the labels.
NO_LABEL = "(not a label)"


class LabelPrediction(NamedTuple):
    """The label that a side gave to one item, beside the true one."""

    id: str
    truth: str
    label: str
    confidence: float | None


class ClassScores(NamedTuple):
    """The scores of one class. `rows` is its support: the number of times that it is a true label."""

    name: str
    rows: int
    precision: float
    recall: float
    f1: float


class Confusion(NamedTuple):
    """The items with one true label that were all given the same wrong label."""

    truth: str
    label: str
    ids: list[str]


class CoveragePoint(NamedTuple):
    """The share of items that have a confidence of at least `threshold`, and the accuracy on those."""

    threshold: float
    answered: float
    accuracy: float


def counts_in(details: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    """Return an outcome's true positives, false positives and false negatives for each label, from its details.

    An outcome with tags or spans stores them. One with a single label stores that and the true one.
    """
    if "truth" not in details:
        return dict(details.get("counts", {}))
    truth = details["truth"]
    label = details.get("label") or NO_LABEL
    return {truth: [1, 0, 0]} if label == truth else {truth: [0, 0, 1], label: [0, 1, 0]}


def class_scores(all_details: Iterable[Mapping[str, Any]]) -> dict[str, ClassScores]:
    """Return the scores of every label that is true of some item, worst first, from one side's outcomes' details."""
    hits = Counter[str]()
    given = Counter[str]()
    true = Counter[str]()
    for details in all_details:
        for label, (true_positives, false_positives, false_negatives) in counts_in(details).items():
            hits[label] += int(true_positives)
            given[label] += int(true_positives + false_positives)
            true[label] += int(true_positives + false_negatives)
    classes = [
        ClassScores(
            name=label,
            rows=rows,
            precision=hits[label] / (given[label] or 1),
            recall=hits[label] / rows,
            f1=2 * hits[label] / (rows + given[label]),
        )
        for label, rows in true.items()
        if rows
    ]
    return {scores.name: scores for scores in sorted(classes, key=lambda scores: (scores.f1, scores.name))}


@dataclass
class Classes:
    """One side's predicted labels, and the metrics that follow from them."""

    predictions: list[LabelPrediction]

    @classmethod
    def of(cls, outcomes: Iterable[dict[str, Any]]) -> "Classes | None":
        """Return the predictions in a side's stored outcomes, or None unless each answer was read as one label."""
        predictions = []
        for outcome in outcomes:
            details = outcome["details"]
            if "truth" in details:
                label = details.get("label") or NO_LABEL
                predictions.append(LabelPrediction(outcome["id"], details["truth"], label, details.get("confidence")))
        return cls(predictions) if predictions else None

    def figures(self) -> dict[str, float]:
        """Return accuracy, macro-F1, the share of answers that are no label, and any calibration error."""
        classes = class_scores(prediction._asdict() for prediction in self.predictions)
        figures = {
            "accuracy": fmean(prediction.label == prediction.truth for prediction in self.predictions),
            "macro-F1": fmean(scores.f1 for scores in classes.values()),
            "not a label": fmean(prediction.label == NO_LABEL for prediction in self.predictions),
        }
        if self._confidences():
            figures["calibration error"] = self._calibration_error()
        return figures

    def confusions(self) -> list[Confusion]:
        """Return each pair of a true label and a wrong one that occurs, commonest first."""
        ids_by_pair = defaultdict(list)
        for prediction in self.predictions:
            if prediction.truth != prediction.label:
                ids_by_pair[prediction.truth, prediction.label].append(prediction.id)
        confusions = [Confusion(truth, label, ids) for (truth, label), ids in ids_by_pair.items()]
        return sorted(confusions, key=lambda confusion: (-len(confusion.ids), confusion.truth, confusion.label))

    def coverage(self) -> list[CoveragePoint]:
        """Return the accuracy-coverage curve: a point for each distinct confidence, from the highest down."""
        points = []
        answered = 0
        correct = 0
        most_confident_first = sorted(self._confidences(), reverse=True)
        for threshold, equally_confident in groupby(most_confident_first, key=lambda pair: pair[0]):
            for _, is_correct in equally_confident:
                answered += 1
                correct += is_correct
            points.append(CoveragePoint(threshold, answered / len(self.predictions), correct / answered))
        return points

    def _confidences(self) -> list[tuple[float, bool]]:
        """Return the confidence of each prediction that has one, and whether the prediction is correct."""
        return [
            (prediction.confidence, prediction.truth == prediction.label)
            for prediction in self.predictions
            if prediction.confidence is not None
        ]

    def _calibration_error(self) -> float:
        """Return the expected calibration error: the mean gap between confidence and accuracy, in equal-width bins."""
        confidences = self._confidences()
        gap_by_bin: dict[int, float] = defaultdict(float)
        for confidence, is_correct in confidences:
            bin_index = min(int(confidence * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
            gap_by_bin[bin_index] += confidence - is_correct
        return sum(abs(gap) for gap in gap_by_bin.values()) / len(confidences)
