"""What the four checks read: a duel's paired scores, and a way to run its test again on other pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tiltyard.arena.pairing import Pair
from tiltyard.arena.statistics.slices import Slice
from tiltyard.arena.task import Outcome, Task


@dataclass(frozen=True)
class Evidence:
    """A duel after its test, and before its checks."""

    task: Task
    pairs: Sequence[Pair]
    king_outcomes: Mapping[str, Outcome]
    """By the item's id."""
    slices: Sequence[Slice]
    threshold: float
    """What a `go` claims that the lead is above: 0, the margin, or minus the tolerance."""
    favours_challenger: bool
    """Whether the test alone gives `go`."""
    p_value: float
    """The test's, two-sided."""
    tries: int | None
    """How many challengers have met the king on these items, with this one. It is None where nobody counts them."""
    gives_go: Callable[[Sequence[Pair]], bool]
    """Runs the duel's own test on other pairs."""
    is_within_tolerance: Callable[[Sequence[Pair]], bool]
    """Whether the loss in these pairs' mean score is proven to be one that the user allows."""

    def go_is_lost_on(self, pairs: Sequence[Pair]) -> bool:
        """Return whether the scores give a `go` that these pairs do not."""
        return self.favours_challenger and not self.gives_go(pairs)
