"""What every file reader yields, and the limits that they share."""

import gzip
import io
import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tiltyard.core.text import decode

MAX_ROW_CHARS = 2**24
TOO_LONG = f"the row is longer than {MAX_ROW_CHARS:,} characters. Split it."
HOLDS_NUL = "holds NUL bytes, so it is binary or is UTF-16 without a byte-order mark. Save it as UTF-8 text."
MAX_DEPTH = 64
TOO_DEEP = f"the row nests more than {MAX_DEPTH} levels deep. Flatten it."
# Larger files are streamed, and must be UTF-8.
WHOLE_FILE_BYTES = 2**26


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
    return io.StringIO(decode(data, path), newline=None)
