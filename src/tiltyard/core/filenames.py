"""The names of the files in each kind of folder, some as glob patterns. A command checks them before it starts."""

from collections.abc import Iterable
from pathlib import Path

# A folder's manifest, which lists the files that Tiltyard wrote there.
WRITTEN_FILES = ".tiltyard-files.jsonl"

# A model's folder.
TARGET_FILE = "tiltyard_constraint.json"  # The saved `Target`, which says what kind of answer the model gives.
TAGGER_CODE = "modeling_tagger.py"  # How transformers decodes the tags of an encoder that finds spans.
MODEL_CODE = (TAGGER_CODE, "modeling_bi_encoder.py")  # The Python files that an encoder may be saved with.
FAMILIARITY_FILE = "familiarity.safetensors"  # What tells an encoder that a text is unlike its training rows.
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_WEIGHTS_SHARD = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors"
_FULL_MODEL = ("config.json", "model.safetensors", _WEIGHTS_SHARD, "model.safetensors.index.json")
_BESIDE_WEIGHTS = (
    FAMILIARITY_FILE,
    "lineage.json",
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
MODEL = (*_ADAPTER, *_FULL_MODEL, *_BESIDE_WEIGHTS, TARGET_FILE, *MODEL_CODE, "processor_config.json")
ONNX = "model.onnx"
ENCODER_PART = "encoder"  # The folder of the encoder inside a model that combines it with n-grams.
GGUF = ("model-F16.gguf", "model-Q8_0.gguf", "Modelfile")

# A run's folder. `STEP` is the name of a checkpoint.
STEP = "step-" + "[0-9]" * 8
DOUBTED_LABELS = "doubted.jsonl"  # The training rows whose labels are likeliest to be wrong.
AGREEMENT = "agreement.jsonl"  # A student's held-out answers beside its teacher's.
CASCADE = "cascade.json"  # The threshold that was proven for a student.
CASCADE_ITEMS = "cascade-items.json"  # What it was proven on.
RACE = "auto.json"  # How each of `auto`'s candidates did.
CANDIDATES = "candidates"  # The folder of those models.

# A duel's folder.
DUEL = ("duel.json", "items.jsonl", "challenger.jsonl", "king.jsonl", "report.html")
USAGE = "usage.jsonl"  # The seconds and tokens that each answer took.
IMAGES = "pictures.jsonl"  # Thumbnails of the items' images.
PROMPTS = "prompts.jsonl"  # With no references, each item's messages, from which a review makes rows.
CHOICES = "choices.jsonl"  # What a reviewer chose.
REFERENCES = "references.jsonl"  # Those choices, as rows with answers.
# Where a review keeps its references: in a duel's folder, or in that of its copy, which may be inside a run's.
REVIEWED = (REFERENCES, f"review/{REFERENCES}", f"duel/review/{REFERENCES}")
AGENT_DUEL = (
    "request.json",
    "verdict.json",
    "generated-samples.jsonl",
    "scoring-results.jsonl",
    "remote-logs.txt",
    "progress.jsonl",
)

# The files that grow a line at a time.
LOGS = ("metrics.jsonl", "completions.jsonl", "progress.jsonl", "items.jsonl", "challenger.jsonl", "king.jsonl")
# The records that mark a folder as the output of a run, a duel, an export or a recipe.
_OUTPUT_MARKERS = ("run.json", "duel.json", "lineage.json", "ledger.json")
_RECORD_OPENING = b'{\n "format_version": '


def present(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the paths in `folder` that have one of these names or match one of these globs, broken links included."""
    paths = []
    for pattern in patterns:
        is_glob = "*" in pattern or "[" in pattern
        candidates = sorted(folder.glob(pattern)) if is_glob else [folder / pattern]
        paths += [path for path in candidates if path.is_symlink() or path.exists()]
    return paths


def is_record(path: Path) -> bool:
    """Return whether a file opens exactly as Tiltyard's JSON records do."""
    try:
        with path.open("rb") as file:
            return file.read(len(_RECORD_OPENING)) == _RECORD_OPENING
    except OSError:
        return False


def is_output(folder: Path) -> bool:
    """Return whether a folder holds a run, a duel, an export or a recipe."""
    return any(is_record(folder / name) for name in _OUTPUT_MARKERS)
