"""Bytes to text, for every file that a person may have saved."""

import io
import math
from pathlib import Path

from charset_normalizer import from_bytes

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError

# In order of preference. The first two count only with a byte-order mark.
_ENCODINGS = ["utf_32", "utf_16", "ascii", "utf_8", "cp1252"]
MAX_BYTES = 2**20


def decode(data: bytes, name: object) -> str:
    # The library's own ranking weighs how natural each reading looks, which a short file cannot show.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    reading = min(readings, key=lambda one: _ENCODINGS.index(one.encoding), default=None)
    if reading is None:
        raise TiltyardError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # Almost any bytes are valid Windows-1252, so another code page or one damaged byte would pass unseen.
    if reading.encoding == "cp1252":
        warn(f"{name} is not valid UTF-8, so it is read as windows-1252. Check its accented letters.")
    return str(reading)


def read_small(path: Path, remedy: str) -> str:
    """A file that a person wrote, such as a config or a prompt, with every line ending read as a newline."""
    if not path.is_file():
        raise TiltyardError(f"{path} is not a file. {remedy}")
    if path.stat().st_size > MAX_BYTES:
        raise TiltyardError(f"{path} is over the limit of {MAX_BYTES:,} bytes for settings. Keep data in its own file.")
    return io.StringIO(decode(path.read_bytes(), path), newline=None).read()


def clipped(text: str, size: int) -> str:
    """About `size` characters: both ends of the text."""
    if len(text) <= size:
        return text
    return f"{text[: size // 2]}\n[... {len(text) - size:,} characters left out ...]\n{text[len(text) - size // 2 :]}"
