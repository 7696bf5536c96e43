"""`agent import`: traces to one source of the official layout, with its entry in the manifest."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from tiltyard.agent.datasets.dataset import family_of, first_edit
from tiltyard.agent.datasets.traces import read_traces, to_trace
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import ImportSettings
from tiltyard.agent.turns.protocol import assistant_texts
from tiltyard.core import owned
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.core.storage import locked, write_text
from tiltyard.data.dropped import Dropped
from tiltyard.data.files.sources import find_files
from tiltyard.data.messages import BadRow

_SHARD_ROWS, _GROUP_ROWS = 2500, 100
_MESSAGE = pa.struct([("role", pa.string()), ("content", pa.string())])
_TEXTS = [(name, pa.string()) for name in ("family", "repo", "language")]
_SCHEMA = pa.schema(
    [("instance_id", pa.string()), ("messages", pa.list_(_MESSAGE)), ("first_edit", pa.int32()), *_TEXTS]
)


@dataclass
class ImportResult:
    out: Path
    rows: int
    turns: int
    dropped: list[str]


def import_traces(data: str | Path, **options: Any) -> ImportResult:
    """Convert recorded agent runs. Options are `tiltyard agent import`'s flags."""
    settings = ImportSettings.parse({"data": data, **options})
    files, root, dropped = find_files(str(data), (".json", ".jsonl", ".traj")), settings.dataset, Dropped()
    if not files:
        raise TiltyardError(f"{data} matches no files. Give a file, a folder or a quoted glob.")
    named = Path(data).resolve() if Path(data).exists() else files[0].resolve().parent
    source = settings.source or re.sub(r"[^\w-]+", "-", named.name.lstrip(".").partition(".")[0])
    rows = _rows(files, settings, settings.rules(), dropped)
    with locked(root, settings), owned.scratch(root) as made:
        listing, folder = root / "manifest.json", root / source / "data"
        others, imported = _read_manifest(listing, source)
        shards = list(_write(rows, made, source))
        if not shards:
            raise TiltyardError(f"{data} holds no usable trajectory. Dropped: {'; '.join(dropped.lines())}.")
        old = {file: file_hash(file) for file in sorted(folder.glob("train-*.parquet"))}
        # Format 1 kept no record, but its manifest gives each shard's hash, and an imported source no repository.
        owned.adopt(*(file for file in old if old[file] in imported))
        sources = [one.get("repo", "") for one in others["sources"]]
        owned.adopt(*[listing] * (bool(imported or sources) and all(repo is None for repo in sources)))
        if list(old.values()) != [shard["sha256"] for shard in shards]:
            owned.require_free(*old)
            if old and not settings.overwrite:
                raise TiltyardError(f"{folder} holds other trajectories. Use another --source, or pass --overwrite.")
        owned.install(made, folder, old)
        total = sum(shard["rows"] for shard in shards)
        own = {"name": source, "repo": None, "shard_glob": f"{source}/data/train-*.parquet", "total_rows": total}
        manifest = others | {"sources": [*others["sources"], own | {"shards": shards}]}
        if listing.exists() and not owned.is_ours(listing):
            warn(f"{listing} is not Tiltyard's, so {source} is not added to it. Tiltyard finds the rows all the same.")
        else:
            write_text(listing, json.dumps(manifest | {"total_rows": others["total_rows"] + total}))
    dropped.report()
    turns = sum(row["asst"] for shard in shards for row in shard["rows_meta"])
    return ImportResult(root / source, total, turns, dropped.lines())


def _rows(files: list[Path], settings: ImportSettings, profile: Profile, dropped: Dropped) -> Iterator[dict[str, Any]]:
    seen = set()
    for path in files:
        for record in read_traces(path, dropped):
            try:
                trace = to_trace(record, path, profile, settings.brief, dropped)
            except BadRow as error:
                if not settings.skip_bad_rows:
                    raise TiltyardError(f"{record.where}: {error} (--skip-bad-rows leaves such rows out.)") from error
                dropped.add("that could not be read", f"{record.where}: {str(error).rstrip('.')}")
                continue
            name = trace.instance_id
            if len(assistant_texts(trace.messages)) < 2:
                dropped.add("with fewer than two turns by the agent", record.where)
            elif name in seen:
                dropped.add("of an instance that was already read", record.where)
            else:
                seen.add(name)
                row = {"instance_id": name, "messages": trace.messages, "first_edit": first_edit(trace.messages)}
                repo = re.sub(r"-\d+$", "", name.partition(".")[0])
                yield row | {"family": family_of(name), "repo": repo, "language": trace.language}


def _write(rows: Iterator[dict[str, Any]], folder: Path, source: str) -> Iterator[dict[str, Any]]:
    for number, first in zip(count(), rows):
        path = folder / f"train-{number:05d}.parquet"
        described: list[dict[str, Any]] = []
        shard = chain([first], islice(rows, _SHARD_ROWS - 1))
        with ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
            while group := list(islice(shard, _GROUP_ROWS)):
                writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
                described += map(_describe, group)
        place = f"{source}/data/{path.name}"
        yield {"path": place, "rows": len(described), "sha256": file_hash(path), "rows_meta": described}


def _describe(row: dict[str, Any]) -> dict[str, Any]:
    messages, edit = row["messages"], row["first_edit"]
    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    at, pre = (
        sum(len(message["content"]) for message in messages[: starts[min(max(1, turn), len(starts) - 1)]])
        for turn in (edit, edit - 2)
    )
    kept = {key: row[key] for key in ("first_edit", "family", "repo", "language")}
    return {"iid": row["instance_id"], "asst": len(starts), **kept, "verified": None, "chars_at": at, "chars_pre": pre}


def _read_manifest(path: Path, source: str) -> tuple[dict[str, Any], list[str]]:
    """The manifest without `source`, and the hashes of the shards that were imported under that name."""
    try:
        manifest: Any = json.loads(path.read_bytes()) if path.exists() else {"version": 1, "sources": []}
        others = [one for one in manifest["sources"] if one["name"] != source]
        own = [one for one in manifest["sources"] if one["name"] == source and one["repo"] is None]
        hashes = [shard["sha256"] for one in own for shard in one["shards"]]
        return manifest | {"sources": others, "total_rows": sum(one["total_rows"] for one in others)}, hashes
    except (ValueError, KeyError, TypeError) as error:
        raise TiltyardError(f"{path} is damaged. Restore it, or import into another --dataset-root.") from error
