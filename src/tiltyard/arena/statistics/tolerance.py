"""The test of "no worse by more than T", for differences that lie between -span and +span.

The sign-flip test cannot ask this. Ties give it an interval of no width, though the items that were not seen may hide
rare large losses. So this bets against each mean m instead, as Waudby-Smith and Ramdas do for bounded variables. For
each difference d, a share of the money is multiplied by (d + span) / (m + span), which is never negative and has a mean
of 1 if m is the truth. By Ville's inequality the money then ever grows 40 times with a chance of at most 1 in 40,
whatever the distribution, and however often it is looked at.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.paired import TAIL, Comparison, rounded_up

# The money is divided among these shares. Large ones win on ties and few items, and small ones on many noisy items.
_SHARES = np.array([[0.99], [0.7], [0.45], [0.25], [0.12], [0.05], [0.015]])
_PURSES = np.log([0.3, 0.2, 0.15, 0.12, 0.1, 0.08, 0.05])
_ENOUGH = -math.log(TAIL)


def compare_within(differences: ArrayLike, tolerance: float, span: float) -> Comparison:
    """`go` when the interval's lower end lies above -`tolerance`, and `no-go` when its upper end lies below that."""
    if span <= 0:
        return Comparison("inconclusive", float(np.asarray(differences).mean()), (None, None), 1.0, None)
    values = np.clip(np.asarray(differences, np.float64) / span, -1, 1)
    mean, line = float(values.mean()) * span, -min(tolerance / span, 1 - 1e-9)
    low, high = _lowest(values) * span, -_lowest(-values) * span
    p_value = min(1.0, 2 * math.exp(-max(0, _winnings(values, line), _winnings(-values, -line))))
    if low > -tolerance or high < -tolerance:
        return Comparison("go" if low > -tolerance else "no-go", mean, (low, high), p_value, None)
    rate = (_growth(values, line) if mean > -tolerance else _growth(-values, -line)).max() / len(values)
    # The best share holds only a part of the money, so it must win more than the whole needs.
    needed = rounded_up(max((_ENOUGH + 2) / rate, 1.2 * len(values))) if rate > 1e-9 else None
    return Comparison("inconclusive", mean, (low, high), p_value, needed)


def _growth(values: NDArray[np.float64], mean: float) -> NDArray[np.float64]:
    return np.asarray(np.log1p(_SHARES * (values - mean) / (1 + mean)).sum(1))


def _winnings(values: NDArray[np.float64], mean: float) -> float:
    """The logarithm of what one unit has become, betting that the truth lies above `mean`."""
    return float(np.logaddexp.reduce(_PURSES + _growth(values, mean)))


def _lowest(values: NDArray[np.float64]) -> float:
    low, high = -1.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _winnings(values, middle) >= _ENOUGH else (low, middle)
    return low
