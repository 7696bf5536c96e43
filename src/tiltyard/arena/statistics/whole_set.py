"""The tests for a metric of a whole set, such as macro-F1, which is a function of summed counts and no mean.

"Is it better?" is a permutation test. If the models are interchangeable, swapping their answers on an item is as likely
as not. So the answers are swapped at random many times, and the lead must exceed 97.5% of the leads that this gives.
The interval reaches that far on each side of the lead.

"Is it no worse by more than T?" is a Bayesian bootstrap, as in `bounded`: every item gets a random exponential weight,
and one item is added that only the king gets right. It goes where it costs most, which under macro-F1 is the rarest
class. Without it, a rare class on which the sides happen to tie would give a false `go` in up to a third of all duels.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tiltyard.arena.statistics.paired import (
    FEWEST_ITEMS,
    MIN_GROWTH,
    TAIL,
    Z_FOR_POWER,
    Comparison,
    Verdict,
    gap_to_decide,
    rounded_up,
)
from tiltyard.scoring.set_metrics import (
    FALSE_NEGATIVES,
    FALSE_POSITIVES,
    TRUE_POSITIVES,
    Counts,
    SetMetric,
    support,
)

Array = NDArray[np.float64]

_DRAWS = 2**14
# Draws are made in blocks of about this many numbers, to bound the memory.
_BLOCK_SIZE = 2**21
# Leads are rounded to this many decimals, so that equal ones compare as equal.
_DECIMALS = 12
# A 95% interval reaches this many standard errors to each side.
_Z = 1.96


@dataclass(frozen=True)
class _Tables:
    """Both sides' counts, with a row for each kind of item. Items on which both sides agree in all are one kind."""

    labels: list[str]
    challenger: csr_array
    """Shaped [kind, (label + 1) * 3], as `king` is."""
    king: csr_array
    items: NDArray[np.int64]
    """The number of items of each kind."""

    def sums(self, side: csr_array, weights: Array) -> Array:
        """Return a side's weighted counts, from [..., kind] to [..., label + 1, 3]."""
        return np.asarray(weights @ side).reshape(*weights.shape[:-1], -1, 3)


def true_labels_in(all_counts: Iterable[Counts]) -> list[str]:
    """Return the labels that are true of some item, sorted."""
    return sorted({label for counts in all_counts for label, three in counts.items() if support(three)})


def set_score(metric: SetMetric, all_counts: Sequence[Counts]) -> float:
    """Return one side's score, from its counts on each item."""
    labels = _labels_for(metric, all_counts)
    sums = _as_matrix(all_counts, labels).sum(axis=0).reshape(-1, 3)
    return float(metric.value(sums, labels))


def weighted_set_scores(metric: SetMetric, all_counts: Sequence[Counts], weights: Array) -> Array:
    """Return one side's score under each row of `weights`, which is shaped [draw, item]."""
    labels = _labels_for(metric, all_counts)
    sums = np.asarray(weights @ _as_matrix(all_counts, labels))
    return metric.value(sums.reshape(len(weights), -1, 3), labels)


def compare_sets(
    metric: SetMetric,
    challenger: Sequence[Counts],
    king: Sequence[Counts],
    margin: float = 0.0,
    tolerance: float | None = None,
) -> Comparison:
    """Run the test on each side's counts for the same independent items."""
    tables = _tabulate(metric, challenger, king)
    lead = round(set_score(metric, challenger) - set_score(metric, king), _DECIMALS)

    # Where few items differ, swapping them changes so little that its interval would claim too much.
    differing = sum(ours != theirs for ours, theirs in zip(challenger, king, strict=True))
    if tolerance is None and differing >= FEWEST_ITEMS:
        swapped = _swapped_leads(metric, tables)
        for_low = for_high = np.round(lead - swapped, _DECIMALS)
    else:
        for_low, for_high = _bootstrapped_leads(metric, tables)

    # The percentile is itself estimated from random draws, so it is taken two standard errors further out.
    tail = TAIL - 2 * math.sqrt(TAIL * (1 - TAIL) / _DRAWS)
    low = max(-1.0, float(np.quantile(for_low, tail, method="lower")))
    high = min(1.0, float(np.quantile(for_high, 1 - tail, method="higher")))
    threshold = -(tolerance or 0.0)
    smaller_tail = min(np.sum(for_low <= threshold), np.sum(for_high >= threshold))
    p_value = min(1.0, 2 * (1 + int(smaller_tail)) / (1 + len(for_low)))

    verdict: Verdict = "inconclusive"
    if low > threshold and (tolerance is not None or lead >= margin):
        verdict = "go"
    elif high < (margin if tolerance is None else threshold):
        verdict = "no-go"
    gap = gap_to_decide(lead, margin) if tolerance is None else abs(lead - threshold)
    items_needed = None
    if verdict == "inconclusive" and gap:
        # The interval's width falls with the square root of the number of items.
        reach = lead - low if lead > threshold else high - lead
        items_needed = rounded_up(len(king) * max(MIN_GROWTH, (Z_FOR_POWER / _Z * reach / gap) ** 2))
    return Comparison(verdict, lead, (low, high), p_value, items_needed)


def _swapped_leads(metric: SetMetric, tables: _Tables) -> Array:
    """Return the leads that come of swapping the sides' answers on each item at random."""
    challenger = tables.sums(tables.challenger, tables.items.astype(float))
    king = tables.sums(tables.king, tables.items.astype(float))
    change = tables.king - tables.challenger
    differs = np.flatnonzero(abs(change).sum(axis=1))
    change = change[differs]

    def leads(generator: np.random.Generator, draws: int) -> Array:
        swaps = generator.binomial(tables.items[differs], 0.5, (draws, len(differs)))
        moved = tables.sums(change, swaps.astype(float))
        return metric.value(challenger + moved, tables.labels) - metric.value(king - moved, tables.labels)

    return _in_blocks(leads, tables)


def _bootstrapped_leads(metric: SetMetric, tables: _Tables) -> tuple[Array, Array]:
    """Return the leads under random weights: with an added item that only the king gets, and with the opposite one."""
    missed_by_challenger = _costliest_miss(metric, tables, loser=tables.challenger, winner=tables.king)
    missed_by_king = _costliest_miss(metric, tables, loser=tables.king, winner=tables.challenger)

    def leads(generator: np.random.Generator, draws: int) -> Array:
        # The sum of k exponential weights has a gamma distribution of shape k.
        weights = generator.standard_gamma(tables.items, (draws, len(tables.items)))
        added = generator.standard_exponential((draws, 1, 1))
        challenger = tables.sums(tables.challenger, weights)
        king = tables.sums(tables.king, weights)

        def lead_with(for_challenger: Array, for_king: Array) -> Array:
            challenger_scores = metric.value(challenger + added * for_challenger, tables.labels)
            return challenger_scores - metric.value(king + added * for_king, tables.labels)

        with_worst = lead_with(missed_by_challenger, _all_found(missed_by_challenger))
        with_best = lead_with(_all_found(missed_by_king), missed_by_king)
        return np.stack([with_worst, with_best], axis=1)

    both = _in_blocks(leads, tables)
    return both[:, 0], both[:, 1]


def _costliest_miss(metric: SetMetric, tables: _Tables, loser: csr_array, winner: csr_array) -> Array:
    """Return the loser's counts, shaped [label + 1, 3], on the item that would most widen the winner's lead.

    The item is as dense as the densest that was played. All of it is missed, and one wrong label is given instead.
    """
    losers = tables.sums(loser, tables.items.astype(float))
    winners = tables.sums(winner, tables.items.astype(float))
    supports = loser[:, TRUE_POSITIVES::3] + loser[:, FALSE_NEGATIVES::3]  # [kind, label + 1]

    def cost(miss: Array) -> float:
        winner_score = metric.value(winners + _all_found(miss), tables.labels)
        return float(winner_score - metric.value(losers + miss, tables.labels))

    def with_count(counts: Array, row: int, which: int, count: float) -> Array:
        changed = counts.copy()
        changed[row, which] = count
        return changed

    miss = np.zeros_like(losers)
    if metric.kind == "micro-f1":
        densest = int(supports.sum(axis=1).argmax())
        miss[:, FALSE_NEGATIVES] = supports[[densest]].toarray()[0]
    else:
        most_in_one_item = np.maximum(1, supports.max(axis=0).toarray().ravel())
        misses = (with_count(miss, row, FALSE_NEGATIVES, most_in_one_item[row]) for row in range(len(tables.labels)))
        miss = max(misses, key=cost, default=miss)
    other_rows = np.flatnonzero(miss[:, FALSE_NEGATIVES] == 0).tolist()
    return max((with_count(miss, row, FALSE_POSITIVES, 1) for row in other_rows), key=cost)


def _all_found(miss: Array) -> Array:
    """Return the counts of a right answer to the item on which the other side has these."""
    found = np.zeros_like(miss)
    found[:, TRUE_POSITIVES] = miss[:, FALSE_NEGATIVES]
    return found


def _in_blocks(leads: Callable[[np.random.Generator, int], Array], tables: _Tables) -> Array:
    """Return `_DRAWS` of what `leads` draws."""
    generator = np.random.default_rng(seed=0)  # The same answers always give the same verdict.
    block = max(1, min(_DRAWS, _BLOCK_SIZE // max(tables.king.shape)))
    return np.concatenate([leads(generator, min(block, _DRAWS - start)) for start in range(0, _DRAWS, block)])


def _tabulate(metric: SetMetric, challenger: Sequence[Counts], king: Sequence[Counts]) -> _Tables:
    def frozen(counts: Counts) -> tuple[tuple[str, tuple[float, ...]], ...]:
        return tuple(sorted((label, tuple(three)) for label, three in counts.items()))

    # Sorted, so that the items' order cannot matter.
    kinds = sorted(Counter(zip(map(frozen, challenger), map(frozen, king), strict=True)).items())
    labels = _labels_for(metric, king)
    return _Tables(
        labels,
        challenger=_as_matrix([dict(ours) for (ours, _), _ in kinds], labels),
        king=_as_matrix([dict(theirs) for (_, theirs), _ in kinds], labels),
        items=np.array([count for _, count in kinds]),
    )


def _labels_for(metric: SetMetric, all_counts: Sequence[Counts]) -> list[str]:
    """Return the true labels, and the metric's own even if these items lack it."""
    labels = true_labels_in(all_counts)
    return labels if metric.label is None or metric.label in labels else [*labels, metric.label]


def _as_matrix(all_counts: Sequence[Counts], labels: Sequence[str]) -> csr_array:
    """Return counts shaped [item, (label + 1) * 3]. The last three columns sum those of all other labels."""
    numbers = {label: number for number, label in enumerate(labels)}
    rows = []
    columns: list[int] = []
    values: list[float] = []
    for row, counts in enumerate(all_counts):
        for label, three in counts.items():
            first_column = 3 * numbers.get(label, len(labels))
            rows += [row] * 3
            columns += range(first_column, first_column + 3)
            values += three
    return csr_array((values, (rows, columns)), shape=(len(all_counts), 3 * (len(labels) + 1)), dtype=float)
