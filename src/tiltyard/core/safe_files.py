"""Every write and removal goes through here, and touches only what Tiltyard has claimed and the job does not read."""

import filecmp
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import IO

from tiltyard.core.disk import PARTIAL, append_whole, drop_cut_line, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import RECORD, present
from tiltyard.core.inputs import input_files
from tiltyard.core.manifest import Claim, Kind, add, claims_in, keys_of, kind_of
from tiltyard.core.settings import Settings

DRY_RUN = ContextVar("dry_run", default=False)
_INPUTS: ContextVar[Mapping[tuple[int, int] | None, Path]] = ContextVar("inputs", default=MappingProxyType({}))
# Each of these makes a folder a whole model, so it is moved into place last.
_LAST = ("config.json", "adapter_config.json")
# How each log was left, so that its next line needs no look at the record.
_logs: dict[Path, tuple[int, ...]] = {}


class ForeignFileError(TiltyardError):
    """A file that is not Tiltyard's to replace."""


@contextmanager
def protecting(settings: Settings | None) -> Iterator[None]:
    """Within this, no file that the settings name is changed, under any spelling or link.

    Every job runs within this, so it is also where a write that any library was refused becomes `CannotWrite`.
    """
    before = _INPUTS.set({**_INPUTS.get(), **{_identity(path): path for path in input_files(settings)}})
    try:
        with writing():
            yield
    finally:
        _INPUTS.reset(before)


def require_real_run() -> None:
    if DRY_RUN.get():
        raise TiltyardError("A dry run needs something that trains. It writes and uploads nothing.")


def is_ours(path: Path) -> bool:
    return any(claim.covers(path) for claim in claims_in(path.parent)[path.name])


def require_free(*paths: Path) -> None:
    """Raise unless each path is unused, or holds something of Tiltyard's that is not an input."""
    for path in paths:
        if blocking := next((one for one in path.parents if os.path.lexists(one) and not one.is_dir()), None):
            raise ForeignFileError(
                f"{blocking} is not a folder, and one is needed there. Move it, or use another --out."
            )
        if os.path.lexists(path):
            _require_unread(path)
            if not is_ours(path):
                known = claims_in(path.parent)[path.name]
                why = "has changed since Tiltyard wrote it" if known else "Tiltyard has no record of writing"
                raise ForeignFileError(
                    f"{path.parent} already holds {path.name}, which {why}. Move it, or use another --out."
                )


def put(path: Path, content: bytes, kind: Kind | None = "file") -> None:
    """Replace a file whole or not at all. With no `kind` it is a cache's, and is ours by the hash in its name."""
    with replacing(path, kind) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, kind: Kind | None = None) -> Iterator[IO[bytes]]:
    """Yield a file to write, which takes the name `path` once it is whole. `kind` is as for `put`."""
    if kind:
        require_real_run()
    with _partial(path.parent) as made:
        path.parent.mkdir(parents=True, exist_ok=True)
        with made.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if kind and not _needed(made, path):
            return
        if kind:
            add(path.parent, Claim.of(made, kind, path.name))
        made.replace(path)


def append(path: Path, lines: bytes, cached: bool = False) -> None:
    """Add lines to a log, whole or not at all."""
    key = path.absolute()
    if not cached and not (path.exists() and _logs.get(key) == _state(path)):
        require_real_run()
        require_free(path)
        if not (path.exists() and path.stat().st_size):
            add(path.parent, Claim(path.name, "log", keys_of(lines.partition(b"\n")[0])))
    with writing(path):
        if not cached and key not in _logs and path.exists():
            drop_cut_line(path)
        append_whole(path, lines)
    _logs[key] = _state(path)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An empty folder inside `folder`, for a library to fill and `install` to empty."""
    require_real_run()
    with _partial(folder) as made:
        made.mkdir(parents=True)
        yield made


def install(made: Path, folder: Path, stale: Iterable[Path] = ()) -> None:
    """Move what is in `made` to `folder`, and remove what is ours of `stale`. Nothing changes unless all of it can."""
    fresh = sorted((one for one in made.iterdir() if one.name != RECORD), key=lambda one: (one.name in _LAST, one))
    moving = [one for one in fresh if _needed(one, folder / one.name)]
    remove(*{*stale} - {folder / one.name for one in fresh}, *(folder / one.name for one in moving if _is_tree(one)))
    folder.mkdir(parents=True, exist_ok=True)
    add(folder, *(Claim.of(one, kind_of(one)) for one in moving))
    for one in moving:
        one.replace(folder / one.name)


def remove(*paths: Path) -> None:
    """Delete what is Tiltyard's among these files, and in these folders. The rest stays where it is."""
    ours = list(dict.fromkeys(_ours_among(paths)))
    for path in ours:
        require_real_run()
        _require_unread(path)
    for folder in {path.parent for path in ours}:
        add(folder)  # A folder with no record gets one before any file that vouches for others goes.
    for path in ours:
        shutil.rmtree(path) if _is_tree(path) else path.unlink()
    for folder in sorted({path.parent for path in ours}, reverse=True):
        add(folder, *(Claim(path.name, "gone") for path in ours if path.parent == folder))
        for emptied in (one for one in (folder, *folder.parents) if any(map(one.is_relative_to, paths))):
            if all(one.name == RECORD or is_lock(one) for one in emptied.glob("*")):
                shutil.rmtree(emptied, ignore_errors=True)


def adopt(*paths: Path, kind: Kind = "file") -> None:
    """Claim what the caller knows in some other way to be Tiltyard's, unless the record knows better."""
    for path in paths:
        if os.path.lexists(path) and not claims_in(path.parent)[path.name] and not DRY_RUN.get():
            add(path.parent, Claim.of(path, kind))


def sweep(folder: Path) -> None:
    """Delete the unfinished work that a killed command left. The caller holds the folder's lock."""
    for path in present(folder, [f"{PARTIAL}*", f"checkpoints/{PARTIAL}*"]):
        _discard(path)


def is_lock(path: Path) -> bool:
    return path.name == ".lock" and not path.is_symlink() and path.is_file() and not path.stat().st_size


@contextmanager
def _partial(folder: Path) -> Iterator[Path]:
    """Yield an unused name in `folder`, and delete whatever still has that name afterwards."""
    path = folder / f"{PARTIAL}{secrets.token_hex(6)}"
    try:
        with writing(folder):
            yield path
    finally:
        if os.path.lexists(path):  # A read-only disk refuses even to delete what is not there.
            _discard(path)


def _discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if _is_tree(path) else path.unlink(missing_ok=True)


def _ours_among(paths: Iterable[Path]) -> Iterator[Path]:
    """A link to a folder is never followed, since what lies behind it may be another run's."""
    records: dict[Path, dict[str, list[Claim]]] = {}
    for path in dict.fromkeys(paths):
        if path.parent not in records:
            records[path.parent] = claims_in(path.parent)
        if any(claim.covers(path) for claim in records[path.parent][path.name]):
            yield path
        elif _is_tree(path):
            yield from _ours_among(sorted(path.iterdir()))


def _needed(new: Path, path: Path) -> bool:
    """False where a file that may not be replaced already has these very bytes."""
    try:
        require_free(path)
    except ForeignFileError:
        if path.is_file() and new.is_file() and filecmp.cmp(new, path, shallow=False):
            return False
        raise
    return True


def _require_unread(path: Path) -> None:
    for file in path.rglob("*") if _is_tree(path) else [path] * (not path.is_symlink()):
        if (key := _identity(file)) and (given := _INPUTS.get().get(key)):
            spelt = "" if given == file else f" (as {given})"
            raise ForeignFileError(
                f"{file} is an input of this command{spelt}, which would replace it. Use another --out."
            )


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        return (stat := path.stat()).st_dev, stat.st_ino
    return None


def _is_tree(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _state(path: Path) -> tuple[int, ...]:
    return (stat := path.lstat()).st_ino, stat.st_size, stat.st_ctime_ns
