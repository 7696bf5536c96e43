"""The entries that earlier releases left in the caches of rows and corpora, with no manifest, lease or inner lock."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tiltyard.core.filenames import is_record

_OUTER_LOCK = re.compile(r"[0-9a-f]{16}\.lock")
_ABANDONED_SECONDS = 3600


def is_old_entry(folder: Path) -> bool:
    """Return whether a folder with an entry's name holds an earlier release's rows or corpus."""
    if is_record(folder / "survey.json"):
        return True
    if folder.name.startswith("partial-"):
        return (folder / "records.jsonl").is_file() and (folder / "numbers.bin").is_file()
    with suppress(OSError, ValueError, LookupError, TypeError):
        about = json.loads((folder / "about.json").read_bytes())
        return about["format_version"] == 1 and "records.jsonl" in about["sizes"]
    return False


def may_be_in_writing(folder: Path) -> bool:
    """Return whether an earlier release may be filling this entry. It took no lock, so only a long silence says no."""
    if not folder.name.startswith("partial-") or (folder / ".lock").exists():
        return False
    last_write = max((path.lstat().st_mtime for path in folder.iterdir()), default=time.time())
    return time.time() - last_write < _ABANDONED_SECONDS


def outer_lock(folder: Path) -> AbstractContextManager[object]:
    """Return the lock that an earlier release kept beside this entry, if any. Taking it fails at once if it is held."""
    path = folder.with_suffix(".lock")
    return FileLock(path, timeout=0) if _is_outer_lock(path) else nullcontext()


def delete_outer_locks(paths: Iterable[Path]) -> None:
    """Delete those of a cache's files that are an earlier release's locks, unless they are held."""
    for path in paths:
        with suppress(OSError):
            if _is_outer_lock(path):
                with FileLock(path, timeout=0):
                    path.unlink()


def survey_shows_same_text(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether two surveys of a corpus, whose samples and held-out passages are equal, read the same text."""
    if "text_hash" in stored:
        return bool(stored["text_hash"] == current["text_hash"])
    # An earlier release stored no hash, so only a sample that holds every passage can show it.
    return bool(current["passages"] <= len(current["sample"]) + len(current["held"]))


def _is_outer_lock(path: Path) -> bool:
    if not _OUTER_LOCK.fullmatch(path.name) or path.is_symlink():
        return False
    return path.is_file() and not path.stat().st_size
