"""Hand-written backward passes for the lean decoder. Each saves passes over memory, which is what a CPU lacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import faster_as
from tiltyard.engine.kernels.products import biased, outer, product

# The two factors of an adapter's share in a result.
LowRank = tuple[Tensor, Tensor]


class Frozen:
    """Frozen linear layers that read one input."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        pairs = zip(self.layers, adapters, strict=True)
        return [biased(product(*adapter, x, layer.weight), layer.bias) for layer, adapter in pairs]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        pairs = zip(grads, self.layers, strict=True)
        return product(*adapter, *(factor for grad, layer in pairs for factor in (grad, layer.weight.T)))


class LoraProducts(torch.autograd.Function):
    """x @ (W + B A).T for several frozen W that read one input.

    `down` stacks every A, already scaled. `ups` holds each B. Sums are made as results are written.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Frozen, down: Tensor, *ups: Tensor) -> tuple[Tensor, ...]:
        narrow = product(x, down)
        ctx.save_for_backward(x, narrow, down, *ups)
        ctx.frozen, parts = frozen, narrow.split([up.shape[1] for up in ups], 1)
        return tuple(frozen.forward(x, zip(parts, ups, strict=True)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, down, *ups = ctx.saved_tensors
        narrow_grad = torch.cat([product(grad, up.T) for grad, up in zip(grads, ups, strict=True)], 1)
        x_grad = ctx.frozen.backward(grads, (narrow_grad, down.T)) if ctx.needs_input_grad[0] else None
        parts = narrow.split([up.shape[1] for up in ups], 1)
        return (
            x_grad,
            None,
            outer(narrow_grad, x),
            *(outer(grad, part) for grad, part in zip(grads, parts, strict=True)),
        )


class Normalise(torch.autograd.Function):
    """x / rms(x) * weight, along the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return normalise(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), weight_grad = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            weight_grad = normalise(x, torch.ones_like(weight), ctx.epsilon).mul_(grad).flatten(0, -2).sum(0)
        return normalise_back(grad, x, weight, ctx.epsilon), weight_grad, None


@faster_as(calls.normalise)
def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon)).mul_(weight)


@faster_as(calls.normalise_back)
def normalise_back(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    grad, scale = grad * weight, _inverse_rms(x, epsilon)
    along = (grad * x).mean(-1, keepdim=True).mul_(scale.square())
    return grad.addcmul_(x, along, value=-1).mul_(scale)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


class Rotate(torch.autograd.Function):
    """The rotary code. Its gradient is the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin, -1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, turn: int = 1) -> Tensor:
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
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return gated_back(grad, *ctx.saved_tensors)


@faster_as(calls.gated)
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


@faster_as(calls.gated_back)
def gated_back(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad = grad * up
    torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
    return gate_grad, silu(gate).mul_(grad)
