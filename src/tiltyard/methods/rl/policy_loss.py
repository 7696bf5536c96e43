"""The mathematics of GRPO and its variants. A user may replace the first two of its three parts.

1. `PolicyLoss.advantages` says how much better each completion did than the others of its group.
2. `PolicyLoss.token_losses` turns a completion's advantage into a loss for each of its tokens.
3. `completion_weights` says how those losses are averaged.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.methods.rl.settings import PolicyLossSettings

# Rewards whose relative difference is under this differ only by the order in which their terms were added.
TIE_TOLERANCE = 1e-9
# Added to a standard deviation before anything is divided by it.
_STD_EPSILON = 1e-4
# These bounds keep VESPO's weight finite.
_VESPO_MAX_LOG_RATIO = 20
_VESPO_MIN_RATIO = 1e-8
_VESPO_MIN_DECAY = 1e-4


class PolicyLoss:
    """The loss of every `loss_type`. Subclass it, override a method, and name it in `objective.class_path`."""

    settings: PolicyLossSettings
    """The `grpo` section. It is set after the constructor has run."""
    learns_from_ties = False
    """Set this if a completion with no advantage still has a loss. Otherwise it is not computed."""

    def advantages(self, rewards: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the advantages, shaped [prompt, completion].

        `rewards` is shaped [prompt, completion, term], with NaN where a term gave None. `weights` is shaped [term].
        """
        settings = self.settings
        terms = np.ma.masked_invalid(rewards)
        if settings.multi_objective_aggregation == "normalize_then_sum":
            totals = (_centred(terms, axis=1) / _std(terms, axis=1) * weights).sum(axis=-1)
            return (_centred(totals, axis=None) / _std(totals, axis=None)).filled(0)

        totals = (terms * weights).sum(axis=-1)  # [prompt, completion]
        advantages = _centred(totals, axis=1)
        if settings.scale_rewards == "group":
            advantages = advantages / _std(totals, axis=1)
        elif settings.scale_rewards == "batch":
            advantages = advantages / _std(totals, axis=None)
        if settings.leave_one_out:
            # A completion's gap to the mean of the others is n / (n - 1) times its gap to the mean of all.
            group_sizes = totals.count(axis=1, keepdims=True)
            advantages = advantages * (group_sizes / np.maximum(group_sizes - 1, 1))
        return advantages.filled(0)

    def token_losses(self, logprobs: Tensor, old_logprobs: Tensor, advantage: float) -> Tensor:
        """Return the loss of each token of one completion. All three tensors are shaped [token].

        `old_logprobs` are those that the completion was sampled with.
        """
        settings = self.settings
        log_ratio = logprobs - old_logprobs
        if settings.loss_type == "vespo":
            return -self._vespo_weight(log_ratio.detach(), advantage) * advantage * logprobs

        if settings.loss_type == "rloo":  # One ratio and one loss for the completion, which its tokens share.
            advantage = advantage / len(log_ratio)
            log_ratio = log_ratio.sum().expand_as(log_ratio)
        elif settings.importance_sampling_level == "sequence":
            log_ratio = log_ratio.mean().expand_as(log_ratio)
        ratio = log_ratio.exp()
        epsilon_high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high

        if settings.loss_type == "cispo":  # The ratio is a capped weight, so no token loses its gradient.
            return -ratio.clamp(max=epsilon_high).detach() * advantage * logprobs
        if settings.loss_type == "sapo":  # A smooth gate takes the place of clipping.
            temperature = settings.sapo_temperature_pos if advantage > 0 else settings.sapo_temperature_neg
            return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantage

        # PPO's clipped objective.
        capped_ratio = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
        unclipped = capped_ratio * advantage
        clipped = ratio.clamp(1 - settings.epsilon, 1 + epsilon_high) * advantage
        return -torch.minimum(unclipped, clipped)

    def _vespo_weight(self, log_ratio: Tensor, advantage: float) -> Tensor:
        """Return a gamma-shaped function of the whole completion's ratio, which is 1 where that is 1."""
        settings = self.settings
        total = log_ratio.clamp(-_VESPO_MAX_LOG_RATIO, _VESPO_MAX_LOG_RATIO).sum()
        total = total.clamp(math.log(_VESPO_MIN_RATIO), _VESPO_MAX_LOG_RATIO)
        power = settings.vespo_k_pos if advantage >= 0 else settings.vespo_k_neg
        decay = settings.vespo_lambda_pos if advantage >= 0 else settings.vespo_lambda_neg
        log_weight = power * total - max(decay, _VESPO_MIN_DECAY) * total.expm1()
        return log_weight.exp().nan_to_num(nan=0, posinf=0, neginf=0)


def completion_weights(
    loss_type: str, lengths: list[int], tokens_per_step: float, max_length: int, device_batch: int
) -> list[float]:
    """Return what each completion's summed loss is multiplied by. This is all that most loss types differ in.

    `lengths` are those of the step's completions, with 0 for a masked one. `tokens_per_step` is the mean of their total
    over the steps that share the draw, and `max_length` is the limit on a completion.
    """
    count = len(lengths)
    if not count:
        return []
    if loss_type in ("luspo", "rloo"):  # The mean over completions of each one's sum.
        return [1 / count] * count
    if loss_type in ("grpo", "sapo"):  # The mean over completions of each one's mean.
        return [1 / (max(length, 1) * count) for length in lengths]
    if loss_type == "dr_grpo":  # As if every completion had the greatest length.
        return [1 / (count * max_length)] * count
    if loss_type == "bnpo":  # The mean over device batches of each one's mean over tokens.
        batches = [lengths[start : start + device_batch] for start in range(0, count, device_batch)]
        return [1 / (max(sum(batch), 1) * len(batches)) for batch in batches for _ in batch]
    return [1 / max(tokens_per_step, 1)] * count  # The mean over all tokens.


def _centred(values: np.ma.MaskedArray, axis: int | None) -> np.ma.MaskedArray:
    """Return the values less their mean. A difference that is only rounding becomes exactly 0."""
    centred = values - values.mean(axis, keepdims=True)
    is_real = abs(centred) > TIE_TOLERANCE * abs(values).max(axis, keepdims=True)
    return centred * is_real


def _std(values: np.ma.MaskedArray, axis: int | None) -> np.ma.MaskedArray:
    return values.std(axis, ddof=1, keepdims=True) + _STD_EPSILON
