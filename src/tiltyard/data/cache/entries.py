"""Folders in the cache that hold a copy of the user's data, and the sweep that deletes those of no further use.

A cache is a folder of entries, and an entry is a folder named by a hash of what decides its contents. Beside its data,
an entry holds:

- a manifest, which names the files that it was made from and the code that read them. Its date is that of the last use.
- a lock, held while the entry is opened, filled or deleted.
- a lease for each process that uses it. That is a locked file, so the system ends it however the process ends.
"""

import json
import os
import re
import secrets
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from tiltyard.core import safe_files
from tiltyard.core.console import warn
from tiltyard.core.disk import PARTIAL, CannotWrite, writing
from tiltyard.core.filenames import is_record, present
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.migrations import caches as old_caches

MANIFEST = ".tiltyard-entry.json"
_LOCK = ".lock"
_LEASE_PREFIX = ".tiltyard-lease-"
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_FINISHED_NAME = re.compile("[0-9a-f]{16}")
_UNFINISHED_NAME = re.compile("partial-[a-z0-9_]{8}")
# The code that turns files into rows and rows into tokens. An upgrade that changes none of it keeps every entry.
_READING_CODE = (
    *("data/**/*.py", "data/**/*.jinja"),
    *("core/text.py", "core/syntax.py", "core/hashing.py", "engine/load.py", "targets/*.py"),
)
_READING_LIBRARIES = ("transformers", "tokenizers", "jinja2", "regex", "pyarrow")


@dataclass(frozen=True)
class CacheLayout:
    """The files that each entry of one cache holds."""

    index: str
    """The file without which an entry is unfinished."""
    files: tuple[str, ...]
    """Patterns for its other files. No file with another name is ever deleted."""
    private: bool = False
    """Whether other users of the machine are kept out."""


@dataclass
class SourceFile:
    """A file that an entry was made from, as it was then."""

    path: str
    sha256: str
    size: int
    changed_at: int
    """The file's ctime, in nanoseconds."""

    @classmethod
    def of(cls, path: Path) -> "SourceFile":
        """Return the description of a file as it is now. This reads all of it."""
        stat = path.stat()
        return cls(str(path.absolute()), file_hash(path), stat.st_size, stat.st_ctime_ns)

    def if_unchanged(self) -> "SourceFile | None":
        """Return the file's present description, or None if it is gone or has other contents.

        The file is read only if its date has changed.
        """
        path = Path(self.path)
        if not path.is_file():
            return None
        stat = path.stat()
        if stat.st_size != self.size:
            return None
        current = self if stat.st_ctime_ns == self.changed_at else SourceFile.of(path)
        return current if current.sha256 == self.sha256 else None


class CacheEntry:
    """One folder of a cache, which no sweep deletes while this object lives.

    If the cache cannot be written, `write_error` says why, and whatever the folder already holds can still be read.
    """

    def __init__(self, folder: Path, layout: CacheLayout, sources: Iterable[SourceFile] = ()) -> None:
        self.folder = folder
        self.write_error: CannotWrite | None = None
        self._layout = layout
        self._lock = FileLock(folder / _LOCK)
        lease = FileLock(folder / f"{_LEASE_PREFIX}{secrets.token_hex(6)}", thread_local=False)
        self._end_lease = weakref.finalize(self, _end_lease, lease, os.getpid())
        try:
            with writing(folder), self._create_and_lock():
                if layout.private and not (folder / MANIFEST).exists():
                    folder.chmod(0o700)
                lease.acquire()
                _write_manifest(folder, sources)
        except CannotWrite as error:
            self.write_error = error

    def locked(self) -> AbstractContextManager[object]:
        """Return a lock under which one process fills the entry while the others wait for it."""
        return nullcontext() if self.write_error else self._lock

    def delete(self) -> None:
        """Delete an entry that no other process can be using."""
        self._end_lease()
        with suppress(OSError):  # The next sweep tries again.
            _delete(self.folder, self._layout)

    @contextmanager
    def _create_and_lock(self) -> Iterator[None]:
        """Make the entry's folder and hold its lock. If a sweep deletes the folder in between, it is made again."""
        while True:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
                break
            except FileNotFoundError:
                if not self.folder.parent.is_dir():
                    raise
        try:
            yield
        finally:
            self._lock.release()


def default_cache_folder(name: str) -> Path:
    """Return the usual folder of a cache, which need not exist."""
    return Path(constants.HF_ASSETS_CACHE, "tiltyard", name).expanduser()


def warn_unwritable(consequence: str, error: CannotWrite) -> None:
    """Say what is done without the cache, and why."""
    warn(f"{consequence}, since the cache cannot be written: {error.reason}. HF_ASSETS_CACHE moves it.")


def unfinished_name() -> str:
    """Return a name for an entry whose key is not known yet."""
    return f"partial-{secrets.token_hex(4)}"


@cache
def reader_hash() -> str:
    """Return a hash of the code and the libraries that read and tokenise data."""
    package = Path(__file__).parents[2]
    files = present(package, _READING_CODE)
    return digest([file_hash(file) for file in files], [version(name) for name in _READING_LIBRARIES])


def sweep(root: Path, layout: CacheLayout) -> None:
    """Delete the stale entries of the cache in `root`, but for those that a process is using."""
    try:
        paths = sorted(root.iterdir())
    except OSError:  # There is no cache yet, or this user cannot see it.
        return
    for folder in paths:
        # The entry may be locked (filelock's Timeout is an OSError), read-only, or just deleted by another sweep.
        with suppress(OSError):
            if _is_entry(folder):
                _sweep_entry(folder, layout)
    old_caches.delete_outer_locks(paths)


def _sweep_entry(folder: Path, layout: CacheLayout) -> None:
    """Delete an entry if it is stale. Raises filelock's Timeout if it is in use."""
    if old_caches.may_be_in_writing(folder):
        return
    with old_caches.outer_lock(folder), FileLock(folder / _LOCK, timeout=0):
        for lease in present(folder, [f"{_LEASE_PREFIX}*"]):
            with FileLock(lease, timeout=0):  # Its process has ended, or this would fail.
                lease.unlink()
        if _is_stale(folder, layout):
            _delete(folder, layout)
        else:
            safe_files.sweep(folder)


def _is_entry(folder: Path) -> bool:
    """Return whether Tiltyard made this folder. The user may have chosen a cache that holds other things too."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    if not _FINISHED_NAME.fullmatch(folder.name) and not _UNFINISHED_NAME.fullmatch(folder.name):
        return False
    if os.path.lexists(folder / _LOCK) and not _is_empty_file(folder / _LOCK):
        return False
    if is_record(folder / MANIFEST) or present(folder, [f"{_LEASE_PREFIX}*", f"{PARTIAL}*"]):
        return True
    return old_caches.is_old_entry(folder)


def _is_stale(folder: Path, layout: CacheLayout) -> bool:
    """Return whether an entry is unfinished, made by other code, long unused, or made from files that have changed."""
    manifest_path = folder / MANIFEST
    if not manifest_path.exists() or not (folder / layout.index).exists():
        return True
    try:
        manifest = json.loads(manifest_path.read_bytes())
        reader = manifest["reader"]
        recorded_sources = [SourceFile(**source) for source in manifest["sources"]]
    except (ValueError, KeyError, TypeError):
        return True
    last_use = manifest_path.stat().st_mtime
    if reader != reader_hash() or time.time() - last_use > _MAX_UNUSED_SECONDS:
        return True
    current_sources = []
    for source in recorded_sources:
        current = source.if_unchanged()
        if current is None:
            return True
        current_sources.append(current)
    # If only a date changed, recording it saves the next sweep from reading the file.
    if current_sources != recorded_sources:
        _write_manifest(folder, current_sources)
        os.utime(manifest_path, (last_use, last_use))
    return False


def _write_manifest(folder: Path, sources: Iterable[SourceFile]) -> None:
    manifest = {"format_version": 1, "reader": reader_hash(), "sources": [asdict(source) for source in sources]}
    safe_files.put(folder / MANIFEST, json.dumps(manifest, indent=1).encode(), None)


def _delete(folder: Path, layout: CacheLayout) -> None:
    """Delete the files that Tiltyard writes in an entry. Those that mark it as one go last, in case of a kill."""
    safe_files.sweep(folder)
    for path in present(folder, [*layout.files, layout.index, MANIFEST, _LOCK]):
        if path.is_file() and not path.is_symlink():
            path.unlink()
    folder.rmdir()  # This fails if it holds anything else.


def _end_lease(lease: FileLock, owner_pid: int) -> None:
    """Release a lease and delete its file."""
    if os.getpid() == owner_pid and lease.is_locked:  # A forked child must not end its parent's.
        with suppress(OSError):
            Path(lease.lock_file).unlink()
        lease.release()


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and not path.stat().st_size
