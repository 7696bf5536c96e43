"""A step's gradient. Each rank accumulates its share of the micro-batches, and the ranks add theirs at the end."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from tiltyard.core import ranks
from tiltyard.models.sharded import is_sharded, local_shard
from tiltyard.training.objective import Objective, Step, Tally

# Small gradients are sent between ranks together, up to this many numbers at a time.
_BUCKET_SIZE = 2**24
# torch's `clip_grad_norm_` adds the same to the norm before it divides.
_CLIP_EPSILON = 1e-6


def accumulate_gradients(objective: Objective, step: Step, scaler: torch.amp.GradScaler) -> Tally:
    """Leave the gradient of this rank's micro-batches in the module, and return their metrics, `loss` among them."""
    # Zeros, not None: a step with nothing to learn still moves the optimiser as a zero gradient would.
    for parameter in objective.module.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        else:
            parameter.grad.zero_()

    # All ranks go through the same number of rounds. One that has run out of batches gets None in the last.
    rounds = range(0, len(step.batches), ranks.size())
    tallies: list[Tally] = []
    for _, batch in zip_longest(rounds, ranks.mine(step.batches)):
        summed_loss = torch.zeros(())
        tally: Tally = {}
        with objective.lockstep() as dummy_losses:
            if batch is not None:
                summed_loss, tally = objective.loss(batch)
        loss = sum(dummy_losses, start=summed_loss / (step.count or 1))
        if loss.requires_grad:
            scaler.scale(loss).backward()
        tallies.append(tally)
        tallies.append({"loss": (loss.item(), 0)})  # It has no count, since it is divided by the step's already.
    return sum_tallies(tallies)


def sum_tallies(tallies: Iterable[Tally]) -> Tally:
    """Return the sum of several tallies: for each metric, the sum of its sums and the sum of its counts."""
    combined: Tally = {}
    for tally in tallies:
        for name, (total, count) in tally.items():
            total_so_far, count_so_far = combined.get(name, (0, 0))
            combined[name] = (total_so_far + total, count_so_far + count)
    return combined


def sum_over_ranks(gradients: Sequence[Tensor]) -> None:
    """Replace each gradient with its sum over all ranks, in place."""
    if ranks.size() == 1:
        return
    buckets: list[list[Tensor]] = []
    room = 0
    for gradient in gradients:
        if is_sharded(gradient):
            # FSDP has already taken the mean over ranks.
            local_shard(gradient).mul_(ranks.size())
            continue
        if gradient.numel() > room:
            buckets.append([])
            room = _BUCKET_SIZE
        buckets[-1].append(gradient)
        room -= gradient.numel()

    for bucket in buckets:
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat)
        sizes = [gradient.numel() for gradient in bucket]
        for gradient, summed in zip(bucket, flat.split(sizes), strict=True):
            gradient.copy_(summed.view_as(gradient))


def clip_gradients(gradients: Sequence[Tensor], max_norm: float) -> float:
    """Scale the gradients down to a total norm of `max_norm`, unless that is 0. Return the norm before clipping."""
    shards = [local_shard(gradient) for gradient in gradients if is_sharded(gradient)]
    replicated = [gradient for gradient in gradients if not is_sharded(gradient)]

    # Each rank's shards count once, and so do the gradients that all ranks hold whole.
    partial_norms = ranks.gather(get_total_norm(shards).item()) if shards else []
    partial_norms.append(get_total_norm(replicated).item())
    total_norm = sum(norm * norm for norm in partial_norms) ** 0.5

    if max_norm and total_norm > max_norm:
        torch._foreach_mul_([local_shard(gradient) for gradient in gradients], max_norm / (total_norm + _CLIP_EPSILON))
    return float(total_norm)
