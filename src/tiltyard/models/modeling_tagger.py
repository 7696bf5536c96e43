"""Choose the likeliest BIO tags for a whole text, among the sequences that are valid.

A sequence is valid if each `I-X` follows `B-X` or `I-X`. Each token's likeliest tag alone often breaks that rule, and
cuts one name into pieces of several types.

This file needs only NumPy. A copy is saved with every trained tagger, for transformers and other programs to use.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np


@lru_cache(maxsize=8)
def may_follow(tags: tuple[str, ...]) -> np.ndarray:
    """Return whether each tag may come after each other, shaped [earlier, later]. A text starts as if after `O`."""
    return np.array([[not later.startswith("I-") or earlier[2:] == later[2:] for later in tags] for earlier in tags])


def best_tags(logits: np.ndarray, tags: Sequence[str]) -> list[int]:
    """Return the number of each token's tag, by Viterbi's algorithm.

    `logits` is shaped [token, tag], and leaves out markers such as [CLS].
    """
    penalties = np.where(may_follow(tuple(tags)), 0, -np.inf)
    scores = np.where(np.array(tags) == "O", 0, -np.inf)  # Of the best sequence so far that ends in each tag.
    best_earlier = []
    for of_token in logits:
        candidates = scores[:, None] + penalties
        best_earlier.append(candidates.argmax(axis=0))
        scores = candidates.max(axis=0) + of_token

    path = [int(scores.argmax())]
    for earlier in reversed(best_earlier):
        path.append(int(earlier[path[-1]]))
    return path[-2::-1]


class ValidTags:
    """Makes a token classifier of transformers rank each token's tag from `best_tags` first, unless it is training."""

    def forward(self: Any, input_ids: Any = None, attention_mask: Any = None, **inputs: Any) -> Any:
        output = super().forward(input_ids=input_ids, attention_mask=attention_mask, **inputs)  # type: ignore[misc]
        if self.training or inputs.get("labels") is not None:
            return output
        tags = [self.config.id2label[number] for number in range(self.config.num_labels)]
        for row, logits in enumerate(output[0].detach()):
            length = len(logits) if attention_mask is None else int(attention_mask[row].sum())
            inside = logits[1 : length - 1]
            path = best_tags(inside.float().cpu().numpy(), tags)
            chosen = inside[list(range(len(path))), path]
            inside[inside > chosen[:, None]] = -np.inf
        return output
