"""Matrix products in 16-bit integers, which take and give fp32.

Any x86 processor with AVX2 multiplies twice as many of them at once as it does floats. A product is off by about 2
parts in 10,000, which is a tenth of bf16's error. product_int16.c says how the factors are scaled.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tiltyard.engine.kernels.layers import FrozenLinears, LowRank
from tiltyard.engine.kernels.native.build import call, library
from tiltyard.engine.kernels.products import add_bias, product

INT16_IS_FAST = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
NARROWEST_FOR_INT16 = 128
"""In a narrower model, rounding the factors takes as long as the products save."""


class Rounded(NamedTuple):
    """A matrix in 16-bit integers, laid out for `int16_product`. Rounding one once serves many products."""

    blocks: Tensor
    rows: int
    depth: int


def rounded(matrix: Tensor) -> Rounded:
    """Return an fp32 matrix in 16-bit integers. It may have any strides, so a transposed one is not copied."""
    if matrix.dtype != torch.float32 or not matrix.is_cpu:
        raise ValueError(f"cannot round a {matrix.type()} to 16-bit integers")
    kernels = library("product_int16")
    kernels.rounded_bytes.restype = ctypes.c_long
    rows, depth = matrix.shape
    blocks = torch.empty(kernels.rounded_bytes(ctypes.c_long(rows), ctypes.c_long(depth)), dtype=torch.uint8)
    call(kernels.round_matrix, blocks, matrix.data_ptr(), *matrix.stride(), rows, depth)
    return Rounded(blocks, rows, depth)


def int16_product(x: Rounded, weight: Rounded, start: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + start. `start` is a bias or, with two axes, a sum that is added to in place."""
    shape = (x.rows, weight.rows)
    in_place = start is not None and start.ndim == 2
    out = start if start is not None and in_place else torch.empty(shape, dtype=torch.float32)
    start_fits = start is None or (start.shape[-1] == weight.rows and start.dtype == torch.float32)
    if not (start_fits and x.depth == weight.depth and out.shape == shape and out.is_contiguous()):
        raise ValueError(f"cannot multiply {[x.rows, x.depth]} by {[weight.rows, weight.depth]}")
    start_pitch = weight.rows if in_place else 0
    call(library("product_int16").product, out, x.blocks, weight.blocks, start, start_pitch, *shape, x.depth)
    return out


class FrozenInt16Linears(FrozenLinears):
    """`FrozenLinears` in 16-bit integers. A weight is rounded at each use, which takes a little time and no memory."""

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        x_rounded = rounded(x)
        return [
            int16_product(x_rounded, rounded(layer.weight), start=add_bias(product(*adapter), layer.bias))
            for layer, adapter in zip(self.layers, adapters, strict=True)
        ]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        x_grad = product(*adapter)
        for grad, layer in zip(grads, self.layers, strict=True):
            x_grad = int16_product(rounded(grad), rounded(layer.weight.T), start=x_grad)
        return x_grad
