"""Matrix products for a CPU, in C or through oneDNN.

torch sends fp32 products to MKL, which runs at under half speed on AMD processors. oneDNN is in the same wheel and
computes the same sums. The C product adds an adapter's share in the same pass, and suits its narrow matrices.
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
# Only Linux spells ARM so. A Mac's own library has a matrix unit, which C cannot reach.
_WIDE_REGISTERS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") or platform.machine() == "aarch64"


def limit_onednn_cache() -> None:
    """oneDNN keeps a megabyte for each shape that it has met, and trees are of every size. Call before any product."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "80")


def cast(x: Tensor) -> Tensor:
    """What autocast would hand a product. Hand-written backward passes run outside it, so they cast beforehand."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def product(*factors: Tensor) -> Tensor:
    """x @ weight.T + x2 @ weight2.T + ..., for matrices of one type, with no gradient."""
    return (_in_c if _WIDE_REGISTERS and factors[0].shape[0] >= calls.MIN_ROWS else sum_of_products)(*factors)


def sum_of_products(*factors: Tensor) -> Tensor:
    """The same without C."""
    x, weight = factors[-2:]
    plus = sum_of_products(*factors[:-2]) if factors[2:] else None
    if not _takes(x):
        out = nn.functional.linear(x, weight)
        return out if plus is None else out.add_(plus)
    # oneDNN has only a slow reference kernel for a weight with gaps between its rows.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, None, "add")


def _layout(*factors: Tensor) -> tuple[bool, ...]:
    """Which weights are transposed. Widths cannot tell products apart, since a gradient's is the number of tokens."""
    return tuple(weight.stride(0) == 1 for weight in factors[1::2])


_in_c = with_c_kernel(calls.product, _layout)(sum_of_products)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out.add_(bias)


def weight_gradient(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, which is a weight's gradient. The narrower side is the one that gets copied."""
    return product(left.T, right.T) if left.shape[1] <= right.shape[1] else product(right.T, left.T).T


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A product with a weight that is rearranged once. With few rows, rearranging is most of the work."""
    if not _takes(weight):
        return lambda x: nn.functional.linear(x, weight, bias)
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocks, bias, "none", [], "")


@with_c_kernel(calls.thin)
def thin(x: Tensor, weight: Tensor) -> Tensor:
    """A product with few rows. In C it is as fast as a packed one, and needs no second copy of the weight."""
    return product(x, weight)


def thin_is_fast(weight: Tensor) -> bool:
    return weight.is_cpu and compiles()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's function of this name, on any device."""
    if not (x.is_cpu and _takes(cast(x[:1]))):
        return nn.functional.linear(x, weight, bias)
    out = _Linear.apply(cast(x).reshape(-1, x.shape[-1]), cast(weight), None if bias is None else cast(bias))
    return out.view(*x.shape[:-1], -1)


class FastProducts(TorchFunctionMode):
    """Within it, a stock module's linear layers use `linear`."""

    def __torch_function__(self, function: Any, types: Any, given: Any = (), options: Any = None) -> Any:
        return (linear if function is nn.functional.linear else function)(*given, **(options or {}))


def _takes(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and not torch.compiler.is_compiling() and x.dtype in _ONEDNN_TYPES and x.numel() > 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return add_bias(product(x, weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_x else None,
            weight_gradient(grad, x) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
