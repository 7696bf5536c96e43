"""The precision-recall curve of one label, from the answers and confidences that a duel stored."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from tiltyard.report.classes import Classes

# Unless a label is named, the curve is that of the rarest one with this many rows, if it has under half its even share.
_FEWEST_ROWS = 5
_RARE_SHARE = 0.5


@dataclass
class PrecisionRecall:
    """A label's (recall, precision) at each threshold on its probability, from the highest down."""

    label: str
    points: list[tuple[float, float]]

    @classmethod
    def of(cls, classes: Classes, named: str | None = None) -> "PrecisionRecall | None":
        """Return the curve of the `named` label or else of a rare one, or None if there is none to draw.

        Only the given label's probability is stored. With two labels, that tells the other's. With more, the curve
        ends at the model's own threshold.
        """
        predictions = classes.predictions
        rows = Counter(prediction.truth for prediction in predictions)
        has_two_labels = len(rows.keys() | {prediction.label for prediction in predictions}) == 2
        label = named or _rare_label(rows, has_two_labels)
        if not label or label not in rows:
            return None

        scored = []
        for prediction in predictions:
            if prediction.confidence is not None and (prediction.label == label or has_two_labels):
                probability = prediction.confidence if prediction.label == label else 1 - prediction.confidence
                scored.append((probability, prediction.truth == label))
        points = []
        given = 0
        found = 0
        for _, equally_likely in groupby(sorted(scored, reverse=True), key=lambda pair: pair[0]):
            for _, is_true in equally_likely:
                given += 1
                found += is_true
            points.append((found / rows[label], found / given))
        return cls(label, points) if points else None


def _rare_label(rows: Counter[str], has_two_labels: bool) -> str | None:
    limit = rows.total() if has_two_labels else _RARE_SHARE * rows.total() / len(rows)
    candidates = [(count, label) for label, count in rows.items() if _FEWEST_ROWS <= count < limit]
    return min(candidates)[1] if candidates else None
