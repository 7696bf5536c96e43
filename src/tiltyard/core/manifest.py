"""The manifest: a hidden file in each folder that lists what Tiltyard wrote there.

Each line is a `Claim`: a file's name, with a proof by which the file can be told from a user's of the same name. A
claim is appended before its file takes the name, and earlier claims on that name stand, so a kill at any moment leaves
every file claimed. The manifest holds no path and no owner, so the folder may be moved or copied.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tiltyard.core.disk import append_whole, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import LOGS, WRITTEN_FILES, is_record
from tiltyard.core.hashing import file_hash
from tiltyard.core.migrations.files import INNER_FOLDERS, old_files

# How every record begins, once its white space is taken out.
_RECORD_OPENING = b'{"format_version":'
_HEADER = _RECORD_OPENING + b' 1, "lists": "the files that Tiltyard wrote here"}'
_CLAIM_OPENING = b'{"name": '
# A file this large is hashed again only if its time of modification has changed.
_LARGE_FILE_BYTES = 2**24
_MAX_LINE_BYTES = 2**28

# The kinds of claim, and how long each holds:
#   file      while the file keeps every byte
#   record    while it begins as a JSON record does, since a crash may have damaged the rest
#   log       while its first line has the same keys, or was cut by a crash
#   folder    while it holds no file that it did not hold at first
#   contents  while it is such a folder, and each of its files keeps every byte
#   link      while it points to the same place
#   named     always, because nobody else would choose that name
#   gone      never: it ends the earlier claims on a name
Kind = Literal["file", "record", "log", "folder", "contents", "link", "named", "gone"]


@dataclass(frozen=True)
class Claim:
    """One line of a manifest, which says that Tiltyard wrote the file with this name."""

    name: str
    kind: Kind
    proof: Any = None
    """A file's size, time and hash; a log's keys; a folder's files, or their proofs by name; or a link's target."""

    @classmethod
    def of(cls, path: Path, kind: Kind = "file", name: str | None = None) -> "Claim":
        """Return a claim on what is at `path` now, under the `name` that it will have. A link ignores `kind`."""
        name = name or path.name
        if path.is_symlink():
            return cls(name, "link", proof=str(path.readlink()))
        if path.is_dir() and kind == "contents":
            return cls(name, kind, proof={file: cls.of(path / file).proof for file in _files_in(path)})
        if path.is_dir():
            return cls(name, "folder", proof=_files_in(path))
        if kind == "file":
            stat = path.stat()
            modified = stat.st_mtime_ns if stat.st_size >= _LARGE_FILE_BYTES else 0
            return cls(name, kind, proof=[stat.st_size, modified, file_hash(path)])
        if kind == "log":
            return cls(name, kind, proof=json_keys(_first_line(path)))
        return cls(name, kind)

    def covers(self, path: Path) -> bool:
        """Return whether what is at `path` is still the thing that was claimed."""
        if path.is_symlink():
            return self.kind == "link" and str(path.readlink()) == self.proof
        if self.kind == "contents":
            return path.is_dir() and all(self._covers_file_in(path, file) for file in _files_in(path))
        if not path.is_file():
            return self.kind == "folder" and path.is_dir() and set(_files_in(path)) <= set(self.proof)
        if self.kind == "file":
            return self._is_same_file(path)
        if self.kind == "record":
            return _begins_like_a_record(path)
        if self.kind == "log":
            return self._is_same_log(path)
        return self.kind == "named"

    def _covers_file_in(self, folder: Path, file: str) -> bool:
        proof = self.proof.get(file)
        kind: Kind = "link" if isinstance(proof, str) else "file"
        return proof is not None and Claim(file, kind, proof).covers(folder / file)

    def _is_same_file(self, path: Path) -> bool:
        size, modified, sha256 = self.proof
        stat = path.stat()
        if stat.st_size != size:
            return False
        is_large_and_untouched = size >= _LARGE_FILE_BYTES and stat.st_mtime_ns == modified
        return bool(is_large_and_untouched or file_hash(path) == sha256)

    def _is_same_log(self, path: Path) -> bool:
        line = _first_line(path)
        keys = json_keys(line)
        if keys:
            return bool(keys == self.proof)
        # A crash may leave a log empty, cut within its first line, or filled with zeros.
        return line[:1] in (b"", b"{", b"\0") and not line.endswith(b"\n")


def claim_kind_for(path: Path) -> Kind:
    """Return the kind of claim that suits a file which was written without one, going by its name and opening."""
    if path.name in LOGS:
        return "log"
    return "record" if is_record(path) else "file"


def json_keys(line: bytes) -> list[str]:
    """Return the sorted keys of a line that is a JSON object, and none for any other line."""
    try:
        return sorted(json.loads(line).keys())
    except (ValueError, AttributeError, RecursionError):
        return []


def claims_in(folder: Path) -> dict[str, list[Claim]]:
    """Return the claims on each name, newest first. In a folder with no manifest, the migration says what is ours."""
    claims: dict[str, list[Claim]] = defaultdict(list)
    lines = _read_lines(folder)
    if not _has_header(lines):
        for path in old_files(folder):
            claims[path.name] = [Claim.of(path, "named")]
    for line in lines:
        try:
            claim = Claim(**json.loads(line))
            if claim.kind == "gone":
                claims[claim.name] = []
            else:
                claims[claim.name].insert(0, claim)
        except (ValueError, TypeError):  # This is the header, or a line that a crash cut short.
            continue
    return claims


def add_claims(folder: Path, *claims: Claim) -> None:
    """Append claims to a folder's manifest, and begin the manifest if there is none.

    It takes one write in append mode, so ranks and commands that share a folder need no lock.
    """
    stored_lines = _read_lines(folder)
    if _has_header(stored_lines):
        new_lines = []
        existing = claims_in(folder)
    else:
        # A new manifest first takes in what an earlier release wrote, here and in the folders inside this one.
        new_lines = [_HEADER]
        existing = {}
        for name in INNER_FOLDERS:
            if old_files(folder / name):
                add_claims(folder / name)
        old_claims = [Claim.of(path, claim_kind_for(path)) for path in old_files(folder)]
        claims = (*old_claims, *claims)

    for claim in claims:
        earlier = existing.get(claim.name)
        if not earlier or earlier[0] != claim:
            new_lines.append(json.dumps(vars(claim)).encode())
    if new_lines:
        # A newline comes before each line and not after it, so a line that a crash cut short spoils no other.
        separator = b"\n" if any(stored_lines) else b""
        with writing(folder):
            append_whole(folder / WRITTEN_FILES, separator + b"\n".join(new_lines), sync=True)


def _read_lines(folder: Path) -> list[bytes]:
    """Return the lines of a folder's manifest. Raise if something else has the manifest's name."""
    path = folder / WRITTEN_FILES
    if not os.path.lexists(path):
        return []
    if path.is_file() and not path.is_symlink():
        content = path.read_bytes()
        lines = content.split(b"\n")
        if content.lstrip().startswith(_HEADER) or all(_could_be_ours(line) for line in lines):
            return lines
    raise TiltyardError(f"{path} is damaged, or is from a newer Tiltyard. Move it, upgrade, or use another --out.")


def _has_header(lines: list[bytes]) -> bool:
    """Return whether the manifest's first write took place. A full disk may have left the file without it."""
    return any(line.startswith(_HEADER) for line in lines)


def _could_be_ours(line: bytes) -> bool:
    """Return whether a line is the header or a claim, or as much of one as fitted on the disk."""
    return any(line.startswith(opening) or opening.startswith(line) for opening in (_HEADER, _CLAIM_OPENING))


def _begins_like_a_record(path: Path) -> bool:
    """Return whether a file opens as a record does, or with as much of that as a crash may have left."""
    with path.open("rb") as file:
        opening = file.read(64).rstrip(b"\0")
    without_spaces = b"".join(opening.split())
    return _RECORD_OPENING.startswith(without_spaces[: len(_RECORD_OPENING)])


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(_MAX_LINE_BYTES)


def _files_in(folder: Path) -> list[str]:
    """Return the relative path of every file and link under a folder."""
    files = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return sorted(path.relative_to(folder).as_posix() for path in files)
