"""A text with one side's spans marked in it, as pieces that the page escapes and colours."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

# A long text shows this many characters on each side of a span, and this many spans.
_CONTEXT_CHARS = 120
_MAX_SPANS = 200
_MAX_SPAN_CHARS = 1000


class Piece(NamedTuple):
    """A stretch of the text. One that is a span has a label."""

    text: str
    label: str = ""
    kind: Literal["", "true", "right", "wrong", "missed"] = ""
    confidence: float | None = None


class MarkedText(NamedTuple):
    """The pieces of a text in order, and the spans that overlap one of them or are not in the text."""

    pieces: list[Piece]
    others: list[Piece]


def marked_texts(item: Mapping[str, Any]) -> dict[str, MarkedText]:
    """Return an item's text as the reference marks it, and as each side with a readable answer does.

    It is empty unless the answers are spans.
    """
    details = {side: item[side]["details"] for side in ("challenger", "king") if "true_spans" in item[side]["details"]}
    if not details:
        return {}
    any_details = next(iter(details.values()))
    text = item["prompt"][len(item["prompt"]) - any_details["characters"] :]
    true = [tuple(span) for span in any_details["true_spans"]]

    marked = {"reference": _marked(text, [(start, end, label, "true", None) for start, end, label in true])}
    for side, of_side in details.items():
        if of_side["spans"] is None:
            continue
        given = {(start, end, label): confidence for start, end, label, confidence in of_side["spans"]}
        own = [(*span, "right" if span in true else "wrong", confidence) for span, confidence in given.items()]
        missed = [(start, end, label, "missed", None) for start, end, label in true if (start, end, label) not in given]
        # A side's own spans are placed first. A true one that it missed is shown where there is room.
        marked[side] = _marked(text, [*own, *missed])
        for quote, label in of_side["not_in_text"][:_MAX_SPANS]:
            marked[side].others.append(Piece(_shortened(quote or "(no text)", _CONTEXT_CHARS), label, "wrong"))
    return marked


def _marked(text: str, spans: Sequence[tuple[Any, ...]]) -> MarkedText:
    placed: list[tuple[int, int, Piece]] = []
    others = []
    for start, end, *marks in spans[:_MAX_SPANS]:
        piece = Piece(_shortened(text[start:end], _MAX_SPAN_CHARS // 2), *marks)
        if any(start < other_end and other_start < end for other_start, other_end, _ in placed):
            others.append(piece)
        else:
            placed.append((start, end, piece))

    pieces = []
    position = 0
    for start, end, piece in sorted(placed):
        pieces += [Piece(_shortened(text[position:start], _CONTEXT_CHARS)), piece]
        position = end
    pieces.append(Piece(_shortened(text[position:], _CONTEXT_CHARS)))
    if len(spans) > _MAX_SPANS:
        others.append(Piece(f"{len(spans) - _MAX_SPANS:,} more spans, which are not shown."))
    return MarkedText(pieces, others)


def _shortened(text: str, half: int) -> str:
    return f"{text[:half]} … {text[-half:]}" if len(text) > 3 * half else text
