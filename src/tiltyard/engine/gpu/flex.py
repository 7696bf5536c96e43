"""Tree attention as one FlexAttention call, for GPUs. Blocks of the mask that hold no ancestor are never visited."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from tiltyard.engine.tree import Segment

BLOCK = 128
"""The tokens along each side of a block of the mask."""
# Each shape of head is compiled once with gradients and once without.
_RECOMPILE_LIMIT = 32


def block_mask(segments: Sequence[Segment], device: torch.device) -> BlockMask:
    """Return the tree's mask. It is padded to whole blocks, with each padding token attending to itself alone."""
    sizes = torch.tensor([stop - start for start, stop, _ in segments])
    tokens = segments[-1].stop
    # For each token, one past its last descendant.
    node_ends = torch.tensor([segment.end for segment in segments]).repeat_interleave(sizes)
    padding_ends = torch.arange(tokens, _padded_length(tokens)) + 1
    subtree_ends = torch.cat([node_ends, padding_ends]).to(device)

    # These three are shaped [query block, key block].
    block_starts = torch.arange(0, len(subtree_ends), BLOCK, device=device)
    is_causal = block_starts <= block_starts[:, None]
    reaches_queries = subtree_ends.view(-1, BLOCK).amax(1) > block_starts[:, None]
    visited = is_causal & reaches_queries
    visited_counts = visited.sum(1).int()
    visited_first = visited.int().argsort(dim=1, descending=True, stable=True).int()

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_ends[key])

    return BlockMask.from_kv_blocks(
        visited_counts[None, None], visited_first[None, None], BLOCK_SIZE=BLOCK, mask_mod=is_ancestor
    )


def flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Return tree attention under a mask from `block_mask`. Tensors are shaped [1, head, token, head size]."""
    tokens = q.shape[2]
    padding = (0, 0, 0, _padded_length(tokens) - tokens)
    q, k, v = (pad(tensor.to(v.dtype), padding).contiguous() for tensor in (q, k, v))
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
        return _kernel()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)[:, :, :tokens]


def _padded_length(tokens: int) -> int:
    """Round up to whole blocks, and to at least two, since a single block would be compiled as a case of its own."""
    return max(2 * BLOCK, tokens + -tokens % BLOCK)


@cache
def _kernel() -> Callable[..., Tensor]:
    """Return FlexAttention, compiled. Without `fullgraph`, one recompile too many would quietly build every score."""
    kernel = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    if kernel is flex_attention:
        raise RuntimeError("compiling is turned off")
    return kernel
