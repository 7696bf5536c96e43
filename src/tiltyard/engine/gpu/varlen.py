"""Tree attention as one call of FlashAttention for sequences of varying length, for GPUs.

Each segment is one sequence. Its queries are its own, and its keys are copies of its ancestors' followed by its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tiltyard.engine.tree import Segment, lineages

# As a window: any number of tokens to the left, and none to the right.
_CAUSAL = (-1, 0)


class VarlenLayout(NamedTuple):
    """A tree as FlashAttention's sequences."""

    key_nodes: Tensor
    """The node of each key, one sequence after another."""
    query_starts: Tensor
    """Where each sequence's queries start, followed by their total. FlashAttention calls this `cu_seq_q`."""
    key_starts: Tensor
    """The same for the keys."""
    max_queries: int
    """The most queries in one sequence."""
    max_keys: int
    """The most keys in one sequence."""


def copies_per_key(segments: Sequence[Segment]) -> float:
    """Return how many times the layout holds each of the tree's keys, on average."""
    sizes = [stop - start for start, stop, _ in segments]
    copies = sum(sizes[segment] for lineage in lineages(segments) for segment in lineage)
    return copies / sum(sizes)


def layout(segments: Sequence[Segment], device: torch.device) -> VarlenLayout:
    """Return the layout of the tree that has these segments."""
    query_nodes = [np.arange(start, stop) for start, stop, _ in segments]
    key_nodes = [np.concatenate([query_nodes[segment] for segment in lineage]) for lineage in lineages(segments)]
    query_counts = [len(nodes) for nodes in query_nodes]
    key_counts = [len(nodes) for nodes in key_nodes]
    return VarlenLayout(
        key_nodes=torch.from_numpy(np.concatenate(key_nodes)).to(device),
        query_starts=torch.tensor(np.cumsum([0, *query_counts]), dtype=torch.int32, device=device),
        key_starts=torch.tensor(np.cumsum([0, *key_counts]), dtype=torch.int32, device=device),
        max_queries=max(query_counts),
        max_keys=max(key_counts),
    )


def varlen(q: Tensor, k: Tensor, v: Tensor, sequences: VarlenLayout, scale: float | None) -> Tensor:
    """Return tree attention. Tensors are shaped [1, head, token, head size].

    The kernel lines a sequence's last query up with its last key, so every query sees all the ancestors' keys.
    """
    group_size = q.shape[1] // k.shape[1]
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(v.dtype) for tensor in (q, k, v))
    # torch 2.11 needs as many key heads as query heads.
    keys = k.index_select(0, sequences.key_nodes).repeat_interleave(group_size, dim=1)
    values = v.index_select(0, sequences.key_nodes).repeat_interleave(group_size, dim=1)
    out = varlen_attn(
        q,
        keys,
        values,
        sequences.query_starts,
        sequences.key_starts,
        sequences.max_queries,
        sequences.max_keys,
        scale=scale,
        window_size=_CAUSAL,
    )
    assert isinstance(out, Tensor)
    return out.transpose(0, 1).unsqueeze(0)
