"""Linear layers for sampling. The weights stay the same for many tokens, so they are prepared once.

The LoRA adapter is merged into a copy of the weights, except under autocast, where it stays apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor

from tiltyard.engine.kernels.packed import Arithmetic, Packed, pack, packed_product
from tiltyard.engine.kernels.products import cast, prepacked_linear, product, thin, thin_is_fast
from tiltyard.engine.projectors import is_plain

MAX_THIN_ROWS = 128
"""With more rows than this, the time that `product` takes to rearrange a weight no longer matters."""


class Merged(NamedTuple):
    """Layers that read one input, with their adapters merged in, as the C kernels read them."""

    weights: Sequence[Tensor] | Packed
    """Each layer's own in fp32, or all of them packed as one matrix."""
    bias: Tensor | None
    """Of all the layers together."""


class _Group(NamedTuple):
    """Layers that read one input, once they are prepared."""

    forward: Callable[[Tensor], Sequence[Tensor]]
    """From an input to the output of each layer."""
    merged: Merged | None = None


class MergedProjector:
    """The sampler's `Projector`. It does not see the weights change, so make a new one when they do.

    Layers that read one input form a group, which is known by its first layer and prepared at its first call.
    """

    def __init__(self, arithmetic: Arithmetic = "fp32") -> None:
        self._arithmetic = arithmetic
        self._prepared: dict[Any, _Group | None] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        group = self._group(layers)
        return group.forward(x) if group else [layer(x) for layer in layers]

    def merged(self, *layers: Any) -> Merged | None:
        """Return a group's layers as the C kernels read them, or None if they cannot."""
        group = self._group(layers)
        return group.merged if group else None

    def _group(self, layers: Sequence[Any]) -> _Group | None:
        first = layers[0]
        if first not in self._prepared:
            self._prepared[first] = _prepare(layers, self._arithmetic)
        return self._prepared[first]


def _prepare(layers: Sequence[Any], arithmetic: Arithmetic) -> _Group | None:
    """Return the fastest way to apply a group of layers, or None if only their own code can."""
    if not all(map(is_plain, layers)):
        return None
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if arithmetic != "fp32":
        return _merged_and_packed(layers, None if bias is None else bias.float(), arithmetic)
    if torch.is_autocast_enabled(layers[0].weight.device.type):
        return _unmerged_in_16_bits(layers, bias)
    return _merged_in_fp32(layers, bias)


def _merged_in_fp32(layers: Sequence[Any], bias: Tensor | None) -> _Group:
    weights = [_merged_weight(layer).contiguous() for layer in layers]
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

    return _Group(forward, Merged(weights, bias))


def _merged_and_packed(layers: Sequence[Any], bias: Tensor | None, arithmetic: Arithmetic) -> _Group:
    # Weights that are in bf16 already would round back to themselves, and lose most of a lightly trained adapter.
    if arithmetic == "bf16" and any(type(layer) is lora.Linear for layer in layers):
        arithmetic = "int16"
    weights = [_merged_weight(layer) for layer in layers]
    packed = pack(torch.cat(weights) if len(weights) > 1 else weights[0], arithmetic)
    sizes = [layer.out_features for layer in layers]
    return _Group(lambda x: packed_product(x, packed, bias).split_with_sizes(sizes, -1), Merged(packed, bias))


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
    return product(lora_b.float(), lora_a.float().T).add_(weight) if len(lora_a) else weight


def _lora_factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the scaled A, shaped [rank, input], and B, shaped [output, rank]. Without an adapter the rank is 0."""
    if type(layer) is not lora.Linear:
        return layer.weight[:0], layer.weight[:, :0]
    return layer.lora_A["default"].weight * layer.scaling["default"], layer.lora_B["default"].weight
