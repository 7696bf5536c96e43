"""Disks that refuse writes, in ways that need no privilege and hold for root too."""

import errno
import os
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

_read_only = []


@contextmanager
def room_for(size):
    """No file grows past `size` bytes. As on a full disk, a write stores what fits, in whichever library it is made."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def read_only(folder):
    """Python can change nothing under `folder`, as if it were mounted read-only."""
    if not _read_only:
        _read_only.append(None)
        sys.addaudithook(_refuse_changes)  # A hook cannot be removed, so it is added once.
    _read_only[0] = Path(folder).absolute()
    try:
        yield
    finally:
        _read_only[0] = None


def _refuse_changes(event, arguments):
    folder = _read_only[0]
    if folder is None or event not in ("open", "os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.chmod"):
        return
    path = arguments[0]
    if isinstance(path, int) or not Path(os.fsdecode(path)).absolute().is_relative_to(folder):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
