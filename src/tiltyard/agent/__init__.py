"""Train a coding agent on recorded trajectories, and put it through the gates that a challenger must pass.

Each command of `tiltyard agent` is one name in `__all__`, imported on first use.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "import_traces": "convert",
    "pack": "sft_pack",
    "inspect": "preview",
    "sft": "training",
    "export": "exporting",
    "check": "submission",
    "duel": "duelling",
    "chain_pack": "chain_packs",
    "chain_gold": "chain_packs",
    "chain": "chain_gate",
    "dpo_pack": "faults",
    "dpo": "training",
    "policy": "policy_gate",
    "rl": "training",
    "judge": "judging",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiltyard.agent' has no attribute {name!r}")
    return getattr(import_module(f"tiltyard.agent.{_HOMES[name]}"), name)
