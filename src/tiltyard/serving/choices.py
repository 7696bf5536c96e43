"""One answer to a request, made with the template, labels, schema and stop tokens that a duel would use."""

import json
import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.data.examples import uses_tools
from tiltyard.data.rows import Row
from tiltyard.data.schema import Checker
from tiltyard.engine.request import Request, Token
from tiltyard.generation.constraint import Constraint
from tiltyard.generation.guide import Guide
from tiltyard.generation.labelling import Ranker
from tiltyard.generation.local import LocalModel
from tiltyard.serving.requests import Asked, Refusal

# No tokenizer averages more characters a token, so a longer prompt is refused without being tokenised.
_CHARS = 32


@dataclass
class Choice:
    index: int
    prompt_tokens: int
    request: Any = None
    stops: Sequence[str] = ()
    text: str = ""
    ids: list[int] = field(default_factory=list)
    tokens: int = 0
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    explained: bool = False
    """Whether the request asked for `logprobs`."""
    confidence: float = 1.0
    """A label's calibrated probability, or else that of all the answer's tokens together."""
    ending: str | None = None
    fault: str = ""


class Writer:
    def __init__(self, side: LocalModel) -> None:
        self.side = side

    @cached_property
    def _with_tools(self) -> LocalModel:
        """For its renderer, whose template may need a part for tools. It loads no weights."""
        return LocalModel(self.side.source, self.side.settings, tools=True)

    def begin(self, asked: Asked) -> list[Choice]:
        own, limit, choices = asked.options, self.side.limit, list[Choice]()
        given = {"temperature": own.temperature, "top_p": own.top_p, "top_k": own.top_k and max(own.top_k, 0)}
        given["max_new_tokens"] = own.max_completion_tokens or own.max_tokens
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        sampling = replace(self.side.sampling, **changes, measure=True, alternatives=asked.alternatives or 0)
        seed = secrets.randbits(63) if own.seed is None else own.seed
        for row in asked.rows:
            side = self._with_tools if uses_tools([row]) else self.side
            if len(row.text or "") + sum(len(one["content"]) for one in row.messages) > _CHARS * limit:
                raise too_long(limit)
            renderer = side.renderer
            prompt = (
                renderer.prompt(row.prompt, row.tools, row.where) if row.text is None else renderer.opening(row.text)
            )
            for _ in range(own.n):
                choice = Choice(len(choices), len(prompt), stops=[own.stop] if isinstance(own.stop, str) else own.stop)
                choice.explained = asked.alternatives is not None
                allowed = self._allowed(side.guide, asked, row)
                ids = prompt + renderer.lead_in if allowed and row.text is None else prompt
                if len(ids) >= limit:
                    raise too_long(limit)
                choice.request = Request(
                    ids, seed_of(seed, choice.index), sampling, allowed and self._safe(allowed, choice)
                )
                choices.append(choice)
        return choices

    def extend(self, choice: Choice, token: Token) -> str:
        """Returns the text that may now be sent. What could begin a stop string, or a character, is held back."""
        renderer = self.side.renderer
        choice.ids.append(token.id)
        choice.tokens, choice.confidence = len(choice.ids), choice.confidence * math.exp(token.logprob)
        stopped = token.id in renderer.stop_ids
        if not stopped and choice.explained:
            others = [_entry(renderer.spell([other]), logprob) for other, logprob in token.alternatives]
            choice.logprobs.append(_entry(renderer.spell([token.id]), token.logprob) | {"top_logprobs": others})
        text, sent = renderer.decode(choice.ids), len(choice.text)
        if found := [at for stop in choice.stops if (at := text.find(stop, sent)) >= 0]:
            text, choice.ending = text[: min(found)], "stop"
        elif token.ended or choice.fault:
            choice.ending = "stop" if stopped else "length"
        else:
            text = text.rstrip("\ufffd")
            held = (size for stop in choice.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: max(sent, len(text) - max(held, default=0))]
        choice.text += (piece := text[sent:])
        return piece

    def _allowed(self, guide: Guide, asked: Asked, row: Row) -> Callable[[list[int]], Tensor] | None:
        if asked.callable and (asked.must_call or not asked.schema):
            # A template that does not write calls as JSON cannot be guided, and is trusted.
            with suppress(*() if asked.must_call else (TiltyardError,)):
                return guide.allowed(replace(row, tools=asked.callable), Constraint(calls=True), asked.must_call)
            return None
        saved = self.side.constraint if row.text is None else Constraint()
        narrows = asked.schema and not (saved.schema and asked.schema == {"type": "object"})
        return guide.allowed(row, Constraint(schema=asked.schema) if narrows else saved)

    def _safe(self, allowed: Callable[[list[int]], Tensor], choice: Choice) -> Callable[[list[int]], Tensor]:
        """A schema that fails must end its own answer, and no other in the batch."""

        def mask(ids: list[int]) -> Tensor:
            try:
                return allowed(ids)
            except TiltyardError as error:
                choice.fault = str(error)
                return torch.arange(self.side.vocabulary) == self.side.renderer.stop_ids[0]

        return mask


def pick_labels(side: Ranker, requests: Sequence[Asked]) -> list[list[Choice]]:
    scored, found = iter(side.scores([row for one in requests for row in one.rows])), []
    for asked in requests:
        choices = list[Choice]()
        for scores in [next(scored) for _ in asked.rows]:
            if scores is None:
                raise too_long(getattr(side, "limit", 0))
            logprobs, labels = (scores[0] / side.constraint.temperature).log_softmax(-1), side.constraint.labels
            best = logprobs.topk(min(len(labels), asked.alternatives or 1))
            ranked = [
                _entry(labels[at], value) for at, value in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ]
            said = Choice(0, scores[1], text=in_format(ranked[0]["token"], asked), ending="stop")
            said.confidence, said.tokens = math.exp(ranked[0]["logprob"]), side.written(int(best.indices[0])) or 1
            said.logprobs = [ranked[0] | {"top_logprobs": ranked[: asked.alternatives or 0]}]
            choices += [replace(said, index=len(choices) + at) for at in range(asked.options.n)]
        found.append(choices)
    return found


def in_format(label: str, asked: Asked) -> str:
    """Under a `response_format`, the label is the one field of an object."""
    if asked.must_call:
        raise Refusal("This model picks a label, and cannot call a tool.", param="tool_choice")
    if not asked.schema:
        return label
    key = next(iter(asked.schema.get("properties", ())), "label")
    for value in ({key: label}, label):
        if not Checker(asked.schema).fault(text := json.dumps(value, ensure_ascii=False)):
            return text
    raise Refusal(f"This model picks a label, and the schema does not allow {label!r}.", param="response_format")


def too_long(limit: int) -> Refusal:
    message = f"The prompt is too long for this model's context length of {limit:,} tokens."
    return Refusal(message, code="context_length_exceeded", param="messages")


def _entry(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
