"""One answer to a request, made with the template, labels, schema and stop tokens that a duel would use."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tiltyard.contestants.calls import as_message
from tiltyard.contestants.grammar.masker import Mask, TokenMasker
from tiltyard.contestants.label_scoring import LabelPicker
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.data.answers.schema import Checker
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Row, message_text
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request, Token
from tiltyard.serving.requests import TOKEN_IDS, ApiError, CompletionRequest
from tiltyard.targets.target import Target

# No tokenizer averages more characters a token, so a longer prompt is refused without being tokenised.
_CHARS = 32
# The processor time that the masks of one request may take: a start, and more for each token. A usual mask takes 0.001.
_MASK_SECONDS = 0.5
_MASK_SECONDS_A_TOKEN = 0.005
# One mask is charged no more than this, since the garbage collector may have run in it.
_MOST_FOR_ONE_MASK = 0.2


@dataclass
class Choice:
    """One of the answers to a request, as it is written."""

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
    checker: Checker | None = None
    """Checks the finished answer, where decoding cannot enforce all of its schema."""
    tools: list[dict[str, Any]] | None = None


@dataclass
class _MaskAllowance:
    """The processor time left to the masks of one request. All answers in the batch wait for each mask."""

    seconds: float = _MASK_SECONDS

    def spend(self, seconds: float) -> None:
        self.seconds = min(self.seconds + _MASK_SECONDS_A_TOKEN, _MASK_SECONDS) - min(seconds, _MOST_FOR_ONE_MASK)
        self.check()

    def check(self) -> None:
        if self.seconds < 0:
            raise TiltyardError("The request's schema takes too long to follow. Simplify its patterns and choices.")


class Writer:
    """Turns requests into the sampler's, and the sampler's tokens into text, for one language model."""

    def __init__(self, side: LocalModel) -> None:
        self.side = side
        with suppress(TiltyardError):  # This takes up to a second, for which no request should wait.
            side.masker.tokens  # noqa: B018

    @cached_property
    def _with_tools(self) -> LocalModel:
        """For its renderer, whose template may need a part for tools. It loads no weights."""
        side = LocalModel(self.side.source, self.side.settings, tools=True)
        with suppress(TiltyardError):
            side.masker.tokens = self.side.masker.tokens
        return side

    def begin(self, asked: CompletionRequest) -> list[Choice]:
        """Return the choices of a request, each with what the sampler needs to write it."""
        options = asked.options
        limit = self.side.limit
        sampling = self._sampling(asked)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        allowance = _MaskAllowance()
        choices: list[Choice] = []
        for row in asked.rows:
            _spell_token_ids(row, self.side)
            side = self._with_tools if uses_tools([row]) else self.side
            prompt = _tokenised(row, side.renderer, limit)
            grammar = self._grammar(side.masker, asked, row)
            skips_reasoning = row.text is None and (grammar or options.reasoning_effort == "none")
            ids = prompt + side.renderer.lead_in if skips_reasoning else prompt
            if len(ids) >= limit:
                raise too_long(limit)
            for _ in range(options.n):
                choice = Choice(len(choices), len(prompt), stops=options.stops, tools=asked.callable)
                choice.explained = asked.alternatives is not None
                if asked.answer_format and not asked.answer_format.enforced_whole:
                    choice.checker = asked.answer_format.checker
                mask = self._safe(side.masker.mask(grammar, row.where), choice, allowance) if grammar else None
                choice.request = Request(ids, seed_of(seed, choice.index), sampling, mask)
                choices.append(choice)
        return choices

    def extend(self, choice: Choice, token: Token) -> str:
        """Returns the text that may now be sent. What could begin a stop string, or a character, is held back."""
        renderer = self.side.renderer
        choice.ids.append(token.id)
        choice.tokens = len(choice.ids)
        choice.confidence *= math.exp(token.logprob)
        stopped = token.id in renderer.stop_ids
        if not stopped and choice.explained:
            others = [_entry(self._bytes_of(other), logprob) for other, logprob in token.alternatives]
            choice.logprobs.append(_entry(self._bytes_of(token.id), token.logprob) | {"top_logprobs": others})
        text = renderer.decode(choice.ids)
        sent = len(choice.text)
        if found := [at for stop in choice.stops if (at := text.find(stop, sent)) >= 0]:
            text = text[: min(found)]
            choice.ending = "stop"
        elif token.ended or choice.fault:
            choice.ending = "stop" if stopped else "length"
            if stopped and not choice.fault:
                choice.fault = _broken_keyword(choice, text)
        else:
            text = text.rstrip("\ufffd")
            held = (size for stop in choice.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: max(sent, len(text) - max(held, default=0))]
        piece = text[sent:]
        choice.text += piece
        return piece

    def _sampling(self, asked: CompletionRequest) -> Sampling:
        options = asked.options
        given: dict[str, Any] = {
            "max_new_tokens": options.max_completion_tokens or options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k and max(options.top_k, 0),
            "min_p": options.min_p,
            "repetition_penalty": options.repetition_penalty,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        return replace(self.side.sampling, **changes, measure=True, alternatives=asked.alternatives or 0)

    def _grammar(self, guide: TokenMasker, asked: CompletionRequest, row: Row) -> str | None:
        """Return the grammar of an answer, or None if the model may write anything."""
        wanted = asked.answer_format
        if asked.tool_rules:
            otherwise = wanted.rules if wanted and not asked.must_call else ""
            if guide.call_format:
                return guide.calls_grammar(asked.tool_rules, asked.must_call, asked.one_call, otherwise)
            # A template that does not write calls as JSON cannot be guided, so the model's calls are trusted.
            if asked.must_call:
                message = "tool_choice can require a call only if the model's chat template writes calls as JSON."
                raise ApiError(message, param="tool_choice")
            return guide.unchecked_calls_grammar(otherwise) if otherwise else None
        saved = self.side.target.json_schema if row.text is None else None
        if wanted and not (saved and asked.schema == {"type": "object"}):
            return guide.schema_grammar(wanted.checker.schema, in_order=wanted.strict)
        return guide.schema_grammar(saved) if saved else None

    def _safe(self, allowed: Mask, choice: Choice, allowance: _MaskAllowance) -> Mask:
        """A schema that fails, or is slow to follow, must end its own answer and no other in the batch."""

        def mask(ids: list[int]) -> Tensor:
            try:
                allowance.check()
                began = time.thread_time()
                tokens = allowed(ids)
                allowance.spend(time.thread_time() - began)
            except TiltyardError as error:
                choice.fault = str(error)
                return torch.arange(self.side.vocabulary) == self.side.renderer.stop_ids[0]
            return tokens

        return mask

    def _bytes_of(self, token: int) -> bytes:
        try:
            return self.side.masker.token_bytes(token)
        except TiltyardError:  # llguidance cannot read this tokenizer.
            return self.side.renderer.spell([token]).encode()


def pick_labels(side: LabelPicker, requests: Sequence[CompletionRequest]) -> list[list[Choice]]:
    """Return the choices of each request to a model that answers with a label. All their rows are read together."""
    rows = [row for one in requests for row in one.rows]
    for row in rows:
        _spell_token_ids(row, side)
    scored = iter(side.scores(rows))
    found = []
    for asked in requests:
        choices: list[Choice] = []
        for scores in [next(scored) for _ in asked.rows]:
            if scores is None:
                raise too_long(getattr(side, "limit", 0))
            logits, prompt_tokens = scores
            prediction = side.head.decode(logits, asked.alternatives or 1)
            ranked = [_entry(answer.encode(), logprob) for answer, logprob in prediction.alternatives]
            said = Choice(0, prompt_tokens, text=in_format(prediction.answer, side.target, asked), ending="stop")
            said.confidence = prediction.confidence
            said.tokens = side.written(prediction.answer) or 1
            said.logprobs = [ranked[0] | {"top_logprobs": ranked[: asked.alternatives or 0]}]
            choices += [replace(said, index=len(choices) + at) for at in range(asked.options.n)]
        found.append(choices)
    return found


def in_format(label: str, target: Target, asked: CompletionRequest) -> str:
    """Return a label as the request wants it. Under a `response_format`, it is the one field of an object."""
    if asked.must_call:
        raise ApiError("This model picks a label, and cannot call a tool.", param="tool_choice")
    if not asked.answer_format:
        return label
    checker = asked.answer_format.checker
    key = next(iter(checker.schema.get("properties", ())), "label")
    for value in ({key: target.value(label)}, target.value(label)):
        if checker.fits(text := json.dumps(value, ensure_ascii=False)):
            return text
    raise ApiError(f"This model picks a label, and the schema does not allow {label!r}.", param="response_format")


def too_long(limit: int) -> ApiError:
    message = f"The prompt is too long for this model's context length of {limit:,} tokens."
    return ApiError(message, code="context_length_exceeded", param="messages")


def _tokenised(row: Row, renderer: Renderer, limit: int) -> list[int]:
    if TOKEN_IDS in row.fields:
        return list(row.fields[TOKEN_IDS])
    characters = sum(len(message_text(one)) + len(one.get("reasoning_content", "")) for one in row.messages)
    if characters + len(row.text or "") > _CHARS * limit:
        raise too_long(limit)
    return renderer.prompt(row.prompt, row.tools, row.where) if row.text is None else renderer.opening(row.text)


def _spell_token_ids(row: Row, side: Any) -> None:
    """Check a prompt that came as token ids, and give the row its text, which a label model and the fallback read."""
    ids = row.fields.get(TOKEN_IDS)
    if ids is None:
        return
    tokenizer = side.renderer.tokenizer
    is_language_model = isinstance(side, LocalModel)
    limit = side.limit if is_language_model else side.renderer.limit
    if len(ids) > limit:
        raise too_long(limit)
    size = min(side.vocabulary, len(tokenizer)) if is_language_model else len(tokenizer)
    if max(ids) >= size:
        raise ApiError(f"prompt holds a token id that this model lacks. Its ids are below {size:,}.", param="prompt")
    row.text = tokenizer.decode(ids, skip_special_tokens=True)


def _broken_keyword(choice: Choice, text: str) -> str:
    """Return the error for a finished answer that breaks a keyword which decoding passed over, or an empty text."""
    if not choice.checker or "tool_calls" in as_message(text, choice.tools):
        return ""
    fault = choice.checker.fault(text)
    return f"The answer breaks a keyword of the schema that decoding cannot enforce: {fault}." if fault else ""


def _entry(token: bytes, logprob: float) -> dict[str, Any]:
    """Return one entry of `logprobs`. As at OpenAI, the text of part of a character shows its bytes as escapes."""
    return {"token": token.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(token)}
