"""Keys and values that outlive a request, and the attention of new tokens that follow them.

`PrefixCache` holds those of recent prompts, so that a shared system prompt is computed once. A `History` holds those of
one conversation until its next turn.
"""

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
"""One sequence's keys and values by layer, each shaped [head, position, head size]."""

_MAX_CACHED_PROMPTS = 4
_MAX_CACHED_TOKENS = 16_384
# A shorter prefix is not worth reading from the cache.
_MIN_PREFIX_TOKENS = 8
_NO_WINDOW = 0


@dataclass(eq=False)
class CachedPrefix:
    """A cached prefix: some tokens, with their keys and values. It is compared and hashed by identity."""

    ids: Ids
    past: LayerKV

    def shared_with(self, prompts: Sequence[Ids]) -> int:
        """Return how many of these tokens start all the prompts. Each has at least its last token left to compute."""
        return min(common_prefix(self.ids, prompt[:-1]) for prompt in prompts)

    def truncated(self, length: int) -> LayerKV:
        """Return the keys and values of the first `length` tokens, uncopied. For no tokens it is empty."""
        if not length:
            return {}
        return {layer: (keys[:, :length], values[:, :length]) for layer, (keys, values) in self.past.items()}


@dataclass
class History:
    """Carries a conversation's keys and values from one turn to the next.

    Its owner passes it with each turn's request, and drops it when the weights change.
    """

    kept: CachedPrefix | None = None


class PrefixCache:
    """The prefix cache: the keys and values of a few recent prompts. The least recently used gives way."""

    def __init__(self) -> None:
        self._entries: list[CachedPrefix] = []  # The least recently used comes first.

    def cached_length(self, prompts: Sequence[Ids]) -> int:
        """Return the length that `find` would, without counting that as a use."""
        length = max((entry.shared_with(prompts) for entry in self._entries), default=0)
        return length if length >= _MIN_PREFIX_TOKENS else 0

    def find(self, prompts: Sequence[Ids]) -> tuple[int, LayerKV]:
        """Return the length, and the keys and values, of the longest cached prefix of all the prompts."""
        lengths = [entry.shared_with(prompts) for entry in self._entries]
        longest = max(lengths, default=0)
        if longest < _MIN_PREFIX_TOKENS:
            return 0, {}
        entry = self._entries.pop(lengths.index(longest))
        self._entries.append(entry)
        return longest, entry.truncated(longest)

    def keep(self, ids: Ids, past: LayerKV) -> None:
        """Cache a prompt. It replaces any of which it shares half or more, so one system prompt takes one entry."""
        entries = [entry for entry in self._entries if 2 * common_prefix(entry.ids, ids) < len(entry.ids)]
        entries.append(CachedPrefix(ids, past))
        while len(entries) > _MAX_CACHED_PROMPTS or sum(len(entry.ids) for entry in entries) > _MAX_CACHED_TOKENS:
            del entries[0]
        self._entries = entries


def attention_after_prefix(past: LayerKV, tree: Tree, windows: Windows) -> Attend:
    """Return the attention of a tree that follows a cached prefix.

    Each token attends to the prefix and to its own ancestors in the tree, as far as any window reaches.
    """
    any_keys, _ = next(iter(past.values()))
    prefix_length = any_keys.shape[1]
    if 2 * len(tree.tokens) < prefix_length:
        attend_joined = _with_dense_mask(prefix_length, tree, windows, any_keys.device)
    else:
        attend_joined = _with_prefix_as_root(prefix_length, tree, windows)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        past_keys, past_values = past[layer]
        keys = torch.cat([past_keys[None], k.to(past_keys.dtype)], dim=2)
        values = torch.cat([past_values[None], v.to(past_values.dtype)], dim=2)
        return attend_joined(layer, q.to(keys.dtype), keys, values, scale)

    return attend


def _with_dense_mask(prefix_length: int, tree: Tree, windows: Windows, device: torch.device) -> Attend:
    """Return the attention of a tree's queries over the prefix's keys and its own. The mask suits a few new tokens."""
    nodes = np.arange(len(tree.tokens))
    segment_sizes = [segment.stop - segment.start for segment in tree.segments]
    subtree_ends = np.repeat([segment.end for segment in tree.segments], segment_sizes)
    is_ancestor = (nodes <= nodes[:, None]) & (nodes[:, None] < subtree_ends)  # [query, key]
    visible = np.pad(is_ancestor, ((0, 0), (prefix_length, 0)), constant_values=True)

    masks = {_NO_WINDOW: torch.from_numpy(visible).to(device)}
    for window in set(windows.values()):
        in_window = _joined_positions(prefix_length, tree) > tree.positions[:, None] - window
        masks[window] = torch.from_numpy(visible & in_window).to(device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        return masked_attention(q, k, v, masks[windows.get(layer, _NO_WINDOW)], scale)

    return attend


def _with_prefix_as_root(prefix_length: int, tree: Tree, windows: Windows) -> Attend:
    """Return the same for many new tokens. The prefix becomes the tree's root, with queries of zero."""
    root = Segment(start=0, stop=prefix_length, end=prefix_length + len(tree.tokens))
    shifted = [Segment(*(prefix_length + node for node in segment)) for segment in tree.segments]
    joined = replace(tree, positions=_joined_positions(prefix_length, tree), segments=[root, *shifted])
    attend_joined = windowed_attention(joined, windows)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        padded_queries = pad(q, (0, 0, prefix_length, 0))
        return attend_joined(layer, padded_queries, k, v, scale)[:, :, prefix_length:]

    return attend


def _joined_positions(prefix_length: int, tree: Tree) -> np.ndarray:
    """Return the positions of the prefix's tokens, followed by those of the tree's nodes."""
    return np.concatenate([np.arange(prefix_length), tree.positions])


def side_by_side(attends: Sequence[Attend], sizes: list[int]) -> Attend:
    """Return the attention of trees that lie one after another, with `sizes` nodes, and see nothing of each other."""
    if len(attends) == 1:
        return attends[0]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        trees = zip(attends, q.split(sizes, dim=2), k.split(sizes, dim=2), v.split(sizes, dim=2), strict=True)
        outputs = [attend_tree(layer, queries, keys, values, scale) for attend_tree, queries, keys, values in trees]
        return torch.cat(outputs, dim=2)

    return attend
