"""What the sampler is asked for, and a request as it gains its tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltyard.engine.sampling.distribution import Sampling, at_temperature, draw
from tiltyard.engine.sampling.prefix_cache import History, Kept


@dataclass
class Request:
    """Its tokens depend on these fields alone, and never on the other requests in a batch."""

    prompt: Sequence[int]
    seed: int
    sampling: Sampling
    allowed: Callable[[list[int]], Tensor] | None = None
    """From the answer's tokens so far to a mask over the vocabulary, true where a token may come next."""
    on_token: Callable[[int], None] | None = None
    """Hears each token as it is drawn, which on the plain path is long before the step returns."""
    history: History | None = None
    """What it shares with the turn before is not computed again, and it leaves its own for the turn after."""


class Token(NamedTuple):
    request: int
    id: int
    logprob: float
    """At the request's temperature, or at 1 if that is 0. This and `entropy` are 0 without `Sampling.measure`."""
    entropy: float
    ended: bool
    alternatives: Sequence[tuple[int, float]] = ()


class ActiveRequest:
    """A request that has not ended."""

    def __init__(self, number: int, request: Request, context: int) -> None:
        self.number, self.request, self.ids = number, request, list(request.prompt)
        self.limit = min(len(self.ids) + request.sampling.max_new_tokens, context)
        self.generator, self.ended = np.random.default_rng(request.seed), False
        self.group, self.shared = b"", 0
        """Rows of one group start with the same `shared` tokens."""

    @property
    def kept(self) -> Kept | None:
        return self.request.history.kept if self.request.history else None


def extend(rows: Sequence[ActiveRequest], logits: Tensor) -> list[Token]:
    """Give each row its next token. Rows whose settings shape the distribution alike are drawn together."""
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        own = row.request.sampling
        alike[
            own.temperature, own.top_k, own.top_p, own.min_p, own.repetition_penalty, own.measure, own.alternatives
        ].append(at)
        if allowed := row.request.allowed:
            logits[at].masked_fill_(~allowed(row.ids[len(row.request.prompt) :]).to(logits.device), -torch.inf)
    parts = (([rows[at] for at in some], logits[some] if len(alike) > 1 else logits) for some in alike.values())
    drawn = [pair for some, own in parts for pair in zip(some, _drawn(some, own), strict=True)]
    for row, token in drawn:  # Only now, so that no row changes if a draw runs out of memory.
        row.ids.append(token.id)
        row.ended = token.ended
        if row.request.on_token:
            row.request.on_token(token.id)
    return [token for _, token in drawn]


def _drawn(rows: list[ActiveRequest], logits: Tensor) -> Iterator[Token]:
    sampling, chosen = rows[0].request.sampling, [0.0] * len(rows)
    ids, entropies = draw(logits, sampling, [row.generator for row in rows], [row.ids for row in rows]), chosen
    others: list[Any] = [()] * len(rows)
    if sampling.measure:
        logprobs = at_temperature(logits, sampling.temperature or 1).log_softmax(-1).clamp_(min=-80)
        figures = logprobs[range(len(rows)), ids], -logprobs.exp().mul_(logprobs).sum(-1)
        chosen, entropies = torch.stack(figures).tolist()
        if sampling.alternatives:
            values, places = (part.tolist() for part in logprobs.topk(sampling.alternatives))
            others = [list(zip(*pair, strict=True)) for pair in zip(places, values, strict=True)]
    for row, token, logprob, entropy, likeliest in zip(rows, ids, chosen, entropies, others, strict=True):
        ended = token in row.request.sampling.stop_ids or len(row.ids) + 1 >= row.limit
        yield Token(row.number, token, logprob, entropy, ended, likeliest)
