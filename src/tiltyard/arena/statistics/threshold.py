"""Choose the confidence below which a student passes a request to its teacher, with a bound on what that loses.

The thresholds are fixed beforehand, and tested from the highest down. At each, an item's difference is the student's
score less the teacher's if the student would answer it, and 0 if the teacher would. The search stops at the first
threshold that fails. A fixed sequence of tests needs no correction for their number, so the threshold that is chosen
breaks the tolerance at most 2.5% of the time. Choosing the lowest whose observed loss fits breaks it far more often.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.bounded import compare_bounded

THRESHOLDS = (0.9999, 0.999, 0.998, 0.997, 0.995, 0.993, *(percent / 100 for percent in range(99, -1, -1)))
# A rare label can be lost within the tolerance. So no label may lose both this many of its items and this share.
_LOST_ITEMS_OF_A_LABEL = 3
_LOST_SHARE_OF_A_LABEL = 0.5


def lowest_threshold(
    confidences: ArrayLike,
    differences: ArrayLike,
    tolerance: float,
    clusters: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> float | None:
    """Return the lowest threshold that is proven to lose at most `tolerance`, or None if none is.

    `differences` run from -1 to 1. Items that share one of the `clusters` are tested as one, and must also pass as
    they come, row by row. `labels` are the items' own, if they have any.
    """
    confidences = np.asarray(confidences, np.float64)
    differences = np.asarray(differences, np.float64)
    proven = None
    tested = None
    for threshold in THRESHOLDS:
        kept = np.where(confidences >= threshold, differences, 0.0)
        is_new = tested is None or not np.array_equal(kept, tested)
        if is_new and not _passes(kept, tolerance, clusters, labels):
            break
        proven = threshold
        tested = kept
    return proven


def threshold_below(threshold: float | None) -> float:
    """Return the threshold that is tested after this one, or first of all. After the last it is infinite."""
    return next((lower for lower in THRESHOLDS if threshold is None or lower < threshold), math.inf)


def _passes(differences: NDArray[np.float64], tolerance: float, clusters: Sequence[str], labels: Sequence[str]) -> bool:
    if differences.mean() <= -tolerance:
        return False
    if len(labels):
        sums, sizes = _sums_and_sizes(differences, labels)
        if np.any((-sums >= _LOST_ITEMS_OF_A_LABEL) & (-sums > _LOST_SHARE_OF_A_LABEL * sizes)):
            return False
    if len(clusters):
        sums, sizes = _sums_and_sizes(differences, clusters)
        differences = sums / sizes
    return _is_within(np.sort(differences).tobytes(), tolerance)


@lru_cache(maxsize=2 * len(THRESHOLDS))
def _is_within(differences: bytes, tolerance: float) -> bool:
    """Return whether the test passes. A review searches again after each choice, and few of its tests are new."""
    return compare_bounded(np.frombuffer(differences), span=1, tolerance=tolerance).verdict == "go"


def _sums_and_sizes(values: NDArray[np.float64], groups: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    _, group_numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.asarray(np.bincount(group_numbers, weights=values), np.float64), sizes
