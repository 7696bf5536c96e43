"""The part of GRPO that a user may replace: from rewards to advantages, and from tokens to a loss."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.methods.rl.settings import PolicySettings

_FLOOR = 1e-4
# Rewards closer than this differ only by the order in which their terms were added.
_TIE = 1e-9


class PolicyLoss:
    """Every `loss_type`. Subclass it, override a method, and name it in `objective.class_path`."""

    settings: PolicySettings
    """The `grpo` section. It is set after the constructor has run."""
    learns_from_ties = False
    """Set this if a completion with no advantage still has a loss. Otherwise it is not computed."""

    def token_losses(self, logprobs: Tensor, old_logprobs: Tensor, advantage: float) -> Tensor:
        """The loss of each token of one completion. `old_logprobs` are those that it was sampled with."""
        own, log_ratio = self.settings, logprobs - old_logprobs
        if own.loss_type == "vespo":
            return -self._vespo_weight(log_ratio.detach(), advantage) * advantage * logprobs
        if own.loss_type == "rloo":  # One ratio and one loss for the completion, which its tokens share.
            log_ratio, advantage = log_ratio.sum().expand_as(log_ratio), advantage / len(log_ratio)
        elif own.importance_sampling_level == "sequence":
            log_ratio = log_ratio.mean().expand_as(log_ratio)
        ratio, high = log_ratio.exp(), own.epsilon if own.epsilon_high is None else own.epsilon_high
        if own.loss_type == "cispo":
            return -ratio.clamp(max=high).detach() * advantage * logprobs
        if own.loss_type == "sapo":
            sharpness = own.sapo_temperature_pos if advantage > 0 else own.sapo_temperature_neg
            return -torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness * advantage
        capped = ratio if own.delta is None else ratio.clamp(max=own.delta)
        return -torch.minimum(capped * advantage, ratio.clamp(1 - own.epsilon, 1 + high) * advantage)

    def advantages(self, rewards: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """From rewards[prompt, completion, term], with NaN where a term gave None, to [prompt, completion]."""
        own, terms = self.settings, np.ma.masked_invalid(rewards)
        if own.multi_objective_aggregation == "normalize_then_sum":
            totals = (_centred(terms, 1) / _spread(terms, 1) * weights).sum(-1)
            return (_centred(totals, None) / _spread(totals, None)).filled(0)
        totals = (terms * weights).sum(-1)
        scale = 1 if own.scale_rewards == "none" else _spread(totals, 1 if own.scale_rewards == "group" else None)
        # A completion's gap to the mean of the others is n / (n - 1) times its gap to the mean of all.
        size = totals.count(1, keepdims=True)
        return (_centred(totals, 1) / scale * (size / np.maximum(size - 1, 1) if own.leave_one_out else 1)).filled(0)

    def _vespo_weight(self, log_ratio: Tensor, advantage: float) -> Tensor:
        """A gamma-shaped function of the whole completion's ratio, which is 1 where that is 1."""
        own, total = self.settings, log_ratio.clamp(-20, 20).sum().clamp(math.log(1e-8), 20)
        power, decay = (
            (own.vespo_k_pos, own.vespo_lambda_pos) if advantage >= 0 else (own.vespo_k_neg, own.vespo_lambda_neg)
        )
        return (power * total - max(decay, 1e-4) * total.expm1()).exp().nan_to_num(0, 0, 0)


def completion_weights(
    loss_type: str, lengths: list[int], tokens: float, longest: int, device_batch: int
) -> list[float]:
    """What each completion's summed loss is multiplied by. This is all that most loss types differ in.

    `lengths` are the step's live tokens, and `tokens` is their mean total over the steps that share the rollouts.
    """
    count = len(lengths)
    if loss_type in ("luspo", "rloo"):
        return [1 / count] * count
    if loss_type in ("grpo", "sapo"):
        return [1 / (max(length, 1) * count) for length in lengths]
    if loss_type == "dr_grpo":
        return [1 / (count * longest)] * count
    if loss_type == "bnpo":
        batches = [lengths[at : at + device_batch] for at in range(0, count, device_batch)]
        return [1 / (max(sum(batch), 1) * len(batches)) for batch in batches for _ in batch]
    return [1 / max(tokens, 1)] * count


def _centred(values: np.ma.MaskedArray, axis: int | None) -> np.ma.MaskedArray:
    centred = values - values.mean(axis, keepdims=True)
    return centred * (abs(centred) > _TIE * abs(values).max(axis, keepdims=True))


def _spread(values: np.ma.MaskedArray, axis: int | None) -> np.ma.MaskedArray:
    return values.std(axis, ddof=1, keepdims=True) + _FLOOR
