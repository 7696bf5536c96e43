"""The lean decoder's layers, with hand-written backward passes. Each saves passes over memory, which a CPU lacks.

A layer is a plain function, which sampling calls directly, and an autograd function around it for training.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.kernels.products import add_bias, product, weight_gradient

LowRank = tuple[Tensor, Tensor]
"""An adapter's share in a result, as the factors of `left @ right.T`. They are [token, rank] and [width, rank]."""


def _as_output(result: Tensor) -> Tensor:
    """Return a tensor that an autograd function may return, though it was last written in place.

    When torch 2.11 compiles such a function, that tensor passes back a gradient of zero. Inductor removes the copy.
    """
    return result.clone() if torch.compiler.is_compiling() else result


class FrozenLinears:
    """The frozen base weights of some linear layers that read one input."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers

    def forward(self, x: Tensor, adapters: Iterable[LowRank]) -> list[Tensor]:
        """Return each layer's output, with its adapter's share added."""
        pairs = zip(self.layers, adapters, strict=True)
        return [add_bias(product(*adapter, x, layer.weight), layer.bias) for layer, adapter in pairs]

    def backward(self, grads: Sequence[Tensor], adapter: LowRank) -> Tensor:
        """Return the input's gradient from those of the layers' outputs, with the adapters' share added."""
        factors = list(adapter)
        for grad, layer in zip(grads, self.layers, strict=True):
            factors += [grad, layer.weight.T]
        return product(*factors)


class LoraProducts(torch.autograd.Function):
    """x @ (W + B A).T for several frozen W that read one input.

    `lora_a` stacks every A, already scaled, so that one product serves them all. `lora_bs` holds each B. An adapter's
    share is added as the result is written, in the same pass over memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: FrozenLinears, lora_a: Tensor, *lora_bs: Tensor) -> tuple[Tensor, ...]:
        low_rank = product(x, lora_a)  # [token, every layer's rank]
        ctx.save_for_backward(x, low_rank, lora_a, *lora_bs)
        ctx.frozen = frozen
        by_layer = low_rank.split([lora_b.shape[1] for lora_b in lora_bs], dim=1)
        return tuple(map(_as_output, frozen.forward(x, zip(by_layer, lora_bs, strict=True))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, lora_a, *lora_bs = ctx.saved_tensors
        low_rank_grad = torch.cat([product(grad, lora_b.T) for grad, lora_b in zip(grads, lora_bs, strict=True)], dim=1)
        x_grad = ctx.frozen.backward(grads, (low_rank_grad, lora_a.T)) if ctx.needs_input_grad[0] else None
        by_layer = low_rank.split([lora_b.shape[1] for lora_b in lora_bs], dim=1)
        lora_a_grad = weight_gradient(low_rank_grad, x)
        lora_b_grads = [weight_gradient(grad, b_input) for grad, b_input in zip(grads, by_layer, strict=True)]
        return x_grad, None, lora_a_grad, *lora_b_grads


class RmsNorm(torch.autograd.Function):
    """`rms_norm` with its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _as_output(rms_norm(x, weight, epsilon))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = rms_norm(x, torch.ones_like(weight), ctx.epsilon).mul_(grad).flatten(0, -2).sum(0)
        return rms_norm_backward(grad, x, weight, ctx.epsilon), weight_grad, None


@with_c_kernel(calls.rms_norm)
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return x / rms(x) * weight, along the last axis."""
    return (x * _inverse_rms(x, epsilon)).mul_(weight)


@with_c_kernel(calls.rms_norm_backward)
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return the gradient of `x`. It has no component along `x`, since scaling `x` does not change the output."""
    grad = grad * weight
    inverse_rms = _inverse_rms(x, epsilon)
    along_x = (grad * x).mean(-1, keepdim=True).mul_(inverse_rms.square())
    return grad.addcmul_(x, along_x, value=-1).mul_(inverse_rms)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return mean_square.add_(epsilon).rsqrt_()


class Rope(torch.autograd.Function):
    """`apply_rope` with its gradient. That is the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _as_output(apply_rope(x, cos, sin))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return apply_rope(grad, cos, sin, direction=-1), None, None


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """Return `x`, shaped [token, head, head size], under the rotary position embedding.

    `cos` is shaped [token, 1, head size], and `sin` [token, 1, pair]. Each of a head's first so many channels rotates
    with the matching one of the next so many.
    """
    pairs = sin.shape[-1]
    out = x * cos
    out.narrow(-1, 0, pairs).addcmul_(x.narrow(-1, pairs, pairs), sin, value=-direction)
    out.narrow(-1, pairs, pairs).addcmul_(x.narrow(-1, 0, pairs), sin, value=direction)
    return out


class Glu(torch.autograd.Function):
    """`glu` with its gradient. It recomputes the gate's activation in place of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return _as_output(glu(gate, up, is_gelu))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        gate_grad, up_grad = glu_backward(grad, gate, up, ctx.is_gelu)
        return gate_grad, up_grad, None


def _activation_kind(*args: Any) -> tuple[int, bool]:
    return args[0].shape[-1], args[-1]


@with_c_kernel(calls.glu, kind_of=_activation_kind)
def glu(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """Return the gated linear unit: silu(gate) * up, or gelu(gate) * up."""
    return _activated(gate, is_gelu).mul_(up)


@with_c_kernel(calls.glu_backward, kind_of=_activation_kind)
def glu_backward(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate` and `up`."""
    if is_gelu:
        gate_grad = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    else:
        gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    return gate_grad, _activated(gate, is_gelu).mul_(grad)


def _activated(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)
