"""Compare the trials of `auto` or `tune` on validation rows, and choose the cheapest that is not clearly behind.

Nothing here gives a verdict, so a wrong choice costs a little quality and can never give a false `go`. That is why
"clearly" is the one-standard-error rule of model selection, and no 95% test, under which a few hundred rows would
nearly always choose the cheapest candidate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tiltyard.arena.statistics.paired import TAIL, wilson
from tiltyard.arena.statistics.whole_set import weighted_set_scores
from tiltyard.arena.task import Outcome
from tiltyard.report.classes import counts_in
from tiltyard.scoring.scorer import Scorer

Array = NDArray[np.float64]

ROWS_TO_TELL = 100
"""On fewer validation rows, a candidate that is far worse often seems level."""
_DRAWS = 1000
# A lead in the loss that is smaller than this matters to nobody, however certain it is.
_NEGLIGIBLE_LOSS = 0.01


@dataclass
class Measurement:
    """How a candidate did on the validation rows that it was not trained on. Each row's key is its position."""

    outcomes: dict[int, Outcome]
    """Its scored answers. A language model has none, since writing them would take as long as a trial."""
    losses: dict[int, float]
    """Its losses, which tell two candidates apart on fewer rows than right and wrong do. They may be missing."""
    size: int
    """How much the candidate costs to run: 0 for n-grams, 1 for a small pretrained model, and 2 for a larger one."""
    groups: dict[int, str] = field(default_factory=dict)
    """The customer or document of each row that has one."""

    def rows_shared_with(self, other: "Measurement") -> list[int]:
        """Return the rows that both were measured on."""
        return sorted((self.outcomes or self.losses).keys() & (other.outcomes or other.losses).keys())

    def items_shared_with(self, other: "Measurement") -> int:
        """Return how many rows both were measured on. Those of one group count once."""
        return len({self.groups.get(row, row) for row in self.rows_shared_with(other)})


def choose_winner(measurements: Sequence[Measurement], scorer: Scorer) -> int:
    """Return the index of the winner. The candidates come in the order of the race.

    A candidate is out if a cheaper one is not clearly behind it. The race expects each of the rest to improve on those
    before it, so the last of them wins, unless it is well behind one.
    """
    contenders: list[Measurement] = []
    winner = 0
    for index, one in enumerate(measurements):
        earlier = measurements[:index]
        cheaper = [other for other in earlier if other.size < one.size]
        # Few rows cannot put a candidate out, unless all that cost as much as it does are out already.
        is_first_or_proven = all(other.size != one.size for other in earlier) or contenders[-1].size == one.size
        if is_first_or_proven:
            cheaper = [other for other in cheaper if one.items_shared_with(other) >= ROWS_TO_TELL]
        if not all(is_behind(other, one, scorer, standard_errors=1) for other in cheaper):
            continue
        if not any(is_behind(one, other, scorer, standard_errors=2) for other in contenders):
            winner = index
        contenders.append(one)
    return winner


def is_behind(one: Measurement, other: Measurement, scorer: Scorer, standard_errors: float) -> bool:
    """Return whether `one` is behind by that many standard errors, on the rows that both were measured on.

    The metric decides. Where that cannot tell them apart, the loss does.
    """
    rows = one.rows_shared_with(other)
    if len(rows) < 2:
        return False
    if one.outcomes and other.outcomes:
        weights = _bootstrap_weights(len(rows))
        ours, theirs = (_scores([side.outcomes[row] for row in rows], scorer, weights) for side in (one, other))
        deficits = ours - theirs if scorer.lower_is_better else theirs - ours
        doubt = standard_errors * deficits[1:].std()
        if abs(deficits[0]) >= doubt:
            return bool(deficits[0] > doubt)
    if not (one.losses and other.losses):
        return False
    excess = np.array([one.losses[row] - other.losses[row] for row in rows])
    return bool(excess.mean() > max(standard_errors * excess.std() / len(rows) ** 0.5, _NEGLIGIBLE_LOSS))


def score_with_interval(
    outcomes: Sequence[Outcome], scorer: Scorer, clusters: Sequence[str] | None = None
) -> tuple[float, tuple[float, float]]:
    """Return one side's score and its 95% interval, by the bootstrap. Items of one cluster are drawn together."""
    _, cluster_numbers, sizes = np.unique(clusters or range(len(outcomes)), return_inverse=True, return_counts=True)
    weights = _bootstrap_weights(len(sizes))[:, cluster_numbers]
    if not scorer.set_metric:  # A duel counts each cluster once.
        weights /= sizes[cluster_numbers]
    score, *drawn = _scores(outcomes, scorer, weights).tolist()
    low, high = np.quantile(drawn, [TAIL, 1 - TAIL]).tolist()
    if scorer.bounds == (0, 1):
        # Where no item is wrong, the bootstrap sees no doubt at all.
        wilson_low, wilson_high = wilson(min(score, 1), len(sizes))
        return score, (min(low, wilson_low), max(high, wilson_high))
    return score, (low, high)


def _bootstrap_weights(count: int) -> Array:
    """Return weights shaped [draw, item]. The first draw is the items as they are, and the rest are random."""
    random_weights = np.random.default_rng(seed=0).exponential(size=(_DRAWS, count))
    return np.vstack([np.ones(count), random_weights])


def _scores(outcomes: Sequence[Outcome], scorer: Scorer, weights: Array) -> Array:
    """Return the metric under each draw of weights."""
    if scorer.set_metric:
        return weighted_set_scores(scorer.set_metric, [counts_in(outcome.details) for outcome in outcomes], weights)
    return np.asarray(weights @ np.array([outcome.score or 0.0 for outcome in outcomes]) / weights.sum(axis=1))
