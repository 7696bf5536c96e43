"""Keys and values that outlive a request: a shared system prompt's, and a conversation's until its next turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tiltyard.engine.attention import Attend, masked_attention
from tiltyard.engine.tree import Ids, Segment, Tree, common_prefix
from tiltyard.engine.windows import Windows, windowed_attention

LayerKV = dict[int, tuple[Tensor, Tensor]]
"""By layer: keys and values, each [head, position, head size]."""
_PROMPTS, _TOKENS, _LEAST = 4, 16_384, 8


@dataclass(eq=False)
class Kept:
    ids: Ids
    past: LayerKV

    def shared_with(self, prompts: Sequence[Ids]) -> int:
        """Each prompt has at least its last token left to compute."""
        return min(common_prefix(self.ids, ids[:-1]) for ids in prompts)

    def start(self, size: int) -> LayerKV:
        return {layer: (keys[:, :size], values[:, :size]) for layer, (keys, values) in self.past.items() if size}


@dataclass
class History:
    """Its owner passes it with each turn of one conversation, and drops it when the weights change."""

    kept: Kept | None = None


class Prefixes:
    """The starts of recent prompts."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []

    def known(self, prompts: Sequence[Ids]) -> int:
        """The length of the longest kept start of all the prompts, if it is worth reading."""
        size = max((kept.shared_with(prompts) for kept in self._kept), default=0)
        return size if size >= _LEAST else 0

    def find(self, prompts: Sequence[Ids]) -> tuple[int, LayerKV]:
        shared = [kept.shared_with(prompts) for kept in self._kept]
        if (size := max(shared, default=0)) < _LEAST:
            return 0, {}
        self._kept.append(kept := self._kept.pop(shared.index(size)))
        return size, kept.start(size)

    def keep(self, ids: Ids, past: LayerKV) -> None:
        """It replaces a prompt that it shares most of, so that one system prompt takes one place."""
        self._kept = [one for one in self._kept if 2 * common_prefix(one.ids, ids) < len(one.ids)] + [Kept(ids, past)]
        while len(self._kept) > _PROMPTS or sum(len(one.ids) for one in self._kept) > _TOKENS:
            del self._kept[0]


def behind(past: LayerKV, tree: Tree, windows: Windows) -> Attend:
    """Each token sees the past and its own ancestors in the tree, as far as any window reaches."""
    first = next(iter(past.values()))[0]
    known = first.shape[1]
    inner = (
        _masked(known, tree, windows, first.device) if 2 * len(tree.tokens) < known else _rooted(known, tree, windows)
    )

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keys, values = (
            torch.cat([old[None], new.to(old.dtype)], 2) for old, new in zip(past[layer], (k, v), strict=True)
        )
        return inner(layer, q.to(keys.dtype), keys, values, scale)

    return attend


def _masked(known: int, tree: Tree, windows: Windows, device: torch.device) -> Attend:
    """For a few new tokens, since the mask is dense."""
    nodes = np.arange(len(tree.tokens))
    ends = np.repeat([one.end for one in tree.segments], [one.stop - one.start for one in tree.segments])
    ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    seen, places = np.pad(ancestors, ((0, 0), (known, 0)), constant_values=True), tree.positions[:, None]
    near = {size: seen & (np.r_[:known, tree.positions] > places - size) for size in {*windows.values()}}
    masks = {size: torch.from_numpy(mask).to(device) for size, mask in {0: seen, **near}.items()}
    return lambda layer, q, k, v, scale: masked_attention(q, k, v, masks[windows.get(layer, 0)], scale)


def _rooted(known: int, tree: Tree, windows: Windows) -> Attend:
    """For many. The past becomes the tree's root, with blank queries."""
    moved = [Segment(*(known + node for node in one)) for one in tree.segments]
    segments = [Segment(0, known, known + len(tree.tokens)), *moved]
    whole = windowed_attention(replace(tree, positions=np.r_[:known, tree.positions], segments=segments), windows)
    return lambda layer, q, k, v, scale: whole(layer, pad(q, (0, 0, known, 0)), k, v, scale)[:, :, known:]


def side_by_side(attends: Sequence[Attend], sizes: list[int]) -> Attend:
    """For trees that lie one after another, and see nothing of each other."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        parts = zip(attends, q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), strict=True)
        return torch.cat([own(layer, *part, scale) for own, *part in parts], 2)  # type: ignore[call-arg]

    return attend if len(attends) > 1 else attends[0]
