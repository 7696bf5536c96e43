"""Constrained decoding: llguidance says which tokens may come next, and the sampler draws among those.

Grammars are written in llguidance's dialect of Lark. That of a JSON answer needs only its schema. That of a tool call
also needs the tags which the model's chat template puts around a call, and those are found by rendering a made-up one.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits
from llguidance.hf import from_tokenizer
from torch import Tensor

from tiltyard.contestants.grammar.rules import ToolRules, answer_rules, tool_rules
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.answers.schema import Schema
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Row
from tiltyard.targets.target import Target

Mask = Callable[[list[int]], Tensor]
"""From an answer's tokens so far to a tensor over the vocabulary, true where a token may come next."""

_PROBE_CALL = {"type": "function", "function": {"name": "probe_name", "arguments": {"probe_key": 1}}}
# By default, llguidance allows only one way to split into tokens a text that the grammar forces.
_ANY_TOKENIZATION = '%llguidance {"no_forcing": true}'
_TEXT_RULE = r"TEXT: /(.|\n)*/"
# Each key that an object may take next is one item of the parser's row.
_LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)


class CallFormat(NamedTuple):
    """How a chat template writes tool calls as JSON."""

    opener: str
    """What comes before a call's JSON, such as `<tool_call>`. It may be empty."""
    arguments_key: str
    """The key of the arguments in that JSON, such as "arguments" or "parameters"."""
    closer: str
    """What comes after it."""
    separator: str | None
    """All that stands between the JSON of two calls. None if the template writes only one."""


class TokenMasker:
    """Makes the masks for one model. Nothing is prepared until an answer needs it.

    `keeps_order` says of a schema whether the model is trained on answers with their keys in that schema's order.
    Any other model writes the keys in the order that it prefers.
    """

    def __init__(
        self, renderer: Renderer, vocabulary: int, keeps_order: Callable[[Schema], bool] = lambda _: True
    ) -> None:
        self.renderer = renderer
        self.vocabulary = vocabulary
        self.keeps_order = keeps_order
        self._cached_matcher = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def tokens(self) -> Any:
        """llguidance's own form of the tokenizer, which takes a moment to build."""
        tokenizer = self.renderer.tokenizer
        try:
            return from_tokenizer(tokenizer, max(self.vocabulary, len(tokenizer)), self.renderer.stop_ids[0])
        except ValueError as error:
            raise TiltyardError(f"This tokenizer cannot be guided by a schema: {first_line(error)}.") from error

    def token_bytes(self, token: int) -> bytes:
        """Return a token's own bytes, which may be part of a character."""
        if self.tokens.is_special_token(token):
            return self.renderer.detokenize([token]).encode()
        return bytes(self.tokens.decode_bytes([token]))

    def allowed(self, row: Row, target: Target) -> Mask | None:
        """Return the mask for one answer, or None if it is free. A schema constrains all of it, and tools its calls."""
        if target.json_schema:
            return self.mask(self.schema_grammar(target.json_schema), row.where)
        if target.checks_calls and row.tools:
            try:
                rules = tool_rules(row.tools)
            except TiltyardError as error:
                raise TiltyardError(f"{row.where or 'A prompt'}: {error}") from error
            return self.mask(self.calls_grammar(rules, must_call=False), row.where)
        return None

    def mask(self, grammar: str, where: str) -> Mask:
        """Return the mask for one answer under a grammar. Its parser is made when the answer is sampled."""
        matcher = None
        consumed = 0

        def next_tokens(ids: list[int]) -> Tensor:
            nonlocal matcher, consumed
            matcher = matcher or self._cached_matcher(grammar).deep_copy()
            matcher.consume_tokens(ids[consumed:])
            consumed = len(ids)
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=self.vocabulary, bitorder="little").view(bool)
            if matcher.is_error() or not allowed.any():
                reason = (matcher.get_error() or "no token fits").splitlines()[0][:200]
                raise TiltyardError(
                    f"{where or 'A prompt'}: decoding cannot follow its schema ({reason}). Simplify it."
                )
            return torch.from_numpy(allowed)

        return next_tokens

    def schema_grammar(self, schema: Schema, in_order: bool = False) -> str:
        """Return the grammar of an answer that is one JSON value."""
        return f"start: answer\n{answer_rules(schema, in_order or self.keeps_order(schema))}"

    def calls_grammar(self, tools: ToolRules, must_call: bool, one_call: bool = False, otherwise: str = "") -> str:
        """Return the grammar of an answer that may call tools, or must.

        An answer that calls none is free text, or else the `answer` of the Lark rules in `otherwise`.
        """
        call_format = self.call_format
        if call_format is None:
            raise TiltyardError(
                "--schema tools needs a chat template that writes calls as JSON. "
                "Use --chat-template builtin, or drop it."
            )
        opener, arguments_key, closer, separator = call_format
        if one_call:
            separator = None
        rules = [_ANY_TOKENIZATION, _TEXT_RULE, _body_rule(tools.names, arguments_key), tools.rules, otherwise]

        # `calls` is all that follows one opener. Some templates wrap each call in tags, and others a list of calls.
        wraps_each_call = separator is not None and bool(closer) and separator.startswith(closer)
        calls = "body"
        if separator is not None and not wraps_each_call:
            calls += f" ({self._lark_literal(separator)} body)*"
        calls += f" {self._lark_literal(closer)}"

        if must_call or otherwise or not opener:
            # Calls, if there are any, make up the whole answer.
            start = f"{self._lark_literal(opener)} {calls}"
            if separator is not None and wraps_each_call:
                start += f" ({self._lark_literal(separator.removeprefix(closer))} {calls})*"
            if not must_call:  # With no opener, a call is an answer that starts with a brace.
                start += " | answer" if otherwise else r" | /[^{](.|\n)*/"
        else:
            # The text is free until the opener's first word, which commits the model to a call.
            trigger = opener.split()[0]
            is_special_token = self._lark_literal(trigger).startswith("<[")
            head = "head" if is_special_token else "head[lazy]"
            rules.append(f"{head}: TEXT {self._lark_literal(trigger)}")
            call = f"head {self._lark_literal(opener[len(trigger) :])} {calls}"
            start = f"{call} | TEXT" if one_call else f"({call})* TEXT"
        return "\n".join([*rules, f"start: {start}"])

    def unchecked_calls_grammar(self, otherwise: str) -> str:
        """Return the grammar of an answer that opens as a call and is then free, or else fits `otherwise`.

        It is for a template that does not write calls as JSON.
        """
        opener = self._render_calls([_PROBE_CALL]).partition("probe_name")[0].strip()
        return "\n".join([_TEXT_RULE, otherwise, f"start: answer | {self._lark_literal(opener)} (TEXT | <[*]>)*"])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the chat template writes calls, or None if it does not write them as JSON."""
        text = self._render_calls([_PROBE_CALL])
        try:
            start = text.index("{")
            call, end = json.JSONDecoder().raw_decode(text, start)
            arguments_key = next(key for key, value in call.items() if value == {"probe_key": 1} and "name" in call)
        except (ValueError, StopIteration):
            return None
        separator = None
        with suppress(TiltyardError, ValueError):  # A template may refuse two calls, or write only the first.
            two_calls = self._render_calls([_PROBE_CALL, _PROBE_CALL])
            separator = two_calls[end : two_calls.index("{", end)]
        return CallFormat(text[:start].lstrip(), arguments_key, text[end:].rstrip(), separator)

    def _render_calls(self, calls: list[dict[str, Any]]) -> str:
        """Return the text that the chat template writes for an answer that only makes these calls."""
        ids = self.renderer.answer_ids({"content": "", "tool_calls": calls})
        return self.renderer.decode(ids[len(self.renderer.answer_prefix) :])

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)

    def _lark_literal(self, text: str) -> str:
        """Return the Lark expression that matches a text. A special token is `<[id]>`, and the rest is quoted."""
        special_ids = {}
        for token, token_id in self.renderer.tokenizer.get_added_vocab().items():
            if token in text and self.tokens.is_special_token(token_id):
                special_ids[token] = token_id
        any_special = "|".join(map(re.escape, special_ids))
        pieces = re.split(f"({any_special})", text) if any_special else [text]
        literals = [
            f"<[{special_ids[piece]}]>" if piece in special_ids else json.dumps(piece) for piece in pieces if piece
        ]
        return " ".join(literals)


def _body_rule(tool_names: list[str], arguments_key: str) -> str:
    """Return the rule `body`, which matches the JSON of a call to any of these tools."""
    alternatives = []
    for index, name in enumerate(tool_names):
        # The opening brace is a literal of its own, and this is what follows it up to the arguments.
        name_and_key = f'"name": {json.dumps(name, ensure_ascii=False)}, "{arguments_key}": '
        alternatives.append(f'"{{" {json.dumps(name_and_key, ensure_ascii=False)} tool{index} "}}"')
    return f"body: {' | '.join(alternatives)}"
