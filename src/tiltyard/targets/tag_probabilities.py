"""How likely a span is, when only valid sequences of BIO tags count. This is the forward-backward algorithm."""

from collections.abc import Sequence

import numpy as np

from tiltyard.data.spans.span import Span
from tiltyard.data.spans.tags import OUTSIDE
from tiltyard.models.modeling_tagger import may_follow

# No tag is less likely than this, so some valid sequence always has a probability above 0.
_SMALLEST_LOGPROB = -200


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return each token's log-probabilities, shaped [token, tag] as the logits are."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


class TagProbabilities:
    """The distribution over one text's valid sequences of tags. `logits` is shaped [token, tag]."""

    def __init__(self, logits: np.ndarray, tags: tuple[str, ...]) -> None:
        self._tags = tags
        allowed = may_follow(tags).astype(float)
        # Each token's weights are scaled so that the valid sequences up to it sum to 1, which prevents underflow.
        self._weights = np.exp(log_softmax(logits).clip(min=_SMALLEST_LOGPROB))
        # For each token and tag: the weight of all that may come before, and of all that may come after.
        self._before = np.empty_like(self._weights)
        self._after = np.ones_like(self._weights)

        reached = allowed[tags.index(OUTSIDE)]
        for token, weights in enumerate(self._weights):
            self._before[token] = reached
            weights /= reached @ weights
            reached = (reached * weights) @ allowed
        for token in reversed(range(len(logits) - 1)):
            self._after[token] = allowed @ (self._weights[token + 1] * self._after[token + 1])

    def of_span(self, span: Span) -> float:
        """Return the probability of a span with just this start, end and type. Its offsets count tokens."""
        begin = self._tags.index(f"B-{span.label}")
        inside = self._tags.index(f"I-{span.label}")
        weight = self._before[span.start, begin] * self._weights[span.start, begin]
        weight *= self._weights[span.start + 1 : span.end, inside].prod()
        if span.end < len(self._weights):  # The next token may have any tag that does not go on with the span.
            opens = may_follow(self._tags)[self._tags.index(OUTSIDE)]
            weight *= (self._weights[span.end] * self._after[span.end]) @ opens
        return min(float(weight), 1.0)

    def log_of_sequence(self, path: Sequence[int]) -> float:
        """Return the log-probability of a valid sequence, given as the number of each token's tag."""
        return min(float(np.log(self._weights[range(len(path)), path]).sum()), 0.0)
