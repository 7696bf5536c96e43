"""Spans as a tag for each token: `B-PER` begins a span of the type PER, `I-PER` is inside one, and `O` is outside.

That scheme is BIO, in which tags are written here. BIOES (or BILOU) also marks a span's end and a span of a single
token, and IO gives only the type. All of them are read.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from tiltyard.data.spans.span import Span

OUTSIDE = "O"
Offsets = Sequence[tuple[int, int]]
"""The start and end of each token in its text."""

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)")
# Scripts that put no space between words: Thai, Lao, Burmese, Khmer, Chinese and Japanese, with their punctuation.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef]")


def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix and its type. A bare type counts as `I`, and `O` has no type."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    prefixed = _PREFIXED.fullmatch(tag)
    return (prefixed[1], prefixed[2]) if prefixed else ("I", tag)


def is_tag(value: object) -> bool:
    """Return whether a value is `O` or has a prefix, and so can hardly be anything but a tag."""
    return isinstance(value, str) and (value == OUTSIDE or bool(_PREFIXED.fullmatch(value)))


def bio_tags(labels: Iterable[str]) -> tuple[str, ...]:
    """Return every tag for these types, starting with `O`."""
    return (OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI"))


def types_of(tags: Iterable[str]) -> tuple[str, ...]:
    """Return the types that these tags name, each once."""
    return tuple(dict.fromkeys(split_tag(tag)[1] for tag in tags if tag != OUTSIDE))


def token_spans(tags: Sequence[str]) -> list[Span]:
    """Return the spans that tags mark, with offsets that count tokens.

    An `I` that continues no span begins one, as in the CoNLL scorer and in transformers' pipeline.
    """
    spans: list[Span] = []
    open_label = ""
    for index, tag in enumerate(tags):
        prefix, label = split_tag(tag)
        if label and label == open_label and prefix in "IMEL":
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif label:
            spans.append(Span(index, index + 1, label))
        open_label = label if prefix in "BIM" else ""
    return spans


def spans_of_tags(tags: Sequence[str], offsets: Offsets) -> list[Span]:
    """Return the spans that tags mark, with offsets that count characters."""
    return [Span(offsets[span.start][0], offsets[span.end - 1][1], span.label) for span in token_spans(tags)]


def tags_of_spans(spans: Iterable[Span], offsets: Offsets) -> list[str]:
    """Return each token's BIO tag. A token belongs to the last span that has any of its characters."""
    starts = [start for start, _ in offsets]
    ends = [end for _, end in offsets]
    tags = [OUTSIDE] * len(offsets)
    for span in spans:
        inside = range(bisect_right(ends, span.start), bisect_left(starts, span.end))
        for index in inside:
            tags[index] = f"{'B' if index == inside.start else 'I'}-{span.label}"
    return tags


def join_tokens(tokens: Sequence[str]) -> tuple[str, Offsets]:
    """Return the text that tokens make, and their offsets in it. A space divides them, if their script has spaces."""
    pieces: list[str] = []
    offsets = []
    length = 0
    for token in tokens:
        if pieces and not (UNSPACED.match(pieces[-1][-1:]) and UNSPACED.match(token)):
            pieces.append(" ")
            length += 1
        pieces.append(token)
        offsets.append((length, length + len(token)))
        length += len(token)
    return "".join(pieces), offsets


def offsets_in(text: str, tokens: Sequence[str]) -> Offsets | None:
    """Return the offsets of tokens in the text that they were cut from, or None if they do not spell it."""
    offsets = []
    position = 0
    for token in tokens:
        start = text.find(token, position)
        if start < 0 or text[position:start].strip():
            return None
        position = start + len(token)
        offsets.append((start, position))
    return offsets
