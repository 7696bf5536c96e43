"""Which rows each step gets. It follows from the seed and the step alone, so a resumed run needs no loader state."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tiltyard.training.settings import LoopSettings


@dataclass
class Order:
    size: int
    settings: LoopSettings
    steps_per_draw: int = 1
    groups: tuple[int, ...] = ()
    """For each row, the first of those that stay beside it when rows are shuffled."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.settings.batch_size) * self.steps_per_draw

    @property
    def steps(self) -> int:
        return self.settings.max_steps or max(1, math.ceil(round(self.settings.epochs * self.steps_per_epoch, 6)))

    def rows(self, step: int) -> list[int]:
        epoch, within = divmod(step, self.steps_per_epoch)
        start = within // self.steps_per_draw * self.settings.batch_size
        stop = min(start + self.settings.batch_size, self.size)
        if not self.settings.shuffle:
            return list(range(start, stop))
        return _shuffled(self.size, self.settings.seed, epoch, self.groups)[start:stop].tolist()


@lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int, groups: tuple[int, ...]) -> NDArray[np.int64]:
    order = np.random.default_rng([seed, epoch]).permutation(size)
    return order[np.argsort(order.argsort()[np.array(groups)[order]], kind="stable")] if groups else order
