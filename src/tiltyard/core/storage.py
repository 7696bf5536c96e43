"""What a folder stores: versioned records, logs, and the lock on writing to it."""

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

# The command line sets this to its arguments as they were typed. Only `command` may store them.
ARGUMENTS: ContextVar[tuple[str, ...]] = ContextVar("arguments", default=())


class Damaged(TiltyardError):
    """A record that cannot be read, as opposed to one that is too new."""


class Lacking(Damaged, KeyError):
    __str__ = Exception.__str__


class _Stored(dict[str, Any]):
    """An object in a record or a log. A key that it lacks is damage, wherever that is found."""

    path = Path()

    def __missing__(self, key: str) -> Any:
        raise Lacking(f"{self.path} is damaged: it lacks {key!r}. Restore it, or use another folder.")


def _stored_in(path: Path) -> Callable[[Any], _Stored]:
    def hook(pairs: Any) -> _Stored:
        (found := _Stored(pairs)).path = path
        return found

    return hook


def command(settings: Settings | None) -> str | None:
    """Return the command that repeats the work in hand, less any value that may be a key. None if Python started it."""
    if not ARGUMENTS.get():
        return None
    declared = settings.declared_keys() if settings else set()
    return shlex.join(["tiltyard", *safe_command(list(ARGUMENTS.get()), declared)])


def write_text(path: Path, text: str, cached: bool = False) -> None:
    """A `cached` file is named by a hash of what made it, so it needs no claim."""
    write_bytes(path, text.encode(), None if cached else "file")


def write_bytes(path: Path, content: bytes, kind: Kind | None = "file") -> None:
    if ranks.is_main():
        safe_files.put(path, content, kind)


def write_record(path: Path, record: Mapping[str, Any], cached: bool = False) -> None:
    text = json.dumps({"format_version": current_version(path.name), **record}, indent=1, default=str) + "\n"
    write_bytes(path, text.encode(), None if cached else "record")


def read_record(path: Path) -> dict[str, Any]:
    """Return a record in its current form, whichever release wrote it. The file is left as it is."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes(), object_hook=_stored_in(path))
        newer = record["format_version"] > current_version(path.name)
        upgrade(path.name, record)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged or is not Tiltyard's. Restore it, or use another folder.") from error
    if newer:
        raise TiltyardError(f"{path} was written by a newer Tiltyard. Upgrade to open it.")
    return record


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def write_log(path: Path, rows: Iterable[Mapping[str, Any]], cached: bool = False) -> None:
    write_bytes(path, json_lines(rows).encode(), None if cached else "log")


def append_log(path: Path, *rows: Mapping[str, Any], cached: bool = False) -> None:
    if ranks.is_main():
        safe_files.append(path, json_lines(rows).encode(), cached)


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log. A last line with no newline was cut by a crash, and is left out."""
    rows, hook = list[dict[str, Any]](), _stored_in(path)
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            rows.append(hook(json.loads(line, object_hook=hook).items()))
        except (ValueError, AttributeError, RecursionError) as error:
            raise Damaged(f"{path}, line {number}, is damaged. Delete that line, or pass --overwrite.") from error
    return rows


@contextmanager
def locked(folder: Path, settings: Settings | None = None) -> Iterator[None]:
    """Rank 0 holds the lock for the whole job, during which the files that `settings` name are safe."""
    from filelock import FileLock, Timeout  # Imported late, like all that would slow `--help`.

    def take() -> None:
        if not safe_files.is_lock(folder / ".lock"):  # Taking a lock empties its file.
            safe_files.require_free(folder / ".lock")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(folder / ".lock").acquire(timeout=0))
        except Timeout as error:
            raise TiltyardError(
                f"Another process is writing to {folder}. Wait for it, or use another --out."
            ) from error
        safe_files.sweep(folder)

    with safe_files.protecting(settings), ExitStack() as held:
        ranks.on_main(take)
        yield
