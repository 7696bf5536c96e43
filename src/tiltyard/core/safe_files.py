"""Writing and removing files without ever losing one of the user's. Every write and removal goes through here.

Four rules hold:

- Tiltyard replaces or removes only files that it wrote, as the folder's manifest tells (see `manifest.py`).
- It never removes what a person decided in a review, which no command can make again.
- It never changes a file that the running command reads (see `inputs.py`).
- A file is written under a hidden name and then renamed, so it appears whole or not at all.
"""

import filecmp
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import IO

from tiltyard.core.disk import PARTIAL, append_whole, drop_cut_line, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CHOICES, REFERENCES, WRITTEN_FILES, present
from tiltyard.core.inputs import input_files
from tiltyard.core.manifest import Claim, Kind, add_claims, claim_kind_for, claims_in, json_keys
from tiltyard.core.settings import Settings

# A file's device and inode, which are the same under every path and link that leads to it.
_FileId = tuple[int, int]

# While this is true, every write that is not a cache's is refused.
DRY_RUN = ContextVar("dry_run", default=False)
# The files that the running command reads, each with the path that the user gave for it.
_INPUTS: ContextVar[Mapping[_FileId | None, Path]] = ContextVar("inputs", default=MappingProxyType({}))
# Each of these makes a folder a whole model, so it is moved into place last.
_INSTALLED_LAST = ("config.json", "adapter_config.json")
# A review's choices, and the right answers among them. `remove` leaves them, even for --overwrite.
_NEVER_REMOVED = (CHOICES, REFERENCES)
# Each log's fingerprint after this process last appended to it. While that holds, the manifest need not be read again.
_log_fingerprints: dict[Path, tuple[int, ...]] = {}


class ForeignFileError(TiltyardError):
    """A file that is not Tiltyard's to replace."""


# Checks.


@contextmanager
def protecting(settings: Settings | None) -> Iterator[None]:
    """Within this, no file that the settings name is changed, under any spelling or link.

    Every job runs within this, so it is also where a write that any library was refused becomes `CannotWrite`.
    """
    inputs = {_file_id(path): path for path in input_files(settings)}
    token = _INPUTS.set({**_INPUTS.get(), **inputs})
    try:
        with writing():
            yield
    finally:
        _INPUTS.reset(token)


def require_real_run() -> None:
    """Raise during a dry run, which must leave nothing behind."""
    if DRY_RUN.get():
        raise TiltyardError("A dry run needs something that trains. It writes and uploads nothing.")


def require_free(*paths: Path) -> None:
    """Raise unless each path is unused, or holds something of Tiltyard's that is not an input."""
    for path in paths:
        for parent in path.parents:
            if os.path.lexists(parent) and not parent.is_dir():
                raise ForeignFileError(
                    f"{parent} is not a folder, and one is needed there. Move it, or use another --out."
                )
        if not os.path.lexists(path):
            continue
        _require_not_input(path)
        if not is_ours(path):
            was_claimed = bool(claims_in(path.parent)[path.name])
            reason = "has changed since Tiltyard wrote it" if was_claimed else "Tiltyard has no record of writing"
            raise ForeignFileError(
                f"{path.parent} already holds {path.name}, which {reason}. Move it, or use another --out."
            )


def is_ours(path: Path) -> bool:
    """Return whether Tiltyard wrote this file or folder, and nobody has changed it since."""
    return any(claim.covers(path) for claim in claims_in(path.parent)[path.name])


def is_lock(path: Path) -> bool:
    """Return whether a path is a folder's lock, which is an empty file named `.lock`."""
    return path.name == ".lock" and not path.is_symlink() and path.is_file() and path.stat().st_size == 0


# Writing.


def put(path: Path, content: bytes, kind: Kind | None = "file") -> None:
    """Write a file whole or not at all, and claim it as this `kind`.

    A cache's file has no `kind` and needs no claim, since the hash in its name shows that it is Tiltyard's.
    """
    with replacing(path, kind) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, kind: Kind | None = None) -> Iterator[IO[bytes]]:
    """Yield a file to write, which takes the name `path` once it is whole. `kind` is as for `put`."""
    if kind:
        require_real_run()
    with _partial_path(path.parent) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if kind:
            if not _should_replace(path, replacement=partial):
                return
            add_claims(path.parent, Claim.of(partial, kind, name=path.name))
        partial.replace(path)


def append(path: Path, lines: bytes, cached: bool = False) -> None:
    """Add lines to a log, whole or not at all. A `cached` log is named by a hash, and needs no claim."""
    key = path.absolute()
    needs_check = not cached and not (path.exists() and _log_fingerprints.get(key) == _fingerprint(path))
    if needs_check:
        require_real_run()
        require_free(path)
        if not path.exists() or path.stat().st_size == 0:
            first_line, _, _ = lines.partition(b"\n")
            add_claims(path.parent, Claim(path.name, "log", proof=json_keys(first_line)))
    with writing(path):
        if not cached and key not in _log_fingerprints and path.exists():
            drop_cut_line(path)
        append_whole(path, lines)
    _log_fingerprints[key] = _fingerprint(path)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder inside `folder`, for a library to fill and `install` to empty."""
    require_real_run()
    with _partial_path(folder) as staging:
        staging.mkdir(parents=True)
        yield staging


def install(staging: Path, folder: Path, stale: Iterable[Path] = (), folders_as: Kind = "contents") -> None:
    """Move what is in `staging` to `folder`, and remove those of the `stale` paths that are Tiltyard's.

    Every path is checked first, so nothing changes unless all of it can. `folders_as` is the kind of claim on a folder.
    """
    entries = [entry for entry in staging.iterdir() if entry.name != WRITTEN_FILES]
    entries.sort(key=lambda entry: (entry.name in _INSTALLED_LAST, entry))
    to_move = [entry for entry in entries if _should_replace(folder / entry.name, replacement=entry)]

    outdated = set(stale) - {folder / entry.name for entry in entries}
    # A rename replaces a file, but not a folder that has anything in it.
    replaced_folders = [folder / entry.name for entry in to_move if _is_real_folder(entry)]
    remove(*outdated, *replaced_folders)

    folder.mkdir(parents=True, exist_ok=True)
    add_claims(folder, *(Claim.of(entry, folders_as if entry.is_dir() else claim_kind_for(entry)) for entry in to_move))
    for entry in to_move:
        entry.replace(folder / entry.name)


def adopt(*paths: Path, kind: Kind = "file") -> None:
    """Claim what the caller knows in some other way to be Tiltyard's, unless the manifest already has its name."""
    for path in paths:
        if os.path.lexists(path) and not claims_in(path.parent)[path.name] and not DRY_RUN.get():
            add_claims(path.parent, Claim.of(path, kind))


# Removing.


def remove(*paths: Path) -> None:
    """Delete what is Tiltyard's among these files, and in these folders. The rest stays where it is."""
    ours = [path for path in dict.fromkeys(_ours_among(paths)) if path.name not in _NEVER_REMOVED]
    for path in ours:
        require_real_run()
        _require_not_input(path)

    # An old folder has no manifest, and its files are recognised by one another. So it gets one before any of them go.
    folders = {path.parent for path in ours}
    for folder in folders:
        add_claims(folder)

    for path in ours:
        if _is_real_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink()

    for folder in folders:
        add_claims(folder, *(Claim(path.name, "gone") for path in ours if path.parent == folder))
    for folder in sorted(folders, reverse=True):  # Inner folders come before those that hold them.
        _remove_emptied_folders(folder, within=paths)


def sweep(folder: Path) -> None:
    """Delete the unfinished work that a killed command left. The caller holds the folder's lock."""
    for path in present(folder, [f"{PARTIAL}*", f"checkpoints/{PARTIAL}*"]):
        _discard(path)


def _ours_among(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each path that is Tiltyard's, and what is Tiltyard's inside any other folder.

    A link to a folder is never followed, since what lies behind it may be another run's.
    """
    claims_by_folder: dict[Path, dict[str, list[Claim]]] = {}
    for path in dict.fromkeys(paths):
        if path.parent not in claims_by_folder:
            claims_by_folder[path.parent] = claims_in(path.parent)
        if any(claim.covers(path) for claim in claims_by_folder[path.parent][path.name]):
            yield path
        elif _is_real_folder(path):
            yield from _ours_among(sorted(path.iterdir()))


def _remove_emptied_folders(folder: Path, within: tuple[Path, ...]) -> None:
    """Remove `folder` and its parents, as far as the paths `within`, if they hold only a manifest and a lock."""
    for candidate in (folder, *folder.parents):
        if not any(candidate.is_relative_to(root) for root in within):
            continue
        if all(entry.name == WRITTEN_FILES or is_lock(entry) for entry in candidate.glob("*")):
            shutil.rmtree(candidate, ignore_errors=True)


@contextmanager
def _partial_path(folder: Path) -> Iterator[Path]:
    """Yield an unused name in `folder`, and delete whatever still has that name afterwards."""
    path = folder / f"{PARTIAL}{secrets.token_hex(6)}"
    try:
        with writing(folder):
            yield path
    finally:
        if os.path.lexists(path):  # A read-only disk refuses even to delete what is not there.
            _discard(path)


def _discard(path: Path) -> None:
    """Delete unfinished work, which is in no manifest."""
    if _is_real_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _should_replace(path: Path, replacement: Path) -> bool:
    """Return True if `path` may be replaced. If it may not, return False if it has the same bytes, and else raise."""
    try:
        require_free(path)
    except ForeignFileError:
        if path.is_file() and replacement.is_file() and filecmp.cmp(replacement, path, shallow=False):
            return False
        raise
    return True


def _require_not_input(path: Path) -> None:
    """Raise if the running command reads this file, or any file in this folder."""
    if path.is_symlink():  # Replacing a link leaves its target alone.
        return
    files = path.rglob("*") if path.is_dir() else [path]
    for file in files:
        file_id = _file_id(file)
        input_path = _INPUTS.get().get(file_id) if file_id else None
        if input_path:
            alias = "" if input_path == file else f" (as {input_path})"
            raise ForeignFileError(
                f"{file} is an input of this command{alias}, which would replace it. Use another --out."
            )


def _file_id(path: Path) -> _FileId | None:
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return stat.st_dev, stat.st_ino


def _is_real_folder(path: Path) -> bool:
    """Return whether a path is a folder, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def _fingerprint(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever a file is written or replaced."""
    stat = path.lstat()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns
