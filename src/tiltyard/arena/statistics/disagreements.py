"""The test of a duel with no references, in which a person judges some of the items that the sides disagree on.

Where the sides agree, they are equally right or wrong. So the lead is q m, where q is the share of items on which they
disagree, and m is the mean difference on those. Each is bounded by itself:

- q by Clopper and Pearson's interval, which is wrong on either side with a probability of 0.5%;
- m by the bet of `tolerance.py`, on disagreements that are judged in random order. It is wrong on either side with a
  probability of 2%, however often it is looked at.

Those add up to the 2.5% of every other test, and the person may stop whenever they like.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betaincinv  # The quantile function of the beta distribution.

from tiltyard.arena.statistics.paired import TAIL, Comparison, Verdict
from tiltyard.arena.statistics.tolerance import log_wealth, lower_bound

_TAIL_OF_SHARE = 0.005
_LOG_WEALTH_TO_REJECT = -math.log(TAIL - _TAIL_OF_SHARE)


@dataclass(frozen=True)
class DisagreementTest:
    """The test of whether the lead is above `threshold`, for sides that differ on `disagreements` of `items`."""

    items: int
    disagreements: int
    threshold: float = 0.0
    """0, the margin, or minus the tolerance."""

    @cached_property
    def share_interval(self) -> tuple[float, float]:
        """The least and the most that q can be."""
        differing = self.disagreements
        agreeing = self.items - differing
        low = betaincinv(differing, agreeing + 1, _TAIL_OF_SHARE) if differing else 0
        high = betaincinv(differing + 1, agreeing, 1 - _TAIL_OF_SHARE) if agreeing else 1
        return float(low), float(high)

    def compare(self, differences: Sequence[float]) -> Comparison:
        """Run the test on the differences that have been judged so far, each of which is 1, 0 or -1."""
        values = np.asarray(differences, np.float64)
        least_mean = lower_bound(values, _LOG_WEALTH_TO_REJECT)
        most_mean = -lower_bound(-values, _LOG_WEALTH_TO_REJECT)
        low = min(share * least_mean for share in self.share_interval)
        high = max(share * most_mean for share in self.share_interval)

        verdict: Verdict = "inconclusive"
        if low > self.threshold:
            verdict = "go"
        elif high < self.threshold:
            verdict = "no-go"
        lead = self.disagreements / self.items * float(values.mean()) if len(values) else 0.0
        p_value = min(1.0, 2 * (_TAIL_OF_SHARE + math.exp(-self._best_log_wealth(differences))))
        return Comparison(verdict, lead, (low, high), p_value, items_needed=None)

    def progress(self, differences: Sequence[float]) -> float:
        """Return how near a verdict is, from 0 to 1. It does not tell which verdict."""
        return min(1.0, self._best_log_wealth(differences) / _LOG_WEALTH_TO_REJECT)

    def _best_log_wealth(self, differences: Sequence[float]) -> float:
        """Return the logarithm of the greater wealth, of the bet on `go` and the bet on `no-go`. It is at least 0."""
        values = np.asarray(differences, np.float64)
        # The lead is at the threshold if m is one of these, or between them.
        means = [self.threshold / max(share, 1e-12) for share in self.share_interval]
        best = 0.0
        for scaled, mean in ((values, max(means)), (-values, -min(means))):
            if mean <= -1:  # No m is that low.
                return math.inf
            if mean < 1:
                best = max(best, log_wealth(scaled, mean))
        return best
