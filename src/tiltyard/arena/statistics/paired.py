"""The paired sign-flip test, the interval that inverting it gives, and the verdict.

If two models are interchangeable, each item's difference is as likely to have either sign, whatever the scores'
distribution. Flipping the signs of a subset makes the total at least as extreme, around a centre m, exactly when that
subset's mean is at most m. So the interval's ends are order statistics of subset means, and need no search.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Verdict = Literal["go", "no-go", "inconclusive"]
TAIL = 0.025
_DRAWS = 2**14
# The fewest items whose sign patterns are enough to make one of them rarer than the tail.
FEWEST = math.ceil(-math.log2(TAIL))
# Standard errors between the truth and a threshold at which a test decides four times in five.
_POWER = 1.96 + 0.84


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    difference: float
    interval: tuple[float | None, float | None]
    """95%, for the mean difference. Too few items leave it unbounded, which is None."""
    p_value: float
    items_needed: int | None
    """For an inconclusive result, about how many items in all would decide it, if the difference held."""


def compare(differences: ArrayLike, margin: float = 0.0) -> Comparison:
    """`differences` has one value for each independent item, and positive favours the challenger."""
    values = np.sort(np.asarray(differences, np.float64))  # Sorted, so that the items' order cannot matter.
    means = _subset_means(values)
    # The data as observed is the empty subset, and counts against each tail.
    patterns = len(means) + 1
    p_value = min(1.0, 2 * (1 + min((means <= 0).sum(), (means >= 0).sum())) / patterns)
    rank = math.floor(TAIL * patterns)
    interval = (float(means[rank - 1]), float(means[-rank])) if rank else (None, None)
    return conclude(values, interval, float(p_value), margin)


def conclude(
    values: NDArray[np.float64], interval: tuple[float | None, float | None], p_value: float, margin: float
) -> Comparison:
    mean, (low, high) = float(values.mean()), interval
    if low is not None and low > 0 and mean >= margin - 1e-12:
        return Comparison("go", mean, interval, p_value, None)
    if high is not None and high < margin:
        return Comparison("no-go", mean, interval, p_value, None)
    return Comparison("inconclusive", mean, interval, p_value, _items_needed(values, margin))


def wilson(score: float, count: int) -> tuple[float, float]:
    """A 95% interval for the mean of scores from 0 to 1. It is cautious where some lie between, as draws do."""
    z = NormalDist().inv_cdf(1 - TAIL)
    centre, spread = score + z**2 / (2 * count), z * math.sqrt(score * (1 - score) / count + (z / (2 * count)) ** 2)
    return max(0, centre - spread) / (1 + z**2 / count), min(1, (centre + spread) / (1 + z**2 / count))


def _subset_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sorted means of every non-empty subset or, where those are too many, of a fixed random choice."""
    size = len(values)
    if 2**size <= _DRAWS:
        chosen = np.arange(1, 2**size)[:, None] >> np.arange(size) & 1
        return np.sort(chosen @ values / chosen.sum(1))
    generator, rows = np.random.default_rng(0), max(1, min(_DRAWS, 2**22 // size))
    means = []
    for _ in range(math.ceil(_DRAWS / rows)):
        packed = generator.integers(0, 256, (rows, math.ceil(size / 8)), np.uint8)
        bits = np.unpackbits(packed, axis=1, count=size)
        counts = bits.sum(1)
        means.append((bits @ values)[counts > 0] / counts[counts > 0])
    return np.sort(np.concatenate(means))


def gap_to_decide(mean: float, margin: float) -> float:
    """How far an interval may reach and still decide: down to zero for `go`, or up to the margin for `no-go`."""
    return mean if mean >= margin else margin - mean


def _items_needed(values: NDArray[np.float64], margin: float) -> int | None:
    gap = gap_to_decide(float(values.mean()), margin)
    if gap <= 1e-12:
        return None
    estimate = (_POWER * float(values.std()) / gap) ** 2
    # Ties carry no sign, so enough items must differ as well.
    signed = FEWEST * len(values) / (np.count_nonzero(values) or len(values))
    return rounded_up(max(estimate, signed, 1.2 * len(values)))


def rounded_up(needed: float) -> int:
    """To two figures, since it is an estimate."""
    step = 10 ** max(0, math.floor(math.log10(needed)) - 1)
    return int(math.ceil(needed / step) * step)
