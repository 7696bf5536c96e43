"""Recorded trajectories in the competition's layout, `SOURCE/data/train-*.parquet`.

The data set may be far larger than memory, so it is streamed, and a row's messages are decoded only on request.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import assistant_indices, assistant_texts
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import seed_of
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import BadRow, as_text, is_blank, unpack
from tiltyard.data.rows.row import Message

# `seed_of` gives a number below 2**SEED_BITS.
SEED_BITS = 63
_MESSAGE_COLUMNS = ("messages", "turns", "conversation", "trajectory")
_METADATA_COLUMNS = ("instance_id", "family", "repo", "language", "first_edit")
_BATCH_ROWS = 64


@dataclass(frozen=True, slots=True)
class DatasetEntry:
    """Where a trajectory lies, and what is known of it without decoding its messages."""

    shard: str
    row: int
    instance_id: str
    """The task that the agent worked on. Several trajectories may share one."""
    family: str
    """How the task was made; see `family_of`."""
    repo: str
    language: str
    first_edit: int | None = None

    @property
    def source(self) -> str:
        """The folder of the data set that holds the shard."""
        return self.shard.partition("/")[0]

    def sample_id(self, turn: int) -> str:
        """Return the id of the sample that ends before a turn."""
        return f"{self.shard}:{self.row}:{turn}"


@dataclass
class Trajectory:
    """One recorded session of an agent. Its turns are numbered from 0."""

    entry: DatasetEntry
    messages: list[Message]

    @cached_property
    def turn_indices(self) -> list[int]:
        """The position of each of the agent's turns among the messages."""
        return assistant_indices(self.messages)

    @property
    def first_edit(self) -> int:
        """The first turn that edits, counted from 1, as the data set states it or else as the commands show."""
        return first_edit(self.messages) if self.entry.first_edit is None else self.entry.first_edit

    def prefix(self, turn: int) -> list[Message]:
        """Return the messages before a turn."""
        return self.messages[: self.turn_indices[turn]]


def first_edit(messages: list[Message]) -> int:
    """Return the first turn that edits, counted from 1, or 0 if none does."""
    return next((turn for turn, text in enumerate(assistant_texts(messages), start=1) if turn_edits(text)), 0)


def family_of(instance_id: str) -> str:
    """Return how an instance's bug was made, as its id tells: `pr`, `lm`, `combine` or `mechanical`."""
    for part in reversed(instance_id.split(".")[1:]):
        for prefix in ("pr_", "lm_", "combine"):
            if part.startswith(prefix):
                return prefix.rstrip("_")
    return "mechanical" if "." in instance_id else "pr"


class TrajectoryDataset:
    """The shards under one folder, with their instances split into those for training and those held out."""

    def __init__(self, root: Path, profile: Profile) -> None:
        self.root = root
        self.rules = profile.draw
        self.shards = sorted(path.relative_to(root).as_posix() for path in root.glob("*/data/train-*.parquet"))
        if not self.shards:
            raise TiltyardError(
                f"{root} holds no SOURCE/data/train-*.parquet files. "
                "Give --dataset-root, or convert your traces with `tiltyard agent import`."
            )
        self.blocked = _blocked_instances(root / "manifest.json")
        self._warnings = ReadReport()

    def held_out(self, instance_id: str) -> bool:
        """Return whether an instance is kept for the gates. No seed enters this, so every command agrees on it."""
        return seed_of("held out", instance_id) < self.rules.held_out * 2**SEED_BITS

    def entries(self, held_out: bool, seed: str) -> list[DatasetEntry]:
        """Return one trajectory of each instance on one side of the split, in a seeded order."""
        eligible = []
        for shard in self.shards:
            for entry, _ in self.scan(shard, with_messages=False):
                if entry.instance_id not in self.blocked and self.held_out(entry.instance_id) == held_out:
                    eligible.append(entry)
        eligible.sort(key=lambda entry: seed_of(seed, entry.shard, entry.row))
        by_instance = {entry.instance_id: entry for entry in eligible}
        return sorted(by_instance.values(), key=lambda entry: seed_of(seed, entry.instance_id))

    def load(self, entry: DatasetEntry) -> Trajectory:
        """Read and decode one trajectory."""
        return next(decode() for other, decode in self.scan(entry.shard, start=entry.row) if other.row == entry.row)

    def scan(
        self, shard: str, with_messages: bool = True, start: int = 0
    ) -> Iterator[tuple[DatasetEntry, Callable[[], Trajectory]]]:
        """Yield a shard's rows from the row group that holds row `start`, each with a function that decodes it."""
        path = self.root / shard
        with _clear_read_errors(path), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            message_column = next((name for name in _MESSAGE_COLUMNS if name in names), None)
            if not message_column or "instance_id" not in names:
                raise TiltyardError(f"{path} needs the columns instance_id and messages, and has {', '.join(names)}.")
            metadata_columns = [name for name in _METADATA_COLUMNS if name in names]
            columns = [*metadata_columns, message_column] if with_messages else metadata_columns

            row = 0
            first_group = 0
            while start and row + file.metadata.row_group(first_group).num_rows <= start:
                row += file.metadata.row_group(first_group).num_rows
                first_group += 1

            for group in range(first_group, file.num_row_groups):
                for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False):
                    for index, cells in enumerate(batch.select(metadata_columns).to_pylist()):
                        entry = self._entry(shard, row + index, cells)
                        yield entry, partial(self._decode, entry, batch, message_column, index)
                    row += len(batch)

    def _entry(self, shard: str, row: int, cells: dict[str, Any]) -> DatasetEntry:
        """Return a row's entry. What the row does not state follows from its id and its source."""
        instance_id = str(cells["instance_id"] or f"{shard}:{row}")
        source = shard.partition("/")[0]
        language = cells.get("language") or ("rust" if source.endswith("-rs") else "python")
        edit_turn = cells.get("first_edit")
        return DatasetEntry(
            shard,
            row,
            instance_id,
            family=cells.get("family") or ("pr" if source in self.rules.pr_sources else family_of(instance_id)),
            repo=cells.get("repo") or instance_id.partition(".")[0],
            language=str(language).lower(),
            first_edit=None if edit_turn is None else int(edit_turn),
        )

    def _decode(self, entry: DatasetEntry, batch: pa.RecordBatch, column: str, index: int) -> Trajectory:
        path = self.root / entry.shard
        try:
            stored = unpack(batch[column][index].as_py(), "the conversation") or []
            if not isinstance(stored, list) or not all(isinstance(message, dict) for message in stored):
                raise BadRow("the conversation must be a list of messages, each with a role and content.")
            texts = [as_text(message.get("content")) for message in stored]
        except BadRow as error:
            raise TiltyardError(f"{path}, row {entry.row}: {error}") from error
        messages = []
        for message, text in zip(stored, texts, strict=True):
            for key, value in message.items():
                if key not in ("role", "content") and not is_blank(value):
                    remedy = " `tiltyard agent import` converts tool calls." if key == "tool_calls" else ""
                    self._warnings.note(f"the key {key[:40]!a} of messages is not used.{remedy}", str(path))
            if text.strip():
                role = message.get("role")
                messages.append({"role": role if role in ("system", "assistant") else "user", "content": text})
        return Trajectory(entry, messages)


def _blocked_instances(manifest: Path) -> set[str]:
    """Return the instances that the manifest marks as leaking a benchmark.

    A manifest describes every row, so each of its objects is discarded as soon as it is parsed.
    """
    blocked: set[str] = set()

    def collect(value: dict[str, Any]) -> None:
        if value.get("blocked"):
            blocked.add(str(value.get("iid")))

    if manifest.exists():
        with _clear_read_errors(manifest):
            json.loads(manifest.read_bytes(), object_hook=collect)
    return blocked


@contextmanager
def _clear_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Fetch or import it again.") from error
