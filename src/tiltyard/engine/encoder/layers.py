"""The lean encoder's operations, with hand-written backward passes. All take and give fp32, shaped [token, width]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltyard.engine.kernels.native.build import call, library


class Packing(NamedTuple):
    """Where texts lie when their tokens are laid end to end."""

    starts: Tensor
    """Each text's first token, followed by the number of tokens."""
    longest: int
    """The most tokens in one text."""

    @classmethod
    def of(cls, lengths: Tensor) -> "Packing":
        """Return the packing of texts with these numbers of tokens."""
        return cls(starts=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), longest=int(lengths.max()))


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, packing: Packing, heads: int, rate: float
) -> Tensor:
    """Return the attention of each token over its own text, with dropout at this `rate` on the probabilities.

    `bias` is added to the scores. It is shaped [head, 2 * longest - 1], by the key's position less the query's.
    """
    return _Attention.apply(q, k, v, bias, packing, heads, rate)


def add_dropped(x: Tensor, residual: Tensor, rate: float, head_size: int) -> Tensor:
    """Return dropout(x) + residual. `head_size` only says which build of the kernels is at hand."""
    if not rate:
        return x + residual
    return _AddDropped.apply(x, residual, rate, library("encoder", head_size))


def gelu(x: Tensor, head_size: int) -> Tensor:
    """Return GELU of `x`. torch's keeps a compiled kernel for every number of tokens, so a server's memory grows."""
    return _Gelu.apply(x, library("encoder", head_size))


def _draw_seed(rate: float) -> int:
    """Return a seed for dropout from torch's generator, which the training loop seeds at each step."""
    return int(torch.randint(2**31, ())) if rate else 0


class _Attention(torch.autograd.Function):
    """`attention` in C. It keeps only its inputs, and the backward pass computes the probabilities again."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, packing: Packing, heads: int, rate: float
    ) -> Tensor:
        head_size = q.shape[1] // heads
        if not q.shape == k.shape == v.shape == (int(packing.starts[-1]), heads * head_size):
            raise ValueError("its attention has an unusual shape")
        ctx.save_for_backward(q, k, v, bias)
        ctx.kernels = library("encoder", head_size)
        ctx.texts = len(packing.starts) - 1
        ctx.layout = (packing.starts, ctx.texts, heads, packing.longest, head_size**-0.5, float(rate), _draw_seed(rate))
        out = q.new_empty(q.shape)
        call(ctx.kernels.attend, out, q, k, v, bias, *ctx.layout)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias = ctx.saved_tensors
        grads = [q.new_empty(q.shape) for _ in "qkv"]
        bias_grads = None if bias is None else q.new_zeros(ctx.texts, *bias.shape)
        call(ctx.kernels.attend_back, *grads, bias_grads, grad, q, k, v, bias, *ctx.layout)
        return *grads, None if bias_grads is None else bias_grads.sum(0), None, None, None


class _AddDropped(torch.autograd.Function):
    """`add_dropped` in C. It keeps a seed in place of a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, rate: float, kernels: Any) -> Tensor:
        ctx.kernels = kernels
        ctx.layout = (*x.shape, float(rate), _draw_seed(rate))
        out = x.new_empty(x.shape)
        call(kernels.dropout, out, x, residual, *ctx.layout)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = grad.new_empty(grad.shape)
        call(ctx.kernels.dropout, x_grad, grad, None, *ctx.layout)
        return x_grad, grad, None, None


class _Gelu(torch.autograd.Function):
    """`gelu` in C."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        out = x.new_empty(x.shape)
        call(kernels.gelu, out, x, x.numel())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        x_grad = x.new_empty(x.shape)
        call(ctx.kernels.gelu_back, x_grad, grad, x, x.numel())
        return x_grad, None
