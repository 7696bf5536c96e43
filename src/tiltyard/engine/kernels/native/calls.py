"""Each function here allocates its results and calls C. The torch function that it stands in for says what it does."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library
from tiltyard.engine.tree import Segment

MIN_ROWS = 8  # The tallest tile in product.c.


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    call(library("rows").normalise, out := x.new_empty(x.shape), x, weight, *_rows(x), float(epsilon))
    return out


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    call(library("rows").normalise_back, out := x.new_empty(x.shape), grad, x, weight, *_rows(x), float(epsilon))
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    call(library("rows").gated, out := up.new_empty(up.shape), gate, up, *_rows(up))
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = up.new_empty(up.shape), up.new_empty(up.shape)
    call(library("rows").gated_back, *grads, grad, gate, up, *_rows(up))
    return grads


def quantise(x: Tensor, balance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), 1)
    call(library("rows").quantise, *out, x, x.new_ones(x.shape[1]) if balance is None else balance, *x.shape)
    return out


def product(*factors: Tensor) -> Tensor:
    xs, weights = [x if x.stride(1) == 1 else x.contiguous() for x in factors[::2]], factors[1::2]
    out, terms = xs[0].new_empty(xs[0].shape[0], weights[0].shape[0]), array("q")
    for x, weight in zip(xs, weights, strict=True):
        fits = (x.shape[0], *weight.shape) == (*out.shape, x.shape[1]) and x.shape[0] >= MIN_ROWS and weight.numel()
        if not (fits and x.dtype == weight.dtype == torch.float32 and x.is_cpu and weight.is_cpu):
            raise ValueError(f"cannot multiply {x.type()} {list(x.shape)} by {weight.type()} {list(weight.shape)}")
        terms.extend((x.data_ptr(), x.stride(0), x.shape[1], weight.data_ptr(), *weight.stride()))
    call(library("product").product, out, terms.buffer_info()[0], len(xs), *out.shape)
    return out


def thin(x: Tensor, weight: Tensor) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    call(library("thin").thin, out := x.new_empty(rows, outputs), x, weight, rows, outputs, inputs)
    return out


def thin_int8(x: Tensor, balance: Tensor, integers: Tensor, scales: Tensor, sums: Tensor) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], integers.shape
    out = x.new_empty(rows, outputs)
    call(library("thin_int8").thin_int8, out, x, balance, integers, scales, sums, rows, outputs, inputs)
    return out


def decode(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """`places` says all that `mask` does."""
    _require_shapes(q, k, v, places.shape[1])
    (_, heads, rows, size), (_, key_heads, length, _) = q.shape, keys.shape
    given = *_swap(q, k, v), keys, values, places, rows, heads, key_heads, length, scale
    call(library("decode", size).attend, out := q.new_empty(1, rows, heads, size), *given)
    return out.transpose(1, 2)


def tree(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float) -> tuple[Tensor, Tensor]:
    _require_shapes(q, k, v, segments[-1].stop)
    _, heads, tokens, size = q.shape
    out, lse = q.new_empty(1, tokens, heads, size), q.new_empty(1, tokens, heads)
    call(library("tree", size).forward, out, lse, *_swap(q, k, v), _ends(segments), tokens, heads, k.shape[1], scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def tree_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Sequence[Segment], scale: float
) -> tuple[Tensor, ...]:
    (_, heads, tokens, size), key_heads = q.shape, k.shape[1]
    kernels, threads = library("tree", size), torch.get_num_threads()
    parts = min(8, threads // math.gcd(threads, key_heads))  # So that each thread gets as many pieces.
    dq, shares = q.new_empty(1, tokens, heads, size), q.new_zeros(2, parts, key_heads, tokens, kernels.padded())
    given = *_swap(grad, q, k, v, out, lse), _ends(segments), tokens, heads, key_heads, parts, scale
    call(kernels.backward, dq, *shares, *given)
    return dq.transpose(1, 2), *shares[..., :size].sum(1, keepdim=True)


def _require_shapes(q: Tensor, k: Tensor, v: Tensor, tokens: int) -> None:
    """These come from a model's own code. The probe survives an exception, and would not survive C's misreading."""
    (batch, heads, count, size), key_heads = q.shape, k.shape[1]
    if (batch, count) != (1, tokens) or heads % key_heads or not k.shape == v.shape == (1, key_heads, tokens, size):
        raise ValueError("its attention has an unusual shape")


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _swap(*parts: Tensor) -> list[Tensor]:
    return [part.transpose(1, 2) for part in parts]


def _ends(segments: Sequence[Segment]) -> Tensor:
    starts, stops, ends = np.array(segments, np.int64).T
    return torch.from_numpy(ends.repeat(stops - starts))
