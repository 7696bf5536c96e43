"""Stutters: here and there in a training row, the last few tokens are said again, and then the text goes on.

A model that copies from its context continues any repetition that it has begun by chance, and real text has too few to
teach it otherwise. After a stutter, it learns to predict the text's next token and not one more repeat.
"""

import numpy as np

from tiltyard.data.rendering.renderer import Branch

_STUTTERS_PER_TOKEN = 0.012
# With little context a model has only the last tokens to copy, so early tokens get more: this over their position.
_EARLY_STUTTERS = 0.6
# How many tokens a stutter repeats, and how often it says them again. Each is drawn from these.
_PERIODS = (1, 1, 1, 2, 3)
_REPEATS = (1, 1, 2, 3)


def with_stutters(branch: Branch, random: np.random.Generator) -> Branch:
    """Return the branch with stutters. Their own tokens are not trained."""
    rates = np.maximum(_STUTTERS_PER_TOKEN, _EARLY_STUTTERS / np.arange(1, len(branch) + 1))
    places = np.flatnonzero(branch.trained & (random.random(len(branch)) < rates))
    ids = branch.ids
    trained = branch.trained
    for place in places[::-1]:
        stutter = np.tile(ids[max(0, place - random.choice(_PERIODS)) : place], random.choice(_REPEATS))
        ids = np.insert(ids, place, stutter)
        trained = np.insert(trained, place, np.zeros(len(stutter), bool))
    return Branch(ids, trained)
