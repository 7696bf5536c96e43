"""The names that each kind of folder holds. A command checks them before it starts, and format 1 is known by them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

RECORD = ".tiltyard-files.jsonl"
# Format 1 kept no record in these, so the one beside them vouches for their files.
INNER = ("boards", "films", "tensorboard")
_SHARD = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_WHOLE = ("config.json", "model.safetensors", _SHARD, "model.safetensors.index.json")
_BESIDE_WEIGHTS = (
    *("lineage.json", "generation_config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)
CONSTRAINT = "tiltyard_constraint.json"
MODEL = (*_ADAPTER, *_WHOLE, *_BESIDE_WEIGHTS, CONSTRAINT, "processor_config.json")
GGUF = ("model-F16.gguf", "model-Q8_0.gguf", "Modelfile")
STEP = "step-" + "[0-9]" * 8
_CHECKPOINT = ("state.json", "state.safetensors", "shard-*.safetensors")
DUEL = ("duel.json", "items.jsonl", "challenger.jsonl", "king.jsonl", "report.html")
AGENT_DUEL = (
    *("request.json", "verdict.json", "generated-samples.jsonl", "scoring-results.jsonl"),
    *("remote-logs.txt", "progress.jsonl"),
)
USAGE, AGREEMENT, PICTURES = "usage.jsonl", "agreement.jsonl", "pictures.jsonl"
LOGS = ("metrics.jsonl", "completions.jsonl", "progress.jsonl", "items.jsonl", "challenger.jsonl", "king.jsonl")
_MARKERS = ("run.json", "duel.json", "lineage.json", "ledger.json")
_ALONE = (*_MARKERS, "request.json", "verdict.json", "chain.json", "policy.json", "eval.json", ".finished.json")


def present(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """A link that leads nowhere is there too."""
    found = (folder.glob(one) if {"*", "["} & {*one} else [folder / one] for one in patterns)
    return [path for paths in found for path in sorted(paths) if path.is_symlink() or path.exists()]


def is_record(path: Path) -> bool:
    """Whether a file opens exactly as Tiltyard's records do."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(21) == b'{\n "format_version": '
    return False


def is_output(folder: Path) -> bool:
    """Whether a folder holds a run, a duel, an export or a recipe."""
    return any(is_record(folder / name) for name in _MARKERS)


def earlier_files(folder: Path) -> list[Path]:
    """What format 1 can have written here, going by how far its records say that it got."""
    names = [name for name in _ALONE if _record(folder / name)] + list(_vouched_for(folder))
    steps = [step for step in folder.glob(STEP) if _record(step / "state.json")]
    steps = [step for step in steps if len(present(step, _CHECKPOINT)) == len(list(step.iterdir()))]
    return [path for path in present(folder, dict.fromkeys(names)) if path.is_file() and not path.is_symlink()] + steps


def _vouched_for(folder: Path) -> Iterator[str]:
    if run := _record(folder / "run.json"):
        yield from _of_run(folder, run)
    elif _record(folder / "lineage.json").get("source"):
        yield from (*_WHOLE, *_BESIDE_WEIGHTS, *GGUF)
    if _record(folder / "config.json").get("kind") == "robot":
        yield from ("config.json", "model.safetensors", "tokenizer.json")
    if duel := _record(folder / "duel.json"):
        yield from (*DUEL[: None if "result" in duel else -1], "challenger.rank[0-9]*.jsonl", "king.rank[0-9]*.jsonl")
        yield from ["games.pgn"] * (duel.get("metric") == "score as White" and "result" in duel)
        yield from ["progress.jsonl"] * ("workspace" in duel.get("settings", ()))
    if _record(folder / "verdict.json"):
        yield from AGENT_DUEL if _record(folder / "request.json") else ["scoring-results.jsonl"]
    yield from ["conversations.jsonl"] * bool(_record(folder / "chain.json"))
    yield from ["turns.jsonl"] * bool(_record(folder / "policy.json"))
    yield from (f"{task}.gif" for task in _record(folder / "eval.json").get("result", {}).get("tasks", ()))
    if (folder.parent / RECORD).exists():  # What format 1 wrote here was claimed when that record was begun.
        return
    if folder.name in ("boards", "films") and _record(folder.parent / "duel.json"):
        yield from (f"{side}-*.{kind}" for side in ("challenger", "king") for kind in ("svg", "gif"))
    if folder.name == "tensorboard" and _record(folder.parent / "run.json"):
        yield "events.out.tfevents.*"


def _of_run(folder: Path, run: dict[str, Any]) -> Iterator[str]:
    kind = run.get("kind")
    yield from ["metrics.jsonl", "report.html", *["completions.jsonl"] * (kind == "grpo")] * ("steps" in run)
    yield from ["reference.safetensors"] * ("reference_seconds" in run)
    yield "smoke-test"
    if not _record(folder / "lineage.json"):  # It never got as far as saving.
        return
    yield from (*(_ADAPTER if (folder / "adapter_config.json").exists() else _WHOLE), *_BESIDE_WEIGHTS)
    yield from ("model.py", "pytorch_model.bin") * (kind == "chess")
    with suppress(OSError):
        yield from ["holdout.jsonl"] * ((folder / "holdout.jsonl").read_bytes().count(b"\n") == run.get("held_out"))


def _record(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file() and next(iter(record := json.loads(path.read_bytes())), None) == "format_version":
            return dict(record)
    return {}
