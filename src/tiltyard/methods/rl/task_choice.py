"""Which tasks take the place of tied groups: first those on which the model's success was mixed when it last tried.

A group teaches something only if its rewards differ. A task that the model always or never solves is likely to tie
again, and one that it sometimes solves is likely not to.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A task that has been played this often waits behind the untried ones, so that a few are not learned by heart.
_MAX_VISITS = 4


class Task(NamedTuple):
    """A row, with the step that seeds its environment. An environment that draws at random needs both to repeat it."""

    row: int
    step: int


class _LatestGroup(NamedTuple):
    """What is known of a row that has been played."""

    task_step: int
    visits: int
    """How many groups the row has had."""
    mixed: bool
    """Whether the rewards of the latest one differed."""


class TaskHistory:
    """How each row's latest group fared."""

    def __init__(self, rows: int, seed: int) -> None:
        self.rows = rows
        self.seed = seed
        self.latest: dict[int, _LatestGroup] = {}

    def record(self, tasks: Iterable[Task], tied: Iterable[bool]) -> None:
        """Note whether the group of each task tied."""
        for task, is_tied in zip(tasks, tied, strict=True):
            visits = self.latest[task.row].visits if task.row in self.latest else 0
            self.latest[task.row] = _LatestGroup(task.step, visits + 1, mixed=not is_tied)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Forget what was recorded within the block if it fails, since a draw that runs out of memory is repeated."""
        before = dict(self.latest)
        try:
            yield
        except Exception:
            self.latest = before
            raise

    def choose(self, count: int, step: int, busy: Collection[int]) -> list[Task]:
        """Return the tasks that are likeliest to be mixed. The `busy` rows are left out, unless there are no others.

        Mixed tasks come first, the least played ahead. Untried rows follow, and those that tied come last.
        """
        shuffled = np.random.default_rng([self.seed, step]).permutation(self.rows).tolist()
        free = [row for row in shuffled if row not in busy] or shuffled
        rows = islice(cycle(sorted(free, key=self._priority)), count)
        return [Task(row, self._task_step(row, step)) for row in rows]

    def state(self) -> Tensor:
        """Return the history for a checkpoint, shaped [played row, 4]."""
        return torch.tensor([[row, *group] for row, group in self.latest.items()], dtype=torch.int64).reshape(-1, 4)

    def restore(self, state: Tensor) -> None:
        """Take back what `state` returned."""
        self.latest = {row: _LatestGroup(step, visits, bool(mixed)) for row, step, visits, mixed in state.tolist()}

    def _priority(self, row: int) -> tuple[int, int]:
        """Return a key that sorts the best rows first."""
        group = self.latest.get(row)
        if group is None:
            return (1, 0)
        if not group.mixed:
            return (3, group.visits)
        return (0 if group.visits < _MAX_VISITS else 2, group.visits)

    def _task_step(self, row: int, step: int) -> int:
        """Return the step that seeds a row's environment: the earlier one for a mixed task, so that it is the same."""
        group = self.latest.get(row)
        return group.task_step if group and group.mixed else step
