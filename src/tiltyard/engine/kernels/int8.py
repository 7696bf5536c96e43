"""Products with frozen weights in 8-bit integers, on processors that have instructions for them.

Each token and each output has a scale of its own. A few input channels are far larger than the rest, and would leave
those no precision, so part of their size is first moved into the weights.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tiltyard.engine.kernels.layers import LowRank
from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.kernels.products import add_bias, product

Quantised = tuple[Tensor, Tensor]
_ZERO = 128


def int8_is_fast() -> bool:
    return torch.cpu._is_vnni_supported()


def smoothing_factors(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """What to multiply each input channel by, given typical inputs. The weights are divided by the same."""
    columns = torch.cat(list(weights)).float().square().mean(0).sqrt()
    # Each token has its own scale, so each counts alike here, however large it is.
    sizes = torch.nn.functional.normalize(x.float(), dim=-1).square().mean(0).sqrt()
    return (columns.clamp(min=1e-5) / sizes.clamp(min=0.1 * float(sizes.median()) + 1e-8)).sqrt()


@with_c_kernel(calls.quantise)
def quantise(x: Tensor, balance: Tensor | None = None) -> Quantised:
    """(bytes around _ZERO, the scale of each row). Without AMX, oneDNN has a fast kernel only for unsigned inputs."""
    x = x.float() if balance is None else x * balance
    scale = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).div_(127).clamp_(min=1e-30)
    # torch has vector instructions for both of these conversions, and none for the direct one.
    return (x * scale.reciprocal()).add_(_ZERO + 0.5).to(torch.int16).to(torch.uint8), scale


def quantise_weight(weight: Tensor, balance: Tensor | None = None) -> Quantised:
    """(bytes around 0, the scale of each row), for a weight whose inputs are multiplied by `balance`."""
    integers, scale = quantise(weight.contiguous(), None if balance is None else 1 / balance)
    return _around_zero(integers), scale[:, 0]


def _around_zero(rounded: Tensor) -> Tensor:
    return rounded.bitwise_xor_(_ZERO).view(torch.int8)


@with_c_kernel(calls.thin_int8)
def thin_int8(x: Tensor, balance: Tensor, integers: Tensor, scales: Tensor, sums: Tensor) -> Tensor:
    """A product with few rows. `sums` holds the sum of each row of `integers`."""
    rounded, steps = quantise(x, balance)
    return torch._int_mm(_around_zero(rounded), integers.T) * scales * steps


class Int8Matrix:
    def __init__(self, weight: Tensor, balance: Tensor | None = None) -> None:
        integers, self.scale = quantise_weight(weight, balance)
        self.prepacked_linear = torch.ops.onednn.qlinear_prepack(integers, None)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Quantised, plus: Tensor | None = None) -> Tensor:
        """x @ weight.T, added into `plus` if there is one."""
        options: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
        out = torch.ops.onednn.qlinear_pointwise(
            x[0], 1.0, _ZERO, self.prepacked_linear, self.scale, self.zeros, *options
        )
        return out.mul_(x[1]) if plus is None else plus.addcmul_(out, x[1])


class FrozenInt8Linears:
    """Stands in for `kernels.Frozen`."""

    def __init__(self, layers: Sequence[Any], balance: Tensor) -> None:
        self.layers, self.balance = layers, balance
        self.prefetch = [Int8Matrix(layer.weight, balance) for layer in layers]
        self.back = [Int8Matrix(layer.weight.T) for layer in layers]

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        integers = quantise(x, self.balance)
        outputs = zip(self.layers, self.prefetch, adapters, strict=True)
        return [matrix(integers, add_bias(product(*adapter), layer.bias)) for layer, matrix, adapter in outputs]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        plus = product(*adapter)
        for grad, matrix in zip(grads, self.back, strict=True):
            plus = matrix(quantise(grad), plus)
        return plus
