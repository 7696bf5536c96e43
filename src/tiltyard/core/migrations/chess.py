"""The squares model of baec5b2, which had fewer weights and other defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from tiltyard.core.storage import read_record

Weight = TypeVar("Weight")

# The network plays as it did while those of its own are zero. `threats` are the heads that only training has.
_ADDED_WEIGHTS = ("network.piece_squares.", "network.promotion.", "network.repetition.", "threats.")
_CHANGED_DEFAULTS = {"layers": 4, "mlp": 128, "lr": 6e-3, "positions": 200_000}


def stored_chess_defaults(out: Path, preset: str) -> dict[str, Any]:
    """Return those of the release's defaults that the run in `out` has, so that its command still resumes it."""
    if preset != "squares" or not (out / "run.json").is_file():
        return {}
    stored = read_record(out / "run.json").get("settings")
    if not isinstance(stored, dict):
        return {}
    return {name: value for name, value in _CHANGED_DEFAULTS.items() if stored.get(name) == value}


def positions_of_run(out: Path, overwrite: bool, positions: int) -> int:
    """Return how many of --positions the run in `out` takes from games. The release left a share to its --practice."""
    if overwrite or not (out / "run.json").is_file():
        return positions
    practice: float = read_record(out / "run.json").get("practice", 0)
    return positions - round(positions * practice)


def is_added_weight(name: str, entry_format: int) -> bool:
    """Return whether an entry of this format was saved before the weight existed."""
    return entry_format < 2 and name.startswith(_ADDED_WEIGHTS)


def with_added_weights(saved: Mapping[str, Weight], initial: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return a checkpoint's weights, with the initial value of each that the squares model has gained since.

    Those come last in their optimisers, so the saved state of the others keeps its indices.
    """
    return {name: weight for name, weight in initial.items() if saved and name.startswith(_ADDED_WEIGHTS)} | dict(saved)
