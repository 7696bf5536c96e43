"""The checks of a duel whose answers are scores. Each returns a fault with its remedy, or None."""

from collections import defaultdict
from statistics import fmean, linear_regression

import numpy as np

from tiltyard.arena.collapse import is_proven_worse
from tiltyard.arena.evidence import Evidence
from tiltyard.arena.pairing import average_clusters
from tiltyard.arena.task import NO_ANSWER_FOUND, OFF_SCALE
from tiltyard.core.console import counted
from tiltyard.report.scatter import Scatter

SCORE_HINDRANCES = {
    NO_ANSWER_FOUND: "Ask it for one number with --king-system.",
    OFF_SCALE: "Rescale its scores, or give it the references' scale with --king-system.",
}
"""The flags that hinder a king only where the answers are scores, each with its remedy."""

# Two scales differ if a step on one is this many steps on the other.
_RATIO_OF_SCALES = 1.8
# The extremes are these shares of the items, at each end of the scale.
_EXTREME_SHARES = (0.02, 0.05)
# A side's error on them, as a share of the median's: it finds them below the first, and misses them above the second.
_ERROR_THAT_FINDS = 0.5
_ERROR_THAT_MISSES = 0.9


def king_on_another_scale(evidence: Evidence) -> str | None:
    """A king that rates from 0 to 1 where the references run from 1 to 5 has a large error, however well it ranks.

    Such a king does worse than a constant. It is compared again, with its scores moved to the references' scale.
    """
    clusters = average_clusters(evidence.pairs)
    scatter = Scatter.of(outcome.details for outcome in evidence.king_outcomes.values())
    if not (evidence.task.true_scores and scatter and scatter.correlations()):
        return None
    _, constant_error = _best_constant(evidence)
    if -fmean(cluster.king for cluster in clusters) <= constant_error:
        return None

    slope, intercept = linear_regression(scatter.given, scatter.truths)
    if 1 / _RATIO_OF_SCALES < slope < _RATIO_OF_SCALES:  # It is only too generous or too harsh, which is an error.
        return None
    rescaled_error = float(np.abs(intercept + slope * np.array(scatter.given) - scatter.truths).mean())
    challenger_error = -fmean(cluster.challenger for cluster in clusters)
    if rescaled_error >= constant_error or rescaled_error - challenger_error > evidence.threshold:
        return None
    return (
        f"The king had no fair attempt: its scores run from {min(scatter.given):.4g} to {max(scatter.given):.4g}, and "
        f"the references from {min(scatter.truths):.4g} to {max(scatter.truths):.4g}. Moved to their scale, its error "
        f"would be {rescaled_error:.4g}. {SCORE_HINDRANCES[OFF_SCALE]}"
    )


def no_better_than_the_median(evidence: Evidence) -> str | None:
    """Compare the challenger with always giving the median score, which has the least error of any constant."""
    if not evidence.task.true_scores:
        return None
    median, constant_error = _best_constant(evidence)
    challenger_error = -fmean(cluster.challenger for cluster in average_clusters(evidence.pairs))
    if challenger_error < constant_error and not np.isclose(challenger_error, constant_error, atol=0):
        return None
    return (
        f"Always answering {median:g} would have an error of {constant_error:.4g}, and the challenger does no better. "
        "Train it on more rows."
    )


def collapsed_extremes(evidence: Evidence) -> str | None:
    """The lowest and highest scores are few, and often what a user looks for. The challenger must not miss them.

    Any fitted model leans towards the middle, so being worse than the king there is not enough to fail.
    """
    truths = evidence.task.true_scores
    if not truths:
        return None
    median, _ = _best_constant(evidence)
    pairs = sorted((pair for pair in evidence.pairs if pair.king is not None), key=lambda pair: truths[pair.item.id])
    sizes = [max(1, round(share * len(pairs))) for share in _EXTREME_SHARES]
    ends = [("lowest", pairs[:size]) for size in sizes] + [("highest", pairs[-size:]) for size in sizes]
    for name, end in ends:
        extremes = [pair for pair in end if truths[pair.item.id] != median]
        if not is_proven_worse(evidence, extremes):
            continue
        median_error = fmean(abs(truths[pair.item.id] - median) for pair in extremes)
        challenger_error = -fmean(fmean(pair.challengers) for pair in extremes)
        king_error = -fmean(pair.king for pair in extremes if pair.king is not None)
        if king_error < _ERROR_THAT_FINDS * median_error and challenger_error > _ERROR_THAT_MISSES * median_error:
            return (
                f"On the {counted(len(extremes), 'item')} with the {name} scores, the challenger's error is "
                f"{challenger_error:.4g} and the king's {king_error:.4g}. Train it on more such rows."
            )
    return None


def _best_constant(evidence: Evidence) -> tuple[float, float]:
    """Return the median of the true scores, and its mean error. Each cluster counts once, as it does in the test."""
    truths_by_cluster = defaultdict(list)
    for pair in evidence.pairs:
        if pair.king is not None:
            truths_by_cluster[pair.item.cluster].append(evidence.task.true_scores[pair.item.id])
    truths = np.concatenate(list(truths_by_cluster.values()))
    weights = np.array([1 / len(cluster) for cluster in truths_by_cluster.values() for _ in cluster])
    order = truths.argsort()
    middle = np.searchsorted(weights[order].cumsum(), weights.sum() / 2)
    median = float(truths[order][middle])
    return median, float(np.average(np.abs(truths - median), weights=weights))
