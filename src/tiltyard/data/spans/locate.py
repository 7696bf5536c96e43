"""Find where in a text each mention lies. Language models cannot count characters, so they are asked only to quote.

A mention whose offsets agree with its text is taken as it is. Any other is searched for, as a whole word if possible.
A string that occurs several times is marked at each, since a model that lists a name once means it everywhere.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiltyard.data.spans.mentions import Mention
from tiltyard.data.spans.span import Span, in_order, trimmed
from tiltyard.data.spans.tags import UNSPACED

_QUOTATION_MARKS = "'\u2018\u2019\"\u201c\u201d"


class Located(NamedTuple):
    """The spans of some mentions, and the mentions that are nowhere in the text."""

    spans: list[Span]
    missing: list[Mention]


def locate(mentions: Sequence[Mention], text: str) -> Located:
    """Return the spans that the mentions stand for."""
    spans = []
    missing = []
    by_quote: dict[str, list[Mention]] = defaultdict(list)
    for mention in mentions:
        quote = (mention.text or "").strip()
        span = stated_span(mention, text)
        if not span and quote and mention.start is not None:
            span = _nearest(mention, text)
        if span:
            spans.append(span)
        elif quote:
            by_quote[quote].append(mention)
        else:
            missing.append(mention)

    # The longest go first, so that "York" is not looked for inside "New York".
    taken = {index for span in spans for index in range(span.start, span.end)}
    for quote in sorted(by_quote, key=len, reverse=True):
        quoting = by_quote[quote]
        places = _places(quote, text, taken) or _places(quote, text, taken=set())[:1]
        if not places:
            missing += dict.fromkeys(quoting)
        # Mentions are listed in the text's order, and the last stands for any further places too.
        for number in range(max(len(places), len(quoting)) if places else 0):
            start, end = places[min(number, len(places) - 1)]
            mention = quoting[min(number, len(quoting) - 1)]
            spans.append(Span(start, end, mention.label, mention.confidence))
            taken.update(range(start, end))
    return Located(in_order(spans), missing)


def stated_span(mention: Mention, text: str) -> Span | None:
    """Return the span at a mention's own offsets, or None if those are not in the text or hold another text."""
    if mention.start is None or mention.end is None or not 0 <= mention.start < mention.end <= len(text):
        return None
    start, end = trimmed(mention.start, mention.end, text)
    if start == end or (mention.text is not None and _letters(mention.text) != _letters(text[start:end])):
        return None
    return Span(start, end, mention.label, mention.confidence)


def is_inside_word(text: str, position: int) -> bool:
    """Return whether a position has letters or digits on both sides, in a script that divides its words by spaces."""
    around = text[max(position - 1, 0) : position + 1]
    are_letters = all(character.isalnum() or unicodedata.category(character)[0] == "M" for character in around)
    return len(around) == 2 and are_letters and not UNSPACED.search(around)


def _letters(quote: str) -> str:
    """Return a text without its case, accents and spaces, which a tokenizer loses when it spells a span again."""
    decomposed = unicodedata.normalize("NFKD", quote.replace("##", "").replace("\\n", "").casefold())
    return "".join(letter for letter in decomposed if not (letter.isspace() or unicodedata.combining(letter)))


def _nearest(mention: Mention, text: str) -> Span | None:
    """Return the place of a mention's text that is nearest to its miscounted start."""
    places = _places((mention.text or "").strip(), text, taken=set())
    if not places:
        return None
    start, end = min(places, key=lambda place: abs(place[0] - (mention.start or 0)))
    return Span(start, end, mention.label, mention.confidence)


def _places(quote: str, text: str, taken: set[int]) -> list[tuple[int, int]]:
    """Return the free places of a quote: as whole words if there are any, and otherwise the first inside a word."""
    inside_words = []
    for pattern in _patterns(quote):
        found = [match.span() for match in re.finditer(pattern, text) if taken.isdisjoint(range(*match.span()))]
        whole = [place for place in found if not any(is_inside_word(text, edge) for edge in place)]
        if whole:
            return whole
        inside_words += found
    return inside_words[:1]


def _patterns(quote: str) -> Iterator[str]:
    """Yield a pattern for the quote as it is, and then for it with other case, spacing, quotation marks or accents."""
    yield re.escape(quote)
    for form in dict.fromkeys(unicodedata.normalize(name, quote) for name in ("NFC", "NFD")):
        pieces = re.findall(r"\w+|\S", form)
        escaped = [f"[{_QUOTATION_MARKS}]" if piece in _QUOTATION_MARKS else re.escape(piece) for piece in pieces]
        yield "(?i)" + r"\s*".join(escaped)
