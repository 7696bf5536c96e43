"""Hand-written backward passes for the lean decoder. Each saves passes over memory, which is what a CPU lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tiltyard.engine.products import outer, product


class LoraProducts(torch.autograd.Function):
    """x @ (W + B A).T for several frozen W that read one input.

    `down` stacks every A, already scaled. `ups` holds each B. Sums are made as results are written.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: list[Any], down: Tensor, *ups: Tensor) -> tuple[Tensor, ...]:
        narrow = product(x, down)
        ctx.save_for_backward(x, narrow, down, *ups)
        ctx.weights = [layer.weight for layer in frozen]
        parts = zip(frozen, narrow.split([up.shape[1] for up in ups], 1), ups, strict=True)
        return tuple(product(x, layer.weight, layer.bias, product(part, up)) for layer, part, up in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, down, *ups = ctx.saved_tensors
        narrow_grad = torch.cat([product(grad, up.T) for grad, up in zip(grads, ups, strict=True)], 1)
        x_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = product(narrow_grad, down.T)
            for grad, weight in zip(grads, ctx.weights, strict=True):
                x_grad = product(grad, weight.T, plus=x_grad)
        parts = narrow.split([up.shape[1] for up in ups], 1)
        return (
            x_grad,
            None,
            outer(narrow_grad, x),
            *(outer(grad, part) for grad, part in zip(grads, parts, strict=True)),
        )


class Normalise(torch.autograd.Function):
    """x / rms(x) along the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        along = (grad * unit).mean(-1, keepdim=True)
        return torch.addcmul(grad, unit, along, value=-1).mul_(scale), None


class Rotate(torch.autograd.Function):
    """The rotary code. Its gradient is the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, turn: int) -> Tensor:
    out = x * cos
    (first, second), (out_first, out_second) = x.chunk(2, -1), out.chunk(2, -1)
    out_first.addcmul_(second, sin, value=-turn)
    out_second.addcmul_(first, sin, value=turn)
    return out


class Gate(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = grad * up
        torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
        return gate_grad, silu(gate).mul_(grad)
