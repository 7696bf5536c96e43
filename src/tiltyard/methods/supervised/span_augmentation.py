"""Vary a training row each time that it is trained on, so that a tagger cannot learn its few sentences by heart.

- Some spans are replaced by others of their type (mention replacement), so no name is tied to one sentence.
- Words from the tokenizer's vocabulary are put between the spans. Otherwise any unseen word passes for a name.
- A comma or a full stop is put after some spans, which shows where they end.
- Some steps join their rows into one text. A tagger that has met only sentences fails on whole documents.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tiltyard.data.spans.span import Span

_SHARE_REPLACED = 0.5
_SHARE_OF_SPACES_FILLED = 0.1
_SHARE_PUNCTUATED = 0.15
_SHARE_OF_STEPS_JOINED = 0.35
# Tokenizers number their commonest words first.
_COMMON_TOKENS = 12_000
_SHORTEST_WORD = 4

Marked = tuple[str, Sequence[Span]]
"""A text and its spans."""


class SpanAugmenter:
    """Makes variants of texts with spans. `examples` supply the names that may stand in for one another."""

    def __init__(self, examples: Iterable[Marked], tokenizer: Any) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for text, spans in examples:
            for span in spans:
                self._names[span.label].append(text[span.start : span.end])
        decoded = (tokenizer.decode([number]).strip() for number in range(min(len(tokenizer), _COMMON_TOKENS)))
        self._words = [word for word in decoded if len(word) >= _SHORTEST_WORD and word.isalpha() and word.islower()]

    def variants(self, rows: Iterable[Marked], seed: int) -> list[Marked]:
        """Return the texts that a step trains on. Each row's spans must be in order, and must not overlap."""
        draw = random.Random(seed)
        varied = [self._variant(text, spans, draw) for text, spans in rows]
        return [_joined(varied)] if draw.random() < _SHARE_OF_STEPS_JOINED else varied

    def _variant(self, text: str, spans: Sequence[Span], draw: random.Random) -> Marked:
        changed = ""
        changed_spans = []
        position = 0
        for span in spans:
            changed += self._with_more_words(text[position : span.start], draw)
            name = text[span.start : span.end]
            if draw.random() < _SHARE_REPLACED:
                name = draw.choice(self._names[span.label])
            changed_spans.append(Span(len(changed), len(changed) + len(name), span.label))
            changed += name
            position = span.end
            if not text[position : position + 1].strip() and draw.random() < _SHARE_PUNCTUATED:
                changed += draw.choice(",.")
        return changed + self._with_more_words(text[position:], draw), changed_spans

    def _with_more_words(self, between: str, draw: random.Random) -> str:
        def filled(_: re.Match[str]) -> str:
            return f" {draw.choice(self._words)} " if self._words and draw.random() < _SHARE_OF_SPACES_FILLED else " "

        return re.sub(" ", filled, between)


def _joined(rows: Iterable[Marked]) -> Marked:
    whole = ""
    all_spans = []
    for text, spans in rows:
        if whole:
            whole += " "
        all_spans += [Span(len(whole) + span.start, len(whole) + span.end, span.label) for span in spans]
        whole += text
    return whole, all_spans
