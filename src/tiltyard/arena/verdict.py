"""From both sides' outcomes to a verdict.

The verdict is `go` if the 95% interval of the challenger's lead lies above 0, and the lead is at least the margin. It
is `no-go` if the interval lies below the margin, and otherwise `inconclusive`. With a tolerance, the interval is
compared with minus the tolerance instead.

A false `go` is the worst mistake, so one rule runs through this file: whatever went wrong never helps the challenger.

1. An answer that was refused, or that the metric could not read, gets the worst score. Where the metric is an error,
   such an answer of the king's gets no score instead.
2. The sides' scores are paired by item. A challenger with no score gets the worst one, and an item for which the king
   has none is left out.
3. Items of one cluster are averaged, which leaves independent differences. For a metric of a whole set, such as
   macro-F1, their counts are added up instead.
4. A test from `arena/statistics` turns those into an interval and a verdict.
5. A `go` is withheld unless it passes the four checks in `checks.py`.

From step 2 on, scores are *signed*: they are negated where lower is better, so that higher is always better.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tiltyard.arena.checks import Check, run_checks
from tiltyard.arena.evidence import Evidence
from tiltyard.arena.pairing import Cluster, Pair, average_clusters, cluster_counts, column_means
from tiltyard.arena.remarks import closing_remarks
from tiltyard.arena.result import DuelResult, summarise
from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import FEWEST_ITEMS, Comparison, compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.statistics.slices import Slice, by_slice
from tiltyard.arena.statistics.tolerance import compare_within
from tiltyard.arena.statistics.whole_set import compare_sets, set_score
from tiltyard.arena.task import FAILED, NO_ANSWER_FOUND, REFUSED, SIDES, Item, Outcome, Side, Task
from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.report.classes import counts_in
from tiltyard.scoring.set_metrics import FALSE_POSITIVES, Counts, support

# Each side's outcomes, by the item's id.
Outcomes = dict[Side, dict[str, Outcome]]

# Floating-point arithmetic may put a score this far outside its bounds.
_ROUNDING = 1e-6
# The tests square the scores and add them up, which must not overflow.
_LARGEST_SCORE = 1e100


class NothingScored(TiltyardError):
    """Both sides have played, and no item has a score on both."""


@dataclass(frozen=True)
class Hypothesis:
    """What a `go` claims, and so which test decides."""

    margin: float = 0.0
    """The challenger is better, and its mean lead is at least this."""
    tolerance: float | None = None
    """If set, the claim is instead that the challenger is no worse by more than this."""
    stop_early: bool = False
    """Whether the result is looked at while the duel goes on, which the test must then allow for."""
    tries: int | None = None
    """How many challengers have met this king on these items, with this one, where a recipe has counted them."""


def check_tolerance(
    tolerance: float | None, metric: str, bounds: tuple[float, float] | None, span: float | None = None
) -> None:
    """Refuse a tolerance that any challenger would pass. It was most likely meant as a percentage."""
    if span and tolerance is not None and tolerance >= span:
        raise TiltyardError(
            f"A tolerance of {tolerance:g} would pass any challenger, since the scores differ by {span:g} at most. "
            f"Give it in the scores' own unit, as {metric} is."
        )
    if bounds and tolerance is not None and tolerance >= bounds[1] - bounds[0]:
        raise TiltyardError(
            f"A tolerance of {tolerance:g} would pass any challenger, since {metric} runs from {bounds[0]:g} "
            f"to {bounds[1]:g}. For {tolerance:g} points, write {tolerance:g}% or {tolerance / 100:g}."
        )


def decide(task: Task, items: Sequence[Item], outcomes: Outcomes, hypothesis: Hypothesis, out: Path) -> DuelResult:
    """Return the verdict on these items, with its evidence. Nothing is written: `out` is only named in the result."""
    _check_bounds(task, outcomes)
    worst = _worst_scores(task, outcomes, hypothesis)
    outcomes = with_worst_scores(task, outcomes, hypothesis)
    pairs = [_pair(task, item, outcomes, worst["challenger"]) for item in items]
    clusters = average_clusters(pairs)

    left_out = sum(pair.king is None for pair in pairs)
    left_out_warnings = []
    if left_out:
        left_out_warnings.append(f"{counted(left_out, 'item')} had no score for the king, and did not count.")
    if not clusters:
        warnings = [*_flag_warnings(task, items, _count_flags(task, items, outcomes)), *left_out_warnings]
        raise NothingScored(f"No item could be scored on both sides. {' '.join(warnings)}")

    span = _score_span(task, outcomes)
    king_seed_means = task.king_seeds(outcomes["king"][item.id] for item in items)
    comparison = _test(task, pairs, hypothesis, span, king_seed_means)

    def gives_go(other_pairs: Sequence[Pair]) -> bool:
        return _test(task, other_pairs, hypothesis, span, king_seed_means).verdict == "go"

    def is_within_tolerance(other_pairs: Sequence[Pair]) -> bool:
        if hypothesis.tolerance is None:
            return False
        return _test_means(task, average_clusters(other_pairs), hypothesis, span).verdict == "go"

    slices = _slices(task, pairs)
    evidence = Evidence(
        task=task,
        pairs=pairs,
        king_outcomes=outcomes["king"],
        slices=slices,
        threshold=hypothesis.margin if hypothesis.tolerance is None else -hypothesis.tolerance,
        favours_challenger=comparison.verdict == "go",
        p_value=comparison.p_value,
        tries=hypothesis.tries,
        gives_go=gives_go,
        is_within_tolerance=is_within_tolerance,
    )
    checks = run_checks(evidence)

    scores = _mean_scores(task, clusters)
    if task.set_metric:
        challenger_counts, king_counts = cluster_counts(pairs)
        scores = (set_score(task.set_metric, challenger_counts), set_score(task.set_metric, king_counts))
    result = checked_result(task, items, outcomes, hypothesis, out, comparison, checks, n=len(clusters), scores=scores)
    result.warnings += left_out_warnings
    result.slices = slices
    if len(task.sides) > len(SIDES):
        result.seeds = [_unsigned(task, mean) for mean in _seed_scores(task, pairs)]
    result.summary = summarise(result, task, closing_remarks(task, result, pairs, span))
    return result


def checked_result(
    task: Task,
    items: Sequence[Item],
    outcomes: Outcomes,
    hypothesis: Hypothesis,
    out: Path,
    comparison: Comparison,
    checks: list[Check],
    *,
    n: int,
    scores: tuple[float, float],
) -> DuelResult:
    """Return the result of a test, in which a `go` is withheld if a check failed. The caller adds the summary.

    Every duel's result is made here, a review's too. `scores` are the challenger's and the king's, on `n` clusters.
    """
    faults = [check.sentence for check in checks if not check.passed]
    withheld = " ".join(faults) if faults and comparison.verdict == "go" else None
    flag_counts = _count_flags(task, items, outcomes)
    return DuelResult(
        verdict="inconclusive" if withheld else comparison.verdict,
        n=n,
        challenger=scores[0],
        king=scores[1],
        difference=comparison.difference,
        interval=comparison.interval,
        p_value=comparison.p_value,
        margin=hypothesis.margin,
        metric=task.metric,
        items_needed=None if task.only_progress else comparison.items_needed,
        flags={side: dict(counts) for side, counts in flag_counts.items()},
        warnings=_flag_warnings(task, items, flag_counts),
        summary="",
        out=out,
        tolerance=hypothesis.tolerance,
        withheld=withheld,
        checks=checks,
    )


# Step 1: the worst score


def _check_bounds(task: Task, outcomes: Outcomes) -> None:
    """Refuse a score outside the metric's bounds, which both the worst score and the test rely on."""
    low, high = task.bounds or (-_LARGEST_SCORE, _LARGEST_SCORE)
    for signed_score in _signed_scores(task, outcomes):
        score = _unsigned(task, signed_score)
        if not low - _ROUNDING <= score <= high + _ROUNDING:
            raise TiltyardError(
                f"The metric {task.metric} gave {score:g}, outside its bounds of {low:g} to {high:g}. "
                "Correct the metric or its bounds."
            )


def with_worst_scores(task: Task, outcomes: Outcomes, hypothesis: Hypothesis) -> Outcomes:
    """Return the outcomes as they count: an answer that was refused or could not be read has the worst score."""
    worst = _worst_scores(task, outcomes, hypothesis)

    def as_counted(side: Side, outcome: Outcome) -> Outcome:
        # Where the metric is a sum, each term that gave None has its own flag. A term that gave None for the king too
        # does not apply to the row, so only the others count against the challenger.
        king_flags = outcomes["king"].get(outcome.id, outcome).flags
        lacks_term = any(flag.startswith(NO_ANSWER_FOUND) and flag not in king_flags for flag in outcome.flags)
        if task.span is not None and side == "king" and _has_no_answer(outcome):
            # The worst error is many times the usual one, so a few such items would decide the duel.
            return replace(outcome, score=None)
        if lacks_term or _has_no_answer(outcome):
            return replace(outcome, score=worst[_role(side)])
        return outcome

    return {
        side: {item_id: as_counted(side, outcome) for item_id, outcome in outcomes[side].items()} for side in task.sides
    }


def _worst_scores(task: Task, outcomes: Outcomes, hypothesis: Hypothesis) -> dict[Side, float]:
    """Return the score that the challenger and the king each get for no answer, in the metric's own direction."""
    if task.bounds:
        low, high = task.bounds
        return dict.fromkeys(SIDES, high if task.lower_is_better else low)
    if task.span is not None:
        return dict.fromkeys(SIDES, max([task.span, *map(abs, _signed_scores(task, outcomes))]))
    # With no known floor, the king gets 0 or the lowest score seen. Below 0, the challenger gets twice that, so that
    # giving no answer is worse than any answer that the king gave.
    seen = _signed_scores(task, outcomes)
    king = min([0.0, *seen])
    challenger = 2 * king
    if hypothesis.tolerance is not None and not any(seen):
        # With nothing but zeros, 0 may be the best score, and a tie would be enough for a `go`.
        challenger = -1.0
    return {"challenger": _sign(task) * challenger, "king": _sign(task) * king}


def _signed_scores(task: Task, outcomes: Outcomes) -> list[float]:
    """Return every score that either side earned with an answer."""
    answered = [outcome for side in task.sides for outcome in outcomes[side].values() if not _has_no_answer(outcome)]
    return [_sign(task) * outcome.score for outcome in answered if outcome.score is not None]


def _has_no_answer(outcome: Outcome) -> bool:
    return NO_ANSWER_FOUND in outcome.flags or REFUSED in outcome.flags


def _role(side: Side) -> Side:
    """Return "king", or "challenger" for any of the challenger's training seeds."""
    return "king" if side == "king" else "challenger"


def _sign(task: Task) -> int:
    return -1 if task.lower_is_better else 1


def _unsigned(task: Task, signed_score: float) -> float:
    """Return a signed score as the metric gives it. Adding 0.0 turns -0.0 into 0.0."""
    return _sign(task) * signed_score + 0.0


# Steps 2 and 3: pairs and clusters


def _pair(task: Task, item: Item, outcomes: Outcomes, worst_score: float) -> Pair:
    """Return both sides' scores on an item. A challenger that has none gets `worst_score`."""
    challengers = [outcomes[side][item.id] for side in task.sides if side != "king"]
    king = outcomes["king"][item.id]
    scores = [worst_score if outcome.score is None else outcome.score for outcome in challengers]
    king_counts = counts_in(king.details)
    return Pair(
        item,
        challengers=tuple(_sign(task) * score for score in scores),
        king=None if king.score is None else _sign(task) * king.score,
        king_hindered=king.score is None or any(flag in task.hindrances for flag in king.flags),
        challenger_unanswered=any(
            outcome.score is None or REFUSED in outcome.flags or FAILED in outcome.flags for outcome in challengers
        ),
        challenger_counts=tuple(_challenger_counts(outcome, king_counts) for outcome in challengers),
        king_counts=king_counts,
    )


def _challenger_counts(outcome: Outcome, king_counts: Counts) -> Counts:
    """Return an outcome's counts. With no answer it misses everything, and is not spared the king's false positives."""
    if outcome.score is None or _has_no_answer(outcome):
        return {label: [0, counts[FALSE_POSITIVES], support(counts)] for label, counts in king_counts.items()}
    return counts_in(outcome.details)


def _seed_scores(task: Task, pairs: Sequence[Pair]) -> tuple[float, ...]:
    """Return the challenger's signed score for each training seed."""
    if task.set_metric:
        by_seed = zip(*(pair.challenger_counts for pair in pairs if pair.king is not None), strict=True)
        return tuple(set_score(task.set_metric, counts) for counts in by_seed)
    return column_means([cluster.challengers for cluster in average_clusters(pairs)])


def _mean_scores(task: Task, clusters: Sequence[Cluster]) -> tuple[float, float]:
    """Return the challenger's and the king's mean score, as the metric gives them."""
    challenger = fmean(cluster.challenger for cluster in clusters)
    king = fmean(cluster.king for cluster in clusters)
    return _unsigned(task, challenger), _unsigned(task, king)


# Step 4: the test


def _test(
    task: Task, pairs: Sequence[Pair], hypothesis: Hypothesis, span: float, king_seed_means: Sequence[float]
) -> Comparison:
    """Run the test that suits the metric. With several training seeds, widen its interval to cover them too."""
    if task.set_metric:
        comparison = compare_sets(task.set_metric, *cluster_counts(pairs), hypothesis.margin, hypothesis.tolerance)
    else:
        comparison = _test_means(task, average_clusters(pairs), hypothesis, span)
    seed_scores = _seed_scores(task, pairs)
    return across_seeds(
        comparison, seed_scores, hypothesis.margin, hypothesis.tolerance, king_seed_means, paired=task.same_trainings
    )


def _test_means(task: Task, clusters: Sequence[Cluster], hypothesis: Hypothesis, span: float) -> Comparison:
    """Run the test of the mean difference that suits the hypothesis."""
    differences = [cluster.difference for cluster in clusters]
    can_decide = len(differences) >= FEWEST_ITEMS or hypothesis.tolerance is not None
    if task.span:  # An answer off the scale shows that an item can lose by more.
        span = max(span, -min(differences))
    if (task.bounds or task.span) and span and can_decide and not hypothesis.stop_early:
        return compare_bounded(differences, span, hypothesis.margin, hypothesis.tolerance)
    if hypothesis.tolerance is not None:
        # The challenger's worst score may lie outside the range of the scores seen.
        largest_difference = max(span, *map(abs, differences))
        return compare_within(differences, hypothesis.tolerance, largest_difference)
    if hypothesis.stop_early:
        return compare_so_far(differences, hypothesis.margin)
    return compare(differences, hypothesis.margin)


def _score_span(task: Task, outcomes: Outcomes) -> float:
    """Return the most by which an item's two scores can differ: known from the bounds, or else assumed."""
    if task.span is not None:
        return task.span
    scores = task.bounds or [*_signed_scores(task, outcomes), *task.assumed_range]
    return max(task.least_span, max(scores, default=0) - min(scores, default=0))


# What the result says besides its verdict


def _count_flags(task: Task, items: Sequence[Item], outcomes: Outcomes) -> dict[Side, Counter[str]]:
    """Return how often each flag occurs for the king, and for all of the challenger's training seeds together."""
    counts = {side: Counter[str]() for side in SIDES}
    for side in task.sides:
        for item in items:
            counts[_role(side)].update(outcomes[side][item.id].flags)
    return counts


def _flag_warnings(task: Task, items: Sequence[Item], flag_counts: dict[Side, Counter[str]]) -> list[str]:
    challenger = flag_counts["challenger"]
    king = flag_counts["king"]
    challenger_outcomes = len(items) * (len(task.sides) - 1)
    return [
        f"{flag}: {challenger[flag]} of the challenger's {challenger_outcomes} outcomes, "
        f"and {king[flag]} of the king's."
        for flag in sorted({*challenger, *king})
    ]


def _slices(task: Task, pairs: Sequence[Pair]) -> list[Slice]:
    """Return the result within each slice that has a scored item. It is of the items' own scores, for any metric."""
    if not task.slices:
        return []
    pairs_by_slice = defaultdict(list)
    for pair in pairs:
        pairs_by_slice[task.slices[pair.item.id]].append(pair)
    scores = {}
    for value, slice_pairs in pairs_by_slice.items():
        clusters = average_clusters(slice_pairs)
        if clusters:
            challenger, king = _mean_scores(task, clusters)
            scores[value] = (challenger, king, [cluster.difference for cluster in clusters])
    return by_slice(scores)
