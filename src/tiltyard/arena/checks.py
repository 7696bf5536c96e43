"""The four checks that every verdict passes through. A `go` is withheld unless all of them pass.

The statistical test says only that the scores favour the challenger. These ask whether the scores mean that it is safe
to switch. Each check is a list of functions that return a fault with its remedy, or None. Those of the fourth check are
in `collapse.py`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from tiltyard.arena.collapse import collapsed_exceptions, collapsed_labels, collapsed_slices, no_better_than_a_constant
from tiltyard.arena.conventions import king_with_other_numbers, king_with_other_offsets, marks_a_gap
from tiltyard.arena.evidence import Evidence
from tiltyard.arena.pairing import Pair, add_counts
from tiltyard.arena.score_checks import collapsed_extremes, king_on_another_scale, no_better_than_the_median
from tiltyard.arena.statistics.paired import TAIL
from tiltyard.arena.task import NO_ANSWER_FOUND, Outcome
from tiltyard.core.console import counted
from tiltyard.scoring.metrics import contains
from tiltyard.scoring.set_metrics import Counts, support

# The tests' random draws can show no smaller probability than about this.
_SMALLEST_TAIL = 1e-4
# An unreadable answer is the king's own word for a reference if it comes this often, and with this share for that one.
_REPEATS_OF_OWN_WORDING = 3
_SHARE_OF_OWN_WORDING = 0.8


@dataclass
class Check:
    """One of the four checks, as a result shows it."""

    name: str
    passed: bool
    sentence: str
    """What was found. For a check that failed, it ends with what to do next."""


def run_checks(evidence: Evidence) -> list[Check]:
    """Return the four checks, each with the first fault that it found."""
    checks = []
    for name, when_passed, finders in _CHECKS:
        fault = next(filter(None, (find(evidence) for find in finders)), None)
        checks.append(Check(name, passed=fault is None, sentence=fault or when_passed))
    return checks


# 1. The items are new and whole


def _trained_items(evidence: Evidence) -> str | None:
    """A duel leaves out the items that the challenger was trained on, unless there are no others."""
    seen = evidence.task.trained_items("challenger")
    if not any(pair.item.id in seen for pair in evidence.pairs):
        return None
    if seen <= evidence.task.trained_items("king"):
        return None  # Both were trained on all of them, so the duel asks what the challenger has forgotten.
    return (
        f"The challenger was trained on all {counted(len(evidence.pairs), 'item')}. Duel on rows that it has not seen."
    )


def _unfit_items(evidence: Evidence) -> str | None:
    return evidence.task.unfit_items()


def _repeated_tries(evidence: Evidence) -> str | None:
    """Each try is another chance of a lucky `go`. The k-th gets 1 / (k (k + 1)) of that chance, which sums to 1."""
    if evidence.tries is None or not evidence.favours_challenger:
        return None
    allowed = max(TAIL / (evidence.tries * (evidence.tries + 1)), _SMALLEST_TAIL)
    if evidence.p_value / 2 <= allowed:
        return None
    return (
        f"This is try {evidence.tries} on these items, so a `go` needs a lead that luck gives once in "
        f"{math.floor(1 / allowed):,} duels. Luck gives this one once in {2 / evidence.p_value:,.0f}. "
        "Duel on more items, or on fresh ones."
    )


def _repeated_items(evidence: Evidence) -> str | None:
    """The test counts a repeated prompt once, but a user meets it as often as the rows do."""
    leads = [fmean(pair.challengers) - pair.king for pair in evidence.pairs if pair.king is not None]
    sizes = Counter(pair.item.cluster for pair in evidence.pairs)
    if evidence.task.set_metric:  # It counts every row already.
        return None
    if not evidence.favours_challenger or len(set(sizes.values())) == 1 or fmean(leads) > evidence.threshold:
        return None
    return (
        f"Repeats of a prompt or a group count as one item, but row by row the lead is {fmean(leads):+.3g}. "
        f"The largest item has {counted(max(sizes.values()), 'row')}. "
        "Read the challenger's answers to those rows."
    )


# 2. The king had a fair attempt


def _unfair_duel(evidence: Evidence) -> str | None:
    reason = evidence.task.unfair()
    return reason and f"The king had no fair attempt: {reason}"


def _hindered_king(evidence: Evidence) -> str | None:
    """The king needs a fair attempt at half of the items, and gets the benefit of the doubt on the others."""
    pairs = evidence.pairs
    hindered = {pair.item.id for pair in pairs if pair.king_hindered}
    if not hindered or (2 * len(hindered) <= len(pairs) and not _go_is_lost_by_crediting(evidence, hindered)):
        return None

    hindrances = evidence.task.hindrances
    flags = Counter(flag for pair in pairs for flag in evidence.king_outcomes[pair.item.id].flags)
    cause = max(hindrances, key=lambda flag: flags[flag], default="")
    remedy = hindrances[cause] if flags[cause] else "See the warnings for why."
    return (
        f"The king had no fair attempt: it was hindered on {len(hindered):,} of {counted(len(pairs), 'item')} "
        f"({cause if flags[cause] else 'no score'}). {remedy}"
    )


def _go_is_lost_by_crediting(evidence: Evidence, item_ids: set[str]) -> bool:
    """Return whether a `go` is gone once the king has the benefit of the doubt on these items."""
    fair_scores = [pair.king for pair in evidence.pairs if pair.item.id not in item_ids and pair.king is not None]
    if not fair_scores:
        return evidence.favours_challenger
    usual_score = fmean(fair_scores)
    credited = [_credit_king(pair, usual_score) if pair.item.id in item_ids else pair for pair in evidence.pairs]
    return evidence.go_is_lost_on(credited)


def _credit_king(pair: Pair, usual_score: float) -> Pair:
    """Return the pair with the king's score raised to its usual one, and to no less than the challenger's."""
    if pair.king is None and pair.challenger_unanswered:
        return pair
    score = max(usual_score, *pair.challengers)
    if pair.king is not None and pair.king >= score:
        return pair
    # Its counts are the challenger's, mixed with those of a right answer until they have that score.
    counts = pair.mean_challenger_counts
    shortfall = 1 - fmean(pair.challengers)
    if counts and shortfall > 0:
        right: Counts = {label: [support(three), 0, 0] for label, three in counts.items()}
        share_of_own = (1 - score) / shortfall
        counts = add_counts([(share_of_own, counts), (1 - share_of_own, right)])
    return replace(pair, king=score, king_counts=counts)


def _king_with_gaps(evidence: Evidence) -> str | None:
    """A log may hold N/A or an error for no answer. That is an empty cell, unless some reference is one too."""
    outputs = {pair.item.id: evidence.king_outcomes[pair.item.id].output for pair in evidence.pairs}
    gaps = [item_id for item_id, output in outputs.items() if marks_a_gap(output)]
    if not (gaps and evidence.task.king_is_in_use) or any(marks_a_gap(item.reference) for item in evidence.task.items):
        return None
    hindered = {pair.item.id for pair in evidence.pairs if pair.king_hindered}
    if not _go_is_lost_by_crediting(evidence, hindered.union(gaps)):
        return None
    return (
        f"The king had no fair attempt: it has {outputs[gaps[0]].strip()!r} in place of an answer on {len(gaps):,} of "
        f"{counted(len(outputs), 'item')}. Fill in its answers, or leave those rows out."
    )


def _unreadable_king(evidence: Evidence) -> str | None:
    """A king that the user runs today does answer, so if the metric finds no answers, it is reading them wrongly."""
    if not evidence.task.king_is_in_use:
        return None
    answered = [pair for pair in evidence.pairs if pair.king is not None]
    unreadable = [pair for pair in answered if _is_unreadable(evidence.king_outcomes[pair.item.id])]
    if 2 * len(unreadable) <= len(answered):
        perhaps_right = _in_its_own_words(evidence, unreadable)
        hindered = {pair.item.id for pair in evidence.pairs if pair.king_hindered}
        if not perhaps_right or not _go_is_lost_by_crediting(evidence, perhaps_right | hindered):
            return None
        unreadable.sort(key=lambda pair: pair.item.id not in perhaps_right)
    example = evidence.king_outcomes[unreadable[0].item.id].output[:60]
    return (
        f"The king had no fair attempt: the metric could not read {len(unreadable):,} of its "
        f"{counted(len(answered), 'answer')}, such as {example!r}. Give it the form of the references with "
        "--king-system, --labels or --schema, or choose a --metric that reads its own."
    )


def _king_with_other_types(evidence: Evidence) -> str | None:
    """A king that marks a true span as GPE, where the references say LOC, may be right in words of its own."""
    all_details = {pair.item.id: evidence.king_outcomes[pair.item.id].details for pair in evidence.pairs}
    true_types = {label for details in all_details.values() for _, _, label in details.get("true_spans", ())}
    items_by_type = defaultdict(set)
    for item_id, details in all_details.items():
        true_places = {(start, end) for start, end, _ in details.get("true_spans", ())}
        for start, end, label, _ in details.get("spans") or ():
            if label not in true_types and (start, end) in true_places:
                items_by_type[label].add(item_id)
    other_types = sorted(label for label, items in items_by_type.items() if len(items) >= _REPEATS_OF_OWN_WORDING)
    items = {item_id for label in other_types for item_id in items_by_type[label]}
    if not (items and evidence.task.king_is_in_use and _go_is_lost_by_crediting(evidence, items)):
        return None
    return (
        f"The king had no fair attempt: on {counted(len(items), 'item')} it marks a true span with a type that no "
        f"reference has, such as {other_types[0][:60]!r}. Have it use the references' names for the types."
    )


def _in_its_own_words(evidence: Evidence, unreadable: list[Pair]) -> set[str]:
    """Return the items whose unreadable answer may be right: it holds the reference, or keeps coming with the same one.

    So "seven" for 7 is among them, and "I cannot tell", which comes with any reference, is not.
    """
    pairs_by_answer = defaultdict(list)
    for pair in unreadable:
        pairs_by_answer[evidence.king_outcomes[pair.item.id].output.strip().casefold()].append(pair)
    item_ids = set()
    for answer, pairs in pairs_by_answer.items():
        references = Counter(pair.item.reference for pair in pairs)
        least = max(_REPEATS_OF_OWN_WORDING, _SHARE_OF_OWN_WORDING * len(pairs))
        for pair in pairs:
            reference = pair.item.reference
            if references[reference] >= least or contains(answer.replace("_", " "), reference.replace("_", " ")):
                item_ids.add(pair.item.id)
    return item_ids


def _wordy_king(evidence: Evidence) -> str | None:
    """Unless the user asked for exact answers, a king is not beaten for putting the right one in a sentence."""
    if not evidence.task.metric_is_default or evidence.task.metric != "exact":
        return None
    outputs = {pair.item: evidence.king_outcomes[pair.item.id].output for pair in evidence.pairs if pair.king == 0}
    wordy = [item for item, output in outputs.items() if contains(output, item.reference)]
    if not wordy or not _go_is_lost_by_crediting(evidence, {item.id for item in wordy}):
        return None
    return (
        f"The king had no fair attempt: {len(wordy):,} of its answers hold the reference in another form, such as "
        f"{outputs[wordy[0]][:60]!r}. Pass --metric contains to count those or, if the form matters, --metric exact."
    )


def _is_unreadable(outcome: Outcome) -> bool:
    gave_no_label = "label" in outcome.details and outcome.details["label"] is None
    return gave_no_label or NO_ANSWER_FOUND in outcome.flags


# 3. The metric measures the job


def _gamed_metric(evidence: Evidence) -> str | None:
    return evidence.task.gamed_metric()


def _progress_metric(evidence: Evidence) -> str | None:
    return evidence.task.only_progress


def _metric_that_passes_anything(evidence: Evidence) -> str | None:
    """A king that scores no more than the tolerance is matched by any challenger, so the metric misses what it does."""
    task = evidence.task
    if not (task.metric_is_default and task.bounds == (0, 1) and not task.lower_is_better):
        return None
    king = fmean(pair.king for pair in evidence.pairs if pair.king is not None)
    challenger = fmean(fmean(pair.challengers) for pair in evidence.pairs)
    if max(king, challenger) > max(0, -evidence.threshold):
        return None
    return (
        f"By {task.metric}, hardly any answer of either side is right, so it cannot tell them apart. "
        "Name a --metric that suits these answers, or run `tiltyard judge`."
    )


# Each is (its name, its sentence if it passes, the functions that look for a fault).
_CHECKS: list[tuple[str, str, list[Callable[[Evidence], str | None]]]] = [
    (
        "items",
        "No lead rests on rows that the challenger is known to have trained on, or on counting repeats once.",
        [_trained_items, _unfit_items, _repeated_items, _repeated_tries],
    ),
    (
        "king",
        "The king had a fair attempt.",
        [
            _unfair_duel,
            _hindered_king,
            _king_with_gaps,
            _unreadable_king,
            _king_with_other_types,
            _wordy_king,
            king_with_other_numbers,
            king_with_other_offsets,
            king_on_another_scale,
        ],
    ),
    (
        "metric",
        "The metric suits the answers or was named, and is no reward model that the challenger was trained against.",
        [_progress_metric, _gamed_metric, _metric_that_passes_anything],
    ),
    (
        "collapse",
        "No label or slice that the duel knows of has collapsed.",
        [
            collapsed_labels,
            no_better_than_a_constant,
            no_better_than_the_median,
            collapsed_exceptions,
            collapsed_extremes,
            collapsed_slices,
        ],
    ),
]
