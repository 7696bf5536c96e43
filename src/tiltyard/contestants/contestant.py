"""Whatever can answer a row. Duels, predictions, chats, agents and rollouts know no more of it than this."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from tiltyard.contestants.endpoints.replies import message_parts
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
from tiltyard.data.rows.row import Message, Row, message_text, with_system
from tiltyard.targets.target import FREE_TEXT, Target

NOT_LOGGED = "no logged answer"


@dataclass
class Answer:
    index: int
    """Of its row, among those that were asked together."""
    text: str | None
    """None when the prompt leaves no room for an answer."""
    cut_short: bool = False
    opened: str = ""
    """The tag of a thinking block that the chat template began, and the text continues."""
    branch: Branch | None = None
    """The very tokens that were read and sampled. This and the rest come only from a local model."""
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    """Summed over the tokens."""
    refused: bool = False
    """An endpoint declined the row, or its filter stopped the answer. Asking again would change nothing."""
    failure: str = ""
    """Why an endpoint gave nothing for this row, though it answers others. A repeated command asks again."""
    confidence: float | None = None
    """The probability of a label, from a contestant that is bound to labels and can give one."""
    tokens: tuple[int, int] | None = None
    """How many were read and written, where that is known."""
    seconds: float | None = None
    """How long an endpoint took. Its calls overlap, so the caller's clock cannot tell."""

    @property
    def whole(self) -> str:
        return self.opened + (self.text or "")

    @property
    def ids(self) -> list[int]:
        """They end with the stop token, unless the answer was cut short."""
        if self.branch is None:
            raise TiltyardError("An endpoint or a function gives no tokens. Choose a --metric on text, such as f1.")
        return list(self.branch.ids[self.branch.trained].tolist())


class Contestant(ABC):
    name: str
    kind = "model"
    target: Target = FREE_TEXT
    """What it holds its answers to, as far as it can."""
    examples: Sequence[Row] = ()
    """Worked examples that it has taken in already, and that no prompt need hold."""

    @property
    def identity(self) -> str:
        """A hash that changes with the weights or the code, as far as those can be seen."""
        return digest(self.name)

    @abstractmethod
    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """An answer to each row's prompt, in the order that they finish."""

    def load(self) -> None:  # noqa: B027
        """Get ready to answer, so that the wait is not timed with the answers."""

    @property
    def leaves_room(self) -> bool:
        """Whether it may stay loaded while others play."""
        return True

    def release(self) -> None:  # noqa: B027
        """Give back any memory, until the next answer."""


class Function(Contestant):
    """The user's function from messages, in OpenAI's shape, to the text of an answer or an assistant's message."""

    kind = "function"

    def __init__(self, name: str, system: str | None) -> None:
        self.name, self.function, self.system = name, load_plugin(name), system
        self._takes_tools = inspect.isfunction(self.function) and "tools" in inspect.signature(self.function).parameters

    @property
    def identity(self) -> str:
        return digest(self.name, source_hash(self.function) + imports_hash(self.function) or None)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, row in enumerate(rows):
            offered = {"tools": deepcopy(row.tools)} if self._takes_tools and row.tools else {}
            try:
                said = self.function(openai_messages(row, self.system), **offered)
            except Exception as error:
                raise TiltyardError(f"The function {self.name} failed: {type(error).__name__}: {error}") from error
            yield Answer(index, said if isinstance(said, str) else self._spoken(said))

    def _spoken(self, message: Any) -> str:
        with suppress(AttributeError, LookupError, TypeError):
            message = message.model_dump() if hasattr(message, "model_dump") else message
            if message.keys() & {"content", "tool_calls"}:
                return message_parts(message)[0]
        raise TiltyardError(
            f"The function {self.name} must return the text of its answer, or a message with content or tool_calls."
        )


class Logged(Contestant):
    """Answers that were given before, in a column of the rows."""

    kind = "column"

    def __init__(self, name: str) -> None:
        self.name, self.column = name, name.partition(":")[2]

    def check(self, rows: Sequence[Row]) -> None:
        if not any(column_key(name) == column_key(self.column) for row in rows for name in row.fields):
            raise TiltyardError(f"There is no column {self.column!r}. {suggest(self.column, map(str, rows[0].fields))}")
        if all(self._logged(row) == row.answer for row in rows):
            warn(f"{self.name} equals the reference on every row, so this duel measures only agreement with it.")

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, text in enumerate(map(self._logged, rows)):
            yield Answer(index, text, failure="" if text.strip() else NOT_LOGGED)

    def _logged(self, row: Row) -> str:
        cells = Cells(Record(row.where, row.fields), ReadReport(quiet=True))
        cell = cells.values.get(column_key(self.column))
        with suppress(BadRow):
            if said := cells.held(cell, "assistant"):
                return message_text(said[-1])
        return as_text(cell)


def timed(contestant: Contestant, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
    """Its answers, each with its `seconds`. Loading, and what the caller does between answers, do not count."""
    contestant.load()
    began = perf_counter()
    for said in contestant.answer(rows, seeds):
        yield said if said.seconds is not None else replace(said, seconds=perf_counter() - began)
        began = perf_counter()


def openai_messages(row: Row, system: str | None) -> list[Message]:
    """A copy of the prompt as an API takes it."""
    sent: list[Message] = []
    for message in with_system(row.prompt, system):
        sent.append({key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message})
        if "images" in message:
            sent[-1]["content"] = [*map(_openai_part, parts_of(message))]
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            sent[-1].setdefault("tool_calls", []).append(call | {"function": function})
    return sent


def _openai_part(part: str) -> dict[str, Any]:
    if isinstance(part, ImageRef):
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    return {"type": "text", "text": part}
