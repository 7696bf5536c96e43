"""The `Record` that every file reader yields, and the limits and ways of opening a file that the readers share.

Readers take `known_columns`, the column names that Tiltyard expects, as `column_key` spells them. These tell a table's
header from a title above it, and a JSON row from an object that holds many rows.
"""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import decode, not_utf8

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
WHOLE_FILE_BYTES = 2**26
"""A smaller text file is read whole, and its encoding is detected. A larger one is streamed, and must be UTF-8."""
_BLOCK_SIZE = 2**20

TOO_LONG = f"the row is longer than {MAX_ROW_CHARS:,} characters. Split it."
TOO_DEEP = f"the row nests more than {MAX_DEPTH} levels deep. Flatten it."


@dataclass
class Record:
    """One row as the file stores it, before its layout is known."""

    where: str
    """Its location, for error messages, such as "data.csv, line 7"."""
    fields: dict[str, Any]
    """The value of each column, under the name that the file gives it."""
    fault: str | None = None
    """Why the row could not be parsed, and the remedy. A reader yields this so that the caller may skip the row."""
    arrow: bool = field(default=False, repr=False)
    """Whether it was stored by Arrow, which gives each object every other row's keys, as nulls."""


@lru_cache(maxsize=4096, typed=True)
def column_key(name: Any) -> str:
    """Return a column's name without the letter case and spacing that people vary: "Label Text" gives "label_text"."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff")).casefold()


def too_deep(value: Any) -> str | None:
    """Return the fault `TOO_DEEP` if a list or dict nests more than `MAX_DEPTH` levels, and otherwise None."""
    level = [value]
    for _ in range(MAX_DEPTH):
        # Each container is kept once, by identity, since an object from Python may hold itself.
        next_level = {}
        for container in level:
            for child in container.values() if isinstance(container, dict) else container:
                if isinstance(child, dict | list):
                    next_level[id(child)] = child
        if not next_level:
            return None
        level = list(next_level.values())
    return TOO_DEEP


def is_conversation(value: Any) -> bool:
    """Return whether a value is a message, in ShareGPT's or OpenAI's spelling, or a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    keys = {column_key(key) for key in first}
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def from_spacy(value: Any) -> Any:
    """Return spaCy's training example, (text, {"entities": [...]}), as a dict of columns. Any other value is kept."""
    match value:
        case [str(text), {"entities": [*entities]}]:
            return {"text": text, "entities": [list(one) if isinstance(one, tuple) else one for one in entities]}
    return value


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open a file to read its bytes, decompressing it if its name ends in .gz."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    """Open a text file, gzipped or not, with every kind of line ending read as a newline."""
    with open_bytes(path) as file:
        data = file.read(WHOLE_FILE_BYTES)
    if len(data) == WHOLE_FILE_BYTES:
        return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")
    # The text is held as UTF-8, because a StringIO would take four bytes for each character.
    return io.TextIOWrapper(io.BytesIO(decode(data, path).encode()), encoding="utf-8")


@contextmanager
def clear_errors(path: Path) -> Iterator[None]:
    """Give a clear error for the two failures that show only in the middle of a file: a bad byte, and no memory."""
    try:
        yield
    except UnicodeDecodeError as error:
        with open_bytes(path) as file:
            blocks = iter(partial(file.read, _BLOCK_SIZE), b"")
            raise not_utf8(blocks, path) from error
    except MemoryError as error:
        raise out_of_memory(path) from error


def out_of_memory(name: object) -> TiltyardError:
    """Return the error for data that does not fit in memory."""
    return TiltyardError(
        f"{name} does not fit in memory once it is unpacked. If a row is longer than {MAX_ROW_CHARS:,} characters, "
        "split it. Otherwise split the file, or save it as JSON Lines."
    )


def numbered_lines(file: IO[str], first_number: int = 1) -> Iterator[tuple[int, str | None]]:
    """Yield each line's number and text. A line over the row limit is given as None, and is never held whole."""
    lines = iter(partial(file.readline, MAX_ROW_CHARS + 1), "")
    for number, line in enumerate(lines, start=first_number):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield number, line
        else:
            yield number, None
            skip_line(file)


def limited_lines(file: IO[str], name: object) -> Iterator[str]:
    """Yield each line, and raise an error at one over the row limit. This is for formats that cannot skip a line."""
    for number, line in numbered_lines(file):
        if line is None:
            raise TiltyardError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def skip_line(file: IO[str]) -> None:
    """Move past the next line break, holding only a block at a time."""
    while block := file.readline(_BLOCK_SIZE):
        if block.endswith("\n"):
            return
