"""Attention in which a token sees its ancestors alone, with no mask over the whole tree.

Tensors are [1, heads, tokens, head size]. Keys and values may have fewer heads than queries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from tiltyard.engine.tree import Segment

IMPLEMENTATION = "tiltyard"
# (layer, queries, keys, values, scale) to the output, shaped as the queries are.
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


def tree_attention(segments: Sequence[Segment]) -> Attend:
    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if q.is_cpu and q.shape[-1] == v.shape[-1]:
            return _Merged.apply(q.to(v.dtype), k.to(v.dtype), v, segments, scale)
        return gathered(q, k, v, segments, scale)

    return attend


def gathered(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float | None) -> Tensor:
    """Each segment attends to a copy of its ancestors' keys. A GPU's fused kernels apply this mask unbuilt."""
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    sizes = [stop - start for start, stop, _ in segments]
    queries, keys, values = (part.to(v.dtype).split(sizes, 2) for part in (q, k, v))
    outputs: list[Tensor] = []
    line: list[int] = []
    for index, segment in enumerate(segments):
        line = [*(above for above in line if segments[above].end > segment.start), index]
        key, value = (torch.cat([parts[above] for above in line], 2) for parts in (keys, values))
        mask = causal_lower_right(sizes[index], key.shape[2])
        outputs.append(scaled_dot_product_attention(queries[index], key, value, mask, scale=scale))
    return torch.cat(outputs, 2)


class _Merged(torch.autograd.Function):
    """The CPU's way: no copies and no masks.

    A segment's keys are seen by its own tokens causally and by all its descendants, which come next. That is one
    causal call with more queries than keys. The calls' outputs are merged by their log-sum-exps, and the backward
    kernel, given the merged ones, yields each call's exact share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float | None) -> Tensor:
        out = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3]).transpose(1, 2)
        lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
        covered = 0
        for start, stop, end in segments:
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, start:end], k[:, :, start:stop], v[:, :, start:stop], is_causal=True, scale=scale
            )
            if start >= covered:
                out[:, :, start:end], lse[:, :, start:end], covered = part, part_lse, end
            else:
                above = lse[:, :, start:end]
                out[:, :, start:end].lerp_(part, (part_lse - above).sigmoid_().unsqueeze(-1).to(part.dtype))
                above.copy_(torch.logaddexp(above, part_lse))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments, ctx.scale = segments, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        for start, stop, end in ctx.segments:
            seers, seen = (slice(None), slice(None), slice(start, end)), (slice(None), slice(None), slice(start, stop))
            share, dk[seen], dv[seen] = kernel(
                grad[seers], q[seers], k[seen], v[seen], out[seers], lse[seers], 0.0, True, scale=ctx.scale
            )
            dq[seers].add_(share)
        return dq, dk, dv, None, None


def _dispatch(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    """A model that is handed `tiltyard_attend` uses it. Otherwise it runs exactly as under `sdpa`."""
    attend = options.pop("tiltyard_attend", None)
    if attend is None:
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    return attend(module.layer_idx, q, k, v, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
