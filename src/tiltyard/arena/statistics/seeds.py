"""Widen a duel's interval, so that it covers the luck of training as well as the luck of the items.

The other tests say how the lead would vary with other items. But another seed trains a better or a worse model, and no
number of items shows that. With several seeds, the variance of their mean scores estimates it.

The user ships one training, and a king is one training too. So the seeds' part is a *prediction* interval: the range in
which one more seed's lead would fall, and not the narrower range of the seeds' mean. It uses Student's t distribution,
since a few seeds give only a rough variance. The items' and the seeds' half-widths then add in squares, as independent
errors do, and as in Banerjee's interval.

The two sides may be the same trainings, run in two ways. A lucky training is then lucky on both sides, and the luck
that is left is in how each training's own lead varies.
"""

import math
from collections.abc import Sequence
from statistics import variance

from scipy.optimize import brentq
from scipy.special import ndtri, stdtrit  # The quantile functions of the normal and of Student's t distribution.

from tiltyard.arena.statistics.paired import TAIL, Comparison, Verdict, gap_to_decide, rounded_up

# The p-value is searched for between these probabilities of one tail.
_SMALLEST_TAIL = 1e-12
_LARGEST_TAIL = 0.5


def across_seeds(
    over_items: Comparison,
    seed_means: Sequence[float],
    margin: float,
    tolerance: float | None,
    king_seed_means: Sequence[float] = (),
    paired: bool = False,
) -> Comparison:
    """Return a comparison with its interval widened. Its verdict stands, or becomes `inconclusive`.

    `over_items` tested each item's mean over the seeds. `seed_means` has each seed's mean over the items, and
    `king_seed_means` the same for a king that was trained several times too. With one seed, nothing changes.
    `paired` says that the king's trainings are the challenger's, in the same order.
    """
    lead = over_items.difference
    low, high = over_items.interval
    seed_count = len(seed_means)
    if low is None or high is None or seed_count < 2:
        return over_items

    if paired:
        # The variance of one more training's lead over itself, plus that of the estimated mean lead.
        leads = [own - kings for own, kings in zip(seed_means, king_seed_means, strict=True)]
        seed_deviation = math.sqrt(variance(leads) * (1 + 1 / seed_count))
    else:
        # The variance of one more seed, plus that of the estimated mean, plus that of the king's mean.
        king_variance = variance(king_seed_means) / len(king_seed_means) if len(king_seed_means) > 1 else 0
        seed_deviation = math.sqrt(variance(seed_means) * (1 + 1 / seed_count) + king_variance)

    def half_width(items_half_width: float, tail: float = TAIL) -> float:
        """Return the combined half-width that leaves the probability `tail` beyond it. The items' is that at 95%."""
        of_items = items_half_width * ndtri(tail) / ndtri(TAIL)
        of_seeds = seed_deviation * stdtrit(seed_count - 1, tail)
        return math.hypot(of_items, of_seeds)

    wide_low = lead - half_width(lead - low)
    wide_high = lead + half_width(high - lead)
    # A `go` claims that the lead is above this threshold.
    threshold = -(tolerance or 0)
    if over_items.verdict == "go":
        still_holds = wide_low > threshold
    else:
        still_holds = wide_high < (margin if tolerance is None else threshold)
    verdict: Verdict = over_items.verdict if still_holds else "inconclusive"

    # The p-value is twice the tail at which the interval would just touch the threshold.
    def overshoot(tail: float) -> float:
        items_half_width = lead - low if lead > threshold else high - lead
        return half_width(items_half_width, tail) - abs(lead - threshold)

    if overshoot(_SMALLEST_TAIL) > 0 > overshoot(_LARGEST_TAIL):
        p_value = 2 * brentq(overshoot, _SMALLEST_TAIL, _LARGEST_TAIL)
    else:
        p_value = 1.0 if lead == threshold else 0.0

    # More items shrink only their own part of the interval, which must fit in what the seeds' part leaves of the gap.
    gap = gap_to_decide(lead, margin) if tolerance is None else abs(lead - threshold)
    squared_gap_left = gap**2 - half_width(items_half_width=0) ** 2
    items_needed = None
    if over_items.items_needed and squared_gap_left > 0:
        items_needed = rounded_up(round(over_items.items_needed * gap**2 / squared_gap_left))
    return Comparison(verdict, lead, (wide_low, wide_high), max(over_items.p_value, p_value), items_needed)
