"""Keys and values that outlive a request: a shared system prompt's, and a conversation's until its next turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tiltyard.engine.attention import Attend
from tiltyard.engine.tree import Ids, Tree, common_prefix
from tiltyard.engine.windows import Windows

Past = dict[int, tuple[Tensor, Tensor]]
"""By layer: keys and values, each [head, position, head size]."""
_PROMPTS, _TOKENS, _LEAST = 4, 16_384, 8
# The mask below is dense. A token's products cost about as much as this many of its cells.
_CELLS_A_TOKEN = 1024


@dataclass(eq=False)
class Kept:
    ids: Ids
    past: Past

    def shared_with(self, prompts: Sequence[Ids]) -> int:
        """Each prompt has at least its last token left to compute."""
        return min(common_prefix(self.ids, ids[:-1]) for ids in prompts)

    def start(self, size: int) -> Past:
        return {layer: (keys[:, :size], values[:, :size]) for layer, (keys, values) in self.past.items() if size}


@dataclass
class History:
    """Its owner passes it with each turn of one conversation, and drops it when the weights change."""

    kept: Kept | None = None


class Prefixes:
    """The starts of recent prompts."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []

    def find(self, prompts: Sequence[Ids]) -> tuple[int, Past]:
        """The longest kept start of all the prompts, if reading it is cheaper than computing it again."""
        shared = [kept.shared_with(prompts) for kept in self._kept]
        size = max(shared, default=0)
        rest = sum(len(ids) - size for ids in prompts)
        if size < _LEAST or (rest > size and rest * rest > _CELLS_A_TOKEN * size):
            return 0, {}
        self._kept.append(kept := self._kept.pop(shared.index(size)))
        return size, kept.start(size)

    def keep(self, ids: Ids, past: Past) -> None:
        """It replaces a prompt that it shares most of, so that one system prompt takes one place."""
        self._kept = [one for one in self._kept if 2 * common_prefix(one.ids, ids) < len(one.ids)] + [Kept(ids, past)]
        while len(self._kept) > _PROMPTS or sum(len(one.ids) for one in self._kept) > _TOKENS:
            del self._kept[0]


def behind(past: Past, tree: Tree, windows: Windows) -> Attend:
    """Each token sees the past and its own ancestors in the tree, as far as any window reaches."""
    first, nodes = next(iter(past.values()))[0], np.arange(len(tree.tokens))
    ends = np.repeat([one.end for one in tree.segments], [one.stop - one.start for one in tree.segments])
    ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    seen, places = np.pad(ancestors, ((0, 0), (first.shape[1], 0)), constant_values=True), tree.positions[:, None]
    near = {size: seen & (np.r_[: first.shape[1], tree.positions] > places - size) for size in {*windows.values()}}
    masks = {size: torch.from_numpy(mask).to(first.device) for size, mask in {0: seen, **near}.items()}

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keys, values = (
            torch.cat([old[None], new.to(old.dtype)], 2) for old, new in zip(past[layer], (k, v), strict=True)
        )
        mask = masks[windows.get(layer, 0)]
        return scaled_dot_product_attention(q.to(keys.dtype), keys, values, mask, scale=scale, enable_gqa=True)

    return attend


def side_by_side(attends: Sequence[Attend], sizes: list[int]) -> Attend:
    """For trees that lie one after another, and see nothing of each other."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        parts = zip(attends, q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), strict=True)
        return torch.cat([own(layer, *part, scale) for own, *part in parts], 2)  # type: ignore[call-arg]

    return attend if len(attends) > 1 else attends[0]
