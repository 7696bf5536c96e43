"""Pack files. Rows wait on disk until their order is known, so a pack of any size takes little memory."""

import heapq
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample, phase_of
from tiltyard.core import owned
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.core.storage import FORMAT
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.files.sources import read_file
from tiltyard.data.messages import BadRow, conversation
from tiltyard.data.rows import Message

PackRow = dict[str, Any]
_COLUMNS = ("sample_id", "messages", "completion", "chosen", "rejected")


@dataclass
class PackResult:
    out: Path
    rows: int
    kinds: dict[str, int]
    sha256: str
    shortfall: dict[str, int] = field(default_factory=dict)
    """How many fewer than were asked for."""
    dropped: list[str] = field(default_factory=list)


def pack_row(sample: Sample, kind: str, messages: list[Message], **answers: str) -> PackRow:
    return {
        "format_version": FORMAT,
        "sample_id": sample.id,
        "instance_id": sample.instance_id,
        "source": sample.id.partition("/")[0],
        "kind": kind,
        "phase": phase_of(messages),
        "salt": sample.salt,
        "rewrite_mode": sample.contract.mode,
        "submit_marker": sample.contract.marker,
        "submit_command": sample.contract.command,
        "messages": [{"role": message["role"], "content": message["content"]} for message in messages],
        **answers,
    }


def write_pack(path: Path, rows: Iterable[tuple[int, PackRow]], overwrite: bool) -> PackResult:
    """Rows come with a key, and are written in its order. Those with one key stay together."""
    places: list[tuple[int, int]] = []
    kinds: Counter[str] = Counter()
    with owned.scratch(path.parent) as made:
        whole = made / path.name
        with tempfile.TemporaryFile(dir=made) as spool, whole.open("wb") as file:
            for key, row in rows:
                places.append((key, spool.tell()))
                spool.write(json.dumps(row).encode() + b"\n")
                kinds[str(row.get("kind"))] += 1
            for _, offset in sorted(places):
                spool.seek(offset)
                file.write(spool.readline())
        if not places:
            raise TiltyardError("No trajectory gave a row. Check the data, and `draw.held_out` in the profile.")
        sha256 = file_hash(whole)
        if path.exists() and not overwrite and file_hash(path) != sha256:
            raise TiltyardError(f"{path} holds a different pack. Use another --seed or --out-dir, or pass --overwrite.")
        if path.is_file() and not path.is_symlink():  # Format 1 kept no record of its packs.
            with path.open("rb") as old:
                owned.adopt(*[path] * old.read(64).startswith(b'{"format_version": 1, "sample_id": '))
        owned.install(made, path.parent)
    return PackResult(path, len(places), dict(sorted(kinds.items())), sha256)


def shortfall(wanted: Mapping[str, int], got: Mapping[str, int]) -> dict[str, int]:
    short = {name: number - got.get(name, 0) for name, number in wanted.items() if number > got.get(name, 0)}
    for name, number in short.items():
        warn(f"{name}: {number:,} short. The data gave {got.get(name, 0):,} of the {wanted[name]:,} asked for.")
    return short


def read_pack(path: Path, *needed: str) -> Iterator[Record]:
    """Rows that each have text in the `needed` columns, or a conversation in `messages`."""
    if not path.is_file():
        raise TiltyardError(f"{path} is not a file. Give a pack that `tiltyard agent` wrote.")
    for record in read_file(path, _COLUMNS):
        row = record.fields = {column_key(name): value for name, value in record.fields.items()}
        try:
            if record.fault:
                raise BadRow(record.fault)
            if str(row.get("format_version", FORMAT)) != str(FORMAT):
                raise BadRow("the row was written by another version of Tiltyard. Upgrade, or pack again.")
            for name in needed:
                if not row.get(name) or not (name == "messages" or isinstance(row[name], str)):
                    raise BadRow(f"the row has no {name}. This command needs a pack with {', '.join(needed)}.")
            if "messages" in needed:
                row["messages"] = conversation(row["messages"])
        except BadRow as error:
            raise TiltyardError(f"{record.where}: {error}") from error
        yield record


def newest_pack(folder: Path, pattern: str, command: str) -> Path:
    found = max(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns, default=None)
    if not found:
        raise TiltyardError(f"{folder} holds no {pattern}. Run `tiltyard agent {command}` first, or give --pack.")
    say(f"Using the newest pack, {found}.")
    return found


class BottomK:
    """Keeps the `size` values with the lowest ranks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._heap: list[tuple[int, Any]] = []

    def admits(self, rank: int) -> bool:
        return len(self._heap) < self.size or (self.size > 0 and rank < -self._heap[0][0])

    def offer(self, rank: int, value: Any) -> None:
        if self.admits(rank):
            (heapq.heappush if len(self._heap) < self.size else heapq.heapreplace)(self._heap, (-rank, value))

    def values(self) -> list[Any]:
        return [value for _, value in self._heap]
