"""Linear layers for sampling. In fp32 and int8 the adapter is folded into the weights once, for every token."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tiltyard.engine.decoder import Int8Projector, Projector, is_plain_lora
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

# With more rows than this, the time that `product` takes to rearrange a weight no longer matters.
_THIN_ROWS = 128


class MergedProjector:
    def __init__(self, int8: Int8Projector | None = None) -> None:
        self._balances = int8.balances if int8 else {}
        self._ready: dict[Any, Projector | None] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        if layers[0] not in self._ready:
            foldable = all(type(layer) is nn.Linear or is_plain_lora(layer) for layer in layers)
            self._ready[layers[0]] = _prepare(layers, self._balances.get(layers[0])) if foldable else None
        ready = self._ready[layers[0]]
        return ready(x) if ready else [layer(x) for layer in layers]


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Without an adapter, they have a rank of 0."""
    if type(layer) is not lora.Linear:
        return layer.weight[:0], layer.weight[:, :0]
    return layer.lora_A["default"].weight * layer.scaling["default"], layer.lora_B["default"].weight


def _fold(layer: Any) -> Tensor:
    """Without an adapter, this is the model's own fp32 weight and no copy."""
    weight, (down, up) = layer.weight.float(), _factors(layer)
    return sum_of_products(up, down.T).add_(weight) if len(down) else weight


def _apart(layers: Sequence[Any], bias: Tensor | None) -> Projector:
    """Rounding a sum to 16 bits would erase most of a lightly trained adapter, so it stays a product of its own."""
    downs, ups = ([cast(part) for part in parts] for parts in zip(*map(_factors, layers), strict=True))
    base = prepacked_linear(cast(torch.cat([layer.weight for layer in layers])), None if bias is None else cast(bias))
    down, up, sizes = torch.cat(downs), torch.block_diag(*ups), [layer.out_features for layer in layers]
    return lambda x: (base(x).addmm_(x @ down.T, up.T) if len(down) else base(x)).split(sizes, -1)


def _prepare(layers: Sequence[Any], balance: Tensor | None) -> Projector:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    in_int8 = balance is not None and len(balance) % 4 == 0
    if not in_int8 and torch.is_autocast_enabled(layers[0].weight.device.type):
        return _apart(layers, bias)
    weights, sizes = [_fold(layer) for layer in layers], [layer.out_features for layer in layers]
    if balance is not None and in_int8:
        integers, scales = (
            torch.cat(parts) for parts in zip(*(quantise_weight(one, balance) for one in weights), strict=True)
        )
        sums = torch._int_mm(integers.new_ones(1, len(balance)), integers.T)[0].float()

        def rounded(x: Tensor) -> Sequence[Tensor]:
            out = thin_int8(x.float(), balance, integers, scales, sums)
            return cast(add_bias(out, bias)).split_with_sizes(sizes, -1)

        return rounded
    if not thin_is_fast(weights[0]):
        apply = prepacked_linear(torch.cat(weights), bias)
        return lambda x: apply(x).split(sizes, -1)

    def project(x: Tensor) -> Sequence[Tensor]:
        outputs = [(thin if x.shape[0] <= _THIN_ROWS else product)(x, weight) for weight in weights]
        return outputs if bias is None else list(map(Tensor.add_, outputs, bias.split(sizes)))

    return project
