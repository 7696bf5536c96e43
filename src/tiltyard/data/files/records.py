"""What every file reader yields, and the limits that they share."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import decode, not_utf8

MAX_ROW_CHARS = 2**24
TOO_LONG = f"the row is longer than {MAX_ROW_CHARS:,} characters. Split it."
HOLDS_NUL = "holds NUL bytes, so it is binary or is UTF-16 without a byte-order mark. Save it as UTF-8 text."
MAX_DEPTH = 64
TOO_DEEP = f"the row nests more than {MAX_DEPTH} levels deep. Flatten it."
# Larger files are streamed, and must be UTF-8.
WHOLE_FILE_BYTES = 2**26
_BLOCK = 2**20


@dataclass
class Record:
    """One row as stored. `fault` says why it could not be parsed, and what to do."""

    where: str
    fields: dict[str, Any]
    fault: str | None = None
    arrow: bool = field(default=False, repr=False)
    """Whether it was stored by Arrow, which gives each object every other row's keys, as nulls."""


@lru_cache(maxsize=4096, typed=True)
def column_key(name: Any) -> str:
    """A column's name without the letter case and spacing that people vary."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff")).casefold()


def too_deep(value: Any) -> str | None:
    """The fault, if `value` has it."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        # By identity, since an object from Python may hold itself.
        level = list({id(one): one for one in chain.from_iterable(children) if isinstance(one, dict | list)}.values())
        if not level:
            return None
    return TOO_DEEP


def is_conversation(value: Any) -> bool:
    """Whether this is a message, or a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    keys = {column_key(key) for key in first} if isinstance(first, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    """A text file, gzipped or not, with every kind of line ending read as a newline."""
    with open_bytes(path) as file:
        data = file.read(WHOLE_FILE_BYTES)
    if len(data) == WHOLE_FILE_BYTES:
        return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")
    # A StringIO would take four bytes for each character.
    return io.TextIOWrapper(io.BytesIO(decode(data, path).encode()), encoding="utf-8")


@contextmanager
def clear_errors(path: Path) -> Iterator[None]:
    """Explain the two failures that show only in the middle of a file: a bad byte, and memory that runs out."""
    try:
        yield
    except UnicodeDecodeError as error:
        with open_bytes(path) as file:
            raise not_utf8(iter(partial(file.read, _BLOCK), b""), path) from error
    except MemoryError as error:
        raise out_of_memory(path) from error


def out_of_memory(name: object) -> TiltyardError:
    return TiltyardError(
        f"{name} does not fit in memory once it is unpacked. If a row is longer than {MAX_ROW_CHARS:,} characters, "
        "split it. Otherwise split the file, or save it as JSON Lines."
    )


def numbered_lines(file: IO[str], first: int = 1) -> Iterator[tuple[int, str | None]]:
    """Yield each line with its number. A line over the row limit is given as None, and is never held whole."""
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), first):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield number, line
        else:
            yield number, None
            skip_line(file)


def limited_lines(file: IO[str], name: object) -> Iterator[str]:
    """Yield each line, for a format in which a line over the row limit cannot be skipped."""
    for number, line in numbered_lines(file):
        if line is None:
            raise TiltyardError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def skip_line(file: IO[str]) -> None:
    """Move past the next line break."""
    while (block := file.readline(_BLOCK)) and not block.endswith("\n"):
        pass
