"""A duel whose outcomes are already known, as when a judge has graded both sides."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiltyard.arena.fairness import text_hindrances
from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.core.hashing import digest


class PrescoredTask(Task):
    """Hands given outcomes, with scores from 0 to 1, to the same test and report as any other duel's.

    `played` is the record of the duel that gave the answers. What hindered the king or flattered a side there still
    does here.
    """

    bounds = (0, 1)

    def __init__(
        self, metric: str, played: Mapping[str, Any], items: Sequence[Item], outcomes: dict[Side, list[Outcome]]
    ) -> None:
        self.metric = metric
        self.items = items
        self.outcomes = outcomes
        self.names = played["names"]
        self.hindrances = played.get("hindrances", text_hindrances(strict_length=False))
        self._unfairness: str | None = played.get("unfair")
        self.slices = played.get("slices", {})
        self._unfit_items: str | None = played.get("unfit_items")
        self._trained: dict[Side, list[str]] = played.get("trained_items", {})

    def identity(self, side: Side) -> str:
        return digest(self.outcomes[side])

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        wanted = {item.id for item in items}
        return (outcome for outcome in self.outcomes[side] if outcome.id in wanted)

    def trained_items(self, side: Side) -> set[str]:
        return set(self._trained.get(side, ()))

    def unfit_items(self) -> str | None:
        return self._unfit_items

    def unfair(self) -> str | None:
        return self._unfairness
