"""Sliding windows on a tree: in such a layer, a token attends only to itself and its nearest ancestors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltyard.engine.attention import Attend, masked_attention, tree_attention
from tiltyard.engine.tree import Segment, Tree

Windows = Mapping[int, int]
"""By the index of each layer that has a window: how many tokens a token attends to, itself included."""

# No short probe can see a window. These are the families that a test holds to the stock model past theirs.
_TESTED_FAMILIES = {"mistral", "ministral3", "qwen2", "qwen3", "gemma3_text", "gemma4_text", "phi3", "olmo3"}
# These have a window in every layer, whatever else their configs say.
_ALWAYS_SLIDING = {"mistral", "ministral3", "phi3"}
_QUERIES_PER_CALL = 256


def sliding_windows(config: Any) -> Windows:
    """Return a model's sliding windows. It is empty too for a family whose windows a tree is not known to copy."""
    window = getattr(config, "sliding_window", None)
    if not window or config.model_type not in _TESTED_FAMILIES:
        return {}
    layers = range(config.num_hidden_layers)
    if config.model_type in _ALWAYS_SLIDING or not config.layer_types:
        return dict.fromkeys(layers, window)
    return {layer: window for layer in layers if config.layer_types[layer] == "sliding_attention"}


def windowed_attention(tree: Tree, windows: Windows) -> Attend:
    """Return the tree's attention, through a sliding window in each layer whose window is shorter than the tree."""
    full_attention = tree_attention(tree.segments)
    last_position = tree.positions.max()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if layer in windows and windows[layer] <= last_position:
            return _sliding_attention(q, k, v, tree.segments, windows[layer], scale)
        return full_attention(layer, q, k, v, scale)

    return attend


class _Ancestor(NamedTuple):
    """A segment's `end`, and the last keys and values on the path through it."""

    end: int
    keys: Tensor
    values: Tensor


def _sliding_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], window: int, scale: float | None
) -> Tensor:
    """Return tree attention through a window.

    Each segment hands its last keys and values on to its children, so no mask is much wider than the window.
    """
    sizes = [stop - start for start, stop, _ in segments]
    by_segment = (tensor.to(v.dtype).split(sizes, dim=2) for tensor in (q, k, v))
    outputs = []
    ancestors: list[_Ancestor] = []
    for segment, segment_q, segment_k, segment_v in zip(segments, *by_segment, strict=True):
        ancestors = [ancestor for ancestor in ancestors if ancestor.end > segment.start]
        if ancestors:
            _, keys, values = ancestors[-1]
        else:
            keys = segment_k[:, :, :0]
            values = segment_v[:, :, :0]

        chunks = (tensor.split(_QUERIES_PER_CALL, dim=2) for tensor in (segment_q, segment_k, segment_v))
        for queries, new_keys, new_values in zip(*chunks, strict=True):
            keys = torch.cat([keys[:, :, -window:], new_keys], dim=2)
            values = torch.cat([values[:, :, -window:], new_values], dim=2)
            positions = torch.arange(keys.shape[2], device=q.device)
            distance = positions[-queries.shape[2] :, None] - positions  # [query, key]
            mask = (distance >= 0) & (distance < window)
            outputs.append(masked_attention(queries, keys, values, mask, scale))
        ancestors.append(_Ancestor(segment.end, keys, values))
    return torch.cat(outputs, dim=2)
