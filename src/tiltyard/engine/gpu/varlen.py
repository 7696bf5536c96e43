"""Tree attention as one FlashAttention call, for GPUs. A segment is a sequence behind its ancestors' keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tiltyard.engine.tree import Segment, lineages


class VarlenLayout(NamedTuple):
    nodes: Tensor
    """The keys of each segment's line, one segment after another."""
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def growth(segments: Sequence[Segment]) -> float:
    """The copies that are needed for each key."""
    sizes = [stop - start for start, stop, _ in segments]
    return sum(sizes[above] for line in lineages(segments) for above in line) / sum(sizes)


def layout(segments: Sequence[Segment], device: torch.device) -> VarlenLayout:
    own = [np.arange(start, stop) for start, stop, _ in segments]
    seen = [np.concatenate([own[above] for above in line]) for line in lineages(segments)]
    sizes = [[*map(len, parts)] for parts in (own, seen)]
    starts = (torch.tensor(np.cumsum([0, *some]), dtype=torch.int32, device=device) for some in sizes)
    return VarlenLayout(torch.from_numpy(np.concatenate(seen)).to(device), next(starts), next(starts), *map(max, sizes))


def varlen(q: Tensor, k: Tensor, v: Tensor, laid: VarlenLayout, scale: float | None) -> Tensor:
    """The kernel lines a sequence's last query up with its last key, so the ancestors' keys are all seen."""
    group = q.shape[1] // k.shape[1]
    q, k, v = (part.squeeze(0).transpose(0, 1).to(v.dtype) for part in (q, k, v))
    # torch 2.11 needs as many key heads as query heads.
    keys, values = (part.index_select(0, laid.nodes).repeat_interleave(group, 1) for part in (k, v))
    out = varlen_attn(q, keys, values, *laid[1:], scale=scale, window_size=(-1, 0))
    assert isinstance(out, Tensor)
    return out.transpose(0, 1).unsqueeze(0)
