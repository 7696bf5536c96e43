"""The squares model of baec5b2, which had fewer weights and other defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from tiltyard.core.migrations.runs import released_record

Weight = TypeVar("Weight")

# The network plays as it did while those of its own are zero. `threats` are the heads that only training has.
_ADDED_WEIGHTS = ("network.piece_squares.", "network.promotion.", "network.repetition.", "threats.")
_CHANGED_DEFAULTS = {"layers": 4, "mlp": 128, "lr": 6e-3, "positions": 200_000}


def stored_chess_defaults(out: Path, overwrite: bool, preset: str) -> dict[str, Any]:
    """Return those of the release's defaults that the run in `out` has, so that its command still resumes it."""
    stored = released_record(out, overwrite).get("settings", {}) if preset == "squares" else {}
    return {name: value for name, value in _CHANGED_DEFAULTS.items() if stored.get(name) == value}


def stored_chess_steps(out: Path, overwrite: bool, epochs: float) -> int | None:
    """Return the steps that so many epochs took in a release's taught run, which found other positions in the games."""
    length = released_record(out, overwrite).get("released_length", {})
    steps: int | None = length.get("steps")
    return steps if length.get("epochs") == epochs else None


def is_added_weight(name: str, entry_format: int) -> bool:
    """Return whether an entry of this format was saved before the weight existed."""
    return entry_format < 2 and name.startswith(_ADDED_WEIGHTS)


def with_added_weights(saved: Mapping[str, Weight], initial: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return a checkpoint's weights, with the initial value of each that the squares model has gained since.

    Those come last in their optimisers, so the saved state of the others keeps its indices.
    """
    return {name: weight for name, weight in initial.items() if saved and name.startswith(_ADDED_WEIGHTS)} | dict(saved)
