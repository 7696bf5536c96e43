"""A row of data, whatever layout it came in."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from tiltyard.core.hashing import digest
from tiltyard.core.plugins import find_beside
from tiltyard.data.files.records import column_key

# OpenAI's shape: role and content, and for an assistant perhaps tool_calls, reasoning_content, or a weight of 0.
# `images` lists the pictures whose marks stand in its content.
Message = dict[str, Any]


@dataclass
class Row:
    """A conversation or a plain text. `rejected` is a worse continuation of `messages[:start]`."""

    where: str = ""
    messages: list[Message] = field(default_factory=list)
    text: str | None = None
    start: int = 0
    tools: list[dict[str, Any]] | None = None
    rejected: list[Message] | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    task: str = ""
    """A hash of what an environment makes its task from. Rows that differ in it ask different things."""
    notes: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """In an episode of several turns, where a contestant may keep what makes its next turn quicker."""
    paths: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Where each image file that its columns name was found."""

    @property
    def turns(self) -> list[int]:
        """Where the assistant messages to learn from are."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= max(self.start, 1) and message["role"] == "assistant" and message.get("weight", 1)
            if message["content"].strip() or message.get("tool_calls")
        ]

    @property
    def prompt(self) -> list[Message]:
        """What a model is asked: all before the last answer, or all there is when the row has none."""
        if self.text is not None:
            return [{"role": "user", "content": self.opening or self.text}]
        turns = self.turns
        return self.messages[: turns[-1]] if turns else self.question

    @property
    def opening(self) -> str:
        """For a pair of whole texts, the lines that both start with. They are its prompt."""
        if self.text is None or not self.rejected:
            return ""
        lines = zip(*(text.split("\n")[:-1] for text in (self.text, self.rejected[0]["content"])), strict=False)
        return "\n".join(line for line, _ in takewhile(lambda both: both[0] == both[1], lines)).strip()

    @property
    def question(self) -> list[Message]:
        """The conversation up to its last message that is not the assistant's."""
        asked = [index for index, message in enumerate(self.messages) if message["role"] != "assistant"]
        return self.messages[: asked[-1] + 1] if asked else self.prompt if self.text is not None else []

    @property
    def answer(self) -> str:
        turns = self.turns
        return message_text(self.messages[turns[-1]]) if turns else ""

    def cell(self, *names: str) -> Any:
        """The first of these columns that is filled, however the file spells its name."""
        cells = {column_key(key): cell for key, cell in self.fields.items() if cell}
        return next((cells[name] for name in names if name in cells), None)

    def path(self, name: Any) -> Path:
        """A file that a cell names is looked for in the working folder, then beside the row's own file."""
        own = Path(re.split(", (?:line|row|sheet) ", self.where)[0])
        return Path(find_beside(str(name), own.parent)).expanduser()

    @property
    def content(self) -> Any:
        """All that can change training. Stored runs hash it, so add a part only for the rows that have it."""
        return self.messages, self.text, self.start, self.tools, self.rejected, *filter(None, [self.opening, self.task])

    @property
    def prompt_key(self) -> str:
        return list(self.prompt_keys())[-1]

    def prompt_keys(self) -> Iterator[str]:
        """A hash of the prompt of each answer, blind to letter case and spacing. There is always one."""
        key = self.task
        messages = self.prompt
        asked = {*self.turns, len(messages)}
        for count, message in enumerate(messages, 1):
            key = digest(key, message["role"], message_text(message).casefold().split())
            if count in asked:
                yield key
        if not messages:
            yield key


def as_prompt(messages: list[Message]) -> Row:
    """A row that is all prompt."""
    return Row(messages=messages, start=len(messages))


def images_in(messages: list[Message]) -> list[Any]:
    return [picture for message in messages for picture in message.get("images", ())]


def message_text(message: Message) -> str:
    """A message as text, with its tool calls written the way the built-in template writes them."""
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *calls]))


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """With `system`, if there is one, in place of their own system message."""
    rest = messages[1:] if messages and messages[0]["role"] == "system" else messages
    return messages if system is None else [{"role": "system", "content": system}, *rest]


def transcript(messages: list[Message]) -> str:
    if len(messages) == 1:
        return message_text(messages[0])
    return "\n\n".join(f"[{message['role']}] {message_text(message)}" for message in messages)
