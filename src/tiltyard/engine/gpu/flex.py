"""Tree attention as one FlexAttention call, for GPUs. Blocks of the mask that hold no ancestor are never visited."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from tiltyard.engine.tree import Segment

BLOCK = 128


def block_mask(segments: Sequence[Segment], device: torch.device) -> BlockMask:
    """Padded to whole blocks, with each padding token seeing itself alone."""
    sizes, size = torch.tensor([stop - start for start, stop, _ in segments]), segments[-1].stop
    ends = torch.tensor([segment.end for segment in segments]).repeat_interleave(sizes)
    ends = torch.cat([ends, torch.arange(size, _padded(size)) + 1]).to(device)
    starts = torch.arange(0, len(ends), BLOCK, device=device)
    seen = (starts <= starts[:, None]) & (ends.view(-1, BLOCK).amax(1) > starts[:, None])
    counts, order = seen.sum(1).int(), seen.int().argsort(dim=1, descending=True, stable=True).int()

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(counts[None, None], order[None, None], BLOCK_SIZE=BLOCK, mask_mod=is_ancestor)


def flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    size = q.shape[2]
    q, k, v = (pad(part.to(v.dtype), (0, 0, 0, _padded(size) - size)).contiguous() for part in (q, k, v))
    # Each shape of head needs a form with gradients and one without.
    with torch._dynamo.config.patch(recompile_limit=32):
        return _kernel()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)[:, :, :size]


def _padded(size: int) -> int:
    """The compiler would make a form of its own for a single block."""
    return max(2 * BLOCK, size + -size % BLOCK)


@cache
def _kernel() -> Callable[..., Tensor]:
    """Without `fullgraph`, one form too many would quietly build every score."""
    if (kernel := torch.compile(flex_attention, dynamic=True, fullgraph=True)) is flex_attention:
        raise RuntimeError("compiling is turned off")
    return kernel
