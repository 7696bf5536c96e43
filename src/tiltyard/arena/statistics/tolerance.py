"""The test of "no worse by more than a tolerance", known as a non-inferiority test.

The sign-flip test cannot ask this. If 30 items all tie, its interval has no width, though the items that were not seen
may hide rare large losses. To allow for those, a test must know how large a loss can be. This one takes the differences
to lie within a known span, and scales them to lie from -1 to 1.

It is a bet, as in `sequential`, and follows Waudby-Smith and Ramdas's estimate of a bounded mean. To test whether the
true lead is m, a gambler starts with a wealth of 1, and stakes a fixed fraction of it on each item. A difference d
multiplies the stake by (1 + d) / (1 + m). That is never negative, and has a mean of 1 if m is the truth, so the game
is then fair. By Ville's inequality, the wealth ever reaches 40 with a probability of at most 1 in 40, whatever the
distribution, and however often it is looked at. So a wealth of 40 shows that the lead is above m.

The interval's lower end is the highest m that is rejected in this way. Negating the differences gives the upper end.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.arena.statistics.paired import MIN_GROWTH, TAIL, Comparison, rounded_up

# The fractions to stake. Large ones win on ties and few items, and small ones on many noisy items. So the starting
# wealth is split among one gambler for each, in the shares below, and their wealths are summed.
_BET_FRACTIONS = np.array([[0.99], [0.7], [0.45], [0.25], [0.12], [0.05], [0.015]])  # [fraction, 1]
_LOG_STARTING_WEALTHS = np.log([0.3, 0.2, 0.15, 0.12, 0.1, 0.08, 0.05])  # [fraction]
_LOG_WEALTH_TO_REJECT = -math.log(TAIL)
# One gambler alone must win this much more, since each starts with only about exp(-2) of the wealth.
_LOG_COST_OF_SPLITTING = 2
_BISECTION_STEPS = 40
_NEARLY_ZERO = 1e-9


def compare_within(differences: ArrayLike, tolerance: float, span: float) -> Comparison:
    """Run the test on differences that lie between -`span` and `span`.

    The verdict is `go` if the whole interval lies above -`tolerance`, and `no-go` if it lies below.
    """
    if span <= 0:
        mean = float(np.asarray(differences).mean())
        return Comparison("inconclusive", mean, interval=(None, None), p_value=1.0, items_needed=None)
    scaled = np.clip(np.asarray(differences, np.float64) / span, -1, 1)
    mean = float(scaled.mean()) * span
    low = lower_bound(scaled) * span
    high = -lower_bound(-scaled) * span

    # The p-value is that of a lead of exactly -tolerance. At -1 the bet would divide by zero.
    threshold = -min(tolerance / span, 1 - _NEARLY_ZERO)
    best_log_wealth = max(0, log_wealth(scaled, threshold), log_wealth(-scaled, -threshold))
    p_value = min(1.0, 2 * math.exp(-best_log_wealth))
    if low > -tolerance:
        return Comparison("go", mean, (low, high), p_value, items_needed=None)
    if high < -tolerance:
        return Comparison("no-go", mean, (low, high), p_value, items_needed=None)

    # The items needed follow from how fast the best gambler's wealth grows, on the side where the mean lies.
    log_growths = _log_growths(scaled, threshold) if mean > -tolerance else _log_growths(-scaled, -threshold)
    growth_per_item = log_growths.max() / len(scaled)
    items_needed = None
    if growth_per_item > _NEARLY_ZERO:
        estimate = (_LOG_WEALTH_TO_REJECT + _LOG_COST_OF_SPLITTING) / growth_per_item
        items_needed = rounded_up(max(estimate, MIN_GROWTH * len(scaled)))
    return Comparison("inconclusive", mean, (low, high), p_value, items_needed)


def _log_growths(scaled: NDArray[np.float64], lead: float) -> NDArray[np.float64]:
    """Return, for each fraction, the logarithm of the factor by which betting on a lead above `lead` has paid."""
    log_factors = np.log1p(_BET_FRACTIONS * (scaled - lead) / (1 + lead))  # [fraction, item]
    return np.asarray(log_factors.sum(axis=1))


def log_wealth(scaled: NDArray[np.float64], lead: float) -> float:
    """Return the logarithm of all the gamblers' final wealth, from betting that the true lead is above `lead`."""
    return float(np.logaddexp.reduce(_LOG_STARTING_WEALTHS + _log_growths(scaled, lead)))


def lower_bound(scaled: NDArray[np.float64], log_wealth_to_reject: float = _LOG_WEALTH_TO_REJECT) -> float:
    """Return the highest lead that is rejected as too low, by bisection, or -1 if none is."""
    low = -1.0
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if log_wealth(scaled, middle) >= log_wealth_to_reject:
            low = middle
        else:
            high = middle
    return low
