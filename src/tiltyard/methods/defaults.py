"""The learning rate, epochs and batch that a user left open. docs/finetune.md gives the evidence."""

import math
from dataclasses import replace
from typing import Any

from tiltyard.core.filenames import STEP
from tiltyard.core.storage import read_record
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.load import load_config

_OPEN = ("lr", "epochs", "batch_size")
# By (pairs, every weight).
_CAUTIOUS = {(False, False): 2e-4, (False, True): 2e-5, (True, False): 5e-5, (True, True): 1e-6}


def with_defaults(data: Prepared, kind: str, pairs: bool = False) -> Prepared:
    """Return `data` with a rate, epochs and a batch size in its settings.

    A run that has begun keeps its own, whatever today's defaults are.
    """
    settings = data.settings
    width = load_config(data.start, settings.trust_remote_code).get_text_config().hidden_size
    # Only next-token prediction and labels were searched, so other losses start cautiously.
    untuned = {"lr": _CAUTIOUS[pairs, settings.full], "epochs": 1, "batch_size": 8}
    tuned = tuned_defaults(width, len(data.train), settings.full, encoder=bool(data.head))
    usual = _stored(settings) or (tuned if kind in ("sft", "distill") else untuned)
    left_open = {name: usual[name] for name in _OPEN if getattr(settings, name) is None}
    return replace(data, settings=settings.changed(**left_open))


def tuned_defaults(width: int, rows: int, full: bool = False, encoder: bool = False) -> dict[str, Any]:
    if encoder:
        epochs = min(15, max(2, math.ceil(32_000 / rows)))
        return {"lr": rounded(1e-4 * min(1, 384 / width)), "epochs": epochs, "batch_size": 32 if rows >= 512 else 8}
    rate = 2e-5 if full else rounded(1.6e-3 * min(1, 960 / width))
    return {"lr": rate, "epochs": 2 if rows < 12_000 else 1, "batch_size": 8 if rows < 4000 else 16}


def has_begun(settings: FinetuneSettings) -> bool:
    """Whether the command will take up a run that has trained."""
    path = settings.out / "run.json"
    if settings.overwrite or not path.is_file():
        return False
    return bool(read_record(path).get("step") or any(settings.out.glob(f"checkpoints/{STEP}")))


def _stored(settings: FinetuneSettings) -> dict[str, Any] | None:
    stored = read_record(settings.out / "run.json").get("settings") if has_begun(settings) else None
    return stored if isinstance(stored, dict) and all(stored.get(name) is not None for name in _OPEN) else None


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
