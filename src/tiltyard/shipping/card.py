"""The model card of an upload. Whatever a user typed goes into code blocks, where it stays text."""

import json
import re
from pathlib import Path
from textwrap import fill, indent
from typing import Any

import yaml

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.keys import shown_settings

# The texts among the settings that a card shows. Each names a model, a data set or one of Tiltyard's own choices.
_NAMES = (
    *("model", "name", "data", "provider", "metric", "loss", "loss_type", "lora_targets", "preset"),
    *("precision", "optimizer", "optim", "schedule", "lr_scheduler_type"),
)
_PLAIN_NAME = re.compile(r"[\w.,/ -]+(:[\w.-]+)?(@[\w.-]+)?")


def model_card(folder: Path, repo: str, run: dict[str, Any], duel: dict[str, Any] | None, base: str | None) -> str:
    """`run` is a run's record and `duel` its result. A README.md in `folder` is kept, and opens the card."""
    parts = [_opening(folder, repo, base), "## Verdict"]
    if duel:
        exported = "" if (folder / "run.json").exists() else " It was played before these weights were exported."
        parts.append(f"The trained model is the challenger in this duel.{exported}")
        for sentence in [duel["summary"], *(f"Warning: {warning}" for warning in duel["warnings"])]:
            parts.append(_block(fill(_without_addresses(sentence), 100)))
    else:
        parts.append("No duel is recorded for this model.")
    if run.get("bits_per_byte"):
        parts.append(f"On held-out text it takes {run['bits_per_byte']:.3f} bits per byte.")
    if run:
        facts: dict[str, Any] = {key: run[key] for key in ("kind", "steps", "rows", "hashes", "versions") if key in run}
        facts["settings"] = _public_settings(run)
        parts += ["## Training", _block(json.dumps(facts, indent=1, ensure_ascii=False))]
    return "\n\n".join(parts) + "\n"


def _opening(folder: Path, repo: str, base: str | None) -> str:
    if (own := folder / "README.md").exists():
        try:
            return own.read_text(encoding="utf-8-sig").rstrip()
        except ValueError as error:
            raise TiltyardError(f"{own} cannot be read: {first_line(error)}. Save it as UTF-8.") from error
    facts: dict[str, Any] = {"tags": ["tiltyard"]} | ({"base_model": base} if base else {})
    if any(folder.glob("tokenizer*")):
        library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
        classifies = (config := folder / "config.json").exists() and b"ForSequenceClassification" in config.read_bytes()
        facts |= {"library_name": library, "pipeline_tag": "text-classification" if classifies else "text-generation"}
    return f"---\n{yaml.safe_dump(facts)}---\n\n# {repo.rpartition('/')[2]}\n\nMade with Tiltyard."


def _block(text: str) -> str:
    """Indented rather than fenced, since the text could close a fence."""
    return indent(text, "    ")


def _public_settings(run: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are known to be safe to publish: numbers, truth values and the texts in `_NAMES`."""
    public: dict[str, Any] = {}
    for key, value in shown_settings(run).items():
        if isinstance(value, bool | int | float):
            public[key] = value
        elif key.rpartition(".")[2] in _NAMES and isinstance(value, str):
            # A path tells of its owner's machine, so only its last part is shown.
            name = Path(value).name if Path(value).is_absolute() else value
            if _PLAIN_NAME.fullmatch(name):
                public[key] = name
    return public


def _without_addresses(text: str) -> str:
    """Return a sentence of a verdict with no endpoint's address, which may be a private one or hold a key."""
    return re.sub(r"https?://[^\s#]+#?", "an endpoint's ", text, flags=re.IGNORECASE)
