"""A contestant is anything that can answer a row: a language model, an encoder, an endpoint, a function or a column.

Duels, predictions, chats, agents and GRPO's rollouts see only the interface in this file, so each of them works with
every kind. The file has three parts: the `Answer`, the `Contestant` that gives it, and the two simplest contestants.
`resolve.py` turns the name that a user gives into one of the kinds.
"""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Real
from time import perf_counter
from typing import Any

from tiltyard.contestants.endpoints.replies import message_parts
from tiltyard.contestants.logged_answers import logged_completion
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import imports_hash, load_plugin, source_hash
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.images.image_tokens import parts_of
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.request_logs import request_in
from tiltyard.data.rows.row import Message, Row, message_text, with_system
from tiltyard.targets.target import FREE_TEXT, Target

NOT_LOGGED = "no logged answer"
"""The `failure` of an answer whose cell is empty, in a column of logged answers."""


@dataclass
class Answer:
    """What a contestant gave for one prompt. Each kind of contestant fills in as much as it knows."""

    index: int
    """The position of its row among those that were asked together. Answers may arrive in any order."""
    text: str | None
    """None when the prompt is so long that it leaves no room for an answer."""
    cut_short: bool = False
    """Whether it reached the limit on tokens before it ended."""
    truncated: bool = False
    """Whether the contestant read only a part of the prompt."""
    unfamiliar: bool = False
    """Whether the prompt is unlike those that it was trained on, so that its confidence means little."""
    opened: str = ""
    """A reasoning model's text that comes before `text`: a `<think>` tag with which the chat template ended the prompt,
    or reasoning that an endpoint sent in a field of its own."""

    # Only a local language model gives these three, which training on its answers needs.
    branch: Branch | None = None
    """The exact tokens of the prompt and the answer, with the sampled ones marked as trained."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probability of each sampled token."""
    entropy: float = 0.0
    """The entropy of the model's distribution, summed over the sampled tokens."""

    refused: bool = False
    """Whether an endpoint declined the row, or its filter stopped the answer. Asking again would change nothing."""
    failure: str = ""
    """Why this row got no answer, though the contestant answers others. A repeated command asks again."""
    trained: bool = True
    """False for a turn that a teacher shows without wanting it imitated, such as a mistake that it then corrects."""
    confidence: float | None = None
    """The probability of the answer, from a contestant that chooses among labels and can give one."""
    tokens: tuple[int, int] | None = None
    """The numbers of input and output tokens, where they are known."""
    seconds: float | None = None
    """How long it took. An endpoint measures this itself, because its calls overlap. `timed` does so for the rest."""

    @property
    def full_text(self) -> str:
        """The full answer, which scorers read: `opened` and then `text`."""
        return self.opened + (self.text or "")

    @property
    def ids(self) -> list[int]:
        """The sampled tokens. They end with the stop token, unless the answer was cut short."""
        if self.branch is None:
            raise TiltyardError("An endpoint or a function gives no tokens. Choose a --metric on text, such as f1.")
        return list(self.branch.ids[self.branch.trained].tolist())


class Contestant(ABC):
    """Something that answers rows. A new kind needs only a `name` and an `answer` method."""

    name: str
    """What the user called it, such as a folder or `URL#MODEL`."""
    kind = "model"
    """The word for it in results: model, encoder, reward model, endpoint, function, column or list."""
    target: Target = FREE_TEXT
    """The kind of answer that it is asked for, such as a label. It enforces that as far as it can."""
    examples: Sequence[Row] = ()
    """Worked (few-shot) examples that it uses without a prompt, as an encoder with no head does."""
    rates_answers = False
    """Whether it scores the answer with which a conversation ends, as a reward model does, and writes none itself."""

    @abstractmethod
    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Yield an answer to each row's prompt, in the order that they finish. Each row has a seed to sample with."""

    @property
    def identity(self) -> str:
        """A hash of its weights or code, as far as those can be seen. Stored answers are reused while it is equal."""
        return digest(self.name)

    def load(self) -> None:  # noqa: B027
        """Get ready to answer, so that loading is not timed with the answers."""

    @property
    def can_stay_loaded(self) -> bool:
        """Whether enough memory is left for another contestant while this one stays loaded."""
        return True

    def release(self) -> None:  # noqa: B027
        """Free its memory. The next answer loads it again."""


def timed(contestant: Contestant, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
    """Yield a contestant's answers, each with its `seconds`.

    Loading does not count, and neither does what the caller does between answers.
    """
    contestant.load()
    start = perf_counter()
    for answer in contestant.answer(rows, seeds):
        if answer.seconds is None:
            answer = replace(answer, seconds=perf_counter() - start)
        yield answer
        start = perf_counter()


class Function(Contestant):
    """A user's Python function, named as `file.py:name`.

    It takes messages in OpenAI's format, and the row's `tools` if it has a parameter of that name. It returns the text
    of its answer, or an assistant's message. A message with a `weight` of 0 is not trained on in a warm start.
    """

    kind = "function"

    def __init__(self, name: str, system: str | None) -> None:
        self.name = name
        self.function = load_plugin(name)
        self.system = system
        self._takes_tools = inspect.isfunction(self.function) and "tools" in inspect.signature(self.function).parameters

    @property
    def identity(self) -> str:
        code = source_hash(self.function) + imports_hash(self.function)
        return digest(self.name, code or None)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, row in enumerate(rows):
            keywords = {"tools": deepcopy(row.tools)} if self._takes_tools and row.tools else {}
            try:
                result = self.function(openai_messages(row, self.system), **keywords)
            except Exception as error:
                raise TiltyardError(f"The function {self.name} failed: {type(error).__name__}: {error}") from error
            is_masked = isinstance(result, dict) and result.get("weight") == 0
            yield Answer(index, self._text_of(result), trained=not is_masked)

    def _text_of(self, result: Any) -> str:
        """Return the answer in what the function returned: a text, a number, a list, a dict, or openai's message."""
        if isinstance(result, str):
            return result
        if isinstance(result, Real) and not isinstance(result, bool):
            return str(result)
        if isinstance(result, list | tuple | set) and all(isinstance(tag, str) for tag in result):
            return json.dumps(sorted(result) if isinstance(result, set) else result, ensure_ascii=False)
        with suppress(AttributeError, LookupError, TypeError):
            message = result.model_dump() if hasattr(result, "model_dump") else result
            if message.keys() & {"content", "tool_calls"}:
                return message_parts(message).text
        raise TiltyardError(
            f"The function {self.name} must return the text of its answer, or a message with content or tool_calls."
        )


class Column(Contestant):
    """Answers that were given earlier and are stored in a column of the rows, named as `column:NAME`."""

    kind = "column"

    def __init__(self, name: str, holds_labels: bool = False) -> None:
        self.name = name
        self.column = name.partition(":")[2]
        self._holds_labels = holds_labels

    def check(self, rows: Sequence[Row], is_challenger: bool = False) -> None:
        """Raise if no row has the column, or if a challenger would be scored against itself."""
        if is_challenger and any(row.answer_column == column_key(self.column) for row in rows):
            raise TiltyardError(f"{self.name} is both the challenger and the references. Name another --answer-column.")
        if not any(column_key(name) == column_key(self.column) for row in rows for name in row.fields):
            raise TiltyardError(f"There is no column {self.column!r}. {suggest(self.column, map(str, rows[0].fields))}")
        if all(self._logged_text(row) == row.answer for row in rows):
            warn(f"{self.name} equals the reference on every row, so this duel measures only agreement with it.")

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, row in enumerate(rows):
            text = self._logged_text(row)
            yield Answer(index, text, failure="" if text.strip() else NOT_LOGGED)

    def _logged_text(self, row: Row) -> str:
        """Return the text of the row's cell or, if the cell holds messages, that of the last one."""
        if column_key(self.column) == "response" and request_in(row.fields):
            completion = logged_completion(row.fields, self._holds_labels)
            return completion.text if completion else ""
        cells = Cells(Record(row.where, row.fields), ReadReport(quiet=True))
        cell = cells.values.get(column_key(self.column))
        with suppress(BadRow):
            if messages := cells.messages_in(cell, "assistant"):
                return message_text(messages[-1])
        return as_text(cell)


def openai_messages(row: Row, system: str | None) -> list[Message]:
    """Return a copy of a row's prompt in the format of OpenAI's chat API, as functions and endpoints take it."""
    return [_openai_message(message) for message in with_system(row.prompt, system)]


def _openai_message(message: Message) -> Message:
    converted: Message = {key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message}
    if "images" in message:
        converted["content"] = [_openai_content_part(part) for part in parts_of(message)]
    for call in message.get("tool_calls", ()):
        # A row holds a call's arguments as a dict, and the API as JSON text.
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        converted.setdefault("tool_calls", []).append(call | {"function": function})
    return converted


def _openai_content_part(part: str) -> dict[str, Any]:
    if isinstance(part, ImageRef):
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    return {"type": "text", "text": part}
