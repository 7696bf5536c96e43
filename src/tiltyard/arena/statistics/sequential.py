"""A test that stays valid however often it is looked at, for duels that stop once the answer is known.

It bets on each difference's sign. If the models are interchangeable, exp(b d) / cosh(b d) has a mean of 1 for any
stake b that was chosen without seeing the sign. The running product is then a fair game, and by Ville's inequality it
ever reaches 40 with a chance of at most 1 in 40. The interval is every centre against which neither bet has won.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.paired import TAIL, Comparison, Verdict, conclude

# In units of the differences' own size. The money is divided evenly among them.
_STAKES = np.array([[0.1], [0.25], [0.6], [1.5]])


def compare_so_far(differences: ArrayLike, margin: float = 0.0) -> Comparison:
    """`differences` are in the order of play, which must not depend on them."""
    values = np.asarray(differences, np.float64)
    low, high = _lowest(values), _lowest(-values)
    p_value = min(1.0, 2 * float(np.exp(-max(_winnings(values), _winnings(-values)))))
    return conclude(values, (None, None) if low is None or high is None else (low, -high), p_value, margin)


def is_settled(verdict: Verdict, low: float | None, margin: float) -> bool:
    """A mean just over the margin may yet fall below it, so an early go needs the whole interval there."""
    return verdict == "no-go" or (verdict == "go" and (low or 0) >= margin)


def _winnings(values: NDArray[np.float64]) -> float:
    """The logarithm of what one unit has become."""
    size = np.sqrt(np.cumsum(values**2) / np.arange(1, len(values) + 1))
    bets = _STAKES * np.divide(values, size, out=np.zeros_like(values), where=size > 0)
    return float(np.logaddexp.reduce((np.log(2) - np.logaddexp(0, -2 * bets)).sum(1)) - np.log(len(_STAKES)))


def _lowest(values: NDArray[np.float64]) -> float | None:
    def beaten(centre: float) -> bool:
        return _winnings(values - centre) >= -np.log(TAIL)

    # The search starts from zero, so that the interval clears it exactly when the bet against zero has won.
    low, high = (0.0, float(values.max())) if beaten(0) else (-2 * float(abs(values).max()) - 1e-9, 0.0)
    if not beaten(low):
        return None
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if beaten(middle) else (low, middle)
    return low
