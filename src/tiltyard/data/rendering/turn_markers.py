"""The special tokens with which a chat template opens and ends turns, and how a row's text is kept from forging them.

A tokenizer turns the text "<|im_end|>" into one special token wherever it stands, so a message that quotes it would
end its own turn. Such a spelling is therefore escaped before the template sees it: `ESCAPE` is put after its first
character. The renderer later encodes the text on each side of an `ESCAPE` separately, which gives ordinary tokens.
"""

import re
from collections.abc import Collection
from typing import Any

from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.rendering.template import apply
from tiltyard.data.rows.row import Message
from tiltyard.data.rows.transcripts import without_terminator

ESCAPE = "\ufdd0"
"""A Unicode noncharacter, which is reserved for a program's internal use."""

_THINK_TAGS = {"<think>", "</think>"}
_QUESTION: Message = {"role": "user", "content": "q"}
_ANSWER: Message = {"role": "assistant", "content": "probe_answer"}


class TurnMarkers:
    """What one chat template writes around turns. No template declares this, so it is read off a rendered sample.

    The examples below are ChatML's.
    """

    def __init__(self, tokenizer: Any, template: str, extra_stop_ids: Collection[int]) -> None:
        # An added token of one character, or of white space, cannot be split by an escape and is ordinary text.
        added_tokens = {
            token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content[1:].strip()
        }
        sample = apply(tokenizer, template, [_QUESTION, _ANSWER])

        self._after_answer = sample.partition(_ANSWER["content"])[2]
        """All that the template writes after a last answer: `<|im_end|>` and a newline."""
        first_marker = _any_of(added_tokens.keys() - _THINK_TAGS).search(self._after_answer)
        self.terminator: str = first_marker[0] if first_marker else tokenizer.eos_token
        """The token that ends an answer: `<|im_end|>`."""

        stop_ids = [tokenizer.convert_tokens_to_ids(self.terminator), tokenizer.eos_token_id, *extra_stop_ids]
        self.stop_ids: list[int] = list(dict.fromkeys(stop_ids))
        """The ids at which sampling stops. The terminator's is first."""
        stop_tokens = set(tokenizer.convert_ids_to_tokens(self.stop_ids))
        self._stop_pattern = _any_of(stop_tokens & {*added_tokens, self.terminator})

        # An assistant may write special tags, such as <think> and <tool_call>, but not those that frame a turn.
        # Nobody else may write any special token.
        framing = {name for name in added_tokens if name in sample or self._stop_pattern.fullmatch(name)}
        framing -= _THINK_TAGS
        special = {name for name, token in added_tokens.items() if token.special}
        self._framing_pattern = _any_of(framing | {tokenizer.bos_token or self.terminator})
        self._special_pattern = _any_of(framing | special)

        with_generation_prompt = apply(tokenizer, template, [_QUESTION], add_generation_prompt=True)
        without_generation_prompt = apply(tokenizer, template, [_QUESTION])
        self._generation_prompt = with_generation_prompt.removeprefix(without_generation_prompt).strip()
        """What opens the assistant's turn: `<|im_start|>assistant`."""

    def split_answer(self, text: str) -> tuple[str, str]:
        """Return the body of an answer as the template wrote it, and the token that ends it. The rest is dropped."""
        stop = self._stop_pattern.search(text)
        if stop:
            return text[: stop.start()], stop[0]
        return text.removesuffix(self._after_answer), self.terminator

    def escape_message(self, message: Message) -> Message:
        """Return a copy of a message in which the special tokens that its role may not write are escaped."""
        forbidden = self._framing_pattern if message["role"] == "assistant" else self._special_pattern
        escaped: Message = _escape(message, forbidden)
        return escaped

    def escape_tools(self, tools: Any) -> Any:
        """Return a copy of a row's tool schemas in which every special token is escaped."""
        return _escape(tools, self._special_pattern)

    def already_templated(self, message: Message) -> str | None:
        """Return how a message shows that this template was already applied to it, or None if it is bare text.

        The readers of data undo the common templates. This catches the model's own, whatever it is.
        """
        text = message["content"].strip()
        if message["role"] == "user":
            # A generation prompt of plain words, such as "### Assistant:", may stand in an honest question.
            is_distinctive = self._framing_pattern.search(self._generation_prompt)
            if is_distinctive and self._framing_pattern.match(text) and self._generation_prompt in text:
                return "the prompt is already in the chat template"
        if message["role"] == "assistant" and text.endswith(self.terminator) and without_terminator(text) == text:
            return f"the answer already ends with the template's {self.terminator}"
        return None


def _escape(value: Any, forbidden: re.Pattern[str]) -> Any:
    """Return a copy of a JSON value with each `forbidden` token escaped, in every string and key."""
    if isinstance(value, str) and not isinstance(value, ImageRef):
        return forbidden.sub(_insert_escape, value)
    if isinstance(value, dict):
        return {_escape(key, forbidden): _escape(item, forbidden) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item, forbidden) for item in value]
    return value


def _insert_escape(match: re.Match[str]) -> str:
    token = match[0]
    return token[0] + ESCAPE + token[1:]


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these tokens, and prefers the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    matches_nothing = "(?!)"
    return re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)
