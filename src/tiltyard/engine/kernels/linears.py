"""Linear layers in each arithmetic, for encoders and decoders. Only the products round: all take and give fp32."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tiltyard.engine.kernels.layers import FrozenLinears, LowRank
from tiltyard.engine.kernels.packed import Arithmetic, Packed, pack, packed_product
from tiltyard.engine.kernels.products import add_bias, add_start, product, sum_of_products

# oneDNN multiplies in bf16 faster than C does where the processor has a matrix unit, which C does not use.
_HAS_MATRIX_UNIT = torch.cpu._is_amx_tile_supported()


class Linears:
    """Computes linear layers in one arithmetic.

    With `keeps_packed`, a frozen weight is packed only once, which takes memory and changes no result. With
    `adds_to_grad`, a weight's gradient is added to its `grad` as it is computed, which saves passes over memory.
    """

    def __init__(self, arithmetic: Arithmetic = "fp32", keeps_packed: bool = True, adds_to_grad: bool = False) -> None:
        self.arithmetic = arithmetic
        self.adds_to_grad = adds_to_grad
        self._keeps_packed = keeps_packed
        # By a weight's place in memory and its version. Each entry also keeps that place from being used again.
        self._packed: dict[tuple[Any, ...], tuple[Tensor, Packed]] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        """Return what each of these `nn.Linear` layers gives for `x`, which is shaped [token, input]."""
        if not torch.is_grad_enabled():  # Autograd's bookkeeping costs as much as a short text's product.
            return [self.layer_product(x, layer.weight, layer.bias) for layer in layers]
        return _Linears.apply(self, x, *(layer.weight for layer in layers), *(layer.bias for layer in layers))

    def layer_product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return x @ weight.T + bias for a layer's own parameters, with no gradient."""
        return self.multiply(x, weight, None if bias is None else bias.float(), frozen=not weight.requires_grad)

    def multiply(self, x: Tensor, weight: Tensor, start: Tensor | None = None, frozen: bool = False) -> Tensor:
        """Return x @ weight.T + start. `start` is a bias or, with two axes, a sum that is added to in place."""
        if self.arithmetic == "fp32":
            return add_start(product(x, weight), start)
        if self.arithmetic == "bf16" and _HAS_MATRIX_UNIT:
            return add_start(sum_of_products(x.bfloat16(), weight.bfloat16()).float(), start)
        if not (frozen and self._keeps_packed):
            return packed_product(x, pack(weight, self.arithmetic), start)
        key = (weight.data_ptr(), weight.shape, weight.stride(), weight._version)
        if key not in self._packed:
            self._packed[key] = (weight, pack(weight, self.arithmetic))
        _, packed = self._packed[key]
        return packed_product(x, packed, start)


class RoundedFrozenLinears(FrozenLinears):
    """`FrozenLinears` whose products are those of `linears`. An adapter's share stays in fp32."""

    def __init__(self, layers: Sequence[Any], linears: Linears) -> None:
        super().__init__(layers)
        self._linears = linears

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        return [
            self._linears.multiply(x, layer.weight, start=add_bias(product(*adapter), layer.bias), frozen=True)
            for layer, adapter in zip(self.layers, adapters, strict=True)
        ]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        x_grad = product(*adapter).contiguous()
        for grad, layer in zip(grads, self.layers, strict=True):
            x_grad = self._linears.multiply(grad, layer.weight.T, start=x_grad, frozen=True)
        return x_grad


class _Linears(torch.autograd.Function):
    """x @ weight.T + bias for several layers that read one input. Its parameters are the weights, then the biases."""

    @staticmethod
    def forward(ctx: Any, linears: Linears, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights = parameters[:count]
        biases = parameters[count:]
        ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None)
        ctx.linears = linears
        ctx.weights = weights
        return tuple(linears.layer_product(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        linears = ctx.linears
        x_grad = None
        if ctx.needs_input_grad[1]:
            for grad, weight in zip(grads, ctx.weights, strict=True):
                x_grad = linears.multiply(grad, weight.T, start=x_grad, frozen=not weight.requires_grad)

        weight_grads: list[Tensor | None] = [None] * len(grads)
        for index, (grad, weight) in enumerate(zip(grads, ctx.weights, strict=True)):
            if not weight.requires_grad:
                continue
            if linears.adds_to_grad and weight.grad is not None:
                linears.multiply(grad.T, x.T, start=weight.grad)
            else:
                weight_grads[index] = linears.multiply(grad.T, x.T)

        biases_train = ctx.needs_input_grad[-len(grads) :]
        bias_grads = [grad.sum(0) if trains else None for grad, trains in zip(grads, biases_train, strict=True)]
        return None, x_grad, *weight_grads, *bias_grads
