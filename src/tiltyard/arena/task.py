"""What a duel asks of a task: items, and one side's scores on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.migrations.hashes import DuelInputs

# "challenger" or "king". A further training of the challenger is "challenger-2", and so on.
Side = str
SIDES: tuple[Side, Side] = ("challenger", "king")
# The flags that the verdict reads.
CUT_SHORT, REFUSED, FAILED, UNREAD = "cut short", "refused", "call failed", "no answer found"
TOO_LONG = "prompt too long"


def challenger_sides(trainings: int) -> list[Side]:
    return ["challenger", *(f"challenger-{number}" for number in range(2, trainings + 1))]


@dataclass(frozen=True)
class Item:
    id: str
    cluster: str
    """Items of one cluster are repeats of each other, and count as one."""
    prompt: str = ""
    reference: str = ""

    @property
    def identity(self) -> dict[str, Any]:
        """Stored duels hash this, so a later field counts only where it is set."""
        return {key: part for key, part in vars(self).items() if part or key in ("cluster", "prompt", "reference")}


@dataclass
class Outcome:
    id: str
    score: float | None
    """None when the item could not be scored. A challenger then gets the worst score, and a king's is left out."""
    output: str = ""
    flags: list[str] = field(default_factory=list)
    """Short phrases, such as "cut short", that the result counts for each side."""
    details: dict[str, Any] = field(default_factory=dict)


class Task(ABC):
    metric: str
    lower_is_better: bool = False
    bounds: tuple[float, float] | None = None
    """The lowest and highest score, where those are known."""
    assumed_range: tuple[float, ...] = (0.0, 1.0)
    """Without bounds, scores that are taken to be possible even if none was seen."""
    hindrances: Mapping[str, str] = {}
    """The flags of an outcome in which the king had no fair attempt, each with its remedy."""
    writes: Sequence[str] = ()
    """The task's own files in the duel's folder."""
    sharded: bool = False
    """The model is split among ranks, so that `play` needs all of them at once."""
    sides: Sequence[Side] = SIDES
    slices: Mapping[str, str] = {}
    """By item, the slice that it belongs to."""
    prices: Mapping[Side, tuple[float, float] | None] = {}
    remarks: Sequence[str] = ()
    """Sentences that the summary ends with."""
    pictures: Sequence[Any] = ()
    """The images whose marks stand in the items' prompts."""
    items: Sequence[Item]
    names: dict[Side, str]
    """What to call each model."""

    @abstractmethod
    def identity(self, side: Side) -> str:
        """A hash of all that decides a side's outcomes besides the items: its weights, and the task's settings."""

    @abstractmethod
    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        """Yield outcomes as they finish, in any order. Seed randomness by the item, never by the side."""

    def spent(self, side: Side, item: str) -> dict[str, Any] | None:
        """The `seconds` and `tokens` of an outcome that was just played. They vary, so no outcome holds them."""
        return None

    def king_seeds(self, outcomes: Iterable[Outcome]) -> list[float]:
        """Where the king's outcomes are means over several trainings, the score of each."""
        return []

    def inputs(self) -> DuelInputs | None:
        """Return the plain values that a duel on text is hashed from. Other tasks have None."""
        return None

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Outcomes of an earlier attempt at this duel, as they count today. Any that is left out is played again."""
        return [outcome for outcome in stored if self.stands(outcome)]

    def stands(self, outcome: Outcome) -> bool:
        return True

    def unfair(self) -> str | None:
        """Why the king had no fair attempt at any item, and what to change."""
        return None
