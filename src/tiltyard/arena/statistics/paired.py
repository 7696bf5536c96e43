"""The test for scores with no known bounds: a paired permutation test, also called the sign-flip test.

Each item gives one difference, the challenger's score less the king's. If the two models are interchangeable, swapping
their scores on an item is as likely as not, so each difference could as well have had the opposite sign. The test
flips signs in every possible way, and asks how rarely the total comes out as large as the one that was observed. That
share is the p-value. Nothing is assumed about the scores' distribution, so unlike a t-test this holds for a few items,
for 0/1 scores and for heavy tails.

The interval is every lead m that the test would not reject after m is subtracted from each difference. It needs no
search. Flipping a subset of the items leaves the total at least as large exactly when that subset's mean is at most m.
So the interval runs from the 2.5th to the 97.5th percentile of the means of all subsets.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Verdict = Literal["go", "no-go", "inconclusive"]
Interval = tuple[float | None, float | None]

# The probability beyond each end of a 95% interval. It is also the most that a false `go` may have.
TAIL = 0.025
# An estimate of the items needed is at least this many times the number played, since those were not enough.
MIN_GROWTH = 1.2

# Up to this many subsets are all listed. Where there are more, this many are drawn.
_MAX_SUBSETS = 2**14
# Subsets are drawn in blocks of about this many bits, to bound the memory.
_BLOCK_BITS = 2**22
# The fewest items that can give a `go`: all of 6 agree by chance once in 64, which is rarer than `TAIL`.
FEWEST_ITEMS = math.ceil(-math.log2(TAIL))
# How many standard errors the true lead must lie from a threshold for the test to have 80% power: the normal
# distribution's 97.5th percentile plus its 80th.
Z_FOR_POWER = 1.96 + 0.84
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Comparison:
    """What a test finds."""

    verdict: Verdict
    difference: float
    """The mean difference, which is the challenger's lead."""
    interval: Interval
    """The 95% confidence interval of the lead. Too few items leave it unbounded, and its ends are then None."""
    p_value: float
    """Two-sided."""
    items_needed: int | None
    """For an inconclusive result, about how many items in all would decide it, if the difference held."""


def compare(differences: ArrayLike, margin: float = 0.0) -> Comparison:
    """Run the sign-flip test. `differences` has one for each independent item, and positive favours the challenger."""
    values = np.sort(np.asarray(differences, np.float64))  # Sorted, so that the items' order cannot matter.
    subset_means = _subset_means(values)
    # The data as observed is one more pattern of signs, that of the empty subset. It counts in both tails.
    patterns = len(subset_means) + 1
    in_smaller_tail = 1 + min((subset_means <= 0).sum(), (subset_means >= 0).sum())
    p_value = min(1.0, 2 * in_smaller_tail / patterns)

    tail_count = math.floor(TAIL * patterns)
    interval: Interval = (None, None)
    if tail_count:
        interval = (float(subset_means[tail_count - 1]), float(subset_means[-tail_count]))
    return conclude(values, interval, float(p_value), margin)


def conclude(differences: NDArray[np.float64], interval: Interval, p_value: float, margin: float) -> Comparison:
    """Return the verdict that an interval gives.

    It is `go` if the interval lies above 0 and the mean reaches the margin, and `no-go` if it lies below the margin.
    """
    mean = float(differences.mean())
    low, high = interval
    if low is not None and low > 0 and mean >= margin - _ROUNDING:
        return Comparison("go", mean, interval, p_value, items_needed=None)
    if high is not None and high < margin:
        return Comparison("no-go", mean, interval, p_value, items_needed=None)
    return Comparison("inconclusive", mean, interval, p_value, _items_needed(differences, margin))


def _subset_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sorted means of every non-empty subset or, where those are too many, of a fixed random sample."""
    size = len(values)
    if 2**size <= _MAX_SUBSETS:
        # The binary digits of each number say which items are in its subset.
        membership = (np.arange(1, 2**size)[:, None] >> np.arange(size)) & 1  # [subset, item]
        return np.sort((membership @ values) / membership.sum(axis=1))

    generator = np.random.default_rng(seed=0)  # The same scores always give the same verdict.
    subsets_per_block = max(1, min(_MAX_SUBSETS, _BLOCK_BITS // size))
    means = []
    for _ in range(math.ceil(_MAX_SUBSETS / subsets_per_block)):
        random_bytes = generator.integers(0, 256, size=(subsets_per_block, math.ceil(size / 8)), dtype=np.uint8)
        bits = np.unpackbits(random_bytes, axis=1, count=size)  # [subset, item]
        subset_sizes = bits.sum(axis=1)
        not_empty = subset_sizes > 0
        means.append((bits @ values)[not_empty] / subset_sizes[not_empty])
    return np.sort(np.concatenate(means))


def gap_to_decide(mean: float, margin: float) -> float:
    """Return how far an interval may reach from the mean and still decide: to 0 for `go`, or the margin for `no-go`."""
    return mean if mean >= margin else margin - mean


def _items_needed(differences: NDArray[np.float64], margin: float) -> int | None:
    """Return about how many items would decide the duel four times in five, by the usual power calculation."""
    gap = gap_to_decide(float(differences.mean()), margin)
    if gap <= _ROUNDING:
        return None
    for_power = (Z_FOR_POWER * float(differences.std()) / gap) ** 2
    # Ties have no sign to flip, so enough items must differ as well.
    untied = np.count_nonzero(differences) or len(differences)
    for_signs = FEWEST_ITEMS * len(differences) / untied
    return rounded_up(max(for_power, for_signs, MIN_GROWTH * len(differences)))


def rounded_up(estimate: float) -> int:
    """Return an estimate rounded up to two significant figures."""
    step = 10 ** max(0, math.floor(math.log10(estimate)) - 1)
    return int(math.ceil(estimate / step) * step)


def wilson(score: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for one side's mean `score` over `count` items, such as an accuracy.

    Unlike the mean plus or minus two standard errors, it stays within 0 and 1, and has a width even at either. It is
    meant for scores of 0 or 1, and is wider than it need be where some lie between, as draws in a game do.
    """
    z = NormalDist().inv_cdf(1 - TAIL)
    centre = score + z**2 / (2 * count)
    half_width = z * math.sqrt(score * (1 - score) / count + (z / (2 * count)) ** 2)
    scale = 1 + z**2 / count
    return max(0, centre - half_width) / scale, min(1, (centre + half_width) / scale)
