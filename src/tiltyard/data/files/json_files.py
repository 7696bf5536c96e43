"""JSON and JSON Lines, parsed row by row so that no row's types depend on another's."""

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
    numbered_lines,
    skip_line,
    too_deep,
)
from tiltyard.data.read_report import ReadReport, listed

_NOT_A_GAP = re.compile(r"[^\s,\ufeff]")
_NESTED = re.compile(r'":\s*[\[{](?P<message>\s*\{\s*"(role|from|content|value)"\s*:)?')
_BLOCK_CHARS = 2 * MAX_ROW_CHARS
# Of those that are not strings, such as -Infinity, or an escape inside one.
_LONGEST_TOKEN = 16


class TypedFloat(float):
    """A number that remembers its spelling, so that an answer of 2.50 is not trained as 2.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return str(self.spelling)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The standard parser would keep the last of two equal keys, and say nothing."""
    found = dict(pairs)
    if len(found) < len(pairs) and (twice := [key for key, value in pairs if found[key] != value]):
        raise ValueError(f"the key {twice[0][:40]!a} is given twice")
    return found


_DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_object, strict=False)


def read_json(file: IO[str], name: str, known: Collection[str], dropped: ReadReport | None = None) -> Iterator[Record]:
    """Read an array of rows, a row a line, or an object that holds rows or columns, whatever the file is called."""
    dropped = dropped or ReadReport()
    first = 1
    while (line := file.readline(_BLOCK_CHARS)) and not line.strip():
        first += line.endswith("\n")
    unfinished = len(line) == _BLOCK_CHARS and not line.endswith("\n")
    spread = line.strip() == "{" or (name.lower().endswith(".json") and _open_ended(line))
    if unfinished or spread or line.lstrip().startswith("["):
        yield from _Document(file, line, name, first).records(known, dropped)
        return
    lines = ((number, text) for number, text in numbered_lines(file, first + 1) if text is None or text.strip())
    second = list(islice(lines, 1))
    for number, text in chain([(first, line)] if line else [], second, lines):
        where = f"{name}, line {number}"
        if text is None:
            yield Record(where, {}, TOO_LONG)
            continue
        try:
            value = _DECODER.decode(text.strip().lstrip("\ufeff").removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield Record(where, {}, _fault(error))
        else:
            yield from _records(value, where, len(text), known, dropped, alone=not second)


def is_json_row(line: str, known: Collection[str]) -> bool:
    try:
        return line.lstrip().startswith("{") and any(column_key(key) in known for key in json.loads(line))
    except (ValueError, RecursionError):
        return False


def _open_ended(line: str) -> bool:
    return not line.rstrip().endswith(("}", "},"))


class _Document:
    """JSON values that may span lines or share one, as an array's do. The file is read a block at a time."""

    def __init__(self, file: IO[str], text: str, name: str, line: int) -> None:
        self.file = file
        self.name = name
        self.text = text
        """The part of the file that is in memory."""
        self.at = 0
        """Where in `text` the next value is looked for."""
        self.line = line
        """The line of the file that `at` is on."""
        if len(text) < _BLOCK_CHARS:
            self._read_more()

    def records(self, known: Collection[str], dropped: ReadReport) -> Iterator[Record]:
        in_array = False
        first = True
        while self._skip_gap():
            if self.text[self.at] == ("]" if in_array else "["):
                self.at += 1
                in_array = not in_array
            else:
                where = f"{self.name}, line {self.line}"
                parsed = self._parse(may_be_table=first and self._opens_table())
                if parsed:
                    value, size = parsed
                    alone = first and not self._skip_gap()
                    yield from _records(value, where, size, known, dropped, alone)
                elif in_array or self.text.find("\n", self.at) >= 0:
                    # Nothing marks where the next row begins, so this one cannot be skipped.
                    raise TiltyardError(f"{where}: {TOO_LONG}")
                else:
                    yield Record(where, {}, TOO_LONG)
                    skip_line(self.file)
                    self.at = len(self.text)
                    self.line += 1
            first = False
        if in_array:
            raise TiltyardError(
                f"{self.name}, line {self.line}: the array is never closed. The file may have been cut short."
            )

    def _parse(self, may_be_table: bool) -> tuple[Any, int] | None:
        """Return the next value and its length, or None for a row that runs on far past the limit."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", self.at)
                in_string = str(error).startswith("Unterminated string")
                if in_string or position > len(self.text) - _LONGEST_TOKEN:  # The block ends inside the value.
                    start = position if may_be_table else self.at
                    if len(self.text) - start >= _BLOCK_CHARS:
                        return None
                    if self._read_more():
                        continue
                line = self.line + self.text.count("\n", self.at, position)
                raise TiltyardError(f"{self.name}, line {line}: {_fault(error)}") from error
            size = end - self.at
            self._move_to(end)
            return value, size

    def _opens_table(self) -> bool:
        """Whether the next value may hold a whole table, to which the limit of one row does not apply."""
        nested = _NESTED.search(self.text, self.at, self.at + 2**16)
        return bool(nested and not nested["message"])

    def _skip_gap(self) -> bool:
        """Move past white space and commas. Return whether anything follows them."""
        while not (found := _NOT_A_GAP.search(self.text, self.at)):
            self._move_to(len(self.text))
            if not self._read_more():
                return False
        self._move_to(found.start())
        return True

    def _move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def _read_more(self) -> bool:
        """Return whether there was more. What is held at least doubles, so a large value is parsed only a few times."""
        more = self.file.read(max(_BLOCK_CHARS, len(self.text) - self.at))
        if more:
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)


def _records(
    value: Any, where: str, size: int, known: Collection[str], dropped: ReadReport, alone: bool = False
) -> Iterator[Record]:
    """An object that is `alone` in its file may be a whole table, stored by column."""
    if not isinstance(value, dict):
        yield Record(where, {}, 'a row must be a JSON object, such as {"prompt": "...", "answer": "..."}.')
    elif fault := too_deep(value):
        yield Record(where, {}, fault)
    elif rows := _wrapped(value, where, known, dropped) or (alone and rows_of_columns(value, known, where)):
        for number, row in enumerate(rows, 1):
            yield from _records(row, f"{where}, row {number}", len(str(row)), known, dropped)
    else:
        yield Record(where, {}, TOO_LONG) if size > MAX_ROW_CHARS else Record(where, value)


def _wrapped(value: dict[str, Any], where: str, known: Collection[str], dropped: ReadReport) -> list[Any] | None:
    arrays = [key for key, inner in value.items() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
    if len(arrays) != 1 or any(column_key(key) in known for key in value):
        return None
    rows: list[Any] = value[arrays[0]]
    if not any(column_key(key) in known for key in rows[0]):
        return None
    if others := [key for key in value if key != arrays[0]]:
        dropped.note(f"the rows are those under {arrays[0]}, which leaves out {listed(others)}.", where)
    return rows


def _fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    reason = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"this is not valid JSON ({reason}). Fix or remove the row."
