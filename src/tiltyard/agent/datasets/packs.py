"""Write and read packs, the JSON Lines files of training rows.

A pack is shuffled by a seeded key on each row. Rows wait on disk until their order is known, so a pack of any size
takes little memory.
"""

import heapq
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample, phase_of
from tiltyard.core import safe_files
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.core.migrations.files import old_pack
from tiltyard.core.migrations.records import PACK_VERSION
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.files.sources import read_file
from tiltyard.data.rows.messages import BadRow, conversation
from tiltyard.data.rows.row import Message

PackRow = dict[str, Any]
# A row, after the key that decides its place in the pack.
KeyedRow = tuple[int, PackRow]
_COLUMNS = ("sample_id", "messages", "completion", "chosen", "rejected")


@dataclass
class PackResult:
    """A pack that was written: its file, its rows of each kind, and what was left out."""

    out: Path
    rows: int
    kinds: dict[str, int]
    sha256: str
    shortfall: dict[str, int] = field(default_factory=dict)
    """How many fewer than were asked for."""
    dropped: list[str] = field(default_factory=list)


def pack_row(sample: Sample, kind: str, messages: list[Message], **answers: str) -> PackRow:
    """Return the row that teaches `answers` after `messages`, labelled with its sample's contract."""
    return {
        "format_version": PACK_VERSION,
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


def write_pack(path: Path, rows: Iterable[KeyedRow], overwrite: bool) -> PackResult:
    """Write the rows in the order of their keys. Those with one key stay together, in the order they came."""
    keyed_offsets: list[tuple[int, int]] = []
    kinds: Counter[str] = Counter()
    with safe_files.scratch(path.parent) as scratch:
        new_pack = scratch / path.name
        with tempfile.TemporaryFile(dir=scratch) as spool, new_pack.open("wb") as file:
            for key, row in rows:
                keyed_offsets.append((key, spool.tell()))
                spool.write(json.dumps(row).encode() + b"\n")
                kinds[str(row.get("kind"))] += 1
            for _, offset in sorted(keyed_offsets):
                spool.seek(offset)
                file.write(spool.readline())
        if not keyed_offsets:
            raise TiltyardError("No trajectory gave a row. Check the data, and `draw.held_out` in the profile.")
        sha256 = file_hash(new_pack)
        if path.exists() and not overwrite and file_hash(path) != sha256:
            raise TiltyardError(f"{path} holds a different pack. Use another --seed or --out-dir, or pass --overwrite.")
        safe_files.adopt(*old_pack(path))
        safe_files.install(scratch, path.parent)
    return PackResult(path, len(keyed_offsets), dict(sorted(kinds.items())), sha256)


def shortfall(quotas: Mapping[str, int], written: Mapping[str, int]) -> dict[str, int]:
    """Return by how much each unfilled quota was missed, and warn of it."""
    missing = {}
    for name, quota in quotas.items():
        count = written.get(name, 0)
        if count < quota:
            missing[name] = quota - count
            warn(f"{name}: {missing[name]:,} short. The data gave {count:,} of the {quota:,} asked for.")
    return missing


def read_pack(path: Path, *needed: str) -> Iterator[Record]:
    """Yield a pack's rows. Each must have the `needed` columns: a conversation in `messages`, and text in others."""
    if not path.is_file():
        raise TiltyardError(f"{path} is not a file. Give a pack that `tiltyard agent` wrote.")
    for record in read_file(path, _COLUMNS):
        row = {column_key(name): value for name, value in record.fields.items()}
        record.fields = row
        try:
            if record.fault:
                raise BadRow(record.fault)
            if str(row.get("format_version", PACK_VERSION)) != str(PACK_VERSION):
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
    """Return the newest file that matches. If there is none, the error names the `command` that writes one."""
    newest = max(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns, default=None)
    if not newest:
        raise TiltyardError(f"{folder} holds no {pattern}. Run `tiltyard agent {command}` first, or give --pack.")
    say(f"Using the newest pack, {newest}.")
    return newest


class BottomK:
    """Keeps the `size` values with the lowest ranks. With hashes for ranks, that is a uniform sample of a stream."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Ranks are negated, so that the highest is at the top of the heap.
        self._heap: list[tuple[int, Any]] = []

    def admits(self, rank: int) -> bool:
        """Return whether a value of this rank would be kept."""
        return len(self._heap) < self.size or (self.size > 0 and rank < -self._heap[0][0])

    def offer(self, rank: int, value: Any) -> None:
        """Keep the value if there is room, or if it ranks below one that is kept."""
        if len(self._heap) < self.size:
            heapq.heappush(self._heap, (-rank, value))
        elif self.admits(rank):
            heapq.heapreplace(self._heap, (-rank, value))

    def values(self) -> list[Any]:
        """Return the kept values, in no particular order."""
        return [value for _, value in self._heap]
