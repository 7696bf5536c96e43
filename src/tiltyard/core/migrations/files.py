"""Recognise the files that 0c775cb wrote. It kept no list of them, so they are known by their contents and neighbours.

The names here are those that it used, and do not follow today's.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiltyard.core.filenames import WRITTEN_FILES, present

# These hold no record of their own, so the one in the folder above vouches for their files.
INNER_FOLDERS = ("boards", "films", "tensorboard")
_RECORDS = (
    *("run.json", "duel.json", "lineage.json", "ledger.json", ".finished.json"),
    *("request.json", "verdict.json", "chain.json", "policy.json", "eval.json"),
)
_SHARD = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_WHOLE_MODEL = ("config.json", "model.safetensors", _SHARD, "model.safetensors.index.json")
_BESIDE_WEIGHTS = (
    *("lineage.json", "generation_config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)
_GGUF = ("model-F16.gguf", "model-Q8_0.gguf", "Modelfile")
_STEP = "step-" + "[0-9]" * 8
_CHECKPOINT = ("state.json", "state.safetensors", "shard-*.safetensors")
_DUEL = ("items.jsonl", "challenger.jsonl", "king.jsonl", "challenger.rank[0-9]*.jsonl", "king.rank[0-9]*.jsonl")
_AGENT_DUEL = ("generated-samples.jsonl", "remote-logs.txt", "progress.jsonl")
_REPORT_TITLE = " · Tiltyard</title>\n<style>".encode()
_PREDICTION_COLUMNS = re.compile(rb'prediction(": .*\s*"|[,\t])(new_)*cut_short(": (true|false)|\r\n)')


def old_files(folder: Path) -> list[Path]:
    """Return the files and checkpoints that 0c775cb can have written here, going by how far its records say it got."""
    names = [name for name in _RECORDS if _record(folder / name)]
    names += _vouched_for(folder)
    files = [path for path in present(folder, dict.fromkeys(names)) if _is_plain_file(path)]
    return files + [step for step in folder.glob(_STEP) if _is_checkpoint(step)]


def old_report(path: Path) -> list[Path]:
    """Return `path` in a list if it is a report, which is known by its title."""
    return [path] if _REPORT_TITLE in _head(path, 4096) else []


def old_predictions(path: Path) -> list[Path]:
    """Return `path` in a list if it holds predictions, which are known by their last two columns."""
    return [path] if _PREDICTION_COLUMNS.search(_head(path, 2**20)) else []


def old_pack(path: Path) -> list[Path]:
    """Return `path` in a list if it is an agent's pack, which is known by its first keys."""
    return [path] if _head(path, 64).startswith(b'{"format_version": 1, "sample_id": ') else []


def old_king_link(link: Path, kings: list[str], events: list[dict[str, Any]]) -> list[Path]:
    """Return `link` in a list if it leads to a model that a recipe's ledger names as a present or past king."""
    named = [*kings, *(event.get("deposed") for event in events)]
    return [link] if link.is_symlink() and str(link.readlink()) in named else []


def old_trajectories(
    manifest: Path, shards: Mapping[Path, str], listed_hashes: Collection[str], other_sources: list[dict[str, Any]]
) -> list[Path]:
    """Return the imported shards that the manifest lists, and the manifest if none of its sources has a repository.

    `shards` gives each file's SHA-256.
    """
    found = [path for path, sha256 in shards.items() if sha256 in listed_hashes]
    if (listed_hashes or other_sources) and all(source.get("repo", "") is None for source in other_sources):
        found.append(manifest)
    return found


def old_robot_stores(stores: list[Path], instructions_for: Callable[[list[str]], str]) -> Iterator[Path]:
    """Yield the zarr stores that say what they are and hold nothing but arrays, and the instructions beside them.

    `instructions_for` returns the text of instructions.json for a list of tasks.
    """
    for store in stores:
        if store.is_symlink():
            continue
        with suppress(OSError, ValueError, LookupError, TypeError):
            attributes = json.loads((store / ".zattrs").read_bytes())
            names = (path.name for path in store.rglob("*") if path.is_file())
            if attributes["format_version"] and all(re.fullmatch(r"\.z[a-z]+|[\d.]+", name) for name in names):
                yield store
                instructions = store.with_name("instructions.json")
                if instructions.read_text("utf-8") == instructions_for(attributes["tasks"]):
                    yield instructions


def _vouched_for(folder: Path) -> Iterator[str]:
    """Yield the names of the files that the records in a folder, or just above it, vouch for."""
    if run := _record(folder / "run.json"):
        yield from _files_of_run(folder, run)
    elif _record(folder / "lineage.json").get("source"):  # An export.
        yield from (*_WHOLE_MODEL, *_BESIDE_WEIGHTS, *_GGUF)
    if _record(folder / "config.json").get("kind") == "robot":
        yield from ("config.json", "model.safetensors", "tokenizer.json")
    if duel := _record(folder / "duel.json"):
        yield from _files_of_duel(duel)
    if _record(folder / "verdict.json"):
        yield "scoring-results.jsonl"
        if _record(folder / "request.json"):
            yield from _AGENT_DUEL
    if _record(folder / "chain.json"):
        yield "conversations.jsonl"
    if _record(folder / "policy.json"):
        yield "turns.jsonl"
    for task in _record(folder / "eval.json").get("result", {}).get("tasks", ()):
        yield f"{task}.gif"

    if (folder.parent / WRITTEN_FILES).exists():  # The old files here were claimed when that list was begun.
        return
    if folder.name in ("boards", "films") and _record(folder.parent / "duel.json"):
        yield from ("challenger-*.svg", "challenger-*.gif", "king-*.svg", "king-*.gif")
    if folder.name == "tensorboard" and _record(folder.parent / "run.json"):
        yield "events.out.tfevents.*"


def _files_of_run(folder: Path, run: dict[str, Any]) -> Iterator[str]:
    yield "smoke-test"
    if "steps" in run:
        yield from ("metrics.jsonl", "report.html")
        if run.get("kind") == "grpo":
            yield "completions.jsonl"
    if "reference_seconds" in run:
        yield "reference.safetensors"
    if not _record(folder / "lineage.json"):  # It never got as far as saving.
        return
    yield from _ADAPTER if (folder / "adapter_config.json").exists() else _WHOLE_MODEL
    yield from _BESIDE_WEIGHTS
    if run.get("kind") == "chess":
        yield from ("model.py", "pytorch_model.bin")
    with suppress(OSError):
        if (folder / "holdout.jsonl").read_bytes().count(b"\n") == run.get("held_out"):
            yield "holdout.jsonl"


def _files_of_duel(duel: dict[str, Any]) -> Iterator[str]:
    yield from _DUEL
    if "result" in duel:
        yield "report.html"
        if duel.get("metric") == "score as White":
            yield "games.pgn"
    if "workspace" in duel.get("settings", ()):  # An agent's duel.
        yield "progress.jsonl"


def _is_checkpoint(folder: Path) -> bool:
    """Return whether a folder holds a checkpoint and nothing else."""
    return bool(_record(folder / "state.json")) and len(present(folder, _CHECKPOINT)) == len(list(folder.iterdir()))


def _record(path: Path) -> dict[str, Any]:
    """Return the record in a file as it was stored, or an empty one if the file holds anything else."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file():
            record = json.loads(path.read_bytes())
            if next(iter(record), None) == "format_version":
                return dict(record)
    return {}


def _head(path: Path, size: int) -> bytes:
    if not _is_plain_file(path):
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
