"""The names that each kind of folder holds. A command checks them before it starts."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

RECORD = ".tiltyard-files.jsonl"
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
DUEL = ("duel.json", "items.jsonl", "challenger.jsonl", "king.jsonl", "report.html")
AGENT_DUEL = (
    *("request.json", "verdict.json", "generated-samples.jsonl", "scoring-results.jsonl"),
    *("remote-logs.txt", "progress.jsonl"),
)
USAGE, AGREEMENT, IMAGES = "usage.jsonl", "agreement.jsonl", "pictures.jsonl"
LOGS = ("metrics.jsonl", "completions.jsonl", "progress.jsonl", "items.jsonl", "challenger.jsonl", "king.jsonl")
_MARKERS = ("run.json", "duel.json", "lineage.json", "ledger.json")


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
