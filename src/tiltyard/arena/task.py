"""The contract between a duel and what it is about. A `Task` has items, and gives one side's outcomes on them.

The duel knows nothing of text, chess or robots. It sees only `Item`s and the `Outcome`s that a task returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.migrations.hashes import DuelInputs
from tiltyard.scoring.set_metrics import SetMetric

# "challenger" or "king". With several training seeds, the further challengers are "challenger-2", and so on.
Side = str
SIDES: tuple[Side, Side] = ("challenger", "king")

# Flags of an outcome. They are stored, and shown to the user as they are.
CUT_SHORT = "cut short"
TRUNCATED = "text truncated"
REFUSED = "refused"
FAILED = "call failed"
NO_ANSWER_FOUND = "no answer found"
OFF_SCALE = "off the scale"
TOO_LONG = "prompt too long"


def challenger_sides(trainings: int) -> list[Side]:
    """Return the sides of a challenger that was trained this many times, each with another seed."""
    further = [f"challenger-{number}" for number in range(2, trainings + 1)]
    return ["challenger", *further]


@dataclass(frozen=True)
class Item:
    """One example that both sides are scored on."""

    id: str
    cluster: str
    """Items of one cluster are repeats of each other. They are not independent, so the test counts them as one."""
    prompt: str = ""
    reference: str = ""

    @property
    def identity(self) -> dict[str, Any]:
        """The values that stored duels hash. A field that is added later counts only where it is set."""
        always_hashed = ("cluster", "prompt", "reference")
        return {name: value for name, value in vars(self).items() if value or name in always_hashed}


@dataclass
class Outcome:
    """One side's result on one item."""

    id: str
    """The item's id."""
    score: float | None
    """None when the item could not be scored. A challenger then gets the worst score, and a king's item is left out."""
    output: str = ""
    """What the side answered."""
    flags: list[str] = field(default_factory=list)
    """Short phrases, such as "cut short", that the result counts for each side."""
    details: dict[str, Any] = field(default_factory=dict)
    """Anything else to store, for the checks and the report. `outcomes.py` fills it for a duel on text."""


class Task(ABC):
    """What a duel is about. A subclass sets the first three attributes, and implements `identity` and `play`."""

    items: Sequence[Item]
    names: dict[Side, str]
    """What to call each side's model."""
    metric: str

    metric_is_default: bool = False
    """Whether Tiltyard chose the metric from the references. The user has then not vouched that it suits the job."""
    only_progress: str | None = None
    """Set if the metric shows only progress, as a loss does, and cannot give a `go`. It says how to get a verdict."""
    lower_is_better: bool = False
    bounds: tuple[float, float] | None = None
    """The lowest and highest score, where those are known."""
    span: float | None = None
    """For a metric that is an error, such as `mae`, the width of the references' scale.

    An error has no `bounds`, so the test takes this as the most that an answer on the scale can be wrong by.
    """
    set_metric: SetMetric | None = None
    """If set, this function of the counts in the outcomes' details decides, in place of the mean of their scores."""
    assumed_range: tuple[float, ...] = (0.0, 1.0)
    """Without bounds, scores that the test of a tolerance takes to be possible even if they were never seen."""
    least_span: float = 0.0
    """Without bounds, a loss on one item that the test of a tolerance allows for even if all scores seen are alike."""
    hindrances: Mapping[str, str] = {}
    """The flags which mean that the king had no fair attempt at an item, each with its remedy."""
    king_is_in_use: bool = False
    """Whether the user named the king as what they run today. An untrained starting model is not."""
    sides: Sequence[Side] = SIDES
    """Who plays. With several training seeds, each seed's model is a side."""
    same_trainings: bool = False
    """Whether the king's trainings are the challenger's, in the same order, so that each is compared with itself."""
    sharded: bool = False
    """Whether a model is split among ranks, so that `play` needs all of them at once."""
    slices: Mapping[str, str] = {}
    """The slice that each item belongs to, by the item's id."""
    labels: Mapping[str, str] = {}
    """Each item's true label, by the item's id. It is empty unless the references are labels."""
    true_scores: Mapping[str, float] = {}
    """Each item's true score, by the item's id. It is empty unless the references are scores."""
    prices: Mapping[Side, tuple[float, float] | None] = {}
    """What a million of each side's tokens cost, in and out."""
    remarks: Sequence[str] = ()
    """Sentences that the summary ends with."""
    prompts: Mapping[str, Any] = {}
    """With no references, each item's messages by its id, or None where JSON cannot hold them. A review reads them."""
    images: Sequence[Any] = ()
    """The images that the items' prompts refer to. The duel stores thumbnails of them for its report."""
    unread_image_column: str | None = None
    """A column of images that the prompts were read without, because neither side is a model that sees images."""
    writes: Sequence[str] = ()
    """The names of the task's own files in the duel's folder."""

    @abstractmethod
    def identity(self, side: Side) -> str:
        """Return a hash of all that decides a side's outcomes besides the items, such as its weights and settings."""

    @abstractmethod
    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        """Yield a side's outcomes as they finish, in any order.

        Seed randomness by the item and never by the side, so that both sides have the same luck.
        """

    def unfair(self) -> str | None:
        """Return why the king had no fair attempt at any item and what to change, or None if it had one."""
        return None

    def trained_items(self, side: Side) -> set[str]:
        """Return the ids of the items that a side is known to have been trained on."""
        return set()

    def items_of_trained_groups(self) -> set[str]:
        """Return the ids of the items whose customer or document the challenger was trained on, and the king not."""
        return set()

    def unfit_items(self) -> str | None:
        """Return why the items may not be new to the challenger, or their references not true, and what to change."""
        return None

    def gamed_metric(self) -> str | None:
        """Return why the challenger's score by this metric proves nothing and what to change, if that is so."""
        return None

    def facts(self) -> dict[str, Any]:
        """Return what duel.json stores for a judge or a person who grades these answers later."""
        return {
            "hindrances": dict(self.hindrances),
            "unfair": self.unfair(),
            "unfit_items": self.unfit_items(),
            "unread_image_column": self.unread_image_column,
            "slices": dict(self.slices),
            "trained_items": {side: sorted(self.trained_items(side)) for side in SIDES},
        }

    def take_usage(self, side: Side, item_id: str) -> dict[str, Any] | None:
        """Return the `seconds` and `tokens` of an outcome that was just played, if they were measured.

        They vary from run to run, so they are kept apart from the outcome.
        """
        return None

    def king_seeds(self, outcomes: Iterable[Outcome]) -> list[float]:
        """Return the mean score of each of the king's trainings, if its outcomes are means over several."""
        return []

    def inputs(self) -> DuelInputs | None:
        """Return the plain values that a duel on text is hashed from. Other tasks have None."""
        return None

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the outcomes of an earlier attempt at this duel that still hold. The other items are played again."""
        return [outcome for outcome in stored if self.is_reusable(outcome)]

    def is_reusable(self, outcome: Outcome) -> bool:
        """Return whether one stored outcome may be reused."""
        return True
