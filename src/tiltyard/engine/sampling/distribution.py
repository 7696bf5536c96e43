"""Choose the next token from logits: exactly the stated distribution, and no sort of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Past these bounds the distribution no longer changes in float32, but the scaled logits would overflow to NaN.
_TEMPERATURE_RANGE = (1e-20, 1e20)
_PENALTY_RANGE = (1e-10, 1e10)


@dataclass(frozen=True)
class Sampling:
    """Every setting is explicit. Nothing is taken from the model's generation config."""

    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    measure: bool = False
    """Whether each token comes with its log-probability and the entropy there."""
    alternatives: int = 0
    """With `measure`, how many of the likeliest tokens come with it too."""


def at_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Return float32 logits divided by a positive temperature, with no overflow however extreme that is."""
    return logits.float() / _clamped(temperature, *_TEMPERATURE_RANGE)


def draw(
    logits: Tensor, sampling: Sampling, generators: Sequence[np.random.Generator], seen: Sequence[Sequence[int]]
) -> list[int]:
    """One token for each row of `logits`, from that row's own generator, so that its neighbours do not matter."""
    logits = logits.float()
    if sampling.repetition_penalty != 1:
        logits = logits.clone()
        penalty = _clamped(sampling.repetition_penalty, *_PENALTY_RANGE)
        for row, ids in zip(logits, seen, strict=True):
            words = [token for token in ids if token >= 0]
            scores = row[words]
            row[words] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    logits = at_temperature(logits, sampling.temperature)
    if 0 < sampling.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    probabilities = odds = logits.softmax(-1)
    if sampling.min_p:
        odds = odds * (odds >= sampling.min_p * odds.amax(-1, keepdim=True))

    # A token is in the nucleus when the likelier ones hold less than top_p. Draw, and where the token lies outside,
    # rule it out with all that are no likelier and draw again. Odds within the nucleus never change, so this is exact.
    chosen, waiting = [0] * len(logits), list(range(len(logits)))
    while True:
        sums = odds.cumsum(-1)
        points = sums.new_tensor([[1 - generators[row].random()] for row in waiting]) * sums[:, -1:]
        tokens = torch.searchsorted(sums, points).clamp_(max=sums.shape[-1] - 1)
        if sampling.top_p >= 1:
            return tokens[:, 0].tolist()
        likelier = probabilities > probabilities.gather(-1, tokens)
        # The likeliest token is always inside, even where top_p is 0 or rounds to it.
        outside = (probabilities.where(likelier, 0).sum(-1) >= sampling.top_p) & likelier.any(-1)
        drawn = tokens[:, 0].masked_fill(outside, -1).tolist()  # One wait for the device.
        for row, token in zip(waiting, drawn, strict=True):
            chosen[row] = token
        if not (again := [at for at, token in enumerate(drawn) if token < 0]):
            return chosen
        waiting, some = [waiting[at] for at in again], tokens.new_tensor(again)
        probabilities, odds = probabilities[some], odds[some] * likelier[some]


def _clamped(value: float, lowest: float, highest: float) -> float:
    return min(max(value, lowest), highest)
