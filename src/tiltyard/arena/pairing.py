"""Both sides' scores on one item, and on one cluster of items that are not independent.

Scores here are *signed*: they are negated where lower is better, so that higher is always better.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tiltyard.arena.task import Item
from tiltyard.core.hashing import digest
from tiltyard.scoring.set_metrics import Counts

# Scores this close are a tie. Another batch rounds another way, which must not look like a difference between models.
_RELATIVE_ROUNDING = 1e-5


@dataclass(frozen=True)
class Pair:
    """Both sides' signed scores on one item."""

    item: Item
    challengers: tuple[float, ...]
    """One for each training seed."""
    king: float | None
    king_hindered: bool
    challenger_unanswered: bool
    challenger_counts: tuple[Counts, ...] = ()
    """Where the answers are labels, tags or spans, their counts for each training seed."""
    king_counts: Counts = field(default_factory=dict)

    @property
    def mean_challenger_counts(self) -> Counts:
        """The mean over the training seeds."""
        return add_counts((1 / len(self.challenger_counts), counts) for counts in self.challenger_counts)


@dataclass(frozen=True)
class Cluster:
    """Both sides' mean signed scores on the items of one cluster. To the tests, this is one observation."""

    challengers: tuple[float, ...]
    """One for each training seed."""
    king: float

    @property
    def challenger(self) -> float:
        """The mean over the training seeds."""
        return fmean(self.challengers)

    @property
    def difference(self) -> float:
        """The challenger's lead."""
        challenger = self.challenger
        return 0.0 if math.isclose(challenger, self.king, rel_tol=_RELATIVE_ROUNDING) else challenger - self.king


def average_clusters(pairs: Sequence[Pair]) -> list[Cluster]:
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
        Cluster(challengers=column_means(challenger_scores[key]), king=fmean(king_scores[key]))
        for key in sorted(king_scores, key=digest)
    ]


def cluster_counts(pairs: Sequence[Pair]) -> tuple[list[Counts], list[Counts]]:
    """Return the challenger's and the king's counts for each cluster, over the items that the king has a score for.

    They are sums and not means, so that a metric of the whole set is what any library computes from the rows.
    """
    pairs_by_cluster = defaultdict(list)
    for pair in pairs:
        if pair.king is not None:
            pairs_by_cluster[pair.item.cluster].append(pair)
    clusters = pairs_by_cluster.values()
    challenger = [add_counts((1, pair.mean_challenger_counts) for pair in cluster) for cluster in clusters]
    king = [add_counts((1, pair.king_counts) for pair in cluster) for cluster in clusters]
    return challenger, king


def add_counts(weighted: Iterable[tuple[float, Counts]]) -> Counts:
    """Return the sum of counts, each of which comes after its weight."""
    total: Counts = {}
    for weight, counts in weighted:
        for label, three in counts.items():
            before = total.get(label, (0, 0, 0))
            total[label] = [earlier + weight * count for earlier, count in zip(before, three, strict=True)]
    return total


def column_means(rows: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    """Return the mean of each column."""
    return tuple(fmean(column) for column in zip(*rows, strict=True))
