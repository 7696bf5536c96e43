"""Chess players for the Chess Challenge, a competition for transformers of at most a million parameters.

    data/      games, positions, and a teacher engine's labels
    models/    the networks, their tokenizers, and the saved entry
    training/  `train`
    playing/   `evaluate`, `duel` and `play`. A folder named play would hide that function.

The code uses these words, of which the first three are the challenge's:

- An *entry* is the model folder that the challenge takes.
- The *arena* is the evaluator that entries are submitted to. It has nothing to do with `tiltyard.arena`.
- The *template* is the starter code, which has a small GPT and a second evaluator.
- A *set-up* position is one that a game starts from in place of the usual one, as a puzzle does.
- A *ply* is one side's move.
- A *pair* is a move's origin and target squares. The move head has a logit for each.
- The *memory* is the part of a network that learns to keep track of the board from the moves.

Each public name is imported on first use, and needs the `chess` extra.
"""

from tiltyard.core.lazy import lazy

_MODULE_OF = {
    "train": "training.train",
    "evaluate": "playing.evaluation",
    "duel": "playing.duels",
    "play": "playing.terminal",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy(__name__, _MODULE_OF, needs=("chess", "zstandard"))
