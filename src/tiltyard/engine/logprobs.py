"""From hidden states to log-probabilities, never holding a tokens-by-vocabulary matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.gpu.compiling import Compiler, Function, compiled_if_training
from tiltyard.engine.kernels.products import cast, product, weight_gradient

# Logits held at once. On a CPU a block should stay in cache; on a GPU it should fill the device.
_BLOCK = {"cpu": 2**20, "other": 2**27}
_ROW_BLOCK = 2**24


def linear_logprobs(
    hidden: Tensor, weight: Tensor, at: Tensor, targets: Tensor, compiler: Compiler | None = None
) -> tuple[Tensor, Tensor | None]:
    """log p(targets[i]) from hidden[at[i]], for a head that is one matrix, and the entropy there.

    The entropy has no gradient, and is None unless gradients are being taken: it is a by-product of theirs.
    """
    absorb = compiled_if_training(compiler, _absorb)
    lse, logits, mean = _LogSumExp.apply(hidden, weight, at, targets, torch.is_grad_enabled(), absorb)
    # The value comes from the very logits that were summed, so that their rounding cancels. This gives the gradient.
    unrounded = (hidden[at].float() * torch.nn.functional.embedding(targets, weight).float()).sum(-1)
    logprobs = logits + (unrounded - unrounded.detach()) - lse[at]
    return logprobs, None if mean is None else (lse.detach() - (hidden.detach() * mean).sum(-1))[at]


def chunked_logprobs(
    logits: Callable[[Tensor], Tensor], vocabulary: int, hidden: Tensor, at: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for any head, a few rows at a time, with each chunk's logits recomputed for the backward pass."""

    def chunk(rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = logits(rows).float().log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e9)).sum(-1)
        return logprobs.gather(-1, wanted[:, None])[:, 0], entropy

    size = max(1, _ROW_BLOCK // vocabulary)
    pairs = zip(hidden[at].split(size), targets.split(size), strict=True)
    logprobs, entropies = zip(*(checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _blocks(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(256, _BLOCK["cpu" if hidden.is_cpu else "other"] // len(hidden) // 64 * 64))


def _absorb(
    hidden: Tensor,
    block: Tensor,
    at: Tensor,
    places: Tensor,
    top: Tensor,
    total: Tensor,
    found: Tensor,
    mean: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The running sums after one more block. `places` counts each target from the block's first token."""
    logits = product(hidden, block)
    found = torch.where(places >= 0, logits[at, places.clamp(0, len(block) - 1)], found)
    highest = torch.maximum(top, logits.amax(-1, keepdim=True))
    odds, shrink = logits.float().sub_(highest).exp_(), (top - highest).exp_()
    mean = None if mean is None else (mean * shrink).add_(product(cast(odds), block.T))
    return highest, total * shrink + odds.sum(-1, keepdim=True), found, mean


class _LogSumExp(torch.autograd.Function):
    """logsumexp(hidden @ weight.T) and the targets' logits, a block of the vocabulary at a time.

    Its gradient for a hidden state is the probability-weighted mean of the weight's rows. For a frozen head that is
    summed on the way forward, so the backward pass recomputes nothing.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, at: Tensor, targets: Tensor, with_mean: bool, absorb: Function
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        top = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        total, found = torch.zeros_like(top), top.new_zeros(len(at))
        mean = torch.zeros_like(hidden, dtype=torch.float32) if with_mean else None
        hidden = cast(hidden).detach()
        for block in _blocks(hidden, weight.detach()):
            top, total, found, mean = absorb(hidden, block.to(hidden.dtype), at, targets, top, total, found, mean)
            targets = targets - len(block)
        lse = top + total.log()
        ctx.mark_non_differentiable(found, *() if mean is None else [mean.div_(total)])
        ctx.save_for_backward(hidden, weight, lse, mean)
        return lse[:, 0], found, mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, lse, mean = ctx.saved_tensors
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad, scaled = torch.empty_like(weight), (hidden * grad[:, None]).to(hidden.dtype)
            for block, into in zip(_blocks(hidden, weight), _blocks(hidden, weight_grad), strict=True):
                odds = product(hidden, block.to(hidden.dtype)).float().sub_(lse).exp_()
                into.copy_(weight_gradient(odds.to(hidden.dtype), scaled))
        return mean * grad[:, None], weight_grad, None, None, None, None
