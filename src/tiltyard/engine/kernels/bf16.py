"""Matrix products that round their factors to bf16, and take and give fp32.

Everything between two products then stays in fp32, and no second copy of the weights is kept.
"""

import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library, with_c_kernel
from tiltyard.engine.kernels.products import add_start, product, sum_of_products

# oneDNN is faster than the C kernel where the processor has a matrix unit, which C does not use.
_IN_C = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def bf16_product(x: Tensor, weight: Tensor, start: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + start. `start` is a bias or, with two axes, a sum that is added to in place."""
    if _IN_C:
        return _rounded_product(x, weight, start)
    return add_start(sum_of_products(x.bfloat16(), weight.bfloat16()).float(), start)


def _in_c(x: Tensor, weight: Tensor, start: Tensor | None) -> Tensor:
    """`_rounded_product` in C. A transposed factor is not copied."""
    rows, depth = x.shape
    outputs = weight.shape[0]
    in_place = start is not None and start.ndim == 2
    out = start if start is not None and in_place else x.new_empty(rows, outputs)
    start_fits = start is None or start.shape[-1] == outputs
    if not (start_fits and weight.shape[1] == depth and out.shape[0] == rows and out.is_contiguous()):
        raise ValueError(f"cannot multiply {list(x.shape)} by {list(weight.shape)}")
    x, weight = (factor if 1 in factor.stride() else factor.contiguous() for factor in (x, weight))
    factors = (x.data_ptr(), *x.stride(), weight.data_ptr(), *weight.stride())
    call(library("product_bf16").product, out, *factors, start, outputs if in_place else 0, rows, outputs, depth)
    return out


def _layout(x: Tensor, weight: Tensor, start: Tensor | None) -> tuple[bool, bool, int]:
    """Return the kind of product that the C kernel is checked once for: what is transposed, and what is added."""
    return x.stride(1) == 1, weight.stride(1) == 1, 0 if start is None else start.ndim


@with_c_kernel(_in_c, kind_of=_layout)
def _rounded_product(x: Tensor, weight: Tensor, start: Tensor | None) -> Tensor:
    return add_start(product(x.bfloat16().float(), weight.bfloat16().float()), start)
