"""Widen a duel's interval, so that it covers the luck of training as well as the luck of the items.

The user ships one training, and a king is one training too. So the seeds' part is the range in which another seed's
lead would fall, and not the narrower range of their mean. The two parts add in squares, as in Banerjee's interval.
"""

import math
from collections.abc import Sequence
from statistics import variance

from scipy.optimize import brentq
from scipy.special import ndtri, stdtrit

from tiltyard.arena.statistics.paired import TAIL, Comparison, Verdict, gap_to_decide, rounded_up


def across_seeds(
    items: Comparison, means: Sequence[float], margin: float, tolerance: float | None, kings: Sequence[float] = ()
) -> Comparison:
    """`items` tests the seeds' mean scores. `means` has each seed's own, and `kings` those of a king that has seeds."""
    mean, (low, high) = items.difference, items.interval
    if low is None or high is None or len(means) < 2:
        return items
    of_kings = variance(kings) / len(kings) if len(kings) > 1 else 0
    spread, line = math.sqrt(variance(means) * (1 + 1 / len(means)) + of_kings), -(tolerance or 0)

    def reach(of_items: float, tail: float) -> float:
        return math.hypot(of_items * ndtri(tail) / ndtri(TAIL), spread * stdtrit(len(means) - 1, tail))

    def excess(tail: float) -> float:
        return reach(mean - low if mean > line else high - mean, tail) - abs(mean - line)

    p_value = 2 * brentq(excess, 1e-12, 0.5) if excess(1e-12) > 0 > excess(0.5) else float(mean == line)
    ends = mean - reach(mean - low, TAIL), mean + reach(high - mean, TAIL)
    stands = ends[0] > line if items.verdict == "go" else ends[1] < (margin if tolerance is None else line)
    verdict: Verdict = items.verdict if stands else "inconclusive"
    # More items shrink only their own part of the interval, which must fit in what the seeds leave of the gap.
    gap = gap_to_decide(mean, margin) if tolerance is None else abs(mean - line)
    room = gap**2 - reach(0, TAIL) ** 2
    needed = rounded_up(round(items.items_needed * gap**2 / room)) if items.items_needed and room > 0 else None
    return Comparison(verdict, mean, ends, max(items.p_value, p_value), needed)
