"""A duel whose outcomes are already known, as when a judge has graded both sides."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.arena.text import HINDRANCES
from tiltyard.core.hashing import digest


class PrescoredTask(Task):
    bounds = (0, 1)

    def __init__(
        self, metric: str, played: Mapping[str, Any], items: Sequence[Item], outcomes: dict[Side, list[Outcome]]
    ) -> None:
        """`played` is the record of the duel that gave the answers. What hindered its king still does."""
        self.metric, self.names, self.items, self.outcomes = metric, played["names"], items, outcomes
        self.hindrances, self._unfair = played.get("hindrances", HINDRANCES), played.get("unfair")

    def unfair(self) -> str | None:
        return self._unfair

    def identity(self, side: Side) -> str:
        return digest(self.outcomes[side])

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        wanted = {item.id for item in items}
        return (outcome for outcome in self.outcomes[side] if outcome.id in wanted)
