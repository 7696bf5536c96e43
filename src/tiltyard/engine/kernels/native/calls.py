"""The Python side of each C kernel: it allocates the results, and hands C their addresses and sizes.

Each function has the arguments and results of the torch function that its docstring names, which says what they are.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library
from tiltyard.engine.tree import Segment

MIN_ROWS = 8
"""The fewest rows that `product` takes, which is the height of the tallest tile in product.c."""
# Attention's backward pass cuts each key head's work into at most this many parts.
_MAX_PARTS = 8


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`layers.rms_norm` in C."""
    out = x.new_empty(x.shape)
    call(library("rows").normalise, out, x, weight, *_rows_and_width(x), float(epsilon))
    return out


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`layers.rms_norm_backward` in C."""
    x_grad = x.new_empty(x.shape)
    call(library("rows").normalise_back, x_grad, grad, x, weight, *_rows_and_width(x), float(epsilon))
    return x_grad


def glu(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """`layers.glu` in C."""
    out = up.new_empty(up.shape)
    call(library("rows").gated, out, gate, up, *_rows_and_width(up), int(is_gelu))
    return out


def glu_backward(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    """`layers.glu_backward` in C."""
    gate_grad = up.new_empty(up.shape)
    up_grad = up.new_empty(up.shape)
    call(library("rows").gated_back, gate_grad, up_grad, grad, gate, up, *_rows_and_width(up), int(is_gelu))
    return gate_grad, up_grad


def quantise(x: Tensor, smoothing: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`int8.quantise` in C."""
    integers = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(len(x), 1)
    if smoothing is None:
        smoothing = x.new_ones(x.shape[1])
    call(library("rows").quantise, integers, scales, x, smoothing, *x.shape)
    return integers, scales


def product(*factors: Tensor) -> Tensor:
    """`products.sum_of_products` in C. A weight may have any strides, so a transposed one is not copied."""
    xs = [x if x.stride(1) == 1 else x.contiguous() for x in factors[::2]]
    weights = factors[1::2]
    out = xs[0].new_empty(xs[0].shape[0], weights[0].shape[0])
    terms = array("q")  # Six numbers for each term of the sum, as product.c reads them.
    for x, weight in zip(xs, weights, strict=True):
        shapes_match = (x.shape[0], *weight.shape) == (*out.shape, x.shape[1])
        large_enough = x.shape[0] >= MIN_ROWS and weight.numel() > 0
        fp32_on_cpu = x.dtype == weight.dtype == torch.float32 and x.is_cpu and weight.is_cpu
        if not (shapes_match and large_enough and fp32_on_cpu):
            raise ValueError(f"cannot multiply {x.type()} {list(x.shape)} by {weight.type()} {list(weight.shape)}")
        terms.extend((x.data_ptr(), x.stride(0), x.shape[1], weight.data_ptr(), *weight.stride()))
    terms_address, _ = terms.buffer_info()
    call(library("product").product, out, terms_address, len(xs), *out.shape)
    return out


def thin(x: Tensor, weight: Tensor) -> Tensor:
    """`products.thin` in C."""
    rows = x.shape[0]
    outputs, inputs = weight.shape
    out = x.new_empty(rows, outputs)
    call(library("thin").thin, out, x, weight, rows, outputs, inputs)
    return out


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    row_table: Tensor,
    mask: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """`kv_cache.decode` in C. It does not read `mask`, since `row_table` and `window` say all that it does."""
    _require_attention_shapes(q, k, v, tokens=row_table.shape[1])
    _, heads, rows, head_size = q.shape
    _, key_heads, length, _ = keys.shape
    inputs = _tokens_first(q, k, v)
    out = q.new_empty(1, rows, heads, head_size)
    kernels = library("decode", head_size)
    call(kernels.attend, out, *inputs, keys, values, row_table, rows, heads, key_heads, length, window, scale)
    return out.transpose(1, 2)


def tree(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float) -> tuple[Tensor, Tensor]:
    """`attention.merged_attention` in C."""
    _require_attention_shapes(q, k, v, tokens=segments[-1].stop)
    _, heads, tokens, head_size = q.shape
    key_heads = k.shape[1]
    out = q.new_empty(1, tokens, heads, head_size)
    lse = q.new_empty(1, tokens, heads)
    kernels = library("tree", head_size)
    call(kernels.forward, out, lse, *_tokens_first(q, k, v), _subtree_ends(segments), tokens, heads, key_heads, scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def tree_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, ...]:
    """`attention.merged_attention_backward` in C.

    Each key head's work is cut into parts, so that every thread gets as many. Each part has its own share of the keys'
    and values' gradients, and those are summed afterwards.
    """
    _, heads, tokens, head_size = q.shape
    key_heads = k.shape[1]
    kernels = library("tree", head_size)
    threads = torch.get_num_threads()
    parts = min(_MAX_PARTS, threads // math.gcd(threads, key_heads))
    q_grad = q.new_empty(1, tokens, heads, head_size)
    kv_grad_shares = q.new_zeros(2, parts, key_heads, tokens, kernels.padded())
    inputs = (*_tokens_first(grad, q, k, v, out, lse), _subtree_ends(segments))
    call(kernels.backward, q_grad, *kv_grad_shares, *inputs, tokens, heads, key_heads, parts, scale)
    q_grad = q_grad.transpose(1, 2)
    k_grad, v_grad = kv_grad_shares[..., :head_size].sum(1, keepdim=True)
    return q_grad, k_grad, v_grad


def _require_attention_shapes(q: Tensor, k: Tensor, v: Tensor, tokens: int) -> None:
    """Raise ValueError unless C can read these tensors.

    They come from a model's own code. The probe survives an exception, and would not survive C's misreading.
    """
    batch, heads, queries, head_size = q.shape
    key_heads = k.shape[1]
    queries_fit = batch == 1 and queries == tokens and heads % key_heads == 0
    if not (queries_fit and k.shape == v.shape == (1, key_heads, tokens, head_size)):
        raise ValueError("its attention has an unusual shape")


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    """Return tensors shaped [1, head, token, ...] as [1, token, head, ...], which is how C reads them."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _subtree_ends(segments: Sequence[Segment]) -> Tensor:
    """Return for each node one past its last descendant."""
    starts, stops, ends = np.array(segments, np.int64).T
    return torch.from_numpy(ends.repeat(stops - starts))
