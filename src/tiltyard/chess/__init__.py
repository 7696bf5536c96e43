"""Chess players for the Chess Challenge, a competition for transformers of at most a million parameters.

    data/      games, positions, and a teacher engine's labels
    models/    the networks, their tokenizers, and the saved entry
    training/  `train`
    playing/   `evaluate`, `duel` and `play`. A folder named play would hide that function.

Each public name is imported on first use, and needs the `chess` extra.
"""

from tiltyard.core.lazy import lazy

_HOMES = {
    "train": "training.train",
    "evaluate": "playing.evaluation",
    "duel": "playing.duels",
    "play": "playing.terminal",
}
__all__ = list(_HOMES)
__getattr__ = lazy(__name__, _HOMES, needs=("chess", "zstandard"))
