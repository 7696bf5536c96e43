"""The learning rate, epochs, batch size and frozen layers that a user left unset. docs/finetune.md explains each."""

from dataclasses import replace
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import STEP
from tiltyard.core.storage import read_record
from tiltyard.engine.encoder.lean import FAMILIES
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.load import load_config
from tiltyard.targets.multi_label import MultiLabel

_DEFAULTED_SETTINGS = ("lr", "epochs", "batch_size")
# Defaults were searched for next-token prediction and for labels only. Other losses start cautiously.
_TUNED_METHODS = ("sft", "distill")

# Each rate suits models up to the width beside it, and falls beyond that: in proportion, or for an encoder faster.
_LORA_RATE = 1.6e-3
_LORA_WIDTH = 960
_ENCODER_RATE = 2e-4
_ENCODER_WIDTH = 384
# An encoder of that width gets enough epochs to read about this many tokens. Its head starts fitted, so few will do.
_ENCODER_TOKENS_SEEN = 520_000
_MAX_ENCODER_EPOCHS = 6
_SHARE_OF_LAYERS_FROZEN = 1 / 3
# Long texts get smaller batches, or an epoch of them would have only a few steps.
_MOST_TOKENS_IN_A_STEP = 2000
# A row of several labels teaches more, and goes on doing so for longer.
_TAGS_FACTOR = 2
# The same for an encoder that finds spans.
_TAGGER_RATE = 3e-4
_TAGGER_TOKENS_SEEN = 120_000
_TAGGER_STEP_TOKENS = 400


def with_defaults(data: Prepared, kind: str, pairs: bool = False) -> Prepared:
    """Return `data` with a rate, epochs and a batch size in its settings.

    A run that has begun keeps its own, whatever today's defaults are.
    """
    settings = data.settings
    config = load_config(data.start, settings.trust_remote_code).get_text_config()
    width = config.hidden_size
    if (settings.frozen or settings.frozen_layers) and not data.head:
        raise TiltyardError(f"--frozen and --frozen-layers are for an encoder, and {data.start.name} is none.")
    if settings.frozen and settings.lr is None:
        # The head's linear solution is the model. One step that moves nothing gives the run its loss and checkpoint.
        settings = settings.changed(lr=0.0, max_steps=1)
    if stored := _stored_settings(settings):
        defaults = stored
    elif data.head and data.head.per_token:
        defaults = _tagger_defaults(width, len(data.train), data.train.trained_tokens)
    elif data.head:
        has_tags = isinstance(data.target, MultiLabel)
        defaults = encoder_defaults(width, len(data.train), data.train.trained_tokens, has_tags)
    elif kind in _TUNED_METHODS:
        defaults = tuned_defaults(width, len(data.train), settings.full)
    else:
        defaults = _cautious_defaults(pairs, settings.full)
    unset = {name: defaults[name] for name in _DEFAULTED_SETTINGS if getattr(settings, name) is None}
    if data.head and not settings.frozen and settings.frozen_layers is None:
        unset["frozen_layers"] = stored.get("frozen_layers") if stored else _layers_to_freeze(config)
    return replace(data, settings=settings.changed(**unset))


def tuned_defaults(width: int, rows: int, full: bool = False) -> dict[str, Any]:
    """Return the defaults of supervised training, for a language model's hidden size and a number of training rows."""
    return {
        "lr": 2e-5 if full else rounded(_LORA_RATE * min(1, _LORA_WIDTH / width)),
        "epochs": 2 if rows < 12_000 else 1,
        "batch_size": 8 if rows < 4000 else 16,
    }


def encoder_defaults(width: int, rows: int, tokens: int, has_tags: bool = False) -> dict[str, Any]:
    """Return the defaults of an encoder that judges whole texts, from the training rows and the tokens in them."""
    narrowness = min(1, _ENCODER_WIDTH / width)
    factor = _TAGS_FACTOR if has_tags else 1
    batch_by_rows = 32 if rows >= 4000 else 16 if rows >= 400 else 8
    return {
        "lr": rounded(_ENCODER_RATE * factor * narrowness**2),
        "epochs": min(_MAX_ENCODER_EPOCHS * factor, max(2, round(_ENCODER_TOKENS_SEEN * narrowness / tokens))),
        "batch_size": max(2, min(batch_by_rows, round(_MOST_TOKENS_IN_A_STEP * rows / tokens))),
    }


def _layers_to_freeze(config: Any) -> int:
    """Return how many of an encoder's lowest layers stay untrained. The time that saves buys more epochs."""
    has_known_layers = config.model_type in FAMILIES
    return int(config.num_hidden_layers * _SHARE_OF_LAYERS_FROZEN) if has_known_layers else 0


def _tagger_defaults(width: int, rows: int, tokens: int) -> dict[str, Any]:
    """Return the defaults of an encoder that finds spans. Each token is an example, so they go by tokens."""
    narrowness = min(1, _ENCODER_WIDTH / width)
    return {
        "lr": rounded(_TAGGER_RATE * narrowness**1.5),
        "epochs": min(15, max(2, round(_TAGGER_TOKENS_SEEN / tokens))),
        "batch_size": min(32, max(1, round(_TAGGER_STEP_TOKENS * rows / tokens))),
    }


def has_begun(settings: FinetuneSettings) -> bool:
    """Return whether the command will resume a run that has already trained."""
    path = settings.out / "run.json"
    if settings.overwrite or not path.is_file():
        return False
    return bool(read_record(path).get("step") or any(settings.out.glob(f"checkpoints/{STEP}")))


def rounded(rate: float) -> float:
    """Return a learning rate to two significant digits, so that a person can type it again."""
    return float(f"{rate:.2g}")


def _cautious_defaults(pairs: bool, full: bool) -> dict[str, Any]:
    lora_rate = 5e-5 if pairs else 2e-4
    full_rate = 1e-6 if pairs else 2e-5
    return {"lr": full_rate if full else lora_rate, "epochs": 1, "batch_size": 8}


def _stored_settings(settings: FinetuneSettings) -> dict[str, Any] | None:
    """Return the settings in run.json, if the run has begun and they hold every value that has a default here."""
    if not has_begun(settings):
        return None
    stored = read_record(settings.out / "run.json").get("settings")
    if isinstance(stored, dict) and all(stored.get(name) is not None for name in _DEFAULTED_SETTINGS):
        return stored
    return None
