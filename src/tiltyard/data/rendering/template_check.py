"""Check that all of a conversation came through the chat template and the tokenizer."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Message

Render = Callable[[list[Message]], str]
_MARK = re.compile(r"probe_(\d+)_(\d*)x")


class TemplateCheck:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.notes = tokenizer, ReadReport()
        self._checked: set[int] = set()
        self._characters: set[str] = set()

    def check_spelling(self, text: str) -> None:
        """A tokenizer with no token for the unknown leaves out what it cannot spell."""
        for character in () if self._characters.issuperset(text) else sorted(set(text) - self._characters):
            self._characters.add(character)
            ids = self.tokenizer.encode(character, add_special_tokens=False)
            if not character.isspace() and (not ids or self.tokenizer.unk_token_id in ids) and not self.notes.warnings:
                self.notes.warn(
                    f"the tokenizer has no token for some characters (first: {character!a}), so they are lost."
                )

    def check(self, messages: list[Message], text: str, render: Render, ask: bool, where: str) -> None:
        """Refuse a skipped message, and name a changed one. Unless `ask`, the last is the answer to be trained."""
        # Only the shape of a conversation decides which messages a template skips.
        shape = hash(
            (ask, *((one["role"], not one["content"].strip(), len(one.get("tool_calls", ()))) for one in messages))
        )
        for at, is_call in () if shape in self._checked else _skipped(messages, render):
            role = messages[at]["role"]
            # The renderer writes an answer's text itself where the template would not.
            if not ask and not (is_call and at == len(messages) - 1):
                continue
            if not is_call and "tool_calls" in messages[at]:
                self.notes.note("the chat template leaves out what earlier turns say beside a tool call.", where)
                continue
            raise TiltyardError(
                f"{where}: the chat template leaves out {'a tool call of ' * is_call}message {at + 1} ({role}). "
                "Fix the row, or use --chat-template builtin."
            )
        self._checked.add(shape)
        for part in _changed(messages, text) if ask else ():
            self.notes.note(
                f"the chat template changes or leaves out {part}. `tiltyard inspect` shows the result.", where
            )


def _changed(messages: list[Message], text: str) -> Iterator[str]:
    """Each part that is not in `text` as it was written, by name."""
    at = 0
    for message in messages:
        role, said = message["role"], message["content"]
        # Templates remove earlier reasoning on purpose, and some write a tool's result as a JSON string.
        said = (said.rpartition("</think>")[2] if role == "assistant" else said).strip()
        if (found := text.find(said, at)) >= 0:
            at = found
        elif not any(spelling in text for spelling in (said, *_escaped(said))):
            yield f"some of the text of {role} messages"
        if message.get("reasoning_content", "").strip() not in text:
            yield "the reasoning of earlier turns"


def _skipped(messages: list[Message], render: Render) -> list[tuple[int, bool]]:
    """The place of each message that is left out, and whether it is a tool call of that message which is.

    Each is replaced by a mark, since a short text such as "Hi" may also stand elsewhere.
    """
    marked, marks = [], []
    for at, message in enumerate(messages):
        calls = [
            call | {"function": call["function"] | {"name": f"probe_{at}_{number}x"}}
            for number, call in enumerate(message.get("tool_calls", ()))
        ]
        content = f"probe_{at}_x" if message["content"].strip() else message["content"]
        marked.append(message | {"content": content} | ({"tool_calls": calls} if calls else {}))
        marks += [(str(at), "")] * bool(content.strip()) + [(str(at), str(number)) for number in range(len(calls))]
    try:
        shown = set(_MARK.findall(render(marked).lower()))
    except Exception:  # A template that parses a message may refuse a mark, and it has then not skipped it.
        return []
    return [(int(at), bool(call)) for at, call in marks if (at, call) not in shown]


def _escaped(text: str) -> list[str]:
    return [json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True)]
