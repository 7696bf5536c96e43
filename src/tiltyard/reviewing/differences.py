"""Show where two answers differ: the words of a text, the lines of JSON, or the spans in their prompt."""

import json
import re
from difflib import SequenceMatcher
from typing import NamedTuple

from tiltyard.arena.unreferenced.answers import json_in, spans_in

# Comparing takes time by the square of the length, so longer answers are shown unmarked.
_MOST_PIECES = 4000
# Answers with less in common than this would be marked all over, which shows nothing.
_LEAST_SHARE_IN_COMMON = 0.4


class Piece(NamedTuple):
    """A stretch of an answer, as the page shows it."""

    text: str
    differs: bool = False
    label: str = ""
    """The label of a span."""


def marked_answers(prompt: str, first: str, second: str) -> tuple[list[Piece], list[Piece]]:
    """Return both answers as pieces, with those that the other lacks marked."""
    first_spans = spans_in(first)
    second_spans = spans_in(second)
    if (
        first_spans is not None
        and second_spans is not None
        and _fit(prompt, first_spans)
        and _fit(prompt, second_spans)
    ):
        return _in_prompt(prompt, first_spans, second_spans), _in_prompt(prompt, second_spans, first_spans)
    if json_in(first) is not None and json_in(second) is not None:
        return _compared(_json_lines(first), _json_lines(second), least_in_common=0)
    return _compared(_words(first), _words(second), _LEAST_SHARE_IN_COMMON)


def _fit(prompt: str, spans: list[tuple[int, int, str]]) -> bool:
    """Return whether the spans lie within the prompt, and none overlaps the next."""
    bounds = [0, *(bound for start, end, _ in spans for bound in (start, end)), len(prompt)]
    return bounds == sorted(bounds) and not prompt.startswith("[system] ")


def _in_prompt(prompt: str, spans: list[tuple[int, int, str]], others: list[tuple[int, int, str]]) -> list[Piece]:
    pieces = []
    position = 0
    for start, end, label in spans:
        pieces += [Piece(prompt[position:start]), Piece(prompt[start:end], (start, end, label) not in others, label)]
        position = end
    return [*pieces, Piece(prompt[position:])]


def _json_lines(text: str) -> list[str]:
    """Return JSON a value to a line and with its keys sorted, so that its layout does not tell which side wrote it."""
    formatted = json.dumps(json_in(text), indent=2, sort_keys=True, ensure_ascii=False)
    return re.split(r"(,?\n *)", formatted)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\s+|.", text)


def _compared(first: list[str], second: list[str], least_in_common: float) -> tuple[list[Piece], list[Piece]]:
    matcher = SequenceMatcher(a=first, b=second, autojunk=False)
    if max(len(first), len(second)) > _MOST_PIECES or matcher.ratio() < least_in_common:
        return [Piece("".join(first))], [Piece("".join(second))]
    first_pieces = []
    second_pieces = []
    for operation, first_start, first_end, second_start, second_end in matcher.get_opcodes():
        first_pieces.append(Piece("".join(first[first_start:first_end]), operation != "equal"))
        second_pieces.append(Piece("".join(second[second_start:second_end]), operation != "equal"))
    return first_pieces, second_pieces
