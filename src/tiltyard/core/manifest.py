"""The hidden record, in each folder, of what Tiltyard wrote there.

A claim is appended before its file takes the name, and earlier claims on that name stand, so a kill at any moment
leaves every file claimed. It holds no path and no owner, so the folder may be moved or copied.
"""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tiltyard.core.disk import append_whole, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import LOGS, RECORD, is_record
from tiltyard.core.hashing import file_hash
from tiltyard.core.migrations.files import INNER_FOLDERS, old_files

_OPENING = b'{"format_version":'
_HEADER = _OPENING + b' 1, "lists": "the files that Tiltyard wrote here"}'
_CLAIM_OPENING = b'{"name": '
# A file this large is hashed again only if its time of modification has changed.
_LARGE = 2**24
# A "file" must keep every byte. A crash may damage a "record", a "log" or a "folder", and those stay ours while they
# keep their form. Nobody else would choose the name of a "named" one. "gone" ends the claims on a name.
Kind = Literal["file", "record", "log", "folder", "link", "named", "gone"]


@dataclass(frozen=True)
class Claim:
    name: str
    kind: Kind
    proof: Any = None

    @classmethod
    def of(cls, path: Path, kind: Kind = "file", name: str | None = None) -> "Claim":
        name = name or path.name
        if path.is_symlink():
            return cls(name, "link", str(path.readlink()))
        if path.is_dir():
            return cls(name, "folder", _inside(path))
        if kind == "file":
            size = (stat := path.stat()).st_size
            return cls(name, kind, [size, stat.st_mtime_ns * (size >= _LARGE), file_hash(path)])
        return cls(name, kind, keys_of(_first_line(path)) if kind == "log" else None)

    def covers(self, path: Path) -> bool:
        if path.is_symlink():
            return self.kind == "link" and str(path.readlink()) == self.proof
        if not path.is_file():
            return self.kind == "folder" and path.is_dir() and {*_inside(path)} <= {*self.proof}
        if self.kind == "file":
            (size, modified, sha256), stat = self.proof, path.stat()
            untouched = size >= _LARGE and stat.st_mtime_ns == modified
            return bool(stat.st_size == size and (untouched or file_hash(path) == sha256))
        if self.kind == "record":
            with path.open("rb") as file:
                return _OPENING.startswith(b"".join(file.read(64).rstrip(b"\0").split())[: len(_OPENING)])
        if self.kind == "log":
            keys = keys_of(line := _first_line(path))
            return keys == self.proof if keys else line[:1] in (b"", b"{", b"\0") and not line.endswith(b"\n")
        return self.kind == "named"


def kind_of(path: Path) -> Kind:
    """For a file that was not written with its claim."""
    return "log" if path.name in LOGS else "record" if is_record(path) else "file"


def keys_of(line: bytes) -> list[str]:
    with suppress(ValueError, AttributeError, RecursionError):
        return sorted(json.loads(line).keys())
    return []


def claims_in(folder: Path) -> dict[str, list[Claim]]:
    """Return the claims on each name, newest first. In a folder with no record, the migration says what is ours."""
    found: dict[str, list[Claim]] = defaultdict(list)
    lines = _lines(folder)
    if not _is_begun(lines):
        for path in old_files(folder):
            found[path.name] = [Claim.of(path, "named")]
    for line in lines:
        with suppress(ValueError, TypeError):  # A line that a crash cut short promised nothing.
            claim = Claim(**json.loads(line))
            found[claim.name] = [] if claim.kind == "gone" else [claim, *found[claim.name]]
    return found


def add(folder: Path, *claims: Claim) -> None:
    """One write in append mode, so that ranks and commands that share a folder need no lock."""
    stored = _lines(folder)
    lines = [] if _is_begun(stored) else [_HEADER]
    if lines:
        for inner in (folder / name for name in INNER_FOLDERS if old_files(folder / name)):
            add(inner)
        claims = (*(Claim.of(path, kind_of(path)) for path in old_files(folder)), *claims)
    known = {} if lines else claims_in(folder)
    fresh = [json.dumps(vars(one)).encode() for one in claims if known.get(one.name, [])[:1] != [one]]
    if lines or fresh:
        separator = b"\n" if any(stored) else b""
        with writing(folder):
            append_whole(folder / RECORD, separator + b"\n".join([*lines, *fresh]), sync=True)


def _lines(folder: Path) -> list[bytes]:
    if not os.path.lexists(path := folder / RECORD):
        return []
    content = path.read_bytes() if path.is_file() and not path.is_symlink() else b"?"
    lines = content.split(b"\n")
    if not content.lstrip().startswith(_HEADER) and not all(map(_could_be_ours, lines)):
        raise TiltyardError(f"{path} is damaged, or is from a newer Tiltyard. Move it, upgrade, or use another --out.")
    return lines


def _is_begun(lines: list[bytes]) -> bool:
    """Tell whether the record's first write took place. A full disk may have left the file without it."""
    return any(line.startswith(_HEADER) for line in lines)


def _could_be_ours(line: bytes) -> bool:
    """Tell whether a line is the header or a claim, or as much of one as fitted on the disk."""
    return any(line.startswith(opening) or opening.startswith(line) for opening in (_HEADER, _CLAIM_OPENING))


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(2**28)


def _inside(folder: Path) -> list[str]:
    return sorted(one.relative_to(folder).as_posix() for one in folder.rglob("*") if one.is_symlink() or one.is_file())
