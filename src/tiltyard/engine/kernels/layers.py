"""Hand-written backward passes for the lean decoder. Each saves passes over memory, which is what a CPU lacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.kernels.products import add_bias, product, weight_gradient

# The two factors of an adapter's share in a result.
LowRank = tuple[Tensor, Tensor]


class FrozenLinears:
    """Frozen linear layers that read one input."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        pairs = zip(self.layers, adapters, strict=True)
        return [add_bias(product(*adapter, x, layer.weight), layer.bias) for layer, adapter in pairs]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        pairs = zip(grads, self.layers, strict=True)
        return product(*adapter, *(factor for grad, layer in pairs for factor in (grad, layer.weight.T)))


class LoraProducts(torch.autograd.Function):
    """x @ (W + B A).T for several frozen W that read one input.

    `down` stacks every A, already scaled. `ups` holds each B. Sums are made as results are written.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: FrozenLinears, down: Tensor, *ups: Tensor) -> tuple[Tensor, ...]:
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
            weight_gradient(narrow_grad, x),
            *(weight_gradient(grad, part) for grad, part in zip(grads, parts, strict=True)),
        )


class RmsNorm(torch.autograd.Function):
    """x / rms(x) * weight, along the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), weight_grad = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            weight_grad = rms_norm(x, torch.ones_like(weight), ctx.epsilon).mul_(grad).flatten(0, -2).sum(0)
        return rms_norm_backward(grad, x, weight, ctx.epsilon), weight_grad, None


@with_c_kernel(calls.rms_norm)
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon)).mul_(weight)


@with_c_kernel(calls.rms_norm_backward)
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    grad, scale = grad * weight, _inverse_rms(x, epsilon)
    along = (grad * x).mean(-1, keepdim=True).mul_(scale.square())
    return grad.addcmul_(x, along, value=-1).mul_(scale)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


class Rope(torch.autograd.Function):
    """The rotary code. Its gradient is the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return apply_rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return apply_rope(grad, cos, sin, -1), None, None


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, turn: int = 1) -> Tensor:
    out = x * cos
    (first, second), (out_first, out_second) = x.chunk(2, -1), out.chunk(2, -1)
    out_first.addcmul_(second, sin, value=-turn)
    out_second.addcmul_(first, sin, value=turn)
    return out


class SwiGlu(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return swiglu_backward(grad, *ctx.saved_tensors)


@with_c_kernel(calls.swiglu)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


@with_c_kernel(calls.swiglu_backward)
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad = grad * up
    torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
    return gate_grad, silu(gate).mul_(grad)
