"""The lean encoder's linear layers, in each arithmetic. Only the products round: all take and give fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.engine.kernels.bf16 import bf16_product
from tiltyard.engine.kernels.int16 import int16_product, rounded
from tiltyard.engine.kernels.products import add_start, product


class Linears:
    """Computes linear layers in fp32. A subclass has products that round their factors."""

    def __call__(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        """Return what each of these layers gives for `x`, which is shaped [token, input]."""
        return _Linears.apply(self, x, *(layer.weight for layer in layers), *(layer.bias for layer in layers))

    def factor(self, matrix: Tensor) -> Any:
        """Return a matrix in the form that `multiply` takes."""
        return matrix

    def weight_factor(self, weight: Tensor) -> Any:
        """Return a layer's weight in the form that `multiply` takes."""
        return self.factor(weight)

    def multiply(self, x: Any, weight: Any, start: Tensor | None) -> Tensor:
        """Return x @ weight.T + start. `start` is a bias or, with two axes, a sum that is added to in place."""
        return add_start(product(x, weight), start)


class Bf16Linears(Linears):
    """Products in bf16."""

    def multiply(self, x: Any, weight: Any, start: Tensor | None) -> Tensor:
        return bf16_product(x, weight, start)


class Int16Linears(Linears):
    """Products in 16-bit integers."""

    def __init__(self) -> None:
        self._frozen: dict[Tensor, Any] = {}

    def factor(self, matrix: Tensor) -> Any:
        return rounded(matrix)

    def weight_factor(self, weight: Tensor) -> Any:
        """A frozen weight is rounded only once. For a short text, rounding it is more work than the product."""
        if weight.requires_grad:
            self._frozen.pop(weight, None)
            return rounded(weight)
        if weight not in self._frozen:
            self._frozen[weight] = rounded(weight)
        return self._frozen[weight]

    def multiply(self, x: Any, weight: Any, start: Tensor | None) -> Tensor:
        return int16_product(x, weight, start)


class _Linears(torch.autograd.Function):
    """x @ weight.T + bias for several layers that read one input. Its parameters are the weights, and then the biases.

    A weight that has a `grad` already gets its gradient added there as it is computed, which saves passes over memory.
    """

    @staticmethod
    def forward(ctx: Any, linears: Linears, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights = parameters[:count]
        biases = parameters[count:]
        ctx.save_for_backward(x)
        ctx.linears = linears
        ctx.weights = weights
        x_factor = linears.factor(x)
        layers = zip(weights, biases, strict=True)
        return tuple(linears.multiply(x_factor, linears.weight_factor(weight), bias) for weight, bias in layers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        linears = ctx.linears
        x_grad = None
        if ctx.needs_input_grad[1]:
            for grad, weight in zip(grads, ctx.weights, strict=True):
                x_grad = linears.multiply(linears.factor(grad), linears.factor(weight.T), x_grad)

        weight_grads: list[Tensor | None] = [None] * len(grads)
        x_columns = linears.factor(x.T)
        for index, (grad, weight) in enumerate(zip(grads, ctx.weights, strict=True)):
            if weight.requires_grad:
                total = linears.multiply(linears.factor(grad.T), x_columns, weight.grad)
                weight_grads[index] = total if weight.grad is None else None

        biases_train = ctx.needs_input_grad[-len(grads) :]
        bias_grads = [grad.sum(0) if trains else None for grad, trains in zip(grads, biases_train, strict=True)]
        return None, x_grad, *weight_grads, *bias_grads
