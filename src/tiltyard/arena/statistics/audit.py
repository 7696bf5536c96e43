"""Watch a served student for the moment at which it begins to lose more than it may.

A share of the student's answers, the *audit rate*, is sent to the teacher too. While the guarantee holds, a request is
an audited disagreement with a probability of at most the limit times that rate. This is Page's CUSUM test of that claim
against one of k times as many: each disagreement adds log k to a sum, each request takes (k - 1) * limit * rate from
it, and the sum never falls below 0. A sum that passes its bound raises the alarm.

The rate may depend on all that came before. So it is low while nothing is amiss, and 1 while there is reason for doubt.
"""

import math
from collections import deque

# One sum looks for a slight excess, and the other for a gross one. Only the second raises the rate.
_SLIGHT = 1.5
_GROSS = 4.0
# The bounds give each sum about this chance of a false alarm in this many requests.
_FALSE_ALARM_CHANCE = 0.025
_HORIZON = 100_000
_FEWEST_EXPECTED_DISAGREEMENTS = 10

# Traffic has changed if the student's share of the latest requests is below its share of those before by both
# this many standard errors and this part of the earlier share.
_LATEST_REQUESTS = 200
_EARLIER_REQUESTS = 1000
_FEWEST_EARLIER_REQUESTS = 200
_STANDARD_ERRORS = 5
_PART_OF_THE_SHARE = 0.25
_REQUESTS_IN_DOUBT = 200


class DisagreementTest:
    """The test that at most `limit` of all requests get an answer from the student that the teacher would not give."""

    def __init__(self, limit: float, usual_rate: float) -> None:
        self.limit = limit
        self.usual_rate = usual_rate
        # Each disagreement begins a climb that reaches a bound h with a probability of at most k exp(-h).
        climbs = max(_HORIZON * limit * usual_rate, _FEWEST_EXPECTED_DISAGREEMENTS)
        self._bounds = {excess: math.log(excess * climbs / _FALSE_ALARM_CHANCE) for excess in (_SLIGHT, _GROSS)}
        self._sums = dict.fromkeys(self._bounds, 0.0)
        self._doubted_requests = 0

    @property
    def rate(self) -> float:
        """The probability with which to audit the student's next answer."""
        return 1.0 if self._doubted_requests or self._sums[_GROSS] > 0 else self.usual_rate

    def doubt(self) -> None:
        """Audit every answer for a while."""
        self._doubted_requests = _REQUESTS_IN_DOUBT

    def add(self, rate: float, disagreed: bool) -> bool:
        """Count a request that came while the audit rate was `rate`, and return whether it raises the alarm.

        The test begins again after an alarm.
        """
        self._doubted_requests = max(0, self._doubted_requests - 1)
        for excess, total in self._sums.items():
            step = disagreed * math.log(excess) - (excess - 1) * self.limit * rate
            self._sums[excess] = max(0.0, total + step)
        if all(self._sums[excess] < bound for excess, bound in self._bounds.items()):
            return False
        self._sums = dict.fromkeys(self._bounds, 0.0)
        self.doubt()
        return True


class ShareWatch:
    """Notices when the student suddenly answers far fewer requests, as it does when new kinds of them come."""

    def __init__(self) -> None:
        self._latest = deque[bool]()
        self._earlier = deque[bool](maxlen=_EARLIER_REQUESTS)

    def add(self, answered: bool) -> tuple[float, float] | None:
        """Count a request. If the share has dropped, return what it was and what it is, and begin again."""
        self._latest.append(answered)
        if len(self._latest) > _LATEST_REQUESTS:
            self._earlier.append(self._latest.popleft())
        if answered or len(self._earlier) < _FEWEST_EARLIER_REQUESTS:
            return None
        before = sum(self._earlier) / len(self._earlier)
        now = sum(self._latest) / _LATEST_REQUESTS
        pooled = (before * len(self._earlier) + now * _LATEST_REQUESTS) / (len(self._earlier) + _LATEST_REQUESTS)
        error = math.sqrt(pooled * (1 - pooled) * (1 / len(self._earlier) + 1 / _LATEST_REQUESTS))
        if before - now <= max(_STANDARD_ERRORS * error, _PART_OF_THE_SHARE * before):
            return None
        self._latest.clear()
        self._earlier.clear()
        return before, now
