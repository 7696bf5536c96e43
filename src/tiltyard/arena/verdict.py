"""From both sides' outcomes to a verdict. What kept a side from a fair attempt never helps the challenger."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

from tiltyard.arena.result import DuelResult, summarise
from tiltyard.arena.statistics.paired import Comparison, compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.statistics.slices import Slice, by_slice
from tiltyard.arena.statistics.tolerance import compare_within
from tiltyard.arena.task import FAILED, REFUSED, SIDES, UNREAD, Item, Outcome, Side, Task
from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest

Outcomes = dict[Side, dict[str, Outcome]]
Means = list[tuple[float, ...]]


class NothingScored(TiltyardError):
    """Both sides have played, and no item has a score on both."""


@dataclass(frozen=True)
class Hypothesis:
    """Is the challenger better by `margin` or, given a `tolerance`, no worse by more than that?"""

    margin: float = 0.0
    tolerance: float | None = None
    stop_early: bool = False


@dataclass(frozen=True)
class _Pair:
    """An item's scores, turned so that higher is better. The challenger has one for each time that it was trained."""

    item: Item
    ours: tuple[float, ...]
    theirs: float | None
    hindered: bool


def fill_in_worst(task: Task, outcomes: Outcomes, question: Hypothesis) -> Outcomes:
    """The outcomes as they count: an answer that could not be read, or that never came, has the worst score."""
    worst = _worst(task, outcomes, question)

    def as_counted(side: Side, one: Outcome) -> Outcome:
        # A term of a sum that gives None for both sides does not apply to the row.
        shared = outcomes["king"].get(one.id, one).flags
        alone = any(flag.startswith(UNREAD) and flag not in shared for flag in one.flags)
        return replace(one, score=worst["king" if side == "king" else "challenger"]) if alone or _is_blank(one) else one

    return {side: {name: as_counted(side, one) for name, one in outcomes[side].items()} for side in task.sides}


def decide(task: Task, items: Sequence[Item], outcomes: Outcomes, question: Hypothesis, out: Path) -> DuelResult:
    sign, worst = _sign(task), _worst(task, outcomes, question)
    outcomes, pairs, unanswered = fill_in_worst(task, outcomes, question), [], 0
    for item in items:
        ours, theirs = [outcomes[side][item.id] for side in task.sides if side != "king"], outcomes["king"][item.id]
        hindered = theirs.score is None or any(flag in task.hindrances for flag in theirs.flags)
        silent = any(one.score is None or {REFUSED, FAILED} & {*one.flags} for one in ours)
        unanswered += theirs.score is not None and silent
        scores = tuple(sign * (worst["challenger"] if one.score is None else one.score) for one in ours)
        pairs.append(_Pair(item, scores, None if theirs.score is None else sign * theirs.score, hindered))

    flags = {side: Counter[str]() for side in SIDES}
    for side in task.sides:  # Every training's outcomes are in the challenger's score, and so in its counts.
        flags[side.partition("-")[0]].update(flag for item in items for flag in outcomes[side][item.id].flags)
    warnings = [
        f"{flag}: {flags['challenger'][flag]} of the challenger's {len(items) * (len(task.sides) - 1)} outcomes, "
        f"and {flags['king'][flag]} of the king's."
        for flag in sorted({*flags["challenger"], *flags["king"]})
    ]
    if left_out := sum(pair.theirs is None for pair in pairs):
        warnings.append(f"{counted(left_out, 'item')} had no score for the king, and did not count.")
    if not (means := _means(pairs)):
        raise NothingScored(f"No item could be scored on both sides. {' '.join(warnings)}")
    span = _span(task, outcomes)
    found, withheld = _test(means, question, span, task.king_seeds(outcomes["king"].values())), None
    if found.verdict == "go" and (withheld := _unfairness(task, pairs, flags["king"], question, span)):
        found = replace(found, verdict="inconclusive")
    challenger, king = _scores(means, sign)
    result = DuelResult(
        **asdict(found),
        n=len(means),
        challenger=challenger,
        king=king,
        margin=question.margin,
        metric=task.metric,
        flags={side: dict(counts) for side, counts in flags.items()},
        warnings=warnings,
        summary="",
        out=out,
        tolerance=question.tolerance,
        withheld=withheld,
        seeds=[sign * score + 0.0 for score in _by_seed(means)] * (len(task.sides) > len(SIDES)),
        slices=_slices(task, pairs),
    )
    remarks = _remarks(result, task, any(_differences(means)), unanswered, span)
    result.summary = summarise(result, task.lower_is_better, remarks)
    return result


def _is_blank(outcome: Outcome) -> bool:
    return UNREAD in outcome.flags or REFUSED in outcome.flags


def _sign(task: Task) -> int:
    return -1 if task.lower_is_better else 1


def _seen(task: Task, outcomes: Outcomes) -> list[float]:
    scored = (one for side in task.sides for one in outcomes[side].values() if not _is_blank(one))
    return [_sign(task) * one.score for one in scored if one.score is not None]


def _worst(task: Task, outcomes: Outcomes, question: Hypothesis) -> dict[Side, float]:
    """Where a metric has no known floor and goes below 0, the challenger's must lie below whatever the king scored."""
    if task.bounds:
        return dict.fromkeys(SIDES, task.bounds[task.lower_is_better])
    seen = _seen(task, outcomes)
    lowest = min([0.0, *seen])
    # With nothing but zeros, 0 may be the best score, and a tie is enough for a tolerance.
    ours = -1.0 if question.tolerance is not None and not any(seen) else 2 * lowest
    return {"challenger": _sign(task) * ours, "king": _sign(task) * lowest}


def _span(task: Task, outcomes: Outcomes) -> float:
    """The most by which one item's two scores can differ: known, or else assumed from the scores seen."""
    scores = task.bounds or [*_seen(task, outcomes), *task.assumed_range] or [0.0]
    return max(scores) - min(scores)


def _means(pairs: list[_Pair]) -> Means:
    """For each cluster that the king has scores in, in the order of play: each of the challenger's, then the king's."""
    clusters = defaultdict(list)
    for pair in pairs:
        if pair.theirs is not None:
            clusters[pair.item.cluster].append((*pair.ours, pair.theirs))
    return [tuple(map(fmean, zip(*clusters[name], strict=True))) for name in sorted(clusters, key=digest)]


def _scores(means: Means, sign: int) -> tuple[float, float]:
    """The challenger's and the king's, as the metric gives them."""
    return sign * fmean(fmean(one[:-1]) for one in means) + 0.0, sign * fmean(one[-1] for one in means) + 0.0


def _by_seed(means: Means) -> list[float]:
    return [fmean(scores) for scores in zip(*means, strict=True)][:-1]


def _differences(means: Means) -> list[float]:
    # Another batch rounds another way, and that must not look like a difference between models.
    sides = ((fmean(one[:-1]), one[-1]) for one in means)
    return [0.0 if math.isclose(ours, theirs, rel_tol=1e-5) else ours - theirs for ours, theirs in sides]


def _test(means: Means, question: Hypothesis, span: float, kings: Sequence[float] = ()) -> Comparison:
    differences = _differences(means)
    if question.tolerance is not None:
        found = compare_within(differences, question.tolerance, max(span, *map(abs, differences)))
    else:
        found = (compare_so_far if question.stop_early else compare)(differences, question.margin)
    return across_seeds(found, _by_seed(means), question.margin, question.tolerance, kings)


def _unfairness(task: Task, pairs: list[_Pair], flags: Counter[str], question: Hypothesis, span: float) -> str | None:
    """A lead must survive giving the king, where it was hindered, its own usual score and no less than the other's."""
    if whole := task.unfair():
        return whole
    fair = [pair.theirs for pair in pairs if not pair.hindered and pair.theirs is not None]
    if len(fair) == len(pairs):
        return None
    if 2 * len(fair) >= len(pairs):
        usual = fmean(fair)
        credited = [
            replace(pair, theirs=max(pair.theirs, *pair.ours, usual))
            if pair.hindered and pair.theirs is not None
            else pair
            for pair in pairs
        ]
        if _test(_means(credited), question, span).verdict == "go":
            return None
    cause = max(task.hindrances, key=lambda flag: flags[flag], default="")
    cause, remedy = (cause, task.hindrances[cause]) if flags[cause] else ("no score", "See the warnings for why.")
    return f"it was hindered on {len(pairs) - len(fair):,} of {counted(len(pairs), 'item')} ({cause}). {remedy}"


def _slices(task: Task, pairs: list[_Pair]) -> list[Slice]:
    grouped, sign = defaultdict(list), _sign(task)
    for pair in pairs if task.slices else ():
        grouped[task.slices[pair.item.id]].append(pair)
    scored = {value: means for value, own in grouped.items() if len(means := _means(own))}
    return by_slice({value: (*_scores(means, sign), _differences(means)) for value, means in scored.items()})


def _remarks(result: DuelResult, task: Task, differ: bool, unanswered: int, span: float) -> list[str]:
    sentences = []
    if unanswered:
        sentences.append(f"The challenger could not answer {counted(unanswered, 'item')}, which counted against it.")
    if result.tolerance is not None and not task.bounds and result.interval[0] is not None:
        sentences.append(f"The interval assumes that no item can lose by more than {span:.4g}.")
    if result.items_needed:
        sentences.append(f"About {result.items_needed:,} items would decide it.")
    elif not differ:
        sentences.append("The two scored the same on every item.")
    return [*sentences, *task.remarks]
