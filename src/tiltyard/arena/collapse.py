"""The fourth check: nothing that matters collapsed. A good score overall can hide a rare label or a slice that is lost.

Each check returns a fault with its remedy, or None.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from scipy.special import bdtr  # The distribution function of the binomial.

from tiltyard.arena.evidence import Evidence
from tiltyard.arena.pairing import Cluster, Pair, add_counts, average_clusters
from tiltyard.arena.statistics.paired import FEWEST_ITEMS, TAIL
from tiltyard.arena.statistics.slices import worse_by_holm
from tiltyard.arena.statistics.whole_set import set_score
from tiltyard.core.console import counted
from tiltyard.data.read_report import listed
from tiltyard.scoring.set_metrics import TRUE_POSITIVES, SetMetric, count_matches, support

# A label has collapsed if the challenger gets none of its items right, and the king gets this many.
_RIGHT_TO_MISS_A_LABEL = 2
# Among many labels, errors at random would do that to some. This is the most that they may, in one duel.
_CHANCE_OF_A_MISSED_LABEL = 0.05
# The most of a label's recall that the challenger may trade for precision.
_LARGEST_TRADE = 0.05


def collapsed_labels(evidence: Evidence) -> str | None:
    """Test each label's own items: the challenger must not be proven worse on them, nor miss them all."""
    by_label = _pairs_by_label(evidence)
    if len(by_label) < 2:
        return None
    clusters_by_label = {label: average_clusters(pairs) for label, pairs in by_label.items()}
    p_values = {}
    for label, clusters in clusters_by_label.items():
        differing = sum(cluster.difference != 0 for cluster in clusters)
        if differing >= FEWEST_ITEMS:  # Fewer can prove nothing, and would only weaken the others' tests.
            p_values[label] = _p_value_of_a_loss(clusters)
    worse = {
        label
        for label in worse_by_holm(p_values)
        if not _trades_for_precision(evidence, label, clusters_by_label[label])
        and not evidence.is_within_tolerance(by_label[label])
    }
    if not (collapsed := sorted(worse | _labels_never_found(clusters_by_label))):
        return None
    clusters = clusters_by_label[collapsed[0]]
    challenger = sum(cluster.challenger for cluster in clusters)
    king = sum(cluster.king for cluster in clusters)
    return (
        f"The challenger is worse on {counted(len(collapsed), 'label')}: {listed(collapsed)}. Of "
        f"{counted(len(clusters), 'item')} labelled {collapsed[0]!r} it finds {challenger:.0f}, "
        f"and the king {king:.0f}. Train it on more such rows."
    )


def _p_value_of_a_loss(clusters: Sequence[Cluster]) -> float:
    """Return the sign test's one-sided p-value that the challenger is worse, or 1 if it does not lose more often."""
    wins = sum(cluster.difference > 0 for cluster in clusters)
    losses = sum(cluster.difference < 0 for cluster in clusters)
    return float(bdtr(wins, wins + losses, 0.5)) if losses > wins else 1.0


def _pairs_by_label(evidence: Evidence) -> dict[str, list[Pair]]:
    """Return the pairs of each true label. It is empty unless the references are labels, tags or spans.

    An item with tags or spans belongs to each of its labels, and its scores there are that label's recall.
    """
    by_label = defaultdict(list)
    for pair in evidence.pairs:
        if pair.king is None:
            continue
        if evidence.task.labels:
            by_label[evidence.task.labels[pair.item.id]].append(pair)
            continue
        for label, king_counts in pair.king_counts.items():
            if true := support(king_counts):
                recalls = tuple(counts[label][TRUE_POSITIVES] / true for counts in pair.challenger_counts)
                by_label[label].append(replace(pair, challengers=recalls, king=king_counts[TRUE_POSITIVES] / true))
    return by_label


def _trades_for_precision(evidence: Evidence, label: str, clusters: Sequence[Cluster]) -> bool:
    """Return whether the challenger finds a label only a little less often than the king, and has no lower F1 on it.

    A model that finds more of a rare label must give the common one less often. That is no collapse of the common one.
    """
    pairs = [pair for pair in evidence.pairs if pair.king is not None and pair.king_counts]
    if not pairs or fmean(cluster.difference for cluster in clusters) < -_LARGEST_TRADE:
        return False
    f1 = SetMetric("f1", label)
    challenger = set_score(f1, [pair.mean_challenger_counts for pair in pairs])
    return challenger >= set_score(f1, [pair.king_counts for pair in pairs])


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


def no_better_than_a_constant(evidence: Evidence) -> str | None:
    """Compare the challenger with always giving the commonest label.

    That is by accuracy where accuracy decides. Otherwise it is by macro-F1, since a model that finds a rare label may
    well be less accurate than one that never looks for it.
    """
    if not evidence.task.labels:
        return None
    by_label = {label: average_clusters(pairs) for label, pairs in _pairs_by_label(evidence).items()}
    if len(by_label) < 2:
        return None
    commonest = max(by_label, key=lambda label: len(by_label[label]))

    metric = evidence.task.set_metric
    if metric is None or metric.kind == "micro-f1":
        scores = [cluster.challenger for clusters in by_label.values() for cluster in clusters]
        challenger = fmean(scores)
        constant = len(by_label[commonest]) / len(scores)
        result = f"{constant:.1%} right"
    else:
        pairs = [pair for pair in evidence.pairs if pair.king is not None]
        truths = [evidence.task.labels[pair.item.id] for pair in pairs]
        macro_f1 = SetMetric("macro-f1")
        challenger = set_score(macro_f1, [pair.mean_challenger_counts for pair in pairs])
        constant = set_score(macro_f1, [add_counts((1, count_matches([commonest], [truth])) for truth in truths)])
        result = f"a macro-F1 of {constant:.1%}"
    if challenger > constant:
        return None
    return (
        f"Always answering {commonest!r} would get {result}, and the challenger does no better. "
        "Train it on more rows of the other labels."
    )


def collapsed_exceptions(evidence: Evidence) -> str | None:
    """Where most rows have one answer, such as an empty record, test the others alone, as if they were a rare label."""
    pairs = [pair for pair in evidence.pairs if pair.king is not None]
    if evidence.task.true_scores or _pairs_by_label(evidence):
        return None
    usual, count = Counter(pair.item.reference for pair in pairs).most_common(1)[0]
    exceptions = [pair for pair in pairs if pair.item.reference != usual]
    if 2 * count <= len(pairs) or not is_proven_worse(evidence, exceptions):
        return None
    return (
        f"Most references are {usual[:60]!r}, and the challenger is worse on the "
        f"{counted(len(average_clusters(exceptions)), 'item')} with another. Train it on more such rows."
    )


def is_proven_worse(evidence: Evidence, pairs: Sequence[Pair]) -> bool:
    """Return whether the sign test shows a loss on these pairs, which no tolerance is known to cover."""
    clusters = average_clusters(pairs)
    if sum(cluster.difference for cluster in clusters) >= 0:
        return False
    return _p_value_of_a_loss(clusters) <= TAIL and not evidence.is_within_tolerance(pairs)


def collapsed_slices(evidence: Evidence) -> str | None:
    """Find the slices on which the challenger is proven worse, by more than any tolerance is known to cover."""
    collapsed = []
    for data_slice in evidence.slices:
        if data_slice.worse:
            pairs = [pair for pair in evidence.pairs if evidence.task.slices[pair.item.id] == data_slice.value]
            if not evidence.is_within_tolerance(pairs):
                collapsed.append(data_slice.value)
    if not collapsed:
        return None
    return (
        f"The challenger is worse on {counted(len(collapsed), 'slice')}: {listed(collapsed)}. "
        "Train it on more such rows, or keep the king for them."
    )
