"""What a folder stores, and the lock on writing to it.

A record is a JSON object in a file of its own, such as run.json, with a format version. A log is a file of JSON lines,
such as metrics.jsonl. When several ranks run, only rank 0 writes. A `cached` file is named by a hash of what made it,
so it needs no claim in the folder's manifest.
"""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tiltyard.core import ranks, safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.keys import safe_command
from tiltyard.core.manifest import Kind
from tiltyard.core.migrations.records import current_version, upgrade
from tiltyard.core.settings import Settings

# The command line sets this to its arguments as they were typed. They may hold a key, so only `command` may store them.
ARGUMENTS: ContextVar[tuple[str, ...]] = ContextVar("arguments", default=())


class Damaged(TiltyardError):
    """A record or a log that cannot be read, as opposed to one that is too new."""


class MissingKey(Damaged, KeyError):
    """A stored object lacks a key that the code reads."""

    __str__ = Exception.__str__  # KeyError's own would put quotes around the message.


class _StoredObject(dict[str, Any]):
    """A JSON object from a record or a log. Reading a key that it lacks raises an error that names the file."""

    path = Path()

    def __missing__(self, key: str) -> Any:
        raise MissingKey(f"{self.path} is damaged: it lacks {key!r}. Restore it, or use another folder.")


def _object_hook(path: Path) -> Callable[[Any], _StoredObject]:
    """Return a hook for `json.loads` that makes each object a `_StoredObject` of this file."""

    def hook(pairs: Any) -> _StoredObject:
        stored = _StoredObject(pairs)
        stored.path = path
        return stored

    return hook


def command(settings: Settings | None) -> str | None:
    """Return the command that repeats the work in hand, less any value that may be a key. None if Python started it."""
    if not ARGUMENTS.get():
        return None
    declared = settings.declared_keys() if settings else set()
    return shlex.join(["tiltyard", *safe_command(list(ARGUMENTS.get()), declared)])


def write_bytes(path: Path, content: bytes, kind: Kind | None = "file") -> None:
    """Write a file whole or not at all, and claim it as this `kind`. A cached file has no kind."""
    if ranks.is_main():
        safe_files.put(path, content, kind)


def write_text(path: Path, text: str, cached: bool = False) -> None:
    """Write a text file in UTF-8."""
    write_bytes(path, text.encode(), kind=None if cached else "file")


def write_record(path: Path, record: Mapping[str, Any], cached: bool = False) -> None:
    """Write a record, with the current format version for files of its name."""
    versioned = {"format_version": current_version(path.name), **record}
    text = json.dumps(versioned, indent=1, default=str) + "\n"
    write_bytes(path, text.encode(), kind=None if cached else "record")


def read_record(path: Path) -> dict[str, Any]:
    """Return a record in its current form, whichever release wrote it. The file is left as it is."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes(), object_hook=_object_hook(path))
        is_too_new = record["format_version"] > current_version(path.name)
        upgrade(path.name, record)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged or is not Tiltyard's. Restore it, or use another folder.") from error
    if is_too_new:
        raise TiltyardError(f"{path} was written by a newer Tiltyard. Upgrade to open it.")
    return record


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return rows as the text of a log, with one JSON object to a line."""
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def write_log(path: Path, rows: Iterable[Mapping[str, Any]], cached: bool = False) -> None:
    """Replace a log with these rows."""
    write_bytes(path, json_lines(rows).encode(), kind=None if cached else "log")


def append_log(path: Path, *rows: Mapping[str, Any], cached: bool = False) -> None:
    """Add rows to the end of a log, and begin the log if there is none."""
    if ranks.is_main():
        safe_files.append(path, json_lines(rows).encode(), cached)


def read_log(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a log, or no rows if there is no such file."""
    if not path.exists():
        return []
    # Anything after the last newline is a line that a crash cut short.
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    hook = _object_hook(path)
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(whole_lines, start=1):
        try:
            row = json.loads(line, object_hook=hook)
            rows.append(hook(row.items()))  # `items` raises for a line that is JSON but is no object.
        except (ValueError, AttributeError, RecursionError) as error:
            raise Damaged(f"{path}, line {number}, is damaged. Delete that line, or pass --overwrite.") from error
    return rows


@contextmanager
def locked(folder: Path, settings: Settings | None = None) -> Iterator[None]:
    """Hold a folder's lock for a whole job, and protect the files that `settings` name from being changed meanwhile."""
    from filelock import FileLock, Timeout  # Imported late, like all that would slow `--help`.

    def acquire(stack: ExitStack) -> None:
        lock_file = folder / ".lock"
        if not safe_files.is_lock(lock_file):  # Taking a lock empties its file, which must not be the user's.
            safe_files.require_free(lock_file)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(lock_file).acquire(timeout=0))
        except Timeout as error:
            raise TiltyardError(
                f"Another process is writing to {folder}. Wait for it, or use another --out."
            ) from error
        safe_files.sweep(folder)

    with safe_files.protecting(settings), ExitStack() as stack:
        ranks.on_main(lambda: acquire(stack))  # Rank 0 holds the lock for all ranks.
        yield
