"""A batch as a prefix tree: shared tokens appear once, nothing is padded, and nodes lie in depth-first order."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard.data.rendering.renderer import Branch

Ids = NDArray[np.int32]


class Segment(NamedTuple):
    """Nodes `start:stop` follow one another without a fork. Depth-first order puts their descendants in `stop:end`."""

    start: int
    stop: int
    end: int


@dataclass
class Tree:
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    segments: list[Segment]
    paths: list[NDArray[np.int64]]
    """For each sequence, in the order given, the node of each of its tokens."""


def common_prefix(one: Ids, other: Ids) -> int:
    size = min(len(one), len(other))
    differ = np.flatnonzero(one[:size] != other[:size])
    return int(differ[0]) if len(differ) else size


def sort_key(ids: Ids) -> bytes:
    """Any order in which sequences with a common prefix are neighbours will do."""
    return ids.tobytes()


def build_tree(sequences: Sequence[Ids]) -> Tree:
    total = sum(map(len, sequences))
    tokens, positions, ends = (np.empty(total, np.int64) for _ in range(3))
    paths = [tokens[:0]] * len(sequences)
    size, previous, path = 0, np.empty(0, np.int32), tokens[:0]
    for index in sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index])):
        ids = sequences[index]
        shared = common_prefix(previous, ids)
        new = np.arange(size, size + len(ids) - shared)
        tokens[new], positions[new] = ids[shared:], np.arange(shared, len(ids))
        size, previous, path = size + len(new), ids, np.concatenate([path[:shared], new])
        paths[index], ends[path] = path, size
    cuts = [0, *(np.flatnonzero(np.diff(ends[:size])) + 1).tolist(), size] if size else []
    segments = [Segment(start, stop, int(ends[start])) for start, stop in pairwise(cuts)]
    return Tree(tokens[:size], positions[:size], segments, paths)


def lineages(segments: Sequence[Segment]) -> Iterator[list[int]]:
    """For each segment, the indices of its ancestors and then its own."""
    line: list[int] = []
    for index, segment in enumerate(segments):
        yield (line := [*(above for above in line if segments[above].end > segment.start), index])


def input_ids(branch: Branch) -> Ids:
    """The tokens that a model must read: those before the last trained one."""
    return branch.ids[: np.flatnonzero(branch.trained).max(initial=0)]


def tree_size(branches: Sequence[Branch]) -> int:
    ordered = sorted(map(input_ids, branches), key=sort_key)
    return sum(map(len, ordered)) - sum(common_prefix(*pair) for pair in pairwise(ordered))


def micro_batches(units: Sequence[Sequence[Branch]], budget: int, ways: int = 1) -> list[list[int]]:
    """Cut a step into trees of about equal size, at most `budget` tokens each. Returns indices into `units`.

    A unit's branches stay together, so one unit may exceed the budget. Units that share a prefix become neighbours.
    The trees will be dealt to `ways` ranks, so there are up to a multiple of that many.
    """
    order = sorted(range(len(units)), key=lambda index: sort_key(units[index][0].ids))
    sizes = [tree_size(units[index]) for index in order]
    firsts = [input_ids(units[index][0]) for index in order]
    shared = [0, *(common_prefix(*pair) for pair in pairwise(firsts))]

    def cut(limit: int) -> list[list[int]]:
        batches: list[list[int]] = []
        load = 0
        for index, size, saved in zip(order, sizes, shared, strict=False):
            if batches and load + size - saved <= limit:
                batches[-1].append(index)
                load += size - saved
            else:
                batches.append([index])
                load = size
        return batches

    # The lowest limit that needs no more trees leaves no small last one, which would run slowly.
    wanted = math.ceil(len(cut(budget)) / ways) * ways
    return cut(bisect_left(range(budget), True, key=lambda limit: len(cut(limit)) <= wanted))
