"""Several processes, or ranks, on one job. With one process, each function here does the plain thing without torch.

Every rank runs the same program on the same data and sees the same folders. Rank 0, the main rank, alone prints and
writes. `gather`, `spread`, `everywhere` and `on_main` wait for all ranks, so all must call them in the same order.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from tiltyard.core.errors import TiltyardError

T = TypeVar("T")
R = TypeVar("R")
# Ranks wait this long for one that exports or uploads. A rank that dies is noticed at once.
_TIMEOUT = timedelta(hours=6)
_ALONE = ContextVar("alone", default=False)


def size() -> int:
    """Return the number of ranks. It is 1 unless a launcher such as torchrun started this process."""
    if "LOCAL_RANK" not in os.environ or _ALONE.get():
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """Return this process's rank, counted from 0."""
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def is_main() -> bool:
    """Return whether this is the rank that prints and writes."""
    return rank() == 0


@cache
def join() -> Any:
    """Connect to the other ranks, and return the process group that carries Python objects between their CPUs."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def gather(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks, on every rank."""
    if size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * size()
    try:
        dist.all_gather_object(values, value, group=join())
    except RuntimeError as error:
        raise TiltyardError("Another process of this job has stopped. Repeat the command to resume.") from error
    return values


def mine(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's share of the items. They are dealt out in turn, starting with rank 0."""
    return items[rank() :: size()] if size() > 1 else items


def spread(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """Return `work(items)` on every rank, with each computing only its share. `work` gives a result for each item."""
    results_by_rank = everywhere(lambda: list(work(mine(items))))
    results = []
    for index in range(len(items)):
        position, owner = divmod(index, size())
        results.append(results_by_rank[owner][position])
    return results


def everywhere(work: Callable[[], R]) -> list[R]:
    """Run `work` on every rank, and return all the results.

    If any rank meets an error that is the user's to fix, all of them raise it, so that none is left waiting.
    """
    if size() == 1:
        return [work()]
    try:
        outcome: Any = work()
    except (TiltyardError, OSError) as error:
        outcome = error
    outcomes = gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_main(work: Callable[[], R]) -> R:
    """Run `work` on rank 0 alone. The other ranks wait, and get its result or its error."""

    def work_if_main() -> Any:
        if not is_main():
            return None
        with alone():
            return work()

    return everywhere(work_if_main)[0]


@contextmanager
def alone() -> Iterator[None]:
    """Within this, a rank acts as if it were the only process: it shares no work, and may write."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)
