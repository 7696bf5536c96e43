"""The one scorer. A metric and a reward are the same thing here, so either can decide a duel or be trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.layouts import Dropped
from tiltyard.data.rows import Row
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import Episode

Values = Sequence[float | None]


class PartialSum(float):
    """A sum of terms, of which those named in `missing` gave None."""

    missing: list[str]


@dataclass(frozen=True)
class Scorer:
    name: str
    identity: str
    """Changes when a user's function or its options do."""
    score: Callable[[Sequence[Episode]], Values] | None
    """A score of None means no answer was found, or that the term does not apply. A likelihood has no function."""
    usable: Callable[[Row], bool] = lambda row: bool(row.prompt)
    local: bool = False
    """Whether it reads tokens or probabilities, which only a local model has."""
    lower_is_better: bool = False
    bounds: tuple[float, float] | None = None
    """The lowest and highest score that it can give, where those are known."""
    code: str = ""
    """A hash of the user's modules that it imports, which `identity` leaves out because stored names are made of it."""
    parts: Callable[[str, Row], dict[str, float]] | None = None
    """Further figures for an answer, by name, which a duel averages beside its score."""
    reward_models: tuple[str, ...] = ()
    """A hash of each that it asks, which a model that is trained against it remembers."""


def usable_rows(rows: list[Row], scorer: Scorer, dropped: Dropped) -> list[Row]:
    usable = []
    for row in rows:
        usable.append(row) if scorer.usable(row) else dropped.add(f"with no reference for {scorer.name}", row.where)
    if not usable:
        raise TiltyardError(
            f"No row has a reference that the {scorer.name} metric can use (first: {rows[0].where}). "
            "Choose another --metric, or name the answers with --answer-column."
        )
    return usable


def each(score: Callable[[Answer, Row], Any], unreadable: float | None = None) -> Callable[[Sequence[Episode]], Values]:
    """Score every episode alone, by its last answer."""
    return lambda episodes: [unreadable if (x := score(one.answers[-1], one.row)) is None else x for one in episodes]
