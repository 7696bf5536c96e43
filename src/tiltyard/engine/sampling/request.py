"""What the sampler is asked for and what it gives back, and a request's state as it gains its tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltyard.engine.sampling.distribution import Sampling, at_temperature, draw
from tiltyard.engine.sampling.prefix_cache import CachedPrefix, History

# A token that is ruled out has this log-probability in place of minus infinity, which would make the entropy NaN.
_MIN_LOGPROB = -80


@dataclass
class Request:
    """A prompt to continue. Its answer depends on these fields alone, and never on the other requests in a batch."""

    prompt: Sequence[int]
    seed: int
    sampling: Sampling
    allowed: Callable[[list[int]], Tensor] | None = None
    """From the answer's tokens so far to a mask over the vocabulary, true where a token may come next."""
    on_token: Callable[[int], None] | None = None
    """Called with each token as it is drawn, which on the plain path is long before the step returns."""
    history: History | None = None
    """Set for a turn of a conversation, so that what it shares with the turn before is not computed again."""


class Token(NamedTuple):
    """One token of an answer."""

    request: int
    """The number that `Sampler.add` returned for its request."""
    id: int
    logprob: float
    """At the request's temperature, or at 1 if that is 0. This and `entropy` are 0 without `Sampling.measure`."""
    entropy: float
    ended: bool
    """Whether it is the answer's last token."""
    alternatives: Sequence[tuple[int, float]] = ()
    """The ids and log-probabilities of the likeliest tokens, as many as `Sampling.alternatives`."""


class ActiveRequest:
    """A request inside the sampler, which calls it a row. `context` is the most tokens that the model can read."""

    def __init__(self, number: int, request: Request, context: int) -> None:
        self.number = number
        self.request = request
        self.ids = list(request.prompt)
        """The prompt, and then the answer so far."""
        self.max_length = min(len(self.ids) + request.sampling.max_new_tokens, context)
        self.generator = np.random.default_rng(request.seed)
        self.ended = False
        self.shared_length = 0
        """How many of its first tokens other running rows may have too."""
        self.shared_prefix = b""
        """Those tokens, as a key by which to find such rows."""

    @property
    def last_turn(self) -> CachedPrefix | None:
        """The keys and values that the conversation's previous turn left, if there are any."""
        return self.request.history.kept if self.request.history else None

    def allowed_tokens(self) -> Tensor | None:
        """Return the mask of the tokens that may come next, or None if all may."""
        return self.request.allowed(self.ids[len(self.request.prompt) :]) if self.request.allowed else None

    def token(self, token_id: int, logprob: float, entropy: float, alternatives: Any = ()) -> Token:
        """Return this as the row's next token, which may end it. `append_tokens` then adds it to the row."""
        ended = token_id in self.request.sampling.stop_ids or len(self.ids) + 1 >= self.max_length
        return Token(self.number, token_id, logprob, entropy, ended, alternatives)


def append_tokens(rows: Sequence[ActiveRequest], tokens: list[Token]) -> list[Token]:
    """Add its token to each row, and return the tokens. Rows change only here, so none does if a draw fails."""
    for row, token in zip(rows, tokens, strict=True):
        row.ids.append(token.id)
        row.ended = token.ended
        if row.request.on_token:
            row.request.on_token(token.id)
    return tokens


def append_next_tokens(rows: Sequence[ActiveRequest], logits: Tensor) -> list[Token]:
    """Draw each row's next token from `logits`, add it to the row, and return them all."""
    return append_tokens(rows, draw_tokens(rows, logits))


def draw_tokens(rows: Sequence[ActiveRequest], logits: Tensor) -> list[Token]:
    """Return each row's next token, drawn from `logits`, which is shaped [row, vocabulary] and is masked in place."""
    by_settings: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        sampling = row.request.sampling
        settings = (
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.measure,
            sampling.alternatives,
        )
        by_settings[settings].append(index)
        if (allowed := row.allowed_tokens()) is not None:
            logits[index].masked_fill_(~allowed.to(logits.device), -torch.inf)

    drawn: dict[int, Token] = {}
    for indices in by_settings.values():
        group = [rows[index] for index in indices]
        group_logits = logits[indices] if len(by_settings) > 1 else logits
        drawn.update(zip(indices, _draw_alike(group, group_logits), strict=True))
    return [drawn[index] for index in range(len(rows))]


def _draw_alike(rows: list[ActiveRequest], logits: Tensor) -> Iterator[Token]:
    """Yield the next token of each of some rows that have the same settings."""
    sampling = rows[0].request.sampling
    ids = draw(logits, sampling, [row.generator for row in rows], [row.ids for row in rows])

    logprobs = entropies = [0.0] * len(rows)
    alternatives: list[Any] = [()] * len(rows)
    if sampling.measure:
        all_logprobs = at_temperature(logits, sampling.temperature or 1).log_softmax(-1).clamp_(min=_MIN_LOGPROB)
        drawn_logprobs = all_logprobs[range(len(rows)), ids]
        row_entropies = -all_logprobs.exp().mul_(all_logprobs).sum(-1)
        logprobs, entropies = torch.stack([drawn_logprobs, row_entropies]).tolist()  # One wait for the device.
        if sampling.alternatives:
            top_logprobs, top_ids = (tensor.tolist() for tensor in all_logprobs.topk(sampling.alternatives))
            alternatives = [list(zip(*of_row, strict=True)) for of_row in zip(top_ids, top_logprobs, strict=True)]

    for row, token_id, logprob, entropy, likeliest in zip(rows, ids, logprobs, entropies, alternatives, strict=True):
        yield row.token(token_id, logprob, entropy, likeliest)
