"""A batch as a prefix tree: tokens that sequences share appear once, and nothing is padded.

A node is one token of the tree. Nodes are numbered in depth-first order, so a node's descendants come right after it.
The sequences `A B C D`, `A B E` and `F G` become seven nodes in four segments:

    node       0  1  2  3  4  5  6
    token      A  B  C  D  E  F  G
    position   0  1  2  3  2  0  1
    segment    [--]  [--]  |  [--]

The model reads the nodes as one long row, in which each attends to itself and its ancestors alone. Every sequence then
gets the result that it would get by itself, while a system prompt, or the prompt of several answers, is computed once.

The sequences come from `Branch`es. A branch is one whole sequence from its first token, such as `A B E`, with a mask of
the tokens that are trained.
"""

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
"""The token ids of one sequence."""


class Segment(NamedTuple):
    """A run of nodes with no fork in it. Its own nodes are `start:stop`, and their descendants are `stop:end`.

    In the example above, `A B` is `Segment(start=0, stop=2, end=5)`.
    """

    start: int
    stop: int
    end: int


@dataclass
class Tree:
    """Some sequences, merged where they begin alike. Sequences that share nothing give it several roots."""

    tokens: NDArray[np.int64]
    """The token id of each node."""
    positions: NDArray[np.int64]
    """The position of each node in its sequences, which is its depth in the tree."""
    segments: list[Segment]
    """The segments, which together cover every node, in order."""
    paths: list[NDArray[np.int64]]
    """For each sequence, in the order given, the node of each of its tokens."""


def build_tree(sequences: Sequence[Ids]) -> Tree:
    """Return the prefix tree of the sequences.

    Once they are sorted, whatever a sequence shares with any earlier one it shares with the one just before it. So
    each follows that one's path as far as they agree, and adds a node for each of its other tokens.
    """
    max_nodes = sum(map(len, sequences))
    tokens = np.empty(max_nodes, np.int64)
    positions = np.empty(max_nodes, np.int64)
    subtree_ends = np.empty(max_nodes, np.int64)  # For each node, one past its last descendant.
    node_count = 0

    previous_ids = np.empty(0, np.int32)
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    for index in sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index])):
        ids = sequences[index]
        shared = common_prefix(previous_ids, ids)
        new_nodes = np.arange(node_count, node_count + len(ids) - shared)
        tokens[new_nodes] = ids[shared:]
        positions[new_nodes] = np.arange(shared, len(ids))
        node_count += len(new_nodes)
        path = np.concatenate([path[:shared], new_nodes])
        paths[index] = path
        subtree_ends[path] = node_count
        previous_ids = ids

    return Tree(tokens[:node_count], positions[:node_count], _segments(subtree_ends[:node_count]), paths)


def _segments(subtree_ends: NDArray[np.int64]) -> list[Segment]:
    """Return a tree's segments. Neighbouring nodes are in one segment if their subtrees end at the same node."""
    if not len(subtree_ends):
        return []
    later_starts = np.flatnonzero(np.diff(subtree_ends)) + 1
    bounds = [0, *later_starts.tolist(), len(subtree_ends)]
    return [Segment(start, stop, end=int(subtree_ends[start])) for start, stop in pairwise(bounds)]


def sort_key(ids: Ids) -> bytes:
    """Return a key that sorts sequences with a common prefix next to each other. Any such order will do."""
    return ids.tobytes()


def common_prefix(first: Ids, second: Ids) -> int:
    """Return the number of leading tokens that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def lineages(segments: Sequence[Segment]) -> Iterator[list[int]]:
    """Yield for each segment the indices of the segments that it attends to: its ancestors, and then itself."""
    lineage: list[int] = []
    for index, segment in enumerate(segments):
        ancestors = [earlier for earlier in lineage if segments[earlier].end > segment.start]
        lineage = [*ancestors, index]
        yield lineage


def input_ids(branch: Branch) -> Ids:
    """Return the tokens of a branch that the model must read, which are those before its last trained token."""
    last_trained = np.flatnonzero(branch.trained).max(initial=0)
    return branch.ids[:last_trained]


def tree_size(branches: Sequence[Branch]) -> int:
    """Return the number of nodes in the tree of the branches' inputs, without building it."""
    sequences = sorted(map(input_ids, branches), key=sort_key)
    shared = sum(common_prefix(before, after) for before, after in pairwise(sequences))
    return sum(map(len, sequences)) - shared


def micro_batches(units: Sequence[Sequence[Branch]], budget: int, rank_count: int = 1) -> list[list[int]]:
    """Split `units` into trees of about equal size and at most `budget` nodes. Returns each tree's units, as indices.

    A unit is some branches that must be in one forward pass, such as the two answers of a preference pair. It is never
    split, so a tree of one unit may exceed the budget. Units that share a prefix become neighbours. The trees will be
    shared among `rank_count` processes, so their number is raised to a multiple of that where the units allow.
    """
    order = sorted(range(len(units)), key=lambda index: sort_key(units[index][0].ids))
    sizes = [tree_size(units[index]) for index in order]
    first_branches = [input_ids(units[index][0]) for index in order]
    shared_with_previous = [0, *(common_prefix(before, after) for before, after in pairwise(first_branches))]

    def fill_trees(limit: int) -> list[list[int]]:
        """Take the units in order, and start a new tree whenever the next would make it exceed `limit` nodes."""
        batches: list[list[int]] = []
        node_count = 0
        for index, size, shared in zip(order, sizes, shared_with_previous, strict=False):
            if batches and node_count + size - shared <= limit:
                batches[-1].append(index)
                node_count += size - shared
            else:
                batches.append([index])
                node_count = size
        return batches

    # Filling trees to the budget could leave a small last one, which would run slowly. The lowest limit that needs no
    # more trees evens them out.
    tree_count = math.ceil(len(fill_trees(budget)) / rank_count) * rank_count
    lowest_limit = bisect_left(range(budget), True, key=lambda limit: len(fill_trees(limit)) <= tree_count)
    return fill_trees(lowest_limit)
