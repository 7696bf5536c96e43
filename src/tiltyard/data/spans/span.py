"""A `Span` is a labelled stretch of a text, given by its offsets. An answer is a list of them, written as JSON.

Offsets count Unicode characters, as Python does, so `text[span.start : span.end]` is the span's text.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from tiltyard.data.rows.row import Row


class Span(NamedTuple):
    """The characters from `start` up to but not including `end`, which are of the type `label`."""

    start: int
    end: int
    label: str
    confidence: float | None = None


def text_of(row: Row) -> str:
    """Return the text that a row's spans lie in: the last message of its prompt."""
    prompt = row.prompt
    return prompt[-1]["content"] if prompt else ""


def trimmed(start: int, end: int, text: str) -> tuple[int, int]:
    """Return offsets without the white space at either end. Annotation tools and tokenizers often take it in."""
    covered = text[start:end]
    start += len(covered) - len(covered.lstrip())
    return start, start + len(covered.strip())


def in_order(spans: Iterable[Span]) -> list[Span]:
    """Return the spans from first to last, each once."""
    distinct = {span[:3]: span for span in spans}
    return [distinct[key] for key in sorted(distinct)]


def without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order. Where two overlap, only the longer is kept."""
    kept = []
    taken: set[int] = set()
    for span in sorted(in_order(spans), key=lambda span: span.start - span.end):
        characters = range(span.start, span.end)
        if taken.isdisjoint(characters):
            taken.update(characters)
            kept.append(span)
    return in_order(kept)


def as_json(span: Span, text: str) -> dict[str, Any]:
    """Return a span as `predict` writes it."""
    covered = text[span.start : span.end]
    return {"start": span.start, "end": span.end, "label": span.label, "text": covered, "confidence": span.confidence}


def as_answer(spans: Iterable[Span], text: str) -> str:
    """Return spans as the text of an answer. A span with no confidence has no such key."""
    objects = [{key: value for key, value in as_json(span, text).items() if value is not None} for span in spans]
    return json.dumps(objects, ensure_ascii=False)
