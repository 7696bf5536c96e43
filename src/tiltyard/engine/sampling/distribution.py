"""Choose the next token from logits: exactly the stated distribution, and no sort of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Past these bounds the distribution no longer changes in float32, but the scaled logits would overflow to NaN.
TEMPERATURE_RANGE = (1e-20, 1e20)
PENALTY_RANGE = (1e-10, 1e10)
_REJECTED = -1


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen, and when it ends. Nothing is taken from the model's generation config."""

    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """0 sets no limit."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    measure: bool = False
    """Whether each token comes with its log-probability and the entropy there."""
    alternatives: int = 0
    """With `measure`, how many of the likeliest tokens come with it too."""


def at_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Return float32 logits divided by a positive temperature, with no overflow however extreme that is."""
    return logits.float() / clamped(temperature, *TEMPERATURE_RANGE)


def draw(
    logits: Tensor, sampling: Sampling, generators: Sequence[np.random.Generator], seen: Sequence[Sequence[int]]
) -> list[int]:
    """Return a token for each row of `logits`, which is shaped [row, vocabulary].

    Each row draws from its own generator, so that its neighbours do not matter. `seen` has each row's tokens so far,
    for the repetition penalty.
    """
    logits = logits.float()
    if sampling.repetition_penalty != 1:
        logits = _penalised(logits, sampling.repetition_penalty, seen)
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()

    logits = at_temperature(logits, sampling.temperature)
    if 0 < sampling.top_k < logits.shape[-1]:
        kth_logit = logits.topk(sampling.top_k).values[:, -1:]
        logits.masked_fill_(logits < kth_logit, -torch.inf)
    probabilities = logits.softmax(-1)
    weights = probabilities  # The same, but with zero for each token that is ruled out. They need not sum to 1.
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p * weights.amax(-1, keepdim=True))

    # Top-p by rejection. A token is in the nucleus when the likelier ones hold less than top_p. Draw, and where the
    # token lies outside, rule it out with all that are no likelier and draw again. Weights within the nucleus never
    # change, so this is exact.
    chosen = [0] * len(logits)
    pending_rows = list(range(len(logits)))
    while True:
        cumulative = weights.cumsum(-1)
        uniform = cumulative.new_tensor([[1 - generators[row].random()] for row in pending_rows])
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_(max=cumulative.shape[-1] - 1)
        if sampling.top_p >= 1:
            return tokens[:, 0].tolist()

        likelier = probabilities > probabilities.gather(-1, tokens)
        # The likeliest token is always inside, even where top_p is 0 or rounds to it.
        outside = (probabilities.where(likelier, 0).sum(-1) >= sampling.top_p) & likelier.any(-1)
        drawn = tokens[:, 0].masked_fill(outside, _REJECTED).tolist()  # One wait for the device.
        for row, token in zip(pending_rows, drawn, strict=True):
            chosen[row] = token
        rejected = [index for index, token in enumerate(drawn) if token == _REJECTED]
        if not rejected:
            return chosen

        pending_rows = [pending_rows[index] for index in rejected]
        rejected_index = tokens.new_tensor(rejected)
        probabilities = probabilities[rejected_index]
        weights = weights[rejected_index] * likelier[rejected_index]


def _penalised(logits: Tensor, penalty: float, seen: Sequence[Sequence[int]]) -> Tensor:
    """Return a copy of the logits with the repetition penalty on the tokens that each row has seen."""
    logits = logits.clone()
    penalty = clamped(penalty, *PENALTY_RANGE)
    for row_logits, ids in zip(logits, seen, strict=True):
        text_ids = [token for token in ids if token >= 0]  # An image's tokens are negative.
        seen_logits = row_logits[text_ids]
        row_logits[text_ids] = torch.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty)
    return logits


def clamped(value: float, lowest: float, highest: float) -> float:
    """Return the nearest number to `value` within these bounds."""
    return min(max(value, lowest), highest)
