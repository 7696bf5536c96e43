"""From hidden states to log-probabilities, without ever holding the logits of all tokens over the whole vocabulary.

Both functions take `hidden`, shaped [state, width], and `state_index` and `targets`, shaped [target]. They return the
log-probability of `targets[i]` as predicted from `hidden[state_index[i]]`, and the entropy of that prediction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.gpu.compiling import Compiler, Function, compiled_if_training
from tiltyard.engine.kernels.linears import Linears
from tiltyard.engine.kernels.products import cast, product, weight_gradient

# Logits that `linear_logprobs` holds at once. On a CPU a block should stay in cache; on a GPU it should fill the card.
_LOGITS_PER_BLOCK = {"cpu": 2**20, "other": 2**27}
# A block's share of the vocabulary is at least the first of these, and a multiple of the second.
_MIN_BLOCK_SIZE = 256
_BLOCK_MULTIPLE = 64
# Packed blocks are kept from one pass to the next, so their size cannot follow the number of states.
_PACKED_BLOCK_SIZE = 1536
# Logits that `chunked_logprobs` holds at once.
_LOGITS_PER_CHUNK = 2**24


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    state_index: Tensor,
    targets: Tensor,
    compiler: Compiler | None = None,
    linears: Linears | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return log-probabilities and entropies for a head that is one matrix, `weight`, shaped [vocabulary, width].

    The entropy has no gradient, and is None unless gradients are being taken: it is a by-product of theirs. `linears`
    computes the products, if they are to be rounded.
    """
    add_block = compiled_if_training(compiler, _add_block)
    lse, target_logits, mean_row = _LogSumExp.apply(
        hidden, weight, state_index, targets, torch.is_grad_enabled(), add_block, linears
    )
    # A target's logit takes its value from the very logits that were summed, so that their rounding cancels. It is
    # computed again here only to give the gradient.
    differentiable = (hidden[state_index].float() * embedding(targets, weight).float()).sum(-1)
    logprobs = target_logits + (differentiable - differentiable.detach()) - lse[state_index]
    if mean_row is None:
        return logprobs, None
    entropy = lse.detach() - (hidden.detach() * mean_row).sum(-1)  # The log-sum-exp less the expected logit.
    return logprobs, entropy[state_index]


def chunked_logprobs(
    head: Callable[[Tensor], Tensor], vocab_size: int, hidden: Tensor, state_index: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return log-probabilities and entropies for any head, which is a function from hidden states to logits.

    It works on a few targets at a time, and each chunk's logits are recomputed for the backward pass.
    """

    def score_chunk(states: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = head(states).float().log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e9)).sum(-1)  # Zero times minus infinity would be NaN.
        return logprobs.gather(-1, chunk_targets[:, None])[:, 0], entropy

    chunk_size = max(1, _LOGITS_PER_CHUNK // vocab_size)
    chunks = zip(hidden[state_index].split(chunk_size), targets.split(chunk_size), strict=True)
    results = [checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks]
    logprobs, entropies = zip(*results, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


class _LogSumExp(torch.autograd.Function):
    """The log-sum-exp of `hidden @ weight.T`, by an online softmax over blocks of the vocabulary.

    It returns that, shaped [state]; the targets' logits, shaped [target]; and, if asked, `mean_row`, shaped
    [state, width]. That is the mean of the weight's rows under each state's probabilities, which is the gradient of the
    log-sum-exp for that state. It is summed on the way forward, so for a frozen head nothing is recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        state_index: Tensor,
        targets: Tensor,
        with_mean_row: bool,
        add_block: Function,
        linears: Linears | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        max_logit = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        exp_sum = torch.zeros_like(max_logit)
        target_logits = max_logit.new_zeros(len(state_index))
        row_sum = torch.zeros_like(hidden, dtype=torch.float32) if with_mean_row else None
        hidden = cast(hidden).detach()
        multiply = partial(linears.multiply, frozen=not weight.requires_grad) if linears else _product
        for block in _vocabulary_blocks(hidden, weight.detach(), linears):
            max_logit, exp_sum, target_logits, row_sum = add_block(
                multiply, hidden, block, state_index, targets, max_logit, exp_sum, target_logits, row_sum
            )
            targets = targets - len(block)
        lse = max_logit + exp_sum.log()

        if row_sum is None:
            mean_row = None
            ctx.mark_non_differentiable(target_logits)
        else:
            mean_row = row_sum.div_(exp_sum)
            ctx.mark_non_differentiable(target_logits, mean_row)
        ctx.save_for_backward(hidden, weight, lse, mean_row)
        ctx.linears = linears
        return lse[:, 0], target_logits, mean_row

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, lse, mean_row = ctx.saved_tensors
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            scaled_hidden = (hidden * grad[:, None]).to(hidden.dtype)
            linears = ctx.linears
            multiply = linears.multiply if linears else _product
            blocks, block_grads = (_vocabulary_blocks(hidden, whole, linears) for whole in (weight, weight_grad))
            for block, block_grad in zip(blocks, block_grads, strict=True):
                probabilities = multiply(hidden, block).float().sub_(lse).exp_()
                if linears:
                    block_grad.copy_(multiply(probabilities.T, scaled_hidden.T))
                else:
                    block_grad.copy_(weight_gradient(probabilities.to(hidden.dtype), scaled_hidden))
        return mean_row * grad[:, None], weight_grad, None, None, None, None, None


def _product(x: Tensor, block: Tensor) -> Tensor:
    return product(x, block.to(x.dtype))


def _vocabulary_blocks(hidden: Tensor, weight: Tensor, linears: Linears | None) -> tuple[Tensor, ...]:
    """Split the weight's rows into blocks whose logits, for all of `hidden`, can be held at once."""
    if linears:
        return weight.split(_PACKED_BLOCK_SIZE)
    block_size = _LOGITS_PER_BLOCK["cpu" if hidden.is_cpu else "other"] // len(hidden)
    return weight.split(max(_MIN_BLOCK_SIZE, block_size // _BLOCK_MULTIPLE * _BLOCK_MULTIPLE))


def _add_block(
    multiply: Function,
    hidden: Tensor,
    block: Tensor,
    state_index: Tensor,
    target_offsets: Tensor,
    max_logit: Tensor,
    exp_sum: Tensor,
    target_logits: Tensor,
    row_sum: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the last four arguments, which are the online softmax's running values, after one more block.

    Both sums are of terms `exp(logit - max_logit)`, so they are rescaled when the maximum rises. `target_offsets`
    counts each target from the block's first token. A target in a later block gets a wrong logit until that one comes.
    """
    logits = multiply(hidden, block)
    not_in_earlier_block = target_offsets >= 0
    block_target_logits = logits[state_index, target_offsets.clamp(0, len(block) - 1)]
    target_logits = torch.where(not_in_earlier_block, block_target_logits, target_logits)
    new_max = torch.maximum(max_logit, logits.amax(-1, keepdim=True))
    exps = logits.float().sub_(new_max).exp_()
    rescale = (max_logit - new_max).exp_()
    if row_sum is not None:
        row_sum = (row_sum * rescale).add_(multiply(cast(exps), block.T))
    exp_sum = exp_sum * rescale + exps.sum(-1, keepdim=True)
    return new_max, exp_sum, target_logits, row_sum
