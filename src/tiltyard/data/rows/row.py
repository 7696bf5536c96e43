"""The `Row`: one example of data, in the single shape that the rest of Tiltyard works with.

Files come in many formats and layouts. `layouts.read_rows` turns them all into rows, so that training, duels and
prediction need know nothing of files. A row is one of these:

    a conversation      messages=[user, assistant, ...]
    a prompt alone      messages=[user]
    a preference pair   messages=[user, better answer], start=1, rejected=[worse answer]
    a plain text        text="..."
    a pair of texts     text="the better text", rejected=[a message that holds the worse text]
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from tiltyard.core.hashing import digest
from tiltyard.core.plugins import find_beside
from tiltyard.data.files.records import column_key

Message = dict[str, Any]
"""A chat message in OpenAI's shape.

`role` is system, user, assistant or tool, and `content` is always text. An assistant's message may also have
`tool_calls`, `reasoning_content`, or a `weight` of 0, which leaves it untrained. A message with images lists them under
`images`, and its content has a placeholder where each belongs.
"""

# What follows the file's name in a location such as "data.csv, line 7".
_POSITION_IN_FILE = re.compile(", (?:line|row|sheet) ")


@dataclass
class Row:
    """One example: a conversation in `messages`, or a plain text in `text`."""

    where: str = ""
    """The row's location, for error messages, such as "data.csv, line 7"."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation, answers included. It is empty for a plain text."""
    text: str | None = None
    """A plain text, which is trained whole. It is None for a conversation."""
    start: int = 0
    """The index of the first message that may be trained. Earlier ones, such as worked examples, are only context."""
    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the assistant may call, in OpenAI's shape."""
    rejected: list[Message] | None = None
    """In a preference pair, the worse continuation of `messages[:start]`. The better one is `messages[start:]`."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Every column as the file had it, for metrics and environments to read, and to be written out with results."""
    task: str = ""
    """A hash of the columns that an environment builds its task from. Rows that differ in it ask different things."""
    answer_column: str = field(default="", compare=False, repr=False)
    """The key of the column that the answer came from, whose name may say what kind of answer it is."""
    notes: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """In an episode of several turns, a place where a contestant may keep what makes its next turn quicker."""
    paths: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    """For each image file that a column names, the path at which it was found."""

    @property
    def answer_indices(self) -> list[int]:
        """The indices in `messages` of the answers to learn from."""
        # The first message never counts, because nothing prompts it.
        candidates = range(max(self.start, 1), len(self.messages))
        return [index for index in candidates if _is_trained_answer(self.messages[index])]

    @property
    def has_answer(self) -> bool:
        """Whether it is a conversation with an answer to learn from, or to compare a contestant's with."""
        return bool(self.answer_indices)

    @property
    def prompt(self) -> list[Message]:
        """The messages that a model is given: all those before the last answer.

        A row with no answer gives its `question`, and a plain text becomes one message from the user.
        """
        if self.text is not None:
            return [{"role": "user", "content": self.opening or self.text}]
        indices = self.answer_indices
        if not indices:
            return self.question
        return self.messages[: indices[-1]]

    @property
    def answer(self) -> str:
        """The text of the last answer, which is the reference for `prompt`. It is empty if the row has none."""
        indices = self.answer_indices
        if not indices:
            return ""
        return message_text(self.messages[indices[-1]])

    @property
    def question(self) -> list[Message]:
        """The conversation without the assistant's messages at its end, whether or not those are trained."""
        for index in reversed(range(len(self.messages))):
            if self.messages[index]["role"] != "assistant":
                return self.messages[: index + 1]
        return self.prompt if self.text is not None else []

    @property
    def opening(self) -> str:
        """For a pair of texts, the lines that both start with, which serve as its prompt. Otherwise it is empty."""
        if self.text is None or not self.rejected:
            return ""
        # The last line of each text is always part of the answer.
        chosen_lines = self.text.split("\n")[:-1]
        rejected_lines = self.rejected[0]["content"].split("\n")[:-1]
        shared_lines = []
        for chosen_line, rejected_line in zip(chosen_lines, rejected_lines, strict=False):
            if chosen_line != rejected_line:
                break
            shared_lines.append(chosen_line)
        return "\n".join(shared_lines).strip()

    def cell(self, *names: str) -> Any:
        """Return the value of the first of these columns that is filled, or None.

        `names` are spelled as `column_key` gives them, so "test_list" also finds a column called "Test List".
        """
        filled = {column_key(name): value for name, value in self.fields.items() if value}
        return next((filled[name] for name in names if name in filled), None)

    def path(self, name: Any) -> Path:
        """Return the path of a file that a cell names: in the working folder, or else beside the row's data file."""
        data_file = Path(_POSITION_IN_FILE.split(self.where)[0])
        return Path(find_beside(str(name), data_file.parent)).expanduser()

    @property
    def content(self) -> Any:
        """Everything in the row that can change training, as a tuple to hash or compare.

        Stored runs hold hashes of it. So a new part must be added only for the rows that have it, as the last two are.
        """
        optional_parts = [part for part in (self.opening, self.task) if part]
        return (self.messages, self.text, self.start, self.tools, self.rejected, *optional_parts)

    @property
    def prompt_key(self) -> str:
        """A hash of `prompt` that ignores letter case and spacing."""
        return list(self.prompt_keys())[-1]

    def prompt_keys(self) -> Iterator[str]:
        """Yield a hash of the messages before each answer, ignoring letter case and spacing.

        The last is the hash of the whole `prompt`, so there is always at least one.
        """
        messages = self.prompt
        prompt_lengths = {*self.answer_indices, len(messages)}
        key = self.task
        for length, message in enumerate(messages, start=1):
            words = message_text(message).casefold().split()
            key = digest(key, message["role"], words)
            if length in prompt_lengths:
                yield key
        if not messages:
            yield key


def _is_trained_answer(message: Message) -> bool:
    """Return whether a message is the assistant's, is not masked, and has text or a tool call."""
    if message["role"] != "assistant" or not message.get("weight", 1):
        return False
    return bool(message["content"].strip() or message.get("tool_calls"))


def as_prompt(messages: list[Message]) -> Row:
    """Return a row in which all these messages are context, and none is an answer to learn from."""
    return Row(messages=messages, start=len(messages))


def without_answer(row: Row) -> Row:
    """Return a row as a prompt alone. It keeps its columns and its tools."""
    return replace(row, messages=row.question, text=None, start=len(row.question), rejected=None)


def sample_of(rows: Sequence[Row], count: int) -> list[Row]:
    """Return at most `count` of the rows, in their order. They are drawn at random, and are the same every time."""
    indices = Random(0).sample(range(len(rows)), min(count, len(rows)))
    return [rows[index] for index in sorted(indices)]


def message_text(message: Message) -> str:
    """Return a message's content, followed by its tool calls as the built-in chat template writes them."""
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        function = json.dumps(call["function"], ensure_ascii=False)
        parts.append(f"<tool_call>\n{function}\n</tool_call>")
    return "\n".join(parts)


def transcript(messages: list[Message]) -> str:
    """Return a conversation as one text, with each message's role in brackets. A lone message is given bare."""
    if len(messages) == 1:
        return message_text(messages[0])
    return "\n\n".join(f"[{message['role']}] {message_text(message)}" for message in messages)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Return the messages with `system` as their system prompt, in place of any they had. None changes nothing."""
    if system is None:
        return messages
    if messages and messages[0]["role"] == "system":
        messages = messages[1:]
    return [{"role": "system", "content": system}, *messages]


def images_in(messages: list[Message]) -> list[Any]:
    """Return the images of all these messages, in order."""
    return [image for message in messages for image in message.get("images", ())]
