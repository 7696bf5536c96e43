"""The test for scores with known bounds: Gaffke's interval for a bounded mean.

The items that were played may have missed a rare, large loss. So this test adds one more item, the worst that is
possible, and then takes a Bayesian bootstrap: every item gets a random exponential weight, and the weighted mean is
computed many times. The 2.5th percentile of those means is the interval's lower end. The upper end mirrors it, with the
best possible item.

On scores of 0 and 1 it is the exact sign test. With nothing but ties and losses it is Clopper and Pearson's bound. It
answers "is it better?" and "is it no worse by more than T?" from one interval, but allows only one look at the data.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.paired import (
    MIN_GROWTH,
    TAIL,
    Z_FOR_POWER,
    Comparison,
    conclude,
    gap_to_decide,
    rounded_up,
)

# Differences are rounded to this many decimals of the span, so that equal ones can share one weight.
_DECIMALS = 3
# About this many weights are drawn in all, within the bounds on the number of means.
_WEIGHTS = 2**18
_FEWEST_MEANS = 2**14
_MEANS_IN_A_BLOCK = 2**12
# Among noisy items, the added worst one costs about this many spans, divided by the number of items.
_COST_OF_WORST_ITEM = 1.5


def compare_bounded(
    differences: ArrayLike, span: float, margin: float = 0.0, tolerance: float | None = None
) -> Comparison:
    """Run the test on differences that lie between -`span` and `span`.

    With a `tolerance`, the verdict is `go` if the interval lies above minus that, and `no-go` if it lies below.
    """
    values = np.asarray(differences, np.float64)
    mean = float(values.mean())
    with_worst, with_best = (span * means for means in _weighted_means(values / span))
    # The percentile is itself estimated from random draws, so it is taken two standard errors further out.
    tail = TAIL - 2 * math.sqrt(TAIL * (1 - TAIL) / len(with_worst))
    low = float(np.quantile(with_worst, tail))
    high = float(np.quantile(with_best, 1 - tail))

    threshold = -(tolerance or 0.0)
    smaller_tail = min(np.sum(with_worst <= threshold), np.sum(with_best >= threshold))
    p_value = min(1.0, 2 * (1 + int(smaller_tail)) / (1 + len(with_worst)))

    if tolerance is None:
        comparison = conclude(values, (low, high), p_value, margin)
        gap = gap_to_decide(mean, margin)
    else:
        comparison = Comparison("inconclusive", mean, (low, high), p_value, items_needed=None)
        if low > threshold or high < threshold:
            comparison = replace(comparison, verdict="go" if low > threshold else "no-go")
        gap = abs(mean - threshold)
    if comparison.verdict != "inconclusive":
        return comparison
    return replace(comparison, items_needed=_items_needed(values, span, gap))


def _weighted_means(scaled: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the bootstrap's means of differences from -1 to 1: with an added item at -1, and with one at 1."""
    values, counts = np.unique(scaled.round(_DECIMALS), return_counts=True)
    # The sum of k exponential weights has a gamma distribution of shape k. The last weight is the added item's.
    shapes = np.append(counts, 1)
    generator = np.random.default_rng(seed=0)  # The same scores always give the same verdict.
    with_worst = []
    with_best = []
    for _ in range(max(_FEWEST_MEANS, _WEIGHTS // len(shapes)) // _MEANS_IN_A_BLOCK):
        weights = generator.standard_gamma(shapes, (_MEANS_IN_A_BLOCK, len(shapes)))
        weights /= weights.sum(axis=1, keepdims=True)
        of_items = weights[:, :-1] @ values
        with_worst.append(of_items - weights[:, -1])
        with_best.append(of_items + weights[:, -1])
    return np.concatenate(with_worst), np.concatenate(with_best)


def _items_needed(differences: NDArray[np.float64], span: float, gap: float) -> int | None:
    """Return about how many items would bring the interval's end within `gap` of the mean, four times in five."""
    if gap <= 10**-_DECIMALS * span / 2:
        return None
    # This solves gap = noise / sqrt(n) + cost / n.
    noise = Z_FOR_POWER * float(differences.std())
    cost = _COST_OF_WORST_ITEM * span
    for_power = ((noise + math.sqrt(noise**2 + 4 * gap * cost)) / (2 * gap)) ** 2
    # Even with no noise, the added item must weigh little enough.
    for_worst_item = -math.log(TAIL) * (span + gap) / gap
    return rounded_up(max(for_power, for_worst_item, MIN_GROWTH * len(differences)))
