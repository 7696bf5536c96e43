"""Write the model card of an upload: the duel's verdict, and how the model was trained.

A card may be read by anyone, so it shows only the settings that are known to be safe, and no endpoint's address.
Whatever a user typed goes into code blocks, where it stays text.
"""

import json
import re
from pathlib import Path
from textwrap import fill, indent
from typing import Any

import yaml

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.keys import shown_settings

# The texts among the settings that a card shows. Each names a model, a data set or one of Tiltyard's own choices.
_PUBLIC_TEXT_SETTINGS = (
    "model",
    "name",
    "data",
    "provider",
    "metric",
    "loss",
    "loss_type",
    "lora_targets",
    "preset",
    "precision",
    "optimizer",
    "optim",
    "schedule",
    "lr_scheduler_type",
)
_PUBLIC_RUN_KEYS = ("kind", "steps", "rows", "hashes", "versions")
_PLAIN_NAME = re.compile(r"[\w.,/ -]+(:[\w.-]+)?(@[\w.-]+)?")


def model_card(folder: Path, repo: str, run: dict[str, Any], duel: dict[str, Any] | None, base: str | None) -> str:
    """Return the card, in Markdown, for the model in `folder`.

    `run` is the record of the run that trained it, `duel` the result of that run's duel, and `base` the Hub id of an
    adapter's base. Each may be empty.
    """
    paragraphs = [_introduction(folder, repo, base), "## Verdict"]
    if duel:
        about_duel = "The trained model is the challenger in this duel."
        if not (folder / "run.json").exists():
            about_duel += " It was played before these weights were exported."
        paragraphs.append(about_duel)
        warnings = [f"Warning: {warning}" for warning in duel["warnings"]]
        for sentence in [duel["summary"], *warnings]:
            paragraphs.append(_code_block(fill(_without_addresses(sentence), width=100)))
    else:
        paragraphs.append("No duel is recorded for this model.")
    if run.get("bits_per_byte"):
        paragraphs.append(f"On held-out text it takes {run['bits_per_byte']:.3f} bits per byte.")
    if run:
        training: dict[str, Any] = {key: run[key] for key in _PUBLIC_RUN_KEYS if key in run}
        training["settings"] = _public_settings(run)
        paragraphs.append("## Training")
        paragraphs.append(_code_block(json.dumps(training, indent=1, ensure_ascii=False)))
    return "\n\n".join(paragraphs) + "\n"


def _introduction(folder: Path, repo: str, base: str | None) -> str:
    """Return the start of the card: the user's README.md if the folder has one, or else metadata and a title."""
    readme = folder / "README.md"
    if readme.exists():
        try:
            return readme.read_text(encoding="utf-8-sig").rstrip()
        except ValueError as error:
            raise TiltyardError(f"{readme} cannot be read: {first_line(error)}. Save it as UTF-8.") from error

    metadata: dict[str, Any] = {"tags": ["tiltyard"]}
    if base:
        metadata["base_model"] = base
    if any(folder.glob("tokenizer*")):
        config = folder / "config.json"
        is_classifier = config.exists() and b"ForSequenceClassification" in config.read_bytes()
        metadata["library_name"] = "peft" if (folder / "adapter_config.json").exists() else "transformers"
        metadata["pipeline_tag"] = "text-classification" if is_classifier else "text-generation"
    title = repo.rpartition("/")[2]
    return f"---\n{yaml.safe_dump(metadata)}---\n\n# {title}\n\nMade with Tiltyard."


def _code_block(text: str) -> str:
    """Return text as a Markdown code block. It is indented rather than fenced, since the text could close a fence."""
    return indent(text, prefix="    ")


def _public_settings(run: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are known to be safe to publish: numbers, truth values and a few listed texts."""
    public: dict[str, Any] = {}
    for key, value in shown_settings(run).items():
        if isinstance(value, bool | int | float):
            public[key] = value
        elif key.rpartition(".")[2] in _PUBLIC_TEXT_SETTINGS and isinstance(value, str):
            # A path tells of its owner's machine, so only its last part is shown.
            name = Path(value).name if Path(value).is_absolute() else value
            if _PLAIN_NAME.fullmatch(name):
                public[key] = name
    return public


def _without_addresses(text: str) -> str:
    """Return a sentence of a verdict with no endpoint's address, which may be a private one or hold a key."""
    return re.sub(r"https?://[^\s#]+#?", "an endpoint's ", text, flags=re.IGNORECASE)
