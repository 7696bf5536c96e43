"""Train a challenger, then prove that it beats the king.

The names in `__all__` are the public surface. Each is imported on first use, because torch takes seconds to load.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "PolicyLoss": "objectives.policy_loss",
    "TiltyardError": "errors",
    "chat": "stages.chat",
    "check": "models.check",
    "demo": "stages.demo",
    "dpo": "stages.dpo",
    "dry_run": "training.rehearsal",
    "duel": "stages.duel",
    "export": "stages.export",
    "grpo": "stages.grpo",
    "inspect": "stages.inspect",
    "judge": "stages.judge",
    "king": "recipes.ledger",
    "predict": "stages.predict",
    "pretrain": "stages.pretrain",
    "publish": "models.hub",
    "run": "recipes.run",
    "sft": "stages.sft",
    "write_report": "report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiltyard' has no attribute {name!r}")
    return getattr(import_module(f"tiltyard.{_HOMES[name]}"), name)
