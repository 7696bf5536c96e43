"""The four checks that every verdict passes through. A `go` is withheld unless all of them pass.

The statistical test says only that the scores favour the challenger. These ask whether the scores mean that it is safe
to switch. Each check is a list of functions that return a fault with its remedy, or None.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from scipy.special import bdtr  # The distribution function of the binomial.

from tiltyard.arena.pairing import Cluster, Pair, average_clusters
from tiltyard.arena.statistics.paired import FEWEST_ITEMS
from tiltyard.arena.statistics.slices import Slice, worse_by_holm
from tiltyard.arena.task import NO_ANSWER_FOUND, Outcome, Task
from tiltyard.core.console import counted
from tiltyard.data.read_report import listed

# A label has collapsed if the challenger gets none of its items right, and the king gets this many.
_RIGHT_TO_MISS_A_LABEL = 2
# Among many labels, errors at random would do that to some. This is the most that they may, in one duel.
_CHANCE_OF_A_MISSED_LABEL = 0.05


@dataclass
class Check:
    """One of the four checks, as a result shows it."""

    name: str
    passed: bool
    sentence: str
    """What was found. For a check that failed, it ends with what to do next."""


@dataclass(frozen=True)
class Evidence:
    """What the checks read."""

    task: Task
    pairs: Sequence[Pair]
    king_outcomes: Mapping[str, Outcome]
    """By the item's id."""
    slices: Sequence[Slice]
    threshold: float
    """What a `go` claims that the lead is above: 0, the margin, or minus the tolerance."""
    has_tolerance: bool
    favours_challenger: bool
    """Whether the test alone gives `go`."""
    gives_go: Callable[[Sequence[Pair]], bool]
    """Runs the duel's own test on other pairs."""

    def go_is_lost_on(self, pairs: Sequence[Pair]) -> bool:
        """Return whether the scores give a `go` that these pairs do not."""
        return self.favours_challenger and not self.gives_go(pairs)


def run_checks(evidence: Evidence) -> list[Check]:
    """Return the four checks, each with the first fault that it found."""
    checks = []
    for name, when_passed, finders in _CHECKS:
        fault = next(filter(None, (find(evidence) for find in finders)), None)
        checks.append(Check(name, passed=fault is None, sentence=fault or when_passed))
    return checks


# 1. The items are new and whole


def _trained_items(evidence: Evidence) -> str | None:
    """A `go` must hold on the items that the challenger was not trained on."""
    seen = evidence.task.trained_items("challenger")
    unseen = [pair for pair in evidence.pairs if pair.item.id not in seen]
    if len(unseen) == len(evidence.pairs):
        return None
    if not unseen and seen <= evidence.task.trained_items("king"):
        return None  # Both were trained on all of them, so the duel asks what the challenger has forgotten.
    if unseen and not evidence.go_is_lost_on(unseen):
        return None
    return (
        f"The challenger was trained on {len(evidence.pairs) - len(unseen):,} of "
        f"{counted(len(evidence.pairs), 'item')}, and shows no such lead without them. "
        "Duel on rows that it has not seen."
    )


def _repeated_items(evidence: Evidence) -> str | None:
    """The test counts a repeated prompt once, but a user meets it as often as the rows do."""
    leads = [fmean(pair.challengers) - pair.king for pair in evidence.pairs if pair.king is not None]
    sizes = Counter(pair.item.cluster for pair in evidence.pairs)
    if not evidence.favours_challenger or len(set(sizes.values())) == 1 or fmean(leads) > evidence.threshold:
        return None
    return (
        f"Repeats of a prompt count as one item, but row by row the lead is {fmean(leads):+.3g}. "
        f"The commonest prompt has {counted(max(sizes.values()), 'row')}. "
        "Read the challenger's answers to such prompts."
    )


# 2. The king had a fair attempt


def _unfair_duel(evidence: Evidence) -> str | None:
    reason = evidence.task.unfair()
    return reason and f"The king had no fair attempt: {reason}"


def _hindered_king(evidence: Evidence) -> str | None:
    """The king needs a fair attempt at half of the items, and gets the benefit of the doubt on the others."""
    pairs = evidence.pairs
    fair_scores = [pair.king for pair in pairs if not pair.king_hindered and pair.king is not None]
    hindered = len(pairs) - len(fair_scores)
    if not hindered:
        return None
    if len(fair_scores) >= hindered:
        usual_score = fmean(fair_scores)
        if not evidence.go_is_lost_on([_credit_king(pair, usual_score) for pair in pairs]):
            return None

    hindrances = evidence.task.hindrances
    flags = Counter(flag for pair in pairs for flag in evidence.king_outcomes[pair.item.id].flags)
    cause = max(hindrances, key=lambda flag: flags[flag], default="")
    remedy = hindrances[cause] if flags[cause] else "See the warnings for why."
    return (
        f"The king had no fair attempt: it was hindered on {hindered:,} of {counted(len(pairs), 'item')} "
        f"({cause if flags[cause] else 'no score'}). {remedy}"
    )


def _credit_king(pair: Pair, usual_score: float) -> Pair:
    """Return the pair with a hindered king's score raised to its usual one, and to no less than the challenger's."""
    neither_answered = pair.king is None and pair.challenger_unanswered
    if not pair.king_hindered or neither_answered:
        return pair
    scores = [usual_score, *pair.challengers]
    return replace(pair, king=max(scores if pair.king is None else [pair.king, *scores]))


def _unreadable_king(evidence: Evidence) -> str | None:
    """A king that the user runs today does answer, so if the metric finds no answers, it is reading them wrongly."""
    if not evidence.task.king_is_in_use:
        return None
    outcomes = [evidence.king_outcomes[pair.item.id] for pair in evidence.pairs if pair.king is not None]
    unreadable = [outcome for outcome in outcomes if _is_unreadable(outcome)]
    if 2 * len(unreadable) <= len(outcomes):
        return None
    return (
        f"The king had no fair attempt: the metric could not read {len(unreadable):,} of its "
        f"{counted(len(outcomes), 'answer')}. Give it the form of the references with --king-system, --labels or "
        "--schema, or choose a --metric that reads its own."
    )


def _is_unreadable(outcome: Outcome) -> bool:
    gave_no_label = "label" in outcome.details and outcome.details["label"] is None
    return gave_no_label or NO_ANSWER_FOUND in outcome.flags


# 3. The metric measures the job


def _gamed_metric(evidence: Evidence) -> str | None:
    return evidence.task.gamed_metric()


# 4. Nothing that matters collapsed


def _pairs_by_label(evidence: Evidence) -> dict[str, list[Pair]]:
    """Return the pairs of each true label. It is empty unless the references are labels."""
    by_label = defaultdict(list)
    for pair in evidence.pairs:
        truth = evidence.task.labels.get(pair.item.id)
        if truth is not None and pair.king is not None:
            by_label[truth].append(pair)
    return by_label


def _collapsed_labels(evidence: Evidence) -> str | None:
    """Accuracy hides a rare label, so each label's own items are tested too."""
    by_label = _pairs_by_label(evidence)
    if len(by_label) < 2:
        return None
    clusters_by_label = {label: average_clusters(pairs) for label, pairs in by_label.items()}
    p_values = {}
    for label, clusters in clusters_by_label.items():
        wins = sum(cluster.difference > 0 for cluster in clusters)
        losses = sum(cluster.difference < 0 for cluster in clusters)
        if wins + losses >= FEWEST_ITEMS:  # Fewer can prove nothing, and would only weaken the others' tests.
            p_values[label] = float(bdtr(wins, wins + losses, 0.5)) if losses > wins else 1.0  # The sign test.
    missed = _labels_never_found(clusters_by_label)
    worse = {label for label in worse_by_holm(p_values) if not _is_within_tolerance(evidence, by_label[label])}
    if not (collapsed := sorted(worse | missed)):
        return None
    clusters = clusters_by_label[collapsed[0]]
    challenger = sum(cluster.challenger for cluster in clusters)
    king = sum(cluster.king for cluster in clusters)
    return (
        f"The challenger is worse on {counted(len(collapsed), 'label')}: {listed(collapsed)}. Of "
        f"{counted(len(clusters), 'item')} labelled {collapsed[0]!r} it finds {challenger:.0f}, "
        f"and the king {king:.0f}. Train it on more such rows."
    )


def _labels_never_found(by_label: Mapping[str, Sequence[Cluster]]) -> set[str]:
    """Return the labels that the king finds and the challenger never does, where its usual errors do not explain it."""
    total_count = sum(map(len, by_label.values()))
    total_score = sum(cluster.challenger for clusters in by_label.values() for cluster in clusters)
    missed = set()
    for label, clusters in by_label.items():
        losses = sum(cluster.difference < 0 for cluster in clusters)
        if losses < _RIGHT_TO_MISS_A_LABEL or any(cluster.challenger for cluster in clusters):
            continue
        error_rate_elsewhere = 1 - total_score / (total_count - len(clusters))
        chance = error_rate_elsewhere ** len(clusters)
        if chance * len(by_label) <= _CHANCE_OF_A_MISSED_LABEL:
            missed.add(label)
    return missed


def _no_better_than_a_constant(evidence: Evidence) -> str | None:
    by_label = {label: average_clusters(pairs) for label, pairs in _pairs_by_label(evidence).items()}
    if len(by_label) < 2:
        return None
    commonest = max(by_label, key=lambda label: len(by_label[label]))
    scores = [cluster.challenger for clusters in by_label.values() for cluster in clusters]
    share = len(by_label[commonest]) / len(scores)
    if fmean(scores) > share:
        return None
    return (
        f"Always answering {commonest!r} would get {share:.1%} right, and the challenger does no better. "
        "Train it on more rows of the other labels."
    )


def _collapsed_slices(evidence: Evidence) -> str | None:
    collapsed = []
    for data_slice in evidence.slices:
        if data_slice.worse:
            pairs = [pair for pair in evidence.pairs if evidence.task.slices[pair.item.id] == data_slice.value]
            if not _is_within_tolerance(evidence, pairs):
                collapsed.append(data_slice.value)
    if not collapsed:
        return None
    return (
        f"The challenger is worse on {counted(len(collapsed), 'slice')}: {listed(collapsed)}. "
        "Train it on more such rows, or keep the king for them."
    )


def _is_within_tolerance(evidence: Evidence, pairs: Sequence[Pair]) -> bool:
    """Return whether the loss on these pairs is proven to be one that the user allows."""
    return evidence.has_tolerance and evidence.gives_go(pairs)


# Each is (its name, its sentence if it passes, the functions that look for a fault).
_CHECKS: list[tuple[str, str, list[Callable[[Evidence], str | None]]]] = [
    (
        "items",
        "No lead rests on rows that the challenger is known to have trained on, or on counting repeats once.",
        [_trained_items, _repeated_items],
    ),
    ("king", "The king had a fair attempt.", [_unfair_duel, _hindered_king, _unreadable_king]),
    ("metric", "The metric is no reward model that the challenger was trained against.", [_gamed_metric]),
    (
        "collapse",
        "No label or slice that the duel knows of has collapsed.",
        [_collapsed_labels, _no_better_than_a_constant, _collapsed_slices],
    ),
]
