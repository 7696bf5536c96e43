"""Which rows each step trains on. It follows from the seed and the step alone, so resuming needs no loader state."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tiltyard.training.settings import LoopSettings


@dataclass
class Order:
    """The order in which a run visits its rows, as a map from a step's number to row indices."""

    size: int
    """The number of rows."""
    settings: LoopSettings
    steps_per_draw: int = 1
    """How many consecutive steps are given the same rows."""
    groups: tuple[int, ...] = ()
    """For each row, the first row of its group. Shuffling keeps a group together. Empty if there are no groups."""

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in one pass over the rows. The last batch of an epoch may be short."""
        return math.ceil(self.size / self.settings.batch_size) * self.steps_per_draw

    @property
    def steps(self) -> int:
        """The number of steps in the whole run."""
        if self.settings.max_steps:
            return self.settings.max_steps
        # Rounding first keeps a product such as 1.1 * 50, which is 55.00000000000001, from gaining a step.
        exact = round(self.settings.epochs * self.steps_per_epoch, 6)
        return max(1, math.ceil(exact))

    def rows(self, step: int) -> list[int]:
        """Return the indices of the rows that a step trains on. Steps are counted from 0."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        start = step_in_epoch // self.steps_per_draw * self.settings.batch_size
        stop = min(start + self.settings.batch_size, self.size)
        if not self.settings.shuffle:
            return list(range(start, stop))
        return _shuffled(self.size, self.settings.seed, epoch, self.groups)[start:stop].tolist()


@lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int, groups: tuple[int, ...]) -> NDArray[np.int64]:
    """Return one epoch's permutation of the rows, in which each group stands where its first row was drawn."""
    order = np.random.default_rng([seed, epoch]).permutation(size)
    if not groups:
        return order
    position_of_row = order.argsort()
    first_of_group = np.array(groups)[order]
    return order[np.argsort(position_of_row[first_of_group], kind="stable")]
