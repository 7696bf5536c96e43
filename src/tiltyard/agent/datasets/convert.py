"""`agent import`: convert traces to one source of the data set.

A source is a folder of Parquet shards in the competition's layout, with an entry in the data set's `manifest.json`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from tiltyard.agent.datasets.dataset import family_of, first_edit
from tiltyard.agent.datasets.traces import read_traces, to_trace
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import ImportSettings
from tiltyard.agent.turns.protocol import assistant_indices, assistant_texts
from tiltyard.core import safe_files
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.core.migrations.files import old_trajectories
from tiltyard.core.storage import locked, write_text
from tiltyard.data.files.sources import find_files
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import BadRow

_SHARD_ROWS = 2500
_ROW_GROUP_ROWS = 100
_MESSAGE = pa.struct([("role", pa.string()), ("content", pa.string())])
_SCHEMA = pa.schema(
    [
        ("instance_id", pa.string()),
        ("messages", pa.list_(_MESSAGE)),
        ("first_edit", pa.int32()),
        ("family", pa.string()),
        ("repo", pa.string()),
        ("language", pa.string()),
    ]
)


@dataclass
class ImportResult:
    """An imported source: its folder, its trajectories and their turns, and what was left out."""

    out: Path
    rows: int
    turns: int
    dropped: list[str]


def import_traces(data: str | Path, **options: Any) -> ImportResult:
    """Convert recorded agent runs. Options are `tiltyard agent import`'s flags."""
    settings = ImportSettings.parse({"data": data, **options})
    files = find_files(str(data), (".json", ".jsonl", ".traj"))
    if not files:
        raise TiltyardError(f"{data} matches no files. Give a file, a folder or a quoted glob.")
    source = settings.source or _default_source_name(Path(data), files)
    root = settings.dataset
    manifest_path = root / "manifest.json"
    folder = root / source / "data"
    dropped = ReadReport()
    rows = _convert_files(files, settings, settings.load_profile(), dropped)
    with locked(root, settings), safe_files.scratch(root) as scratch:
        others, imported_hashes = _read_manifest(manifest_path, source)
        shards = list(_write_shards(rows, scratch, source))
        if not shards:
            raise TiltyardError(f"{data} holds no usable trajectory. Dropped: {'; '.join(dropped.lines())}.")

        old_hashes = {file: file_hash(file) for file in sorted(folder.glob("train-*.parquet"))}
        safe_files.adopt(*old_trajectories(manifest_path, old_hashes, imported_hashes, others["sources"]))
        if list(old_hashes.values()) != [shard["sha256"] for shard in shards]:
            safe_files.require_free(*old_hashes)
            if old_hashes and not settings.overwrite:
                raise TiltyardError(f"{folder} holds other trajectories. Use another --source, or pass --overwrite.")
        safe_files.install(scratch, folder, old_hashes)

        total = sum(shard["rows"] for shard in shards)
        entry = {
            "name": source,
            "repo": None,
            "shard_glob": f"{source}/data/train-*.parquet",
            "total_rows": total,
            "shards": shards,
        }
        manifest = others | {"sources": [*others["sources"], entry], "total_rows": others["total_rows"] + total}
        if manifest_path.exists() and not safe_files.is_ours(manifest_path):
            warn(
                f"{manifest_path} is not Tiltyard's, so {source} is not added to it. "
                "Tiltyard finds the rows all the same."
            )
        else:
            write_text(manifest_path, json.dumps(manifest))
    dropped.report()
    turns = sum(row["asst"] for shard in shards for row in shard["rows_meta"])
    return ImportResult(root / source, total, turns, dropped.lines())


def _default_source_name(data: Path, files: list[Path]) -> str:
    """Return the name of the file or folder, or for a glob that of the first match's folder, made safe for a path."""
    path = data.resolve() if data.exists() else files[0].resolve().parent
    stem = path.name.lstrip(".").partition(".")[0]
    return re.sub(r"[^\w-]+", "-", stem)


def _convert_files(
    files: list[Path], settings: ImportSettings, profile: Profile, dropped: ReadReport
) -> Iterator[dict[str, Any]]:
    """Yield a row of the data set for the first usable trace of each instance."""
    seen_instances = set()
    for path in files:
        for record in read_traces(path, dropped):
            try:
                trace = to_trace(record, path, profile, settings.brief, dropped)
            except BadRow as error:
                if not settings.skip_bad_rows:
                    raise TiltyardError(f"{record.where}: {error} (--skip-bad-rows leaves such rows out.)") from error
                dropped.add("that could not be read", f"{record.where}: {str(error).rstrip('.')}")
                continue
            instance_id = trace.instance_id
            if len(assistant_texts(trace.messages)) < 2:
                dropped.add("with fewer than two turns by the agent", record.where)
            elif instance_id in seen_instances:
                dropped.add("of an instance that was already read", record.where)
            else:
                seen_instances.add(instance_id)
                yield {
                    "instance_id": instance_id,
                    "messages": trace.messages,
                    "first_edit": first_edit(trace.messages),
                    "family": family_of(instance_id),
                    "repo": re.sub(r"-\d+$", "", instance_id.partition(".")[0]),
                    "language": trace.language,
                }


def _write_shards(rows: Iterator[dict[str, Any]], folder: Path, source: str) -> Iterator[dict[str, Any]]:
    """Write the rows to Parquet files in `folder`, and yield each file's entry for the manifest."""
    # Each pass takes a shard's first row here, and its others from the same iterator below.
    for number, first_row in enumerate(rows):
        path = folder / f"train-{number:05d}.parquet"
        shard_rows = chain([first_row], islice(rows, _SHARD_ROWS - 1))
        metadata: list[dict[str, Any]] = []
        with ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
            while row_group := list(islice(shard_rows, _ROW_GROUP_ROWS)):
                writer.write_table(pa.Table.from_pylist(row_group, _SCHEMA))
                metadata += map(_row_metadata, row_group)
        yield {
            "path": f"{source}/data/{path.name}",
            "rows": len(metadata),
            "sha256": file_hash(path),
            "rows_meta": metadata,
        }


def _row_metadata(row: dict[str, Any]) -> dict[str, Any]:
    """Return what the competition's manifest says of a row, under its keys.

    `iid` is the instance, and `asst` the number of the agent's turns. `chars_at` and `chars_pre` are the lengths of the
    prefixes for the phases `at_edit` and `pre_edit`.
    """
    messages = row["messages"]
    turn_indices = assistant_indices(messages)

    def chars_before(turn: int) -> int:
        turn = min(max(1, turn), len(turn_indices) - 1)
        return sum(len(message["content"]) for message in messages[: turn_indices[turn]])

    return {
        "iid": row["instance_id"],
        "asst": len(turn_indices),
        "first_edit": row["first_edit"],
        "family": row["family"],
        "repo": row["repo"],
        "language": row["language"],
        "verified": None,
        "chars_at": chars_before(row["first_edit"]),
        "chars_pre": chars_before(row["first_edit"] - 2),
    }


def _read_manifest(path: Path, source: str) -> tuple[dict[str, Any], list[str]]:
    """Return the manifest without `source`, and the hashes of the shards that were imported under that name."""
    try:
        manifest: Any = json.loads(path.read_bytes()) if path.exists() else {"version": 1, "sources": []}
        others = [entry for entry in manifest["sources"] if entry["name"] != source]
        imported = [entry for entry in manifest["sources"] if entry["name"] == source and entry["repo"] is None]
        hashes = [shard["sha256"] for entry in imported for shard in entry["shards"]]
        return manifest | {"sources": others, "total_rows": sum(entry["total_rows"] for entry in others)}, hashes
    except (ValueError, KeyError, TypeError) as error:
        raise TiltyardError(f"{path} is damaged. Restore it, or import into another --dataset-root.") from error
