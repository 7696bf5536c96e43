"""Attention in which a token sees its ancestors alone, with no mask over the whole tree.

Tensors are [1, heads, tokens, head size]. Keys and values may have fewer heads than queries.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.engine.gpu.flex import block_mask, flex
from tiltyard.engine.gpu.varlen import growth, layout, varlen
from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.tree import Segment, lineages
from tiltyard.models.hardware import gpu_predates_ampere, is_out_of_memory

IMPLEMENTATION = "tiltyard"
# Up to this many, a fused call for each segment costs little, and nothing has to be compiled.
_FEW_SEGMENTS = 8
# Past so many copies of each key, as behind a long system prompt, they cost more than FlexAttention's masking.
_MOST_GROWTH = 3
# For each of a GPU's single calls: what it needs to know of a tree, and the call.
_KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "FlashAttention": (layout, varlen),
    "FlexAttention": (block_mask, flex),
}
# (layer, queries, keys, values, scale) to the output, shaped as the queries are.
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


def tree_attention(segments: Sequence[Segment]) -> Attend:
    @cache
    def kernel(*shape: Any) -> Callable[..., Tensor]:
        name = next((name for name in gpu_kernels(segments, shape[-2]) if kernel_agrees(name, *shape)), None)
        if name is None:
            return partial(gathered_attention, segments=segments)
        prepared = _KERNELS[name][0](segments, shape[-1])
        return lambda q, k, v, scale: _KERNELS[name][1](q, k, v, prepared, scale)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        alike = q.shape[-1] == v.shape[-1]
        if q.is_cpu and alike:
            return _MergedAttention.apply(q.to(v.dtype), k.to(v.dtype), v, segments, softmax_scale(q, scale))
        if q.is_cuda and alike:
            return kernel(q.shape[1], k.shape[1], q.shape[-1], v.dtype, q.device)(q, k, v, scale=scale)
        return gathered_attention(q, k, v, segments, scale)

    return attend


def gpu_kernels(segments: Sequence[Segment], dtype: torch.dtype) -> list[str]:
    """Those that suit this tree, the best first. FlashAttention takes no fp32."""
    if gpu_predates_ampere():
        return []
    flash = dtype != torch.float32 and len(segments) > 1 and growth(segments) <= _MOST_GROWTH
    return ["FlashAttention"] * flash + ["FlexAttention"] * (len(segments) > _FEW_SEGMENTS)


def softmax_scale(q: Tensor, scale: float | None) -> float:
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


@cache
def kernel_agrees(name: str, heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernel runs for this shape here, and gives `gathered`'s output and gradients."""
    segments = [Segment(0, 70, 300), Segment(70, 200, 200), Segment(200, 300, 300), Segment(300, 333, 333)]
    draw, (prepare, kernel) = torch.Generator().manual_seed(0), _KERNELS[name]
    parts = [torch.randn(1, count, 333, size, generator=draw) for count in (heads, key_heads, key_heads)]
    q, k, v = (part.to(device, dtype).requires_grad_() for part in parts)
    # The hooks keep a checkpointed layer, which this may run inside, from counting these tensors as its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        try:
            outputs = kernel(q, k, v, prepare(segments, device), 0.2), gathered_attention(q, k, v, segments, 0.2)
            ours, theirs = ([out, *torch.autograd.grad(out.square().sum(), (q, k, v))] for out in outputs)
            pairs = zip(ours, theirs, strict=True)
            if all((one - other).float().norm() < 0.03 * other.float().norm() for one, other in pairs):
                return True
            reason = "its result differs"
        except Exception as error:  # Each card has its own limits, and FlexAttention needs Triton and a C compiler.
            if is_out_of_memory(error):  # That says nothing about the kernel, and this answer is kept for good.
                raise
            reason = first_line(error)
    say(f"{name} is not used, so attention runs more slowly: {reason}.")
    return False


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attention under a dense mask, shaped [query, key].

    On a GPU, no fused kernel takes both a mask and fewer key heads than query heads, and the fallback builds every
    score. So the keys and values are repeated there. The CPU's fused kernel needs no such copies.
    """
    if q.is_cpu:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


def gathered_attention(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float | None) -> Tensor:
    """Each segment attends to a copy of its ancestors' keys. A GPU's fused kernels apply this mask unbuilt."""
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    sizes = [stop - start for start, stop, _ in segments]
    queries, keys, values = (part.to(v.dtype).split(sizes, 2) for part in (q, k, v))
    outputs: list[Tensor] = []
    for index, line in enumerate(lineages(segments)):
        key, value = (torch.cat([parts[above] for above in line], 2) for parts in (keys, values))
        mask = causal_lower_right(sizes[index], key.shape[2])
        outputs.append(scaled_dot_product_attention(queries[index], key, value, mask, scale=scale))
    return torch.cat(outputs, 2)


class _MergedAttention(torch.autograd.Function):
    """The CPU's way: no copies and no masks."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
        out, lse = merged_attention(q, k, v, segments, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments, ctx.scale = segments, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *merged_attention_backward(grad, q, k, v, out, lse, ctx.segments, ctx.scale), None, None


@with_c_kernel(calls.tree)
def merged_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores.

    A segment's keys are seen by its own tokens causally and by all its descendants, which come next. That is one
    causal call with more queries than keys. The calls' outputs are merged by their log-sum-exps.
    """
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
    return out, lse


@with_c_kernel(calls.tree_backward)
def merged_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, ...]:
    """Given the merged output and log-sum-exps, the backward kernel yields each call's exact share of the gradient."""
    dq, dk, dv = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    for start, stop, end in segments:
        seers, seen = (slice(None), slice(None), slice(start, end)), (slice(None), slice(None), slice(start, stop))
        share, dk[seen], dv[seen] = kernel(
            grad[seers], q[seers], k[seen], v[seen], out[seers], lse[seers], 0.0, True, scale=scale
        )
        dq[seers].add_(share)
    return dq, dk, dv


def _dispatch(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, None]:
    """A model that is handed `tiltyard_attend` uses it. Otherwise it runs exactly as under `sdpa`."""
    attend = options.pop("tiltyard_attend", None)
    if attend is None:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    return attend(module.layer_idx, q, k, v, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
