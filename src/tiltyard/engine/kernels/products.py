"""Matrix products for a CPU, in C or through oneDNN. On any other device, each function falls back to torch's own.

torch sends fp32 products to MKL, which runs at under half speed on AMD processors. oneDNN is in the same wheel and
computes the same sums. The C product adds an adapter's share in the same pass, and suits its narrow matrices.

An input `x` is shaped [row, input], and a weight [output, input], as in `nn.Linear`.
"""

import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import compiles, with_c_kernel

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_ONEDNN_TYPES = {torch.float32}
if _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    _ONEDNN_TYPES.add(torch.bfloat16)
_ONEDNN_CACHED_SHAPES = 80
# The last arguments of oneDNN's product, which name an activation to fuse with it.
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
# The number of rows for which oneDNN lays out a prepacked weight.
_PREPACKED_ROWS = 16
# Only Linux spells ARM so. A Mac's own library has a matrix unit, which C cannot reach.
_WIDE_REGISTERS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") or platform.machine() == "aarch64"


def limit_onednn_cache() -> None:
    """Limit the kernels that oneDNN keeps. Call this before any product.

    It keeps a megabyte for each shape that it has met, and trees are of every size.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_ONEDNN_CACHED_SHAPES))


def cast(x: Tensor) -> Tensor:
    """Return `x` in the type that autocast would hand a product.

    Hand-written backward passes run outside autocast, so their inputs are cast beforehand.
    """
    device_type = x.device.type
    return x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x


# Products without gradients.


def product(*factors: Tensor) -> Tensor:
    """Return x @ weight.T + x2 @ weight2.T + ..., given `x, weight, x2, weight2, ...` of one type."""
    if _WIDE_REGISTERS and factors[0].shape[0] >= calls.MIN_ROWS:
        return _product_in_c(*factors)
    return sum_of_products(*factors)


def sum_of_products(*factors: Tensor) -> Tensor:
    """Return what `product` does, without C."""
    x, weight = factors[-2:]
    earlier_terms = sum_of_products(*factors[:-2]) if len(factors) > 2 else None
    if not _suits_onednn(x):
        out = nn.functional.linear(x, weight)
        return out if earlier_terms is None else out.add_(earlier_terms)
    # oneDNN has only a slow reference kernel for a weight with gaps between its rows.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    if earlier_terms is None:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, *_NO_ACTIVATION)
    return torch.ops.mkldnn._linear_pointwise.binary(x, earlier_terms, weight, None, "add")


def _transposed_weights(*factors: Tensor) -> tuple[bool, ...]:
    """Return which weights are transposed, which is the kind of product that the C kernel is checked once for.

    Widths cannot tell kinds apart, since a gradient's width is the number of tokens.
    """
    return tuple(weight.stride(0) == 1 for weight in factors[1::2])


_product_in_c = with_c_kernel(calls.product, kind_of=_transposed_weights)(sum_of_products)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """Add the bias, if there is one, to `out` in place, and return that."""
    return out if bias is None else out.add_(bias)


def add_start(out: Tensor, start: Tensor | None) -> Tensor:
    """Return out + start. `start` is a bias or, with two axes, a sum that is added to in place."""
    if start is not None and start.ndim == 2:
        return start.add_(out)
    return add_bias(out, start)


def weight_gradient(output_grad: Tensor, x: Tensor) -> Tensor:
    """Return output_grad.T @ x. The first factor of a product gets copied, so the narrower one goes there."""
    if output_grad.shape[1] <= x.shape[1]:
        return product(output_grad.T, x.T)
    return product(x.T, output_grad.T).T


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a linear layer whose weight is rearranged once. With few rows, rearranging is most of the work."""
    if not _suits_onednn(weight):
        return lambda x: nn.functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PREPACKED_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, *_NO_ACTIVATION)


@with_c_kernel(calls.thin)
def thin(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T for few rows. In C it is as fast as a prepacked product, and needs no copy of the weight."""
    return product(x, weight)


def thin_is_fast(weight: Tensor) -> bool:
    """Return whether `thin` would run in C."""
    return weight.is_cpu and compiles()


def _suits_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and not torch.compiler.is_compiling() and x.dtype in _ONEDNN_TYPES and x.numel() > 0


# Products with gradients.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `nn.functional.linear` does, by the faster products where they apply."""
    if not (x.is_cpu and _suits_onednn(cast(x[:1]))):
        return nn.functional.linear(x, weight, bias)
    out = _Linear.apply(cast(x).reshape(-1, x.shape[-1]), cast(weight), None if bias is None else cast(bias))
    return out.view(*x.shape[:-1], -1)


class FastProducts(TorchFunctionMode):
    """A context in which any stock module's linear layers use `linear`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear:
            function = linear
        return function(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    """x @ weight.T + bias by `product`, with its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight_trains = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if weight_trains else None, weight)
        return add_bias(product(x, weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_trains, bias_trains = ctx.needs_input_grad
        x_grad = product(grad, weight.T) if x_needs_grad else None
        weight_grad = weight_gradient(grad, x) if weight_trains else None
        bias_grad = grad.sum(0) if bias_trains else None
        return x_grad, weight_grad, bias_grad
