"""Sliding windows on a tree: in such a layer, a token sees only itself and its nearest ancestors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiltyard.engine.attention import Attend, masked_attention, tree_attention
from tiltyard.engine.tree import Segment, Tree

Windows = Mapping[int, int]
"""By layer: how many tokens one sees, itself included."""
# No short probe can see a window. These are the families that a test holds to the stock model past theirs.
_KNOWN = {"mistral", "ministral3", "qwen2", "qwen3", "gemma3_text", "gemma4_text", "phi3", "olmo3"}
_QUERIES = 256


def sliding_windows(config: Any) -> Windows:
    window = getattr(config, "sliding_window", None)
    if not window or config.model_type not in _KNOWN:
        return {}
    # Mistral and Phi slide in every layer, whatever else their configs say.
    listed = None if config.model_type in ("mistral", "ministral3", "phi3") else config.layer_types
    return {at: window for at in range(config.num_hidden_layers) if not listed or listed[at] == "sliding_attention"}


def windowed_attention(tree: Tree, windows: Windows) -> Attend:
    whole, deepest = tree_attention(tree.segments), tree.positions.max()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if layer in windows and windows[layer] <= deepest:
            return _slid(q, k, v, tree.segments, windows[layer], scale)
        return whole(layer, q, k, v, scale)

    return attend


def _slid(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], window: int, scale: float | None) -> Tensor:
    """Each segment hands its last keys on to its children, so no mask is much wider than the window."""
    sizes, outputs = [stop - start for start, stop, _ in segments], []
    line: list[tuple[int, Tensor, Tensor]] = []
    for segment, *parts in zip(segments, *(part.to(v.dtype).split(sizes, 2) for part in (q, k, v)), strict=True):
        line = [above for above in line if above[0] > segment.start]
        keys, values = line[-1][1:] if line else (parts[1][:, :, :0], parts[2][:, :, :0])
        for queries, *new in zip(*(part.split(_QUERIES, 2) for part in parts), strict=True):
            keys, values = torch.cat([keys[:, :, -window:], new[0]], 2), torch.cat([values[:, :, -window:], new[1]], 2)
            places = torch.arange(keys.shape[2], device=q.device)
            back = places[-queries.shape[2] :, None] - places
            mask = (back >= 0) & (back < window)
            outputs.append(masked_attention(queries, keys, values, mask, scale))
        line.append((segment.end, keys, values))
    return torch.cat(outputs, 2)
