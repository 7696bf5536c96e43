"""What happens when the disk refuses a write: one error that names the cause, and no half-written line.

Each library reports a full disk in its own way, and code further up may take that for a fault of its input. So the
cause is looked for in the whole chain of exceptions, in this one place.
"""

import errno
import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

from tiltyard.core.errors import TiltyardError

# How the name of a file or folder begins while it is being written.
PARTIAL = ".tiltyard-partial-"
# What an error calls the place of a temporary file.
TEMPORARY = "the folder for temporary files (TMPDIR)"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM)
# safetensors, tokenizers and the Hub's downloader are written in Rust, and give the error's number only as text.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
# Python's tempfile says this when it cannot write four bytes in any of the folders that it knows.
_NO_TEMPORARY_FOLDER = "No usable temporary directory"
_append_lock = threading.Lock()


class CannotWrite(TiltyardError, OSError):
    """The disk is full or read-only, or the user may not write there.

    It is an OSError too, so code that can do without a write needs to catch only that.
    """

    reason = ""
    """The system's words for what is wrong, and where."""


@contextmanager
def writing(place: Path | str | None = None) -> Iterator[None]:
    """Within this, a refused write raises `CannotWrite`. `place` is named if the error itself names no file."""
    try:
        yield
    except CannotWrite:
        raise
    except Exception as error:
        refusal = refused_write(error, place)
        if refusal is None:
            raise
        raise refusal from error


def refused_write(error: BaseException, place: Path | str | None = None) -> CannotWrite | None:
    """Return the error to show if a refused write led to `error`, and otherwise None."""
    for cause in _causes(error):
        if isinstance(cause, CannotWrite):
            return copy(cause)
        if isinstance(cause, FileNotFoundError) and _NO_TEMPORARY_FOLDER in str(cause):
            return CannotWrite(
                "Cannot write a temporary file: every folder for those is full or read-only. "
                "Free some space or set TMPDIR, then repeat the command."
            )
        number = _error_number(cause)
        file = getattr(cause, "filename", None)
        if number in _NO_ROOM or number == errno.EROFS:
            file = getattr(cause, "filename2", None) or file  # A copy names its source first.
        if number in _NO_ROOM:
            remedy = "Free some space"
        elif number == errno.EROFS or (number in _NOT_ALLOWED and _was_a_write(file, place)):
            remedy = "Make it writable or choose another place"
        else:
            continue
        where = _place_to_name(file, place)
        refusal = CannotWrite(f"Cannot write to {where}: {os.strerror(number)}. {remedy}, then repeat the command.")
        refusal.reason = f"{os.strerror(number)} at {where}"
        return refusal
    return None


def append_whole(path: Path, content: bytes, sync: bool = False) -> None:
    """Add `content` to the end of a file. If only a part of it fits, the file is cut back to what it was."""
    with _append_lock, path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(content):
                written += file.write(content[written:])
            if sync:
                os.fsync(file.fileno())
        except OSError:
            end = file.tell()
            # If the file is longer, another process has appended since, and its lines must stay.
            if written and os.fstat(file.fileno()).st_size == end:
                file.truncate(end - written)
            raise


def drop_cut_line(path: Path) -> None:
    """Remove a last line that has no newline. A crash left it, and the next line would be joined to it."""
    with path.open("rb+") as file:
        size = file.seek(0, os.SEEK_END)
        if not size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end_of_last_line = content.rfind(b"\n") + 1
        if end_of_last_line < size:
            file.truncate(end_of_last_line)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then each one that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # Tiltyard's own errors name their cause, if they have one. Libraries often do not.
        context = None if isinstance(error, TiltyardError) else error.__context__
        error = error.__cause__ or context


def _error_number(error: BaseException) -> int:
    """Return the system's number for an error, or 0 if it has none."""
    if isinstance(error, TiltyardError):  # Its text may quote the user's data.
        return 0
    if isinstance(error, OSError) and error.errno:
        return error.errno
    match = _RUST_ERROR.search(str(error))
    return int(match[1]) if match else 0


def _was_a_write(file: object, place: Path | str | None) -> bool:
    """Return whether a denied permission was for writing, since reading a file and running one are denied alike."""
    if not isinstance(file, str | Path):
        return False
    if _is_within(file, place):
        return True
    is_new = not os.path.lexists(file)
    return is_new and os.access(Path(file).parent, os.X_OK)


def _place_to_name(file: object, place: Path | str | None) -> str:
    """Return the file that failed, or rather a place around it that the user knows and that is still there."""
    if not isinstance(file, str | Path) or _is_within(file, place):
        file = place or "the disk"
    return str(file).partition(f"{os.sep}{PARTIAL}")[0]


def _is_within(file: Path | str, place: Path | str | None) -> bool:
    return place is not None and Path(file).absolute().is_relative_to(Path(place).absolute())
