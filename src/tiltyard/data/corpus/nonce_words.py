"""Nonce words: in a training row, a token that recurs is replaced everywhere by one made-up run of tokens.

After its first use, a made-up word can be predicted only by copying it from the context. A small corpus otherwise lets
a model memorise its names, and the model is then lost on a text with new ones.
"""

from collections.abc import Collection

import numpy as np

from tiltyard.data.corpus.windows import Tokens
from tiltyard.data.rendering.renderer import Branch

# A token that is a greater share of the corpus is punctuation or grammar, and is never replaced.
_MAX_FREQUENCY = 0.002
_COUNTED_TOKENS = 2**22
_SHORTEST_WORD = 2
_LONGEST_WORD = 5


class NonceWords:
    """Replaces a share `rate` of the uncommon tokens that a branch has more than once."""

    def __init__(self, corpus: Tokens, vocab_size: int, special_ids: Collection[int], rate: float) -> None:
        counted = corpus[:_COUNTED_TOKENS]
        self._is_replaceable = np.bincount(counted, minlength=vocab_size) < _MAX_FREQUENCY * len(counted)
        self._is_replaceable[list(special_ids)] = False
        self._alphabet = np.setdiff1d(np.arange(vocab_size), list(special_ids))
        self._rate = rate

    def apply(self, branch: Branch, random: np.random.Generator) -> Branch:
        """Return the branch with nonce words. Their first use and their first token are not trained, being random."""
        tokens, counts = np.unique(branch.ids, return_counts=True)
        is_chosen = (counts > 1) & self._is_replaceable[tokens] & (random.random(len(tokens)) < self._rate)
        words = {}
        lengths = np.ones(len(branch), int)
        for token in tokens[is_chosen]:
            words[token] = random.choice(self._alphabet, random.integers(_SHORTEST_WORD, _LONGEST_WORD + 1))
            lengths[branch.ids == token] = len(words[token])

        ids = branch.ids.repeat(lengths)
        trained = branch.trained.repeat(lengths)
        starts = lengths.cumsum() - lengths
        for token, word in words.items():
            positions = starts[branch.ids == token, None] + np.arange(len(word))  # [use, token of the word]
            ids[positions] = word
            trained[positions[0]] = False
            trained[positions[:, 0]] = False
        return Branch(ids, trained)
