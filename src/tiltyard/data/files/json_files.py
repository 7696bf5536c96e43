"""Read JSON and JSON Lines, parsing row by row so that no row's types depend on another's.

The file's name does not decide its shape. It may hold a row on each line, an array of rows, or one object that holds
the rows or the columns. A row on each line is the easy case, since a broken line can be skipped. `_JsonStream` reads
the others.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO, Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.frames import rows_of_columns
from tiltyard.data.files.records import (
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LONG,
    Record,
    column_key,
    from_spacy,
    is_conversation,
    numbered_lines,
    skip_line,
    too_deep,
)
from tiltyard.data.read_report import ReadReport, listed

_BLOCK_CHARS = 2 * MAX_ROW_CHARS
_NOT_A_SEPARATOR = re.compile(r"[^\s,\ufeff]")
# A key whose value is a list or an object. The group matches if a message comes next.
_NESTED_VALUE = re.compile(r'":\s*[\[{](?P<message>\s*\{\s*"(role|from|content|value)"\s*:)?')
_OPENS_TEXT = re.compile(r'\[\s*"')
_LOOKAHEAD_CHARS = 2**16
# A bound on any token that is not a string, such as -Infinity, and on an escape inside a string.
_MAX_TOKEN_CHARS = 16


class TypedFloat(float):
    """A number that remembers its spelling, so that an answer of 2.50 is not trained as 2.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return str(self.spelling)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict, refusing a key with two values. The standard parser would keep the last."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {key[:40]!a} is given twice")
    return result


_DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_build_object, strict=False)


def read_json(
    file: IO[str], name: str, known_columns: Collection[str], dropped: ReadReport | None = None
) -> Iterator[Record]:
    """Yield the records of an open JSON or JSON Lines file. Its first line that is not blank shows which it is."""
    dropped = dropped or ReadReport()
    first_number = 1
    first_line = file.readline(_BLOCK_CHARS)
    while first_line and not first_line.strip():
        if first_line.endswith("\n"):
            first_number += 1
        first_line = file.readline(_BLOCK_CHARS)

    if not _is_one_row_per_line(first_line, name):
        yield from _JsonStream(file, first_line, name, first_number).records(known_columns, dropped)
        return
    if not first_line:
        return

    later_lines = numbered_lines(file, first_number + 1)
    filled_lines = ((number, line) for number, line in later_lines if line is None or line.strip())
    second_line = list(islice(filled_lines, 1))
    for number, line in chain([(first_number, first_line)], second_line, filled_lines):
        where = f"{name}, line {number}"
        if line is None:
            yield Record(where, {}, fault=TOO_LONG)
            continue
        try:
            value = _DECODER.decode(line.strip().lstrip("\ufeff").removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield Record(where, {}, fault=_describe_error(error))
        else:
            yield from _records_in(value, where, len(line), known_columns, dropped, is_whole_file=not second_line)


def is_json_row(line: str, known_columns: Collection[str]) -> bool:
    """Return whether a line is a JSON object with a known column."""
    try:
        return line.lstrip().startswith("{") and any(column_key(key) in known_columns for key in json.loads(line))
    except (ValueError, RecursionError):
        return False


def _is_one_row_per_line(first_line: str, name: str) -> bool:
    """Return whether a file that starts with this line is JSON Lines."""
    fills_block = len(first_line) == _BLOCK_CHARS and not first_line.endswith("\n")
    stripped = first_line.strip()
    if fills_block or stripped == "{" or stripped.startswith("["):
        return False
    # In a .json file, an object that does not close on its line runs on. In any other, it is a broken row.
    return not name.lower().endswith(".json") or stripped.endswith(("}", "},"))


class _JsonStream:
    """Reads JSON values that may span lines or share one, as an array's do. It holds a block of the file at a time."""

    def __init__(self, file: IO[str], first_line: str, name: str, line_number: int) -> None:
        self.file = file
        self.name = name
        self.buffer = first_line
        """The part of the file that is in memory."""
        self.position = 0
        """Where in `buffer` the next value is looked for."""
        self.line_number = line_number
        """The line of the file that `position` is on."""
        if len(first_line) < _BLOCK_CHARS:
            self._read_more()

    def records(self, known_columns: Collection[str], dropped: ReadReport) -> Iterator[Record]:
        """Yield the records in each value, whether it stands at the top level or in an array there."""
        in_array = False
        is_first = True
        while self._skip_separators():
            next_bracket = "]" if in_array else "["
            # An array that starts with a text is one of spaCy's examples, and holds no rows.
            if self.buffer[self.position] == next_bracket and not _OPENS_TEXT.match(self.buffer, self.position):
                self.position += 1
                in_array = not in_array
            else:
                where = f"{self.name}, line {self.line_number}"
                parsed = self._parse_value(may_be_table=is_first and self._opens_table())
                if parsed:
                    value, size = parsed
                    is_whole_file = is_first and not self._skip_separators()
                    yield from _records_in(value, where, size, known_columns, dropped, is_whole_file)
                elif in_array or self.buffer.find("\n", self.position) >= 0:
                    # Nothing marks where the next row begins, so this one cannot be skipped.
                    raise TiltyardError(f"{where}: {TOO_LONG}")
                else:
                    yield Record(where, {}, fault=TOO_LONG)
                    skip_line(self.file)
                    self.position = len(self.buffer)
                    self.line_number += 1
            is_first = False
        if in_array:
            raise TiltyardError(
                f"{self.name}, line {self.line_number}: the array is never closed. The file may have been cut short."
            )

    def _parse_value(self, may_be_table: bool) -> tuple[Any, int] | None:
        """Return the next value and its length in characters, or None for a row that runs on far past the limit."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except (ValueError, RecursionError) as error:
                error_position = getattr(error, "pos", self.position)
                in_string = str(error).startswith("Unterminated string")
                buffer_ends_in_value = in_string or error_position > len(self.buffer) - _MAX_TOKEN_CHARS
                if buffer_ends_in_value:
                    # A whole table may be of any length, so there the limit applies to the unfinished string alone.
                    limit_start = error_position if may_be_table else self.position
                    if len(self.buffer) - limit_start >= _BLOCK_CHARS:
                        return None
                    if self._read_more():
                        continue
                error_line = self.line_number + self.buffer.count("\n", self.position, error_position)
                raise TiltyardError(f"{self.name}, line {error_line}: {_describe_error(error)}") from error
            size = end - self.position
            self._move_to(end)
            return value, size

    def _opens_table(self) -> bool:
        """Return whether the next value may hold a whole table: it nests something other than messages."""
        nested = _NESTED_VALUE.search(self.buffer, self.position, self.position + _LOOKAHEAD_CHARS)
        return bool(nested and not nested["message"])

    def _skip_separators(self) -> bool:
        """Move past white space and commas. Return whether anything follows them."""
        while True:
            if match := _NOT_A_SEPARATOR.search(self.buffer, self.position):
                self._move_to(match.start())
                return True
            self._move_to(len(self.buffer))
            if not self._read_more():
                return False

    def _move_to(self, position: int) -> None:
        self.line_number += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Extend the buffer, and return whether the file had more.

        The unparsed part at least doubles, so a large value is parsed only a few times.
        """
        block = self.file.read(max(_BLOCK_CHARS, len(self.buffer) - self.position))
        if block:
            self.buffer = self.buffer[self.position :] + block
            self.position = 0
        return bool(block)


def _records_in(
    value: Any, where: str, size: int, known_columns: Collection[str], dropped: ReadReport, is_whole_file: bool = False
) -> Iterator[Record]:
    """Yield a parsed value of `size` characters as one record, or as many if it holds a table."""
    value = from_spacy(value)
    if not isinstance(value, dict):
        yield Record(where, {}, fault='a row must be a JSON object, such as {"prompt": "...", "answer": "..."}.')
        return
    if fault := too_deep(value):
        yield Record(where, {}, fault=fault)
        return

    rows = _wrapped_rows(value, where, known_columns, dropped, is_whole_file)
    if not rows and is_whole_file:
        rows = rows_of_columns(value, known_columns, where)
    if rows:
        for number, row in enumerate(rows, start=1):
            yield from _records_in(row, f"{where}, row {number}", len(str(row)), known_columns, dropped)
    elif size > MAX_ROW_CHARS:
        yield Record(where, {}, fault=TOO_LONG)
    else:
        yield Record(where, value)


def _wrapped_rows(
    value: dict[str, Any], where: str, known_columns: Collection[str], dropped: ReadReport, is_whole_file: bool
) -> list[Any] | None:
    """Return the rows in a wrapper such as {"version": 1, "data": [...]}, or None if the object is not one."""
    first_items = {key: from_spacy(item[0]) for key, item in value.items() if isinstance(item, list) and item}
    array_keys = [key for key, first in first_items.items() if isinstance(first, dict)]
    if len(array_keys) != 1 or any(column_key(key) in known_columns for key in value):
        return None
    (rows_key,) = array_keys
    rows: list[Any] = value[rows_key]
    # Under other names, only a list that is all of the file and has texts in it is taken for the rows.
    has_texts = any(isinstance(cell, str) and " " in cell for cell in first_items[rows_key].values())
    is_table = is_whole_file and len(rows) > 1 and has_texts and not is_conversation(rows)
    if not (is_table or any(column_key(key) in known_columns for key in first_items[rows_key])):
        return None
    if other_keys := [key for key in value if key != rows_key]:
        dropped.note(f"the rows are those under {rows_key}, which leaves out {listed(other_keys)}.", where)
    return rows


def _describe_error(error: Exception) -> str:
    """Return a parser's error as a row's fault, with the remedy."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"this is not valid JSON ({reason}). Fix or remove the row."
