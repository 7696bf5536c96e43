"""A record's cells: which column plays each part, what it holds, and which columns were never used."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from tiltyard.core.errors import suggest
from tiltyard.data.files.records import Record, column_key, is_conversation
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import ROLES, TEXT_PARTS, BadRow, as_text, conversation, is_blank, unpack
from tiltyard.data.rows.row import Message
from tiltyard.data.rows.transcripts import untemplated

_PACKED = re.compile(r"""\s*(\[\s*){0,2}\{\s*["'](role|from|content|value|messages)["']\s*:""")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


class Cells:
    def __init__(self, record: Record, dropped: ReadReport, hidden: Collection[str] = ()) -> None:
        self.record, self.dropped = record, dropped
        self.values: dict[str, Any] = {}
        self.names: dict[str, Any] = {}
        """Each column's name as the user wrote it."""
        self.taken: set[Any] = set()
        for name, value in record.fields.items():
            key, value = column_key(name), None if isinstance(value, float) and math.isnan(value) else value
            if key in hidden:
                self.taken.add(name)
            elif is_filled(value) or key not in self.values:
                self.values[key], self.names[key] = value, name

    def find(self, names: tuple[str, ...], flag: str | None = None) -> str | None:
        if flag and column_key(flag) not in self.values:
            raise BadRow(f"there is no column {flag!r}. {suggest(flag, map(str, self.record.fields))}")
        # A table of mixed layouts has every column in every row, so a filled one goes first.
        present = [column_key(flag)] if flag else [name for name in names if name in self.values]
        return next(filter(self.filled, present), next(iter(present), None))

    def filled(self, name: str | None) -> bool:
        return is_filled(self.values.get(name or ""))

    def take(self, name: str) -> Any:
        self.taken.add(self.names.get(name))
        return self.values.get(name)

    def unused(self) -> list[Any]:
        return [name for name, value in self.record.fields.items() if name not in self.taken and not is_blank(value)]

    def conversation(self, value: Any) -> list[Message]:
        if isinstance(value, str) and (messages := untemplated(as_text(value))):
            return messages
        return conversation(value, self.dropped, self.record.where, images=True)

    def messages(self, name: str, role: str, fits: Callable[[list[Message]], bool]) -> list[Message]:
        """Messages, or the text of one by `role`. Text whose messages do not fit there only quotes a conversation."""
        value = self.take(name)
        said = self.held(value, role)
        if said and isinstance(value, str) and not fits(said):
            self.dropped.note(f"the messages in {name} do not fit there, so they stay text.", self.record.where)
            said = None
        return said or [{"role": role, "content": as_text(value)}]

    def held(self, value: Any, role: str) -> list[Message] | None:
        """The messages in a cell, however they are stored, or None if it holds other text."""
        if isinstance(value, str):
            if messages := untemplated(as_text(value)):
                self.dropped.note("text that is already in a chat template is read as messages.", self.record.where)
                return messages
            if not (_PACKED.match(value) and _SPEAKER.search(value) and value.rstrip().endswith(("]", "}"))):
                return None
            value = unpack(value, "a cell of messages")
        if isinstance(value, dict) and role == "user" and "messages" in value:
            value = value["messages"]
        if isinstance(value, list) and value and isinstance(value[0], list) and is_conversation(value[0]):
            if len(value) > 1:
                raise BadRow("a cell holds several lists of messages. Join them, or give each a row of its own.")
            value = value[0]
        elif isinstance(value, list) and value and all(map(_is_text_part, value)):
            value = [{"role": role, "content": value}]
        if not is_conversation(value):
            return None
        return self.conversation(value if isinstance(value, list) else [value])


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value)


def without_nulls(value: Any) -> Any:
    """Less the null keys of every object in it. A message keeps its content, which may be null."""
    if isinstance(value, list):
        return [without_nulls(part) for part in value]
    if not isinstance(value, dict):
        return value
    kept = ("content", "value") if is_conversation(value) else ()
    return {key: without_nulls(part) for key, part in value.items() if part is not None or key in kept}


def has_null_parameter(tools: Any) -> bool:
    """No schema allows one, so these tools went through Arrow, whatever file they are in."""
    if isinstance(tools, dict):
        schemas = tools.get("properties")
        return (isinstance(schemas, dict) and None in schemas.values()) or has_null_parameter(list(tools.values()))
    return isinstance(tools, list) and any(map(has_null_parameter, tools))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and len(part) == 2 and "text" in part
