"""Products for training with both the frozen weights and their inputs in 8-bit integers, on processors with VNNI.

Each token and each output has a scale of its own. A few input channels are far larger than the rest, and would leave
those no precision. So part of their size is first moved into the weights, which is known as smoothing.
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
"""A matrix as integers, and the scale of each of its rows."""

_ZERO_POINT = 128  # The unsigned byte that stands for zero.
_MAX_INTEGER = 127
# The last arguments of oneDNN's product: no bias, an fp32 output with scale 1 and zero point 0, and no activation.
_PLAIN_OUTPUT: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")


def int8_is_fast() -> bool:
    """Return whether this processor has instructions for int8 products."""
    return torch.cpu._is_vnni_supported()


def smoothing_factors(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return what to multiply each input channel by, given typical inputs `x`. The weights are divided by the same."""
    weight_rms = torch.cat(list(weights)).float().square().mean(0).sqrt()
    # Each token has its own scale, so each counts alike here, however large it is.
    input_rms = torch.nn.functional.normalize(x.float(), dim=-1).square().mean(0).sqrt()
    weight_rms = weight_rms.clamp(min=1e-5)
    input_rms = input_rms.clamp(min=0.1 * float(input_rms.median()) + 1e-8)
    return (weight_rms / input_rms).sqrt()


@with_c_kernel(calls.quantise)
def quantise(x: Tensor, smoothing: Tensor | None = None) -> Quantised:
    """Return `x * smoothing` as unsigned bytes around the zero point, and each row's scale, shaped [row, 1].

    They are unsigned because, without AMX, oneDNN has a fast kernel only for unsigned inputs.
    """
    x = x.float() if smoothing is None else x * smoothing
    largest = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
    scale = largest.div_(_MAX_INTEGER).clamp_(min=1e-30)
    # Adding a half makes the conversion round. torch has vector instructions for both of these conversions, and none
    # for the direct one.
    return (x * scale.reciprocal()).add_(_ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8), scale


def quantise_weight(weight: Tensor, smoothing: Tensor | None = None) -> Quantised:
    """Return `weight / smoothing` as signed bytes, and each row's scale, shaped [row]."""
    integers, scale = quantise(weight.contiguous(), None if smoothing is None else 1 / smoothing)
    return _to_signed(integers), scale[:, 0]


def _to_signed(unsigned: Tensor) -> Tensor:
    """Subtract the zero point, in place."""
    return unsigned.bitwise_xor_(_ZERO_POINT).view(torch.int8)


class Int8Matrix:
    """A weight in int8, packed for oneDNN. Its inputs must be quantised with the same `smoothing`."""

    def __init__(self, weight: Tensor, smoothing: Tensor | None = None) -> None:
        integers, self._scales = quantise_weight(weight, smoothing)
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Quantised, add_to: Tensor | None = None) -> Tensor:
        """Return x @ weight.T, added in place to `add_to` if there is one."""
        x_integers, x_scales = x
        # oneDNN takes one scale for the whole input. It is given 1, and each row's is applied afterwards.
        out = torch.ops.onednn.qlinear_pointwise(
            x_integers, 1.0, _ZERO_POINT, self._packed, self._scales, self._zero_points, *_PLAIN_OUTPUT
        )
        return out.mul_(x_scales) if add_to is None else add_to.addcmul_(out, x_scales)


class FrozenInt8Linears:
    """`layers.FrozenLinears` in int8. Each weight is quantised twice: as it is, and transposed for the gradient."""

    def __init__(self, layers: Sequence[Any], smoothing: Tensor) -> None:
        self._layers = layers
        self._smoothing = smoothing
        self._matrices = [Int8Matrix(layer.weight, smoothing) for layer in layers]
        self._transposed = [Int8Matrix(layer.weight.T) for layer in layers]

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        """Return each layer's output, with its adapter's share added."""
        quantised = quantise(x, self._smoothing)
        return [
            matrix(quantised, add_to=add_bias(product(*adapter), layer.bias))
            for layer, matrix, adapter in zip(self._layers, self._matrices, adapters, strict=True)
        ]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        """Return the input's gradient from those of the layers' outputs, with the adapters' share added."""
        x_grad = product(*adapter)
        for grad, matrix in zip(grads, self._transposed, strict=True):
            x_grad = matrix(quantise(grad), add_to=x_grad)
        return x_grad
