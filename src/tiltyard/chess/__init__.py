"""Chess players for the Chess Challenge, a competition for transformers of at most a million parameters.

    data/      games, positions, and a teacher engine's labels
    models/    the networks, their tokenizers, and the saved entry
    training/  `train`
    playing/   `evaluate`, `duel` and `play`. A folder named play would hide that function.

The code uses these words, of which the first three are the challenge's:

- An *entry* is the model folder that the challenge takes.
- The *arena* is the evaluator that entries are submitted to. It has nothing to do with `tiltyard.arena`.
- The *template* is the starter code, which has a small GPT and a second evaluator.
- A *ply* is one side's move.
- The *memory* is the part of a network that learns to keep track of the board from the moves.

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
