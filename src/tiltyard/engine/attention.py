"""Tree attention: each token attends to itself and its ancestors, with no mask over the whole tree.

Queries, keys and values (`q`, `k`, `v`) are shaped [1, head, token, head size]. Keys and values may have fewer heads
than queries. `tree_attention` chooses among ways that give the same result:

- `merged_attention`, on a CPU, makes one causal call for each segment and merges their outputs.
- FlashAttention (`gpu/varlen.py`) and FlexAttention (`gpu/flex.py`) each make one call for the whole tree.
- `gathered_attention` copies each segment's ancestors in front of it. It runs anywhere, and is the reference.

Importing this module registers an attention implementation with transformers, through which a stock model uses these.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.engine.gpu.flex import block_mask, flex
from tiltyard.engine.gpu.varlen import copies_per_key, layout, varlen
from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.tree import Segment, lineages
from tiltyard.models.hardware import gpu_predates_ampere, is_out_of_memory

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""Computes a layer's attention: from (layer index, q, k, v, scale) to the output, which is shaped as `q` is."""

IMPLEMENTATION = "tiltyard"
"""The name under which transformers knows our attention."""
# Up to this many, a fused call for each segment costs little, and nothing has to be compiled.
_FEW_SEGMENTS = 8
# Past so many copies of each key, as behind a long system prompt, they cost more than FlexAttention's masking.
_MAX_COPIES_PER_KEY = 3
# How far a GPU kernel's output and gradients may be from the reference's, as a share of their size.
_KERNEL_TOLERANCE = 0.03


class _GpuKernel(NamedTuple):
    """A way to attend over a whole tree in one call."""

    describe_tree: Callable[..., Any]
    """From (segments, device) to what the kernel needs to know of the tree."""
    attend: Callable[..., Tensor]
    """From (q, k, v, that description, scale) to the output."""


_GPU_KERNELS = {"FlashAttention": _GpuKernel(layout, varlen), "FlexAttention": _GpuKernel(block_mask, flex)}


def tree_attention(segments: Sequence[Segment]) -> Attend:
    """Return the attention of the tree that has these segments, for all of a model's layers."""

    @cache  # The tree is described once for all the layers that have one shape.
    def on_gpu(heads: int, key_heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        for name in gpu_kernels(segments, dtype):
            if kernel_agrees(name, heads, key_heads, head_size, dtype, device):
                return _bound_to_tree(_GPU_KERNELS[name], segments, device)
        return partial(gathered_attention, segments=segments)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        same_head_size = q.shape[-1] == v.shape[-1]
        if q.is_cpu and same_head_size:
            return _MergedAttention.apply(q.to(v.dtype), k.to(v.dtype), v, segments, softmax_scale(q, scale))
        if q.is_cuda and same_head_size:
            kernel = on_gpu(q.shape[1], k.shape[1], q.shape[-1], v.dtype, q.device)
            return kernel(q, k, v, scale=scale)
        return gathered_attention(q, k, v, segments, scale)

    return attend


def softmax_scale(q: Tensor, scale: float | None) -> float:
    """Return the factor on attention's scores: `scale`, or by default one over the root of the head size."""
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def gathered_attention(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float | None) -> Tensor:
    """Return tree attention by one call for each segment, on a copy of its ancestors' keys and values and its own."""
    group_size = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group_size, dim=1)
    v = v.repeat_interleave(group_size, dim=1)
    sizes = [stop - start for start, stop, _ in segments]
    queries, keys, values = (tensor.to(v.dtype).split(sizes, dim=2) for tensor in (q, k, v))
    outputs: list[Tensor] = []
    for index, lineage in enumerate(lineages(segments)):
        visible_keys = torch.cat([keys[segment] for segment in lineage], dim=2)
        visible_values = torch.cat([values[segment] for segment in lineage], dim=2)
        mask = causal_lower_right(sizes[index], visible_keys.shape[2])  # A GPU's fused kernels apply it unbuilt.
        outputs.append(scaled_dot_product_attention(queries[index], visible_keys, visible_values, mask, scale=scale))
    return torch.cat(outputs, dim=2)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Return attention under a dense mask, shaped [query, key].

    On a GPU, no fused kernel takes both a mask and fewer key heads than query heads, and the fallback builds every
    score. So the keys and values are repeated there. The CPU's fused kernel needs no such copies.
    """
    if q.is_cpu:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


# On a CPU.


class _MergedAttention(torch.autograd.Function):
    """`merged_attention` with its gradient. It needs no copies of keys, and no masks."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
        out, lse = merged_attention(q, k, v, segments, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments = segments
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        q_grad, k_grad, v_grad = merged_attention_backward(grad, q, k, v, out, lse, ctx.segments, ctx.scale)
        return q_grad, k_grad, v_grad, None, None


@with_c_kernel(calls.tree)
def merged_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, Tensor]:
    """Return tree attention's output, and the log-sum-exp (`lse`) of each query's scores, shaped [1, head, token].

    A segment's keys are seen by its own tokens causally and by all its descendants, which come next. That is one
    causal call with more queries than keys. The calls' outputs are merged by their log-sum-exps.
    """
    out = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3]).transpose(1, 2)
    lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    root_end = 0
    for start, stop, end in segments:
        segment_out, segment_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[:, :, start:end], k[:, :, start:stop], v[:, :, start:stop], is_causal=True, scale=scale
        )
        if start >= root_end:  # A new root, whose queries have seen no keys yet.
            out[:, :, start:end] = segment_out
            lse[:, :, start:end] = segment_lse
            root_end = end
        else:
            ancestors_lse = lse[:, :, start:end]
            segment_share = (segment_lse - ancestors_lse).sigmoid_().unsqueeze(-1).to(segment_out.dtype)
            out[:, :, start:end].lerp_(segment_out, segment_share)
            ancestors_lse.copy_(torch.logaddexp(ancestors_lse, segment_lse))
    return out, lse


@with_c_kernel(calls.tree_backward)
def merged_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, ...]:
    """Return the gradients of `q`, `k` and `v`.

    Given the merged output and log-sum-exps, torch's backward kernel yields each segment's exact share of them.
    """
    q_grad = torch.zeros_like(q)
    k_grad = torch.empty_like(k)
    v_grad = torch.empty_like(v)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    for start, stop, end in segments:
        queries = (slice(None), slice(None), slice(start, end))
        keys = (slice(None), slice(None), slice(start, stop))
        q_grad_share, k_grad[keys], v_grad[keys] = kernel(
            grad[queries],
            q[queries],
            k[keys],
            v[keys],
            out[queries],
            lse[queries],
            dropout_p=0.0,
            is_causal=True,
            scale=scale,
        )
        q_grad[queries].add_(q_grad_share)
    return q_grad, k_grad, v_grad


# On a GPU.


def gpu_kernels(segments: Sequence[Segment], dtype: torch.dtype) -> list[str]:
    """Return the names of the GPU kernels that suit this tree, the best first."""
    if gpu_predates_ampere():
        return []
    names = []
    # FlashAttention takes no fp32.
    if dtype != torch.float32 and len(segments) > 1 and copies_per_key(segments) <= _MAX_COPIES_PER_KEY:
        names.append("FlashAttention")
    if len(segments) > _FEW_SEGMENTS:
        names.append("FlexAttention")
    return names


@cache
def kernel_agrees(
    name: str, heads: int, key_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Return whether a GPU kernel runs for this shape here, and gives `gathered_attention`'s output and gradients."""
    # A root with two children, and a second root.
    segments = [Segment(0, 70, 300), Segment(70, 200, 200), Segment(200, 300, 300), Segment(300, 333, 333)]
    tokens = segments[-1].stop
    scale = 0.2
    generator = torch.Generator().manual_seed(0)
    noise = [torch.randn(1, count, tokens, head_size, generator=generator) for count in (heads, key_heads, key_heads)]
    q, k, v = (tensor.to(device, dtype).requires_grad_() for tensor in noise)
    kernel = _GPU_KERNELS[name]

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [out, *torch.autograd.grad(out.square().sum(), (q, k, v))]

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        return bool((actual - expected).float().norm() < _KERNEL_TOLERANCE * expected.float().norm())

    # The hooks keep a checkpointed layer, which this may run inside, from counting these tensors as its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        try:
            actual = kernel.attend(q, k, v, kernel.describe_tree(segments, device), scale)
            expected = gathered_attention(q, k, v, segments, scale)
            if all(map(is_close, with_gradients(actual), with_gradients(expected))):
                return True
            reason = "its result differs"
        except Exception as error:  # Each card has its own limits, and FlexAttention needs Triton and a C compiler.
            if is_out_of_memory(error):  # That says nothing about the kernel, and this answer is kept for good.
                raise
            reason = first_line(error)
    say(f"{name} is not used, so attention runs more slowly: {reason}.")
    return False


def _bound_to_tree(kernel: _GpuKernel, segments: Sequence[Segment], device: torch.device) -> Callable[..., Tensor]:
    """Return the kernel as a function of (q, k, v, scale) alone."""
    description = kernel.describe_tree(segments, device)
    return lambda q, k, v, scale: kernel.attend(q, k, v, description, scale)


# In a stock model.


def _stock_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The attention that transformers calls. It is `tiltyard_attend` if the model was handed that, and else `sdpa`."""
    attend = options.pop("tiltyard_attend", None)
    if attend is None:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    out = attend(module.layer_idx, q, k, v, options.get("scaling"))
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _stock_attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
