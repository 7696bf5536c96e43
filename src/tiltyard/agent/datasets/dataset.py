"""Trajectories in the official Parquet layout, streamed. A row's messages are decoded only when they are asked for."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import assistant_texts
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import seed_of
from tiltyard.data.dropped import Dropped
from tiltyard.data.messages import BadRow, as_text, is_blank, unpack
from tiltyard.data.rows import Message

_TALK = ("messages", "turns", "conversation", "trajectory")
_LIGHT = ("instance_id", "family", "repo", "language", "first_edit")
_BATCH = 64


@dataclass(frozen=True, slots=True)
class DatasetEntry:
    """A row without its messages."""

    shard: str
    row: int
    instance_id: str
    family: str
    repo: str
    language: str
    first_edit: int | None = None

    @property
    def source(self) -> str:
        return self.shard.partition("/")[0]

    def sample_id(self, turn: int) -> str:
        return f"{self.shard}:{self.row}:{turn}"


@dataclass
class Trajectory:
    entry: DatasetEntry
    messages: list[Message]

    @cached_property
    def turns(self) -> list[int]:
        """Where the agent's messages are."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    @property
    def first_edit(self) -> int:
        return first_edit(self.messages) if self.entry.first_edit is None else self.entry.first_edit

    def prefix(self, turn: int) -> list[Message]:
        return self.messages[: self.turns[turn]]


def first_edit(messages: list[Message]) -> int:
    """From 1, and 0 for none."""
    return next((at for at, text in enumerate(assistant_texts(messages), 1) if turn_edits(text)), 0)


def family_of(instance_id: str) -> str:
    for part in reversed(instance_id.split(".")[1:]):
        for start in ("pr_", "lm_", "combine"):
            if part.startswith(start):
                return start.rstrip("_")
    return "mechanical" if "." in instance_id else "pr"


class TrajectoryDataset:
    def __init__(self, root: Path, profile: Profile) -> None:
        self.root, self.rules = root, profile.draw
        self.shards = sorted(path.relative_to(root).as_posix() for path in root.glob("*/data/train-*.parquet"))
        if not self.shards:
            raise TiltyardError(
                f"{root} holds no SOURCE/data/train-*.parquet files. "
                "Give --dataset-root, or convert your traces with `tiltyard agent import`."
            )
        self.blocked, self._notes = _blocked(root / "manifest.json"), Dropped()

    def held_out(self, instance_id: str) -> bool:
        """No seed enters this, so every command agrees on it."""
        return seed_of("held out", instance_id) < self.rules.held_out * 2**63

    def entries(self, held_out: bool, seed: str) -> list[DatasetEntry]:
        """One rollout of each instance on one side of the split, in a seeded order."""
        found = [entry for shard in self.shards for entry, _ in self.scan(shard, messages=False)]
        found = [one for one in found if one.instance_id not in self.blocked]
        found = [one for one in found if self.held_out(one.instance_id) == held_out]
        found.sort(key=lambda one: seed_of(seed, one.shard, one.row))
        return sorted({one.instance_id: one for one in found}.values(), key=lambda one: seed_of(seed, one.instance_id))

    def load(self, entry: DatasetEntry) -> Trajectory:
        return next(load() for one, load in self.scan(entry.shard, start=entry.row) if one.row == entry.row)

    def scan(
        self, shard: str, messages: bool = True, start: int = 0
    ) -> Iterator[tuple[DatasetEntry, Callable[[], Trajectory]]]:
        """Rows from the row group that holds `start`, each with a function that decodes it."""
        with _explained(self.root / shard), ParquetFile(self.root / shard, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            talk = next((name for name in _TALK if name in names), None)
            if not talk or "instance_id" not in names:
                raise TiltyardError(
                    f"{self.root / shard} needs the columns instance_id and messages, and has {', '.join(names)}."
                )
            light, row, group = [name for name in _LIGHT if name in names], 0, 0
            while start and row + (size := file.metadata.row_group(group).num_rows) <= start:
                row, group = row + size, group + 1
            read = partial(file.iter_batches, _BATCH, columns=light + [talk] * messages, use_threads=False)
            for batch in chain.from_iterable(read([at]) for at in range(group, file.num_row_groups)):
                for at, cells in enumerate(batch.select(light).to_pylist()):
                    entry = self._entry(shard, row + at, cells)
                    yield entry, partial(self._decode, entry, batch, talk, at)
                row += len(batch)

    def _entry(self, shard: str, row: int, cells: dict[str, Any]) -> DatasetEntry:
        name, source = str(cells["instance_id"] or f"{shard}:{row}"), shard.partition("/")[0]
        family = cells.get("family") or ("pr" if source in self.rules.pr_sources else family_of(name))
        language = cells.get("language") or ("rust" if source.endswith("-rs") else "python")
        edit = cells.get("first_edit")
        repo = cells.get("repo") or name.partition(".")[0]
        return DatasetEntry(shard, row, name, family, repo, str(language).lower(), None if edit is None else int(edit))

    def _decode(self, entry: DatasetEntry, batch: pa.RecordBatch, talk: str, at: int) -> Trajectory:
        try:
            turns = unpack(batch[talk][at].as_py(), "the conversation") or []
            if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
                raise BadRow("the conversation must be a list of messages, each with a role and content.")
            pairs = [(turn.get("role"), as_text(turn.get("content"))) for turn in turns]
        except BadRow as error:
            raise TiltyardError(f"{self.root / entry.shard}, row {entry.row}: {error}") from error
        for key in (
            key for turn in turns for key in turn if key not in ("role", "content") and not is_blank(turn[key])
        ):
            remedy = " `tiltyard agent import` converts tool calls." * (key == "tool_calls")
            self._notes.note(f"the key {key[:40]!a} of messages is not used.{remedy}", str(self.root / entry.shard))
        pairs = [(role if role in ("system", "assistant") else "user", text) for role, text in pairs if text.strip()]
        return Trajectory(entry, [{"role": role, "content": text} for role, text in pairs])


def _blocked(manifest: Path) -> set[str]:
    """Instances that leak a benchmark. A manifest describes every row, so the rest are discarded as they are parsed."""
    blocked: set[str] = set()

    def note(value: dict[str, Any]) -> None:
        if value.get("blocked"):
            blocked.add(str(value.get("iid")))

    if manifest.exists():
        with _explained(manifest):
            json.loads(manifest.read_bytes(), object_hook=note)
    return blocked


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Fetch or import it again.") from error
