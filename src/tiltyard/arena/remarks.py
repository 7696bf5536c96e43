"""The sentences that end a duel's summary. For an open duel they say what is proven, and what would decide it."""

import math
from collections.abc import Sequence

from tiltyard.arena.pairing import Pair, add_counts, average_clusters, cluster_counts
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.paired import MIN_GROWTH, gap_to_decide, rounded_up
from tiltyard.arena.statistics.whole_set import compare_sets
from tiltyard.arena.task import Task
from tiltyard.core.console import counted
from tiltyard.report.wording import limit_words
from tiltyard.scoring.set_metrics import support

# An open duel names the loss that it rules out, if that is at most this share of the scores' range.
_LARGEST_USEFUL_TOLERANCE = 0.1
# A 95% interval is about this many standard errors wide.
_STANDARD_ERRORS_IN_AN_INTERVAL = 4
# A label with fewer items than this is named as the reason for a wide interval.
_FEW_ITEMS_OF_A_LABEL = 100


def closing_remarks(task: Task, result: DuelResult, pairs: Sequence[Pair], span: float) -> list[str]:
    """Return the sentences. `span` is the most by which an item's two scores can differ."""
    sentences: list[str | None] = []
    unanswered = sum(pair.challenger_unanswered for pair in pairs if pair.king is not None)
    if unanswered:
        sentences.append(f"The challenger could not answer {counted(unanswered, 'item')}, which counted against it.")
    if result.tolerance is not None and not task.bounds and result.interval[0] is not None:
        sentences.append(f"The interval assumes that no item can lose by more than {span:.4g}.")
    if result.verdict == "inconclusive" and all(check.passed for check in result.checks):
        sentences += [_least_tolerance(task, result, pairs, span), _rarest_label(task, pairs)]
    if result.items_needed:
        sentences.append(_items_needed(result, result.items_needed))
    elif not any(cluster.difference for cluster in average_clusters(pairs)):
        sentences.append("The two scored the same on every item.")
    # A metric that cannot decide is named whatever the scores are. The claim names the faults that withheld a `go`.
    if result.withheld and task.only_progress:
        sentences.append(result.withheld)
    elif not result.withheld:
        sentences += [check.sentence for check in result.checks if check.name == "metric" and not check.passed]
    return [*filter(None, sentences), *task.remarks]


def _least_tolerance(task: Task, result: DuelResult, pairs: Sequence[Pair], span: float) -> str | None:
    """Return a sentence with the smallest tolerance that the duel would pass, if that is small."""
    low = result.interval[0]
    if task.set_metric and result.tolerance is None and low is not None:
        # A tolerance has a test of its own. With several seeds, the duel's interval may be the wider one.
        proven, _ = compare_sets(task.set_metric, *cluster_counts(pairs), tolerance=0).interval
        low = min(low, proven or 0)
    if not (task.bounds or task.span) or low is None or not 0 < -low <= _LARGEST_USEFUL_TOLERANCE * span:
        return None
    # It is rounded up to about a thousandth of the span.
    step = 10.0 ** (math.floor(math.log10(span)) - 3)
    return f"The challenger is no worse by more than {limit_words(task.metric, math.ceil(-low / step) * step)}."


def _rarest_label(task: Task, pairs: Sequence[Pair]) -> str | None:
    """Return a sentence that names the label whose few items keep a metric of the whole set open, if there is one."""
    metric = task.set_metric
    if metric is None or metric.kind == "micro-f1":
        return None
    totals = add_counts((1, pair.king_counts) for pair in pairs if pair.king is not None)
    supports = {label: round(support(counts)) for label, counts in totals.items() if support(counts)}
    label = metric.label or min(supports, key=supports.__getitem__, default="")
    if label not in supports or supports[label] >= _FEW_ITEMS_OF_A_LABEL:
        return None
    return f"The label {label!r} has only {counted(supports[label], 'item')}, and more of those would help most."


def _items_needed(result: DuelResult, estimate: int) -> str:
    """Return a sentence with the range of items that would decide it, for true leads within a standard error.

    They must be fresh. Adding items to a duel until it is decided gives luck more than one chance.
    """
    low, high = result.interval
    if low is None or high is None:
        return f"About {estimate:,} fresh items would decide it."
    if result.tolerance is None:
        gap = gap_to_decide(result.difference, result.margin)
    else:
        gap = abs(result.difference + result.tolerance)
    error = (high - low) / _STANDARD_ERRORS_IN_AN_INTERVAL
    fewest = MIN_GROWTH * result.n
    if gap > 0:
        fewest = max(fewest, estimate * (gap / (gap + error)) ** 2)
    if gap <= error:
        return f"It would take at least {rounded_up(fewest):,} fresh items to decide it, and perhaps far more."
    most = estimate * (gap / (gap - error)) ** 2
    return f"About {rounded_up(fewest):,} to {rounded_up(most):,} fresh items would decide it."
