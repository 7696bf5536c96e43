"""Check that all of a conversation came through the chat template and the tokenizer.

Both can lose text without an error: a template may skip a role that it does not know, and a tokenizer may drop a
character that it has no token for. A skipped message is refused, and a smaller loss is reported once.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Message

Render = Callable[[list[Message]], str]
"""Applies the chat template to messages."""
_PROBE = re.compile(r"probe_\d+_\d*x")


@dataclass
class _MessagePart:
    """The text of a message, or one of its tool calls."""

    message_index: int
    is_call: bool


class TemplateCheck:
    """The checks for one renderer. `report` holds the notes and warnings that they have given."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.report = ReadReport()
        self._checked_shapes: set[int] = set()
        self._checked_characters: set[str] = set()

    def check_characters(self, text: str) -> None:
        """Warn, once, if the tokenizer drops a character of `text` or encodes it as the unknown token."""
        if self._checked_characters.issuperset(text):
            return
        for character in sorted(set(text) - self._checked_characters):
            self._checked_characters.add(character)
            ids = self.tokenizer.encode(character, add_special_tokens=False)
            is_lost = not ids or self.tokenizer.unk_token_id in ids
            if is_lost and not character.isspace() and not self.report.warnings:
                self.report.warn(
                    f"the tokenizer has no token for some characters (first: {character!a}), so they are lost."
                )

    def check_messages(
        self, messages: list[Message], text: str, render: Render, add_generation_prompt: bool, where: str
    ) -> None:
        """Raise if the template skipped one of `messages` as it wrote `text`, and give a note if it changed one.

        With `add_generation_prompt`, the messages are a prompt. Without it, the last is the answer to be trained.
        """
        # Only the shape of a conversation decides which messages a template skips, so each shape is checked once.
        shape = hash((add_generation_prompt, *map(_message_shape, messages)))
        if shape not in self._checked_shapes:
            self._refuse_skipped(messages, render, add_generation_prompt, where)
            self._checked_shapes.add(shape)
        if add_generation_prompt:
            for description in _changed_parts(messages, text):
                self.report.note(
                    f"the chat template changes or leaves out {description}. `tiltyard inspect` shows the result.",
                    where,
                )

    def _refuse_skipped(self, messages: list[Message], render: Render, add_generation_prompt: bool, where: str) -> None:
        for part in _skipped_parts(messages, render):
            message = messages[part.message_index]
            # With an answer at the end, only that answer's tool calls matter. The messages before it are checked as
            # its prompt, and the renderer writes its text itself where the template would not.
            is_call_of_answer = part.is_call and part.message_index == len(messages) - 1
            if not add_generation_prompt and not is_call_of_answer:
                continue
            if not part.is_call and "tool_calls" in message:
                self.report.note("the chat template leaves out what earlier turns say beside a tool call.", where)
                continue
            skipped = f"message {part.message_index + 1} ({message['role']})"
            if part.is_call:
                skipped = f"a tool call of {skipped}"
            raise TiltyardError(
                f"{where}: the chat template leaves out {skipped}. Fix the row, or use --chat-template builtin."
            )


def _message_shape(message: Message) -> tuple[str, bool, int]:
    """Return a message's role, whether it is blank, and its number of tool calls."""
    return message["role"], not message["content"].strip(), len(message.get("tool_calls", ()))


def _skipped_parts(messages: list[Message], render: Render) -> list[_MessagePart]:
    """Return the texts and tool calls that the template leaves out.

    Each is replaced by a probe word of its own, since a short text such as "Hi" may also stand elsewhere.
    """
    parts: dict[str, _MessagePart] = {}
    probe_messages = []
    for index, message in enumerate(messages):
        probe_message = dict(message)
        if message["content"].strip():
            probe = f"probe_{index}_x"
            parts[probe] = _MessagePart(index, is_call=False)
            probe_message["content"] = probe
        probe_calls = []
        for number, call in enumerate(message.get("tool_calls", ())):
            probe = f"probe_{index}_{number}x"
            parts[probe] = _MessagePart(index, is_call=True)
            probe_calls.append(call | {"function": call["function"] | {"name": probe}})
        if probe_calls:
            probe_message["tool_calls"] = probe_calls
        probe_messages.append(probe_message)
    try:
        shown_probes = set(_PROBE.findall(render(probe_messages).lower()))
    except Exception:  # A template that parses a message may refuse a probe, and it has then not skipped it.
        return []
    return [part for probe, part in parts.items() if probe not in shown_probes]


def _changed_parts(messages: list[Message], text: str) -> Iterator[str]:
    """Yield a description of each part of the messages that is not in `text` as it was written."""
    search_from = 0
    for message in messages:
        role = message["role"]
        content = message["content"]
        if role == "assistant":  # Templates remove earlier reasoning on purpose.
            content = content.rpartition("</think>")[2]
        content = content.strip()
        position = text.find(content, search_from)
        if position >= 0:
            search_from = position
        elif not any(spelling in text for spelling in _spellings(content)):
            yield f"some of the text of {role} messages"
        if message.get("reasoning_content", "").strip() not in text:
            yield "the reasoning of earlier turns"


def _spellings(content: str) -> list[str]:
    """Return a text as it is and as JSON escapes it, since some templates write a tool's result as a JSON string."""
    return [content, json.dumps(content, ensure_ascii=False)[1:-1], json.dumps(content, ensure_ascii=True)[1:-1]]
