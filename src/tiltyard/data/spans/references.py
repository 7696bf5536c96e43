"""Check the true spans that a row states. Unlike a model's answer, they are never guessed at: a fault is an error."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

from tiltyard.data.rows.messages import BadRow, as_text, unpack
from tiltyard.data.spans.locate import locate, stated_span
from tiltyard.data.spans.mentions import Mention, as_mention
from tiltyard.data.spans.span import Span, in_order, trimmed
from tiltyard.data.spans.tags import OUTSIDE, join_tokens, offsets_in, spans_of_tags

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_FORM = '{"start": 0, "end": 3, "label": "PER"}'


def checked_spans(items: Any, text: str) -> list[Span]:
    """Return the spans that a list states. Raises BadRow for an item that is no span of this text."""
    if not isinstance(items, list):
        raise BadRow(f"the spans must be a list, such as [{_FORM}].")
    mentions = []
    for item in items:
        mention = as_mention(item)
        if mention is None:
            raise BadRow(f"{as_text(item)[:80]} is no span. Write it as {_FORM}.")
        mentions.append(mention)

    spans = [_checked(mention, text) for mention in mentions if mention.end is not None]
    quoted = locate([mention for mention in mentions if mention.end is None], text)
    if quoted.missing:
        raise BadRow(f"the span {(quoted.missing[0].text or '')[:60]!r} is not in the text. Correct or remove it.")
    return in_order(span._replace(confidence=None) for span in spans + quoted.spans)


def _checked(mention: Mention, text: str) -> Span:
    span = stated_span(mention, text)
    if span is None and mention.text is not None:
        span = stated_span(_from_utf16(mention, text), text)
    if span:
        return span
    stated = f"the span from {mention.start} to {mention.end}"
    if mention.start is None or mention.end is None or not 0 <= mention.start < mention.end <= len(text):
        fault = f"{stated} is empty, or lies outside the text's {len(text):,} characters"
    elif mention.text is None:
        fault = f"{stated} holds only white space"
    else:
        fault = f"{stated} holds {text[mention.start : mention.end][:60]!r}, and not {mention.text[:60]!r}"
    raise BadRow(f"{fault}. Count characters from 0, so that text[start:end] is the span.")


def _from_utf16(mention: Mention, text: str) -> Mention:
    """Return a mention with its offsets in characters, if they were counted in a browser, where an emoji is two."""
    characters = _characters_by_unit(text)
    return mention._replace(start=characters.get(mention.start), end=characters.get(mention.end))


@lru_cache(maxsize=1)
def _characters_by_unit(text: str) -> dict[int | None, int]:
    units = accumulate((2 if ord(character) > 0xFFFF else 1 for character in text), initial=0)
    return {unit: index for index, unit in enumerate(units)}


def tagged_spans(
    tokens: list[str], tags: list[Any], text: str | None, tag_names: Sequence[str]
) -> tuple[str, list[Span]]:
    """Return a text and its spans, from a tag for each token. The tokens make the text, unless they spell `text`."""
    if len(tags) != len(tokens):
        raise BadRow(f"there are {len(tokens):,} tokens and {len(tags):,} tags. Give each token one tag.")
    offsets = offsets_in(text, tokens) if text else None
    if not text or offsets is None:
        text, offsets = join_tokens(tokens)
    spans = spans_of_tags([_tag_name(tag, tag_names) for tag in tags], offsets)
    spans = [Span(*trimmed(span.start, span.end, text), span.label) for span in spans]
    return text, [span for span in spans if span.start < span.end]


def _tag_name(tag: Any, tag_names: Sequence[str]) -> str:
    name = as_text(tag).strip()
    if not name:
        raise BadRow(f"a token has no tag. Give {OUTSIDE} to a token that is outside every span.")
    if not re.fullmatch(r"-?[0-9]+", name):
        return name
    if not 0 <= int(name) < len(tag_names):
        raise BadRow(
            f"the tag {name} is a number with no name. List the tags in their numbers' order, such as O, B-PER and "
            "I-PER, in a file for --labels."
        )
    return tag_names[int(name)]


def token_list(cell: Any) -> list[Any] | None:
    """Return the tokens or tags in a cell: a list, its printed form, or words between spaces. Otherwise None."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell.split()
    # NumPy prints no commas, and Python would read its strings as one.
    if re.fullmatch(r"\[[-\d\s]+]", cell):
        return cell[1:-1].split()
    if not _QUOTED.sub("", cell[1:-1]).strip():
        cell = f"[{', '.join(_QUOTED.findall(cell))}]"
    with suppress(BadRow):
        return list(unpack(cell, "the list"))
    return cell.split()


def are_spans(answers: Iterable[str], with_offsets: bool = True) -> bool:
    """Return whether every answer is a JSON list of spans, and some list is not empty.

    Quotes with no offsets may be any JSON that a language model is to write, so they count only if the caller says so.
    """
    any_span = False
    for answer in answers:
        try:
            items = json.loads(answer)
        except (ValueError, RecursionError):
            return False
        if not isinstance(items, list) or not all(isinstance(item, dict) and as_mention(item) for item in items):
            return False
        if with_offsets and not all({"start", "end", "label", "text"} <= item.keys() for item in items):
            return False
        any_span = any_span or bool(items)
    return any_span
