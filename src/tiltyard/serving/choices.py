"""A *choice* is OpenAI's word for one answer to a request. This module writes one with a language model.

It uses the chat template, the schema and the stop tokens that a duel would use. `Writer.begin` turns a request into the
sampler's requests, and `Writer.extend` turns each sampled token into text.
"""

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
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.data.answers.schema import Checker
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Message, Row, message_text
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request, Token
from tiltyard.serving.requests import TOKEN_IDS, ApiError, CompletionRequest

# No tokenizer averages more characters a token, so a longer prompt is refused without being tokenised.
CHARACTERS_PER_TOKEN = 32
# The processor time that the masks of one request may take: a start, and more for each token. A usual mask takes 0.001.
_MASK_SECONDS = 0.5
_MASK_SECONDS_PER_TOKEN = 0.005
# One mask is charged no more than this, since the garbage collector may have run in it.
_MAX_CHARGE_SECONDS = 0.2


@dataclass
class Choice:
    """One of the answers to a request, as it is written."""

    index: int
    prompt_tokens: int
    sampler_request: Any = None
    """What the sampler needs to write it. A label, or the fallback's answer, has none."""
    stops: Sequence[str] = ()
    text: str = ""
    ids: list[int] = field(default_factory=list)
    completion_tokens: int = 0
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    wants_logprobs: bool = False
    confidence: float | None = 1.0
    """A label's calibrated probability, or else that of all the answer's tokens together. A head's score has none."""
    truncated: bool = False
    """Whether the model read only a part of the prompt."""
    unfamiliar: bool = False
    """Whether the prompt is unlike those that the model was trained on."""
    finish_reason: str | None = None
    """`stop` or `length`, once the answer is whole."""
    fault: str = ""
    """Why the request must fail, if this answer cannot keep to its schema."""
    checker: Checker | None = None
    """Checks the finished answer, where decoding cannot enforce all of its schema."""
    tools: list[dict[str, Any]] | None = None


@dataclass
class _MaskBudget:
    """The processor time left to the masks of one request. All answers in the batch wait for each mask."""

    seconds: float = _MASK_SECONDS

    def spend(self, seconds: float) -> None:
        self.seconds = min(self.seconds + _MASK_SECONDS_PER_TOKEN, _MASK_SECONDS)
        self.seconds -= min(seconds, _MAX_CHARGE_SECONDS)
        self.check()

    def check(self) -> None:
        if self.seconds < 0:
            raise TiltyardError("The request's schema takes too long to follow. Simplify its patterns and choices.")


class Writer:
    """Turns requests into the sampler's, and the sampler's tokens into text, for one language model."""

    def __init__(self, contestant: LocalModel) -> None:
        self.contestant = contestant
        with suppress(TiltyardError):  # This takes up to a second, for which no request should wait.
            contestant.masker.tokens  # noqa: B018

    @cached_property
    def _with_tools(self) -> LocalModel:
        """The same model with a renderer for tools, whose template may need a part for them. It loads no weights."""
        contestant = LocalModel(self.contestant.source, self.contestant.settings, tools=True)
        with suppress(TiltyardError):
            contestant.masker.tokens = self.contestant.masker.tokens
        return contestant

    def begin(self, request: CompletionRequest) -> list[Choice]:
        """Return the choices of a request, each with what the sampler needs to write it."""
        options = request.options
        limit = self.contestant.limit
        sampling = self._sampling(request)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        budget = _MaskBudget()
        choices: list[Choice] = []
        for row in request.rows:
            if TOKEN_IDS in row.fields:
                tokenizer = self.contestant.renderer.tokenizer
                decode_prompt_ids(row, tokenizer, limit, min(self.contestant.vocabulary, len(tokenizer)))
            contestant = self._with_tools if uses_tools([row]) else self.contestant
            prompt = _prompt_ids(row, contestant.renderer, limit)
            grammar = self._grammar(contestant.masker, request, row)
            skips_reasoning = row.text is None and (grammar or options.reasoning_effort == "none")
            ids = prompt + contestant.renderer.answer_prefix if skips_reasoning else prompt
            if len(ids) >= limit:
                raise too_long(limit)
            for _ in range(options.n):
                choice = Choice(len(choices), len(prompt), stops=options.stops, tools=request.callable_tools)
                choice.wants_logprobs = request.alternatives is not None
                if request.answer_format and not request.answer_format.enforced_whole:
                    choice.checker = request.answer_format.checker
                mask = None
                if grammar:
                    mask = self._budgeted_mask(contestant.masker.mask(grammar, row.where), choice, budget)
                choice.sampler_request = Request(ids, seed_of(seed, choice.index), sampling, mask)
                choices.append(choice)
        return choices

    def extend(self, choice: Choice, token: Token) -> str:
        """Add a token to a choice, and return the text that may now be sent."""
        renderer = self.contestant.renderer
        choice.ids.append(token.id)
        choice.completion_tokens = len(choice.ids)
        assert choice.confidence is not None
        choice.confidence *= math.exp(token.logprob)
        is_stop_token = token.id in renderer.stop_ids
        if choice.wants_logprobs and not is_stop_token:
            alternatives = [logprob_entry(self._bytes_of(other), logprob) for other, logprob in token.alternatives]
            entry = logprob_entry(self._bytes_of(token.id), token.logprob)
            choice.logprobs.append(entry | {"top_logprobs": alternatives})

        text = renderer.decode(choice.ids)
        sent = len(choice.text)
        positions = [text.find(stop, sent) for stop in choice.stops]
        stop_position = min((position for position in positions if position >= 0), default=None)
        if stop_position is not None:
            text = text[:stop_position]
            choice.finish_reason = "stop"
        elif token.ended or choice.fault:
            choice.finish_reason = "stop" if is_stop_token else "length"
            if is_stop_token and not choice.fault:
                choice.fault = _schema_violation(choice, text)
        else:
            # Part of a character, or of a stop string, is held back until the next tokens show what it is.
            text = text.rstrip("\ufffd")
            text = text[: len(text) - _partial_stop_length(text, choice.stops)]
        piece = text[sent:]
        choice.text += piece
        return piece

    def _sampling(self, request: CompletionRequest) -> Sampling:
        """Return the server's sampling settings, with those that the request overrides."""
        options = request.options
        overrides = options.sampling_overrides
        if options.min_p is not None:
            overrides["min_p"] = options.min_p
        if options.repetition_penalty is not None:
            overrides["repetition_penalty"] = options.repetition_penalty
        return replace(self.contestant.sampling, **overrides, measure=True, alternatives=request.alternatives or 0)

    def _grammar(self, masker: TokenMasker, request: CompletionRequest, row: Row) -> str | None:
        """Return the grammar of an answer, or None if the model may write anything."""
        answer_format = request.answer_format
        if request.tool_rules:
            otherwise = answer_format.rules if answer_format and not request.must_call else ""
            if masker.call_format:
                return masker.calls_grammar(request.tool_rules, request.must_call, request.one_call, otherwise)
            # No grammar can be made for a template that does not write calls as JSON, so the calls go unchecked.
            if request.must_call:
                message = "tool_choice can require a call only if the model's chat template writes calls as JSON."
                raise ApiError(message, param="tool_choice")
            return masker.unchecked_calls_grammar(otherwise) if otherwise else None
        trained_schema = self.contestant.target.json_schema if row.text is None else None
        # A request for any JSON object gets one under the schema that the model was trained for.
        if answer_format and not (trained_schema and request.schema == {"type": "object"}):
            return masker.schema_grammar(answer_format.checker.schema, in_order=answer_format.strict)
        return masker.schema_grammar(trained_schema) if trained_schema else None

    def _budgeted_mask(self, allowed: Mask, choice: Choice, budget: _MaskBudget) -> Mask:
        """Return a mask that notes a fault and allows only a stop token where `allowed` fails or is over budget.

        A bad schema then ends its own answer, and no other in the batch.
        """

        def mask(ids: list[int]) -> Tensor:
            try:
                budget.check()
                began = time.thread_time()
                tokens = allowed(ids)
                budget.spend(time.thread_time() - began)
            except TiltyardError as error:
                choice.fault = str(error)
                return torch.arange(self.contestant.vocabulary) == self.contestant.renderer.stop_ids[0]
            return tokens

        return mask

    def _bytes_of(self, token: int) -> bytes:
        try:
            return self.contestant.masker.token_bytes(token)
        except TiltyardError:  # llguidance cannot read this tokenizer.
            return self.contestant.renderer.detokenize([token]).encode()


def too_long(limit: int) -> ApiError:
    """Return the error for a prompt that does not fit in `limit` tokens."""
    message = f"The prompt is too long for this model's context length of {limit:,} tokens."
    return ApiError(message, code="context_length_exceeded", param="messages")


def decode_prompt_ids(row: Row, tokenizer: Any, limit: int, vocabulary: int) -> None:
    """Check a prompt that came as token ids, and give the row its text, which a label model and the fallback read."""
    ids = row.fields[TOKEN_IDS]
    if len(ids) > limit:
        raise too_long(limit)
    if max(ids) >= vocabulary:
        message = f"prompt holds a token id that this model lacks. Its ids are below {vocabulary:,}."
        raise ApiError(message, param="prompt")
    row.text = tokenizer.decode(ids, skip_special_tokens=True)


def logprob_entry(token: bytes, logprob: float) -> dict[str, Any]:
    """Return one entry of `logprobs`. As at OpenAI, the text of part of a character shows its bytes as escapes."""
    return {"token": token.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(token)}


def text_of(message: Message) -> str:
    """Return the text and the reasoning of a message together, to measure it before it is tokenised."""
    return message_text(message) + str(message.get("reasoning_content", ""))


def _prompt_ids(row: Row, renderer: Renderer, limit: int) -> list[int]:
    if TOKEN_IDS in row.fields:
        return list(row.fields[TOKEN_IDS])
    characters = sum(len(text_of(message)) for message in row.messages) + len(row.text or "")
    if characters > CHARACTERS_PER_TOKEN * limit:
        raise too_long(limit)
    return renderer.prompt(row.prompt, row.tools, row.where) if row.text is None else renderer.text_prompt(row.text)


def _partial_stop_length(text: str, stops: Sequence[str]) -> int:
    """Return the length of the longest end of `text` that is the start of a stop string."""
    longest = 0
    for stop in stops:
        for length in range(longest + 1, len(stop)):
            if text.endswith(stop[:length]):
                longest = length
    return longest


def _schema_violation(choice: Choice, text: str) -> str:
    """Return the error for a finished answer that breaks a keyword which decoding passed over, or an empty text."""
    if not choice.checker or "tool_calls" in as_message(text, choice.tools):
        return ""
    fault = choice.checker.fault(text)
    return f"The answer breaks a keyword of the schema that decoding cannot enforce: {fault}." if fault else ""
