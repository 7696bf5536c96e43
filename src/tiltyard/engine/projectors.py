"""Projectors, which compute a decoder's linear layers. These are for training and scoring.

The sampler's is in `sampling/merged_lora.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tiltyard.engine.kernels.int8 import FrozenInt8Linears, Int8Matrix, quantise, smoothing_factors
from tiltyard.engine.kernels.layers import FrozenLinears, LoraProducts
from tiltyard.engine.kernels.linears import Linears, RoundedFrozenLinears
from tiltyard.engine.kernels.products import add_bias, cast, linear

Projector = Callable[..., Sequence[Tensor]]
"""Applies several linear layers to one input: `project(x, *layers)` returns each layer's output."""


def is_plain_lora(layer: Any) -> bool:
    """Return whether a layer is a frozen `nn.Linear` under ordinary LoRA: no variant such as DoRA, and no LoRA bias."""
    if type(layer) is not lora.Linear:
        return False
    base = layer.base_layer
    if type(base) is not nn.Linear:
        return False
    base_trains = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    return not base_trains and not layer.lora_variant and layer.lora_B["default"].bias is None


def is_plain(layer: Any) -> bool:
    """Return whether a layer is an `nn.Linear`, bare or under ordinary LoRA, so that a projector can compute it."""
    return type(layer) is nn.Linear or is_plain_lora(layer)


def project_unmerged(x: Tensor, *layers: Any, linears: Linears | None = None, frozen: Any = None) -> Sequence[Tensor]:
    """The projector that reads the weights as they are now, with each adapter apart from its base so that it trains.

    `linears` computes every product but an adapter's, if they are to be rounded. `frozen` stands in for the base
    weights under adapters, as their int8 copies do.
    """
    if not all(map(is_plain_lora, layers)):
        return [_project_one(x, layer, linears) for layer in layers]
    lora_a = torch.cat([layer.lora_A["default"].weight * layer.scaling["default"] for layer in layers])
    lora_bs = [cast(layer.lora_B["default"].weight) for layer in layers]
    bases = [layer.base_layer for layer in layers]
    frozen = frozen or (RoundedFrozenLinears(bases, linears) if linears else FrozenLinears(bases))
    return LoraProducts.apply(x, frozen, cast(lora_a), *lora_bs)


def _project_one(x: Tensor, layer: Any, linears: Linears | None) -> Tensor:
    if type(layer) is nn.Linear:
        return linears(x, layer)[0] if linears else linear(x, layer.weight, layer.bias)
    return project_unmerged(x, layer, linears=linears)[0] if linears and is_plain_lora(layer) else layer(x)


class Int8Projector:
    """`project_unmerged` with the frozen weights and their inputs in int8, for a processor with VNNI.

    Layers that read one input form a group, which is known by its first layer. A group's first input calibrates it,
    and is projected by `linears`, as is any group that trains in full.
    """

    def __init__(self, linears: Linears | None) -> None:
        self._linears = linears
        self.smoothing: dict[Any, Tensor] = {}
        """The `smoothing_factors` of each group that has been calibrated."""
        self._with_adapters: dict[Any, FrozenInt8Linears] = {}
        # The groups below the first that trains, through which no gradient passes.
        self._forward_only: dict[Any, list[Int8Matrix]] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        group = layers[0]
        if group in self._forward_only and not x.requires_grad:
            quantised = quantise(x, self.smoothing[group])
            pairs = zip(self._forward_only[group], layers, strict=True)
            return [add_bias(matrix(quantised), layer.bias) for matrix, layer in pairs]
        if group in self.smoothing:
            return project_unmerged(x, *layers, linears=self._linears, frozen=self._with_adapters.get(group))
        self._calibrate(x, layers)
        return project_unmerged(x, *layers, linears=self._linears)

    def _calibrate(self, x: Tensor, layers: Sequence[Any]) -> None:
        """Choose a group's smoothing factors from its input `x`, and quantise its frozen weights."""
        group = layers[0]
        is_frozen = all(type(layer) is nn.Linear and not layer.weight.requires_grad for layer in layers)
        nothing_below_trains = len(self._forward_only) == len(self.smoothing)
        smoothing = smoothing_factors(x, [layer.weight for layer in layers])
        self.smoothing[group] = smoothing
        if is_frozen and nothing_below_trains:
            self._forward_only[group] = [Int8Matrix(layer.weight, smoothing) for layer in layers]
        elif all(map(is_plain_lora, layers)):
            self._with_adapters[group] = FrozenInt8Linears([layer.base_layer for layer in layers], smoothing)
