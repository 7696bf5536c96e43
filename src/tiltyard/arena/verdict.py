"""From both sides' outcomes to a verdict.

A false `go` is the worst mistake, so one rule runs through this file: whatever went wrong never helps the challenger.

1. An answer that was refused, or that the metric could not read, gets the worst score.
2. The sides' scores are paired by item. A challenger with no score gets the worst one, and an item for which the king
   has none is left out.
3. Items of one cluster are averaged, which leaves independent differences.
4. A test from `arena/statistics` turns those into an interval and a verdict.
5. A `go` is withheld if it rests on items at which the king had no fair attempt.

From step 2 on, scores are *signed*: they are negated where lower is better, so that higher is always better.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tiltyard.arena.result import DuelResult, summarise
from tiltyard.arena.statistics.paired import Comparison, compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.statistics.slices import Slice, by_slice
from tiltyard.arena.statistics.tolerance import compare_within
from tiltyard.arena.task import FAILED, NO_ANSWER_FOUND, REFUSED, SIDES, Item, Outcome, Side, Task
from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest

# Each side's outcomes, by the item's id.
Outcomes = dict[Side, dict[str, Outcome]]

# Scores this close are a tie. Another batch rounds another way, which must not look like a difference between models.
_RELATIVE_ROUNDING = 1e-5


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


@dataclass(frozen=True)
class _Pair:
    """Both sides' signed scores on one item."""

    item: Item
    challengers: tuple[float, ...]
    """One for each training seed."""
    king: float | None
    king_hindered: bool
    challenger_unanswered: bool


@dataclass(frozen=True)
class _Cluster:
    """Both sides' mean signed scores on the items of one cluster. To the tests, this is one observation."""

    challengers: tuple[float, ...]
    """One for each training seed."""
    king: float

    @property
    def challenger(self) -> float:
        return fmean(self.challengers)

    @property
    def difference(self) -> float:
        challenger = self.challenger
        return 0.0 if math.isclose(challenger, self.king, rel_tol=_RELATIVE_ROUNDING) else challenger - self.king


def decide(task: Task, items: Sequence[Item], outcomes: Outcomes, hypothesis: Hypothesis, out: Path) -> DuelResult:
    """Return the verdict on these items, with its evidence. Nothing is written: `out` is only named in the result."""
    worst = _worst_scores(task, outcomes, hypothesis)
    outcomes = with_worst_scores(task, outcomes, hypothesis)
    pairs = [_pair(task, item, outcomes, worst["challenger"]) for item in items]
    clusters = _average_clusters(pairs)

    flag_counts = _count_flags(task, items, outcomes)
    warnings = _warnings(task, pairs, flag_counts)
    if not clusters:
        raise NothingScored(f"No item could be scored on both sides. {' '.join(warnings)}")

    span = _score_span(task, outcomes)
    comparison = _test(clusters, hypothesis, span, task.king_seeds(outcomes["king"].values()))
    withheld = None
    if comparison.verdict == "go":
        withheld = task.unfair() or _why_hindrance_withholds(task, pairs, flag_counts["king"], hypothesis, span)

    challenger_score, king_score = _mean_scores(task, clusters)
    has_several_seeds = len(task.sides) > len(SIDES)
    result = DuelResult(
        verdict="inconclusive" if withheld else comparison.verdict,
        n=len(clusters),
        challenger=challenger_score,
        king=king_score,
        difference=comparison.difference,
        interval=comparison.interval,
        p_value=comparison.p_value,
        margin=hypothesis.margin,
        metric=task.metric,
        items_needed=comparison.items_needed,
        flags={side: dict(counts) for side, counts in flag_counts.items()},
        warnings=warnings,
        summary="",
        out=out,
        tolerance=hypothesis.tolerance,
        withheld=withheld,
        seeds=[_unsigned(task, mean) for mean in _seed_means(clusters)] if has_several_seeds else [],
        slices=_slices(task, pairs),
    )
    result.summary = summarise(result, task.lower_is_better, _remarks(task, result, pairs, clusters, span))
    return result


# Step 1: the worst score


def with_worst_scores(task: Task, outcomes: Outcomes, hypothesis: Hypothesis) -> Outcomes:
    """Return the outcomes as they count: an answer that was refused or could not be read has the worst score."""
    worst = _worst_scores(task, outcomes, hypothesis)

    def as_counted(side: Side, outcome: Outcome) -> Outcome:
        # Where the metric is a sum, each term that gave None has its own flag. A term that gave None for the king too
        # does not apply to the row, so only the others count against the challenger.
        king_flags = outcomes["king"].get(outcome.id, outcome).flags
        lacks_term = any(flag.startswith(NO_ANSWER_FOUND) and flag not in king_flags for flag in outcome.flags)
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


def _pair(task: Task, item: Item, outcomes: Outcomes, worst_score: float) -> _Pair:
    """Return both sides' scores on an item. A challenger that has none gets `worst_score`."""
    challengers = [outcomes[side][item.id] for side in task.sides if side != "king"]
    king = outcomes["king"][item.id]
    scores = [worst_score if outcome.score is None else outcome.score for outcome in challengers]
    return _Pair(
        item,
        challengers=tuple(_sign(task) * score for score in scores),
        king=None if king.score is None else _sign(task) * king.score,
        king_hindered=king.score is None or any(flag in task.hindrances for flag in king.flags),
        challenger_unanswered=any(
            outcome.score is None or REFUSED in outcome.flags or FAILED in outcome.flags for outcome in challengers
        ),
    )


def _average_clusters(pairs: Sequence[_Pair]) -> list[_Cluster]:
    """Return each cluster's means, over the items that the king has a score for.

    They come in the order in which `duel.py` plays them, which the test for stopping early relies on.
    """
    challenger_scores = defaultdict(list)
    king_scores = defaultdict(list)
    for pair in pairs:
        if pair.king is not None:
            challenger_scores[pair.item.cluster].append(pair.challengers)
            king_scores[pair.item.cluster].append(pair.king)
    return [
        _Cluster(challengers=_column_means(challenger_scores[key]), king=fmean(king_scores[key]))
        for key in sorted(king_scores, key=digest)
    ]


def _column_means(rows: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    return tuple(fmean(column) for column in zip(*rows, strict=True))


def _seed_means(clusters: Sequence[_Cluster]) -> tuple[float, ...]:
    """Return the challenger's mean signed score for each training seed."""
    return _column_means([cluster.challengers for cluster in clusters])


def _mean_scores(task: Task, clusters: Sequence[_Cluster]) -> tuple[float, float]:
    """Return the challenger's and the king's mean score, as the metric gives them."""
    challenger = fmean(cluster.challenger for cluster in clusters)
    king = fmean(cluster.king for cluster in clusters)
    return _unsigned(task, challenger), _unsigned(task, king)


# Step 4: the test


def _test(
    clusters: Sequence[_Cluster], hypothesis: Hypothesis, span: float, king_seed_means: Sequence[float] = ()
) -> Comparison:
    """Run the test that suits the hypothesis. With several training seeds, widen its interval to cover them too."""
    differences = [cluster.difference for cluster in clusters]
    if hypothesis.tolerance is not None:
        # The challenger's worst score may lie outside the range of the scores seen.
        largest_difference = max(span, *map(abs, differences))
        comparison = compare_within(differences, hypothesis.tolerance, largest_difference)
    elif hypothesis.stop_early:
        comparison = compare_so_far(differences, hypothesis.margin)
    else:
        comparison = compare(differences, hypothesis.margin)
    return across_seeds(comparison, _seed_means(clusters), hypothesis.margin, hypothesis.tolerance, king_seed_means)


def _score_span(task: Task, outcomes: Outcomes) -> float:
    """Return the most by which an item's two scores can differ: known from the bounds, or else assumed."""
    scores = task.bounds or [*_signed_scores(task, outcomes), *task.assumed_range]
    return max(scores) - min(scores) if scores else 0.0


# Step 5: fairness to the king


def _why_hindrance_withholds(
    task: Task, pairs: Sequence[_Pair], king_flags: Counter[str], hypothesis: Hypothesis, span: float
) -> str | None:
    """Return why the items on which the king was hindered rule out a `go`, or None if the `go` stands.

    It stands if the king had a fair attempt at half of the items or more, and the challenger still wins once the king
    is given the benefit of the doubt on the others.
    """
    fair_scores = [pair.king for pair in pairs if not pair.king_hindered and pair.king is not None]
    hindered = len(pairs) - len(fair_scores)
    if not hindered:
        return None
    if len(fair_scores) >= hindered:
        usual_score = fmean(fair_scores)
        credited = [_credit_king(pair, usual_score) for pair in pairs]
        if _test(_average_clusters(credited), hypothesis, span).verdict == "go":
            return None

    cause = max(task.hindrances, key=lambda flag: king_flags[flag], default="")
    if king_flags[cause]:
        remedy = task.hindrances[cause]
    else:
        cause = "no score"
        remedy = "See the warnings for why."
    return f"it was hindered on {hindered:,} of {counted(len(pairs), 'item')} ({cause}). {remedy}"


def _credit_king(pair: _Pair, usual_score: float) -> _Pair:
    """Return the pair with a hindered king's score raised to its usual one, and to no less than the challenger's."""
    if not pair.king_hindered or pair.king is None:
        return pair
    return replace(pair, king=max(pair.king, *pair.challengers, usual_score))


# What the result says besides its verdict


def _count_flags(task: Task, items: Sequence[Item], outcomes: Outcomes) -> dict[Side, Counter[str]]:
    """Return how often each flag occurs for the king, and for all of the challenger's training seeds together."""
    counts = {side: Counter[str]() for side in SIDES}
    for side in task.sides:
        for item in items:
            counts[_role(side)].update(outcomes[side][item.id].flags)
    return counts


def _warnings(task: Task, pairs: Sequence[_Pair], flag_counts: dict[Side, Counter[str]]) -> list[str]:
    challenger = flag_counts["challenger"]
    king = flag_counts["king"]
    challenger_outcomes = len(pairs) * (len(task.sides) - 1)
    warnings = [
        f"{flag}: {challenger[flag]} of the challenger's {challenger_outcomes} outcomes, "
        f"and {king[flag]} of the king's."
        for flag in sorted({*challenger, *king})
    ]
    left_out = sum(pair.king is None for pair in pairs)
    if left_out:
        warnings.append(f"{counted(left_out, 'item')} had no score for the king, and did not count.")
    return warnings


def _slices(task: Task, pairs: Sequence[_Pair]) -> list[Slice]:
    """Return the result within each slice that has a scored item."""
    if not task.slices:
        return []
    pairs_by_slice = defaultdict(list)
    for pair in pairs:
        pairs_by_slice[task.slices[pair.item.id]].append(pair)
    scores = {}
    for value, slice_pairs in pairs_by_slice.items():
        clusters = _average_clusters(slice_pairs)
        if clusters:
            challenger, king = _mean_scores(task, clusters)
            scores[value] = (challenger, king, [cluster.difference for cluster in clusters])
    return by_slice(scores)


def _remarks(
    task: Task, result: DuelResult, pairs: Sequence[_Pair], clusters: Sequence[_Cluster], span: float
) -> list[str]:
    """Return the sentences that end the summary."""
    sentences = []
    unanswered = sum(pair.challenger_unanswered for pair in pairs if pair.king is not None)
    if unanswered:
        sentences.append(f"The challenger could not answer {counted(unanswered, 'item')}, which counted against it.")
    if result.tolerance is not None and not task.bounds and result.interval[0] is not None:
        sentences.append(f"The interval assumes that no item can lose by more than {span:.4g}.")
    if result.items_needed:
        sentences.append(f"About {result.items_needed:,} items would decide it.")
    elif not any(cluster.difference for cluster in clusters):
        sentences.append("The two scored the same on every item.")
    return [*sentences, *task.remarks]
