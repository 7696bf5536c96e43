"""Matrix products in 16-bit integers, which take and give fp32.

Any x86 processor with AVX2 multiplies twice as many of them at once as it does floats. A product is off by about 2
parts in 10,000, which is a tenth of bf16's error. product_int16.c says how the factors are scaled.
"""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library

INT16_IS_FAST = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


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
