"""Choose the next token from logits: exactly the stated distribution, and no sort of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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


def draw(
    logits: Tensor, sampling: Sampling, generators: Sequence[np.random.Generator], seen: Sequence[Sequence[int]]
) -> list[int]:
    """One token for each row of `logits`, from that row's own generator, so that its neighbours do not matter."""
    logits = logits.float()
    if sampling.repetition_penalty != 1:
        logits = logits.clone()
        for row, ids in zip(logits, seen, strict=True):
            words, penalty = [token for token in ids if token >= 0], sampling.repetition_penalty
            scores = row[words]
            row[words] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    logits = logits / sampling.temperature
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
        outside = probabilities.where(likelier, 0).sum(-1) >= sampling.top_p
        drawn = tokens[:, 0].masked_fill(outside, -1).tolist()  # One wait for the device.
        for row, token in zip(waiting, drawn, strict=True):
            chosen[row] = token
        if not (again := [at for at, token in enumerate(drawn) if token < 0]):
            return chosen
        waiting, some = [waiting[at] for at in again], tokens.new_tensor(again)
        probabilities, odds = probabilities[some], odds[some] * likelier[some]
