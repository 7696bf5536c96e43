"""A record's cells, looked up by column however the file spells it, and read as text or as messages.

`Cells` also remembers which columns were read, so that the user can be told of those that the model never sees.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from tiltyard.core.errors import suggest
from tiltyard.data.files.records import Record, column_key, is_conversation
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import ROLES, TEXT_PARTS, BadRow, as_text, conversation, is_blank, is_nan, unpack
from tiltyard.data.rows.row import Message
from tiltyard.data.rows.transcripts import parse_templated

# Together these recognise messages that a table stores as JSON text, or in Python's spelling.
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*){0,2}\{\s*["'](role|from|content|value|messages)["']\s*:""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


class Cells:
    """The cells of one record. Its methods name a column by its `column_key`.

    Columns in `hidden` cannot be looked up, and do not count as unused.
    """

    def __init__(self, record: Record, dropped: ReadReport, hidden: Collection[str] = ()) -> None:
        self.record = record
        self.dropped = dropped
        self.values: dict[str, Any] = {}
        """Each column's value. NaN, which pandas writes for a missing value, is given as None."""
        self._written_names: dict[str, Any] = {}
        """Each column's name as the user wrote it."""
        self._used_names: set[Any] = set()
        """The written names of the columns that have been read."""
        for name, value in record.fields.items():
            key = column_key(name)
            if is_nan(value):
                value = None
            if key in hidden:
                self._used_names.add(name)
            elif is_filled(value) or key not in self.values:
                self.values[key] = value
                self._written_names[key] = name

    def find(self, usual_names: tuple[str, ...], requested: str | None = None) -> str | None:
        """Return the column that the user `requested`, or else the first of `usual_names` that the record has."""
        if requested:
            key = column_key(requested)
            if key not in self.values:
                suggestion = suggest(requested, map(str, self.record.fields))
                raise BadRow(f"there is no column {requested!r}. {suggestion}")
            return key
        present = [name for name in usual_names if name in self.values]
        # A table of mixed layouts has every column in every row, so a filled one goes first.
        for name in present:
            if self.filled(name):
                return name
        return present[0] if present else None

    def filled(self, column: str | None) -> bool:
        """Return whether the record has this column, with a value that is neither null nor empty text."""
        return is_filled(self.values.get(column or ""))

    def take(self, column: str) -> Any:
        """Return a column's value, or None if it is absent, and mark the column as used."""
        self._used_names.add(self._written_names.get(column))
        return self.values.get(column)

    def unused(self) -> list[Any]:
        """Return the written names of the columns that hold something and were never taken."""
        fields = self.record.fields
        return [name for name, value in fields.items() if name not in self._used_names and not is_blank(value)]

    def conversation(self, value: Any) -> list[Message]:
        """Return the messages in a value that must be a conversation. Raises BadRow if it is not one."""
        if isinstance(value, str) and (messages := parse_templated(as_text(value))):
            return messages
        return conversation(value, self.dropped, self.record.where, images=True)

    def take_messages(self, column: str, role: str, fits: Callable[[list[Message]], bool]) -> list[Message]:
        """Take a column as the messages that it holds or, if it holds other text, as one message from `role`.

        `fits` says whether messages can play this column's part. Text whose messages cannot is only quoting a
        conversation, and stays text.
        """
        value = self.take(column)
        messages = self.messages_in(value, role)
        if messages and isinstance(value, str) and not fits(messages):
            self.dropped.note(f"the messages in {column} do not fit there, so they stay text.", self.record.where)
            messages = None
        return messages or [{"role": role, "content": as_text(value)}]

    def messages_in(self, value: Any, role: str) -> list[Message] | None:
        """Return the messages that a value holds, however they are stored, or None if it holds something else.

        A bare list of text parts is taken as the content of one message from `role`.
        """
        if isinstance(value, str):
            if messages := parse_templated(as_text(value)):
                self.dropped.note("text that is already in a chat template is read as messages.", self.record.where)
                return messages
            if not _is_serialised_messages(value):
                return None
            value = unpack(value, "a cell of messages")
        if isinstance(value, dict) and role == "user" and "messages" in value:
            value = value["messages"]
        if isinstance(value, list) and value:
            if isinstance(value[0], list) and is_conversation(value[0]):
                if len(value) > 1:
                    raise BadRow("a cell holds several lists of messages. Join them, or give each a row of its own.")
                value = value[0]
            elif all(map(_is_text_part, value)):
                value = [{"role": role, "content": value}]
        if not is_conversation(value):
            return None
        return self.conversation(value if isinstance(value, list) else [value])


def is_filled(value: Any) -> bool:
    """Return whether a value is neither None nor empty text. Zero, false and an empty list are filled."""
    return value is not None and not (isinstance(value, str) and not value)


def without_nulls(value: Any) -> Any:
    """Return a value without the null keys of any object in it. A message keeps its content, which may be null."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept_keys = ("content", "value") if is_conversation(value) else ()
    return {key: without_nulls(item) for key, item in value.items() if item is not None or key in kept_keys}


def has_null_parameter(tools: Any) -> bool:
    """Return whether a tool has a parameter whose schema is null.

    No valid schema does, so such tools have been through Arrow, whatever file they are in now.
    """
    if isinstance(tools, list):
        return any(map(has_null_parameter, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(has_null_parameter, tools.values()))


def _is_serialised_messages(text: str) -> bool:
    return bool(_STARTS_LIKE_MESSAGES.match(text) and _NAMES_A_ROLE.search(text) and text.rstrip().endswith(("]", "}")))


def _is_text_part(part: Any) -> bool:
    """Return whether this is a part of a message's content, such as {"type": "text", "text": "Hello"}."""
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and part.keys() == {"type", "text"}
