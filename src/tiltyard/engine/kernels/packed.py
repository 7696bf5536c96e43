"""Matrix products with a weight that is packed into 16 or 8 bits. They take and give fp32.

Any x86 processor with AVX2 multiplies twice as many 16-bit integers at once as it does floats, and such a product is
off by about 2 parts in 10,000, which is a tenth of bf16's error. A weight in 8 bits is multiplied in the same way, and
is read from memory twice as fast again. packed.c says how the factors are scaled.
"""

import ctypes
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library

Arithmetic = Literal["fp32", "int16", "bf16", "int8"]
"""What the factors of a product are rounded to. With `int8` that is the weight, and the input is in 16-bit integers."""
ARITHMETICS = get_args(Arithmetic)
"""C knows each by its index here."""

INT16_IS_FAST = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
FOR_BF16: Arithmetic = "int16" if INT16_IS_FAST and not torch.cpu._is_avx512_bf16_supported() else "bf16"
"""The products of a model that computes in bf16. Without instructions for that, int16 is faster as well as closer."""
NARROWEST_FOR_INT16 = 128
"""In a narrower model, rounding the factors takes as long as the products save."""


class Packed(NamedTuple):
    """A weight that is rounded, and laid out for `packed_product`. Packing one once serves many products."""

    data: Tensor
    outputs: int
    inputs: int
    arithmetic: Arithmetic


def pack(weight: Tensor, arithmetic: Arithmetic) -> Packed:
    """Return a weight, shaped [output, input], packed. It may have any strides, so a transposed one is not copied."""
    if not weight.is_cpu or arithmetic == "fp32":
        raise ValueError(f"cannot pack a {weight.type()} in {arithmetic}")
    weight = weight.detach().float()
    outputs, inputs = weight.shape
    sizes = (outputs, inputs, ARITHMETICS.index(arithmetic))
    kernels = library("packed")
    kernels.packed_bytes.restype = ctypes.c_long
    data = torch.empty(kernels.packed_bytes(*map(ctypes.c_long, sizes)), dtype=torch.uint8)
    call(kernels.pack, data, weight.data_ptr(), *weight.stride(), *sizes)
    return Packed(data, outputs, inputs, arithmetic)


def packed_product(x: Tensor, weight: Packed, start: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + start. `start` is a bias or, with two axes, a sum that is added to in place."""
    rows, inputs = x.shape
    shape = (rows, weight.outputs)
    in_place = start is not None and start.ndim == 2
    out = start if start is not None and in_place else torch.empty(shape, dtype=torch.float32)
    start_fits = start is None or (start.shape[-1] == weight.outputs and start.dtype == torch.float32)
    x_fits = inputs == weight.inputs and x.dtype == torch.float32 and x.is_cpu
    if not (start_fits and x_fits and out.shape == shape and out.is_contiguous()):
        raise ValueError(f"cannot multiply {x.type()} {list(x.shape)} by {[weight.outputs, weight.inputs]}")
    if not inputs:  # As in the gradient of an expert that got no tokens.
        return out if in_place else out.copy_(torch.zeros(()) if start is None else start)
    start_pitch = weight.outputs if in_place else 0
    factors = (x.data_ptr(), *x.stride(), weight.data, start, start_pitch)
    call(library("packed").packed_product, out, *factors, *shape, inputs, ARITHMETICS.index(weight.arithmetic))
    return out
