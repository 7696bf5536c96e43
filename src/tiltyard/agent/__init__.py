"""Train a coding agent on recorded trajectories, and put it through the gates that a challenger must pass.

Each command of `tiltyard agent` is one name in `__all__`, imported on first use.
"""

from tiltyard.lazy import lazy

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
__getattr__ = lazy(__name__, _HOMES)
