"""A test that stays valid however often it is looked at, for duels that stop once the answer is known.

An ordinary test cannot be repeated as items come in. Each look is another chance of a lucky result, much as picking
the best of many checkpoints on a test set flatters it. This test is built as a bet instead, which has no such flaw.

A gambler starts with a wealth of 1, and bets on each item that the challenger wins it. A difference d multiplies the
wealth by exp(b d) / cosh(b d), where the stake b may depend on anything but the sign of d. If the models are
interchangeable, either sign is as likely, so that factor has a mean of 1, and the game is fair. Ville's inequality says
that a fair game *ever* multiplies the wealth by 40 with a probability of at most 1 in 40, which is `TAIL`. So that
wealth is evidence for the challenger whenever it is reached, and one over the wealth is a one-sided p-value.

A second gambler bets on the king. The interval is every lead m at which neither reaches 40, once m is subtracted from
each difference. Such an interval is known as a confidence sequence. It is wider than that of `paired`.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.paired import TAIL, Comparison, Interval, Verdict, conclude

# The best stake depends on the true lead, which is unknown, so the wealth is split evenly among these. Their unit is
# one over the differences' root mean square, so that the metric's scale does not matter.
_STAKES = np.array([[0.1], [0.25], [0.6], [1.5]])  # [stake, 1]
_BISECTION_STEPS = 40


def compare_so_far(differences: ArrayLike, margin: float = 0.0) -> Comparison:
    """Run the sequential test. `differences` are in the order of play, which must not depend on them."""
    values = np.asarray(differences, np.float64)
    low = _lower_bound(values)
    negated_high = _lower_bound(-values)
    interval: Interval = (None, None) if low is None or negated_high is None else (low, -negated_high)
    best_log_wealth = max(_log_wealth(values), _log_wealth(-values))
    p_value = min(1.0, 2 * float(np.exp(-best_log_wealth)))
    return conclude(values, interval, p_value, margin)


def is_settled(verdict: Verdict, low: float | None, margin: float) -> bool:
    """Return whether a duel may stop at this verdict. `low` is the lower end of its interval.

    A mean just over the margin may yet fall below it, so an early `go` needs the whole interval above the margin.
    """
    if verdict == "go":
        return (low or 0) >= margin
    return verdict == "no-go"


def _log_wealth(differences: NDArray[np.float64]) -> float:
    """Return the logarithm of the final wealth of the gambler who bets that the differences are positive."""
    # The scale of each bet may include that item's own difference, since its square gives away no sign.
    running_rms = np.sqrt(np.cumsum(differences**2) / np.arange(1, len(differences) + 1))
    scaled = np.divide(differences, running_rms, out=np.zeros_like(differences), where=running_rms > 0)
    bets = _STAKES * scaled  # [stake, item]
    # exp(x) / cosh(x) is 2 / (1 + exp(-2 x)), whose logarithm cannot overflow.
    log_factors = np.log(2) - np.logaddexp(0, -2 * bets)
    return float(np.logaddexp.reduce(log_factors.sum(axis=1)) - np.log(len(_STAKES)))


def _lower_bound(differences: NDArray[np.float64]) -> float | None:
    """Return the highest lead that is rejected as too low, by bisection. With too few items, none is."""

    def is_rejected(lead: float) -> bool:
        return _log_wealth(differences - lead) >= -np.log(TAIL)

    # The search has zero as one end, so that the interval clears zero exactly when the bet against zero has won.
    if is_rejected(0):
        low = 0.0
        high = float(differences.max())
    else:
        low = -2 * float(abs(differences).max()) - 1e-9  # Below every difference, even if all are 0.
        high = 0.0
    if not is_rejected(low):
        return None
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if is_rejected(middle):
            low = middle
        else:
            high = middle
    return low
