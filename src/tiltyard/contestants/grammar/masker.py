"""Constrained decoding: llguidance says which tokens may come next, and the sampler draws among those."""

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

_PROBE = {"type": "function", "function": {"name": "probe_name", "arguments": {"probe_key": 1}}}
# By default, llguidance allows only one way to split into tokens a text that the grammar forces.
_ANY_TOKENS = '%llguidance {"no_forcing": true}'
_TEXT = r"TEXT: /(.|\n)*/"
# Each key that an object may take next is one item of the parser's row.
_LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)


class CallFormat(NamedTuple):
    """How a chat template writes tool calls as JSON."""

    opener: str
    arguments_key: str
    closer: str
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
        self._compiled = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def tokens(self) -> Any:
        own = self.renderer
        try:
            return from_tokenizer(own.tokenizer, max(self.vocabulary, len(own.tokenizer)), own.stop_ids[0])
        except ValueError as error:
            raise TiltyardError(f"This tokenizer cannot be guided by a schema: {first_line(error)}.") from error

    def token_bytes(self, token: int) -> bytes:
        """Return a token's own bytes, which may be part of a character."""
        if self.tokens.is_special_token(token):
            return self.renderer.spell([token]).encode()
        return bytes(self.tokens.decode_bytes([token]))

    def allowed(self, row: Row, target: Target) -> Mask | None:
        """Return the mask for one answer, or None if it is free. A schema binds all of it, and tools bind its calls."""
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
        read = 0

        def next_tokens(ids: list[int]) -> Tensor:
            nonlocal matcher, read
            matcher = matcher or self._compiled(grammar).deep_copy()
            matcher.consume_tokens(ids[read:])
            read = len(ids)
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=self.vocabulary, bitorder="little").view(bool)
            if matcher.is_error() or not allowed.any():
                why = (matcher.get_error() or "no token fits").splitlines()[0][:200]
                raise TiltyardError(f"{where or 'A prompt'}: decoding cannot follow its schema ({why}). Simplify it.")
            return torch.from_numpy(allowed)

        return next_tokens

    def schema_grammar(self, schema: Schema, in_order: bool = False) -> str:
        """Return the grammar of an answer that is one JSON value."""
        return f"start: answer\n{answer_rules(schema, in_order or self.keeps_order(schema))}"

    def calls_grammar(self, tools: ToolRules, must_call: bool, one_call: bool = False, otherwise: str = "") -> str:
        """Return the grammar of an answer that may call tools, or must.

        An answer that calls none is free text, or else the `answer` of the Lark rules in `otherwise`.
        """
        form = self.call_format
        if form is None:
            raise TiltyardError(
                "--schema tools needs a chat template that writes calls as JSON. "
                "Use --chat-template builtin, or drop it."
            )
        bodies = []
        for at, name in enumerate(tools.names):
            opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}": '
            bodies.append(f'{json.dumps(opening[0])} {json.dumps(opening[1:], ensure_ascii=False)} tool{at} "}}"')
        rules = [_ANY_TOKENS, _TEXT, f"body: {' | '.join(bodies)}", tools.rules, otherwise]

        # Some templates wrap each call in tags, and others wrap a list of calls.
        separator = None if one_call else form.separator
        wraps_each = separator is not None and separator.startswith(form.closer) and bool(form.closer)
        calls = "body"
        if separator is not None and not wraps_each:
            calls += f" ({self._spelt(separator)} body)*"
        calls += f" {self._spelt(form.closer)}"

        if must_call or otherwise or not form.opener:
            start = f"{self._spelt(form.opener)} {calls}"
            if separator is not None and wraps_each:
                start += f" ({self._spelt(separator.removeprefix(form.closer))} {calls})*"
            if not must_call:  # With no opener, a call is an answer that starts with a brace.
                start += " | answer" if otherwise else r" | /[^{](.|\n)*/"
        else:
            trigger = form.opener.split()[0]
            is_special = self._spelt(trigger).startswith("<[")
            rules.append(f"{'head' if is_special else 'head[lazy]'}: TEXT {self._spelt(trigger)}")
            call = f"head {self._spelt(form.opener[len(trigger) :])} {calls}"
            start = f"{call} | TEXT" if one_call else f"({call})* TEXT"
        return "\n".join([*rules, f"start: {start}"])

    def unchecked_calls_grammar(self, otherwise: str) -> str:
        """Return the grammar of an answer that opens as a call and is then free, or else fits `otherwise`.

        It is for a template that does not write calls as JSON.
        """
        opener = self._written([_PROBE]).partition("probe_name")[0].strip()
        return "\n".join([_TEXT, otherwise, f"start: answer | {self._spelt(opener)} (TEXT | <[*]>)*"])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the chat template writes calls, or None if it does not write them as JSON."""
        text = self._written([_PROBE])
        try:
            start = text.index("{")
            call, end = json.JSONDecoder().raw_decode(text, start)
            key = next(key for key, part in call.items() if part == {"probe_key": 1} and "name" in call)
        except (ValueError, StopIteration):
            return None
        separator = None
        with suppress(TiltyardError, ValueError):  # A template may refuse two calls, or write only the first.
            both = self._written([_PROBE, _PROBE])
            separator = both[end : both.index("{", end)]
        return CallFormat(text[:start].lstrip(), key, text[end:].rstrip(), separator)

    def _written(self, calls: list[dict[str, Any]]) -> str:
        own = self.renderer
        return own.decode(own.answer_ids({"content": "", "tool_calls": calls})[len(own.lead_in) :])

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)

    def _spelt(self, text: str) -> str:
        """In a grammar, a special token stands by its number, and other text in quotes."""
        added = self.renderer.tokenizer.get_added_vocab()
        ids = {name: at for name, at in added.items() if name in text and self.tokens.is_special_token(at)}
        pieces = re.split(f"({'|'.join(map(re.escape, ids)) or '(?!)'})", text)
        return " ".join(f"<[{ids[one]}]>" if one in ids else json.dumps(one) for one in pieces if one)
