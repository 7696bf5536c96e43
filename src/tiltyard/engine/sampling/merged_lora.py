"""Linear layers for sampling. The weights stay the same for many tokens, so they are prepared once.

In fp32 and int8, the LoRA adapter is merged into a copy of the weights. In 16 bits it stays apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tiltyard.engine.decoder import Int8Projector, is_plain_lora
from tiltyard.engine.kernels.int8 import quantise_weight, thin_int8
from tiltyard.engine.kernels.products import (
    add_bias,
    cast,
    prepacked_linear,
    product,
    sum_of_products,
    thin,
    thin_is_fast,
)

MAX_THIN_ROWS = 128
"""With more rows than this, the time that `product` takes to rearrange a weight no longer matters."""
# The int8 kernel reads this many input channels at a time.
_INT8_CHANNELS = 4


class MergedLayer(NamedTuple):
    """A linear layer with its adapter merged in. In int8, it has the rest of `thin_int8`'s arguments too."""

    weight: Tensor
    bias: Tensor | None
    smoothing: Tensor | None = None
    scales: Tensor | None = None
    row_sums: Tensor | None = None


class _Group(NamedTuple):
    """Layers that read one input, once they are prepared."""

    forward: Callable[[Tensor], Sequence[Tensor]]
    """From an input to the output of each layer."""
    merged: Sequence[MergedLayer] = ()
    """The layers as the C kernels read them, if they can."""


class MergedProjector:
    """The sampler's `Projector`. It does not see the weights change, so make a new one when they do.

    Layers that read one input form a group, which is known by its first layer and prepared at its first call. The
    groups that `int8` has calibrated are multiplied in int8.
    """

    def __init__(self, int8: Int8Projector | None = None) -> None:
        self._smoothing = int8.smoothing if int8 else {}
        self._prepared: dict[Any, _Group | None] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        group = self._group(layers)
        return group.forward(x) if group else [layer(x) for layer in layers]

    def merged_layers(self, *layers: Any) -> Sequence[MergedLayer]:
        """Return a group's layers as the C kernels read them, or none if they cannot."""
        group = self._group(layers)
        return group.merged if group else ()

    def _group(self, layers: Sequence[Any]) -> _Group | None:
        first = layers[0]
        if first not in self._prepared:
            self._prepared[first] = _prepare(layers, self._smoothing.get(first))
        return self._prepared[first]


def _prepare(layers: Sequence[Any], smoothing: Tensor | None) -> _Group | None:
    """Return the fastest way to apply a group of layers, or None if only their own code can."""
    if not all(type(layer) is nn.Linear or is_plain_lora(layer) for layer in layers):
        return None
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if smoothing is not None and len(smoothing) % _INT8_CHANNELS == 0:
        return _merged_in_int8(layers, bias, smoothing)
    if torch.is_autocast_enabled(layers[0].weight.device.type):
        return _unmerged_in_16_bits(layers, bias)
    return _merged_in_fp32(layers, bias)


def _merged_in_fp32(layers: Sequence[Any], bias: Tensor | None) -> _Group:
    weights = [_merged_weight(layer) for layer in layers]
    sizes = [layer.out_features for layer in layers]
    if not thin_is_fast(weights[0]):
        joined = prepacked_linear(torch.cat(weights), bias)
        return _Group(lambda x: joined(x).split(sizes, -1))

    def forward(x: Tensor) -> Sequence[Tensor]:
        multiply = thin if x.shape[0] <= MAX_THIN_ROWS else product
        outputs = [multiply(x, weight) for weight in weights]
        if bias is None:
            return outputs
        return list(map(Tensor.add_, outputs, bias.split(sizes)))

    return _Group(forward, [MergedLayer(weight, layer.bias) for weight, layer in zip(weights, layers, strict=True)])


def _merged_in_int8(layers: Sequence[Any], bias: Tensor | None, smoothing: Tensor) -> _Group:
    weights = [_merged_weight(layer) for layer in layers]
    sizes = [layer.out_features for layer in layers]
    integers_by_layer, scales_by_layer = zip(*(quantise_weight(weight, smoothing) for weight in weights), strict=True)
    integers = torch.cat(integers_by_layer)
    scales = torch.cat(scales_by_layer)
    row_sums = torch._int_mm(integers.new_ones(1, len(smoothing)), integers.T)[0].float()

    def forward(x: Tensor) -> Sequence[Tensor]:
        out = thin_int8(x.float(), smoothing, integers, scales, row_sums)
        return cast(add_bias(out, bias)).split_with_sizes(sizes, -1)

    parts = zip(layers, integers.split(sizes), scales.split(sizes), row_sums.split(sizes), strict=True)
    return _Group(forward, [MergedLayer(weight, layer.bias, smoothing, *rest) for layer, weight, *rest in parts])


def _unmerged_in_16_bits(layers: Sequence[Any], bias: Tensor | None) -> _Group:
    """Keep the adapter as a product of its own. Rounding a sum to 16 bits would erase most of a lightly trained one."""
    lora_as, lora_bs = zip(*map(_lora_factors, layers), strict=True)
    cast_as = [cast(factor) for factor in lora_as]
    cast_bs = [cast(factor) for factor in lora_bs]
    base = prepacked_linear(cast(torch.cat([layer.weight for layer in layers])), None if bias is None else cast(bias))
    lora_a = torch.cat(cast_as)
    lora_b = torch.block_diag(*cast_bs)
    sizes = [layer.out_features for layer in layers]

    def forward(x: Tensor) -> Sequence[Tensor]:
        out = base(x)
        if len(lora_a):
            out.addmm_(x @ lora_a.T, lora_b.T)
        return out.split(sizes, -1)

    return _Group(forward)


def _merged_weight(layer: Any) -> Tensor:
    """Return W + B A in fp32. Without an adapter, this is the model's own fp32 weight and no copy."""
    weight = layer.weight.float()
    lora_a, lora_b = _lora_factors(layer)
    return sum_of_products(lora_b, lora_a.T).add_(weight) if len(lora_a) else weight


def _lora_factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the scaled A, shaped [rank, input], and B, shaped [output, rank]. Without an adapter the rank is 0."""
    if type(layer) is not lora.Linear:
        return layer.weight[:0], layer.weight[:, :0]
    return layer.lora_A["default"].weight * layer.scaling["default"], layer.lora_B["default"].weight
