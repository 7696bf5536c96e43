"""Chess players for the million-parameter challenge. Each name is imported on first use, and needs the extra."""

from importlib import import_module
from typing import Any

from tiltyard.errors import require

_HOMES = {"train": "training", "evaluate": "evaluation", "duel": "duels", "play": "terminal"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiltyard.chess' has no attribute {name!r}")
    for module in ("chess", "zstandard"):
        require(module, "chess")
    return getattr(import_module(f"tiltyard.chess.{_HOMES[name]}"), name)
