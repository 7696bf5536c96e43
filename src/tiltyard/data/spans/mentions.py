"""Read the mentions in an answer, in whatever form a model, a library or an annotation tool wrote them.

A *mention* is a span as it was stated: its type, with its text, its offsets, or both. `locate.py` makes spans of them.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tiltyard.data.files.records import column_key
from tiltyard.data.rows.messages import BadRow, unpack
from tiltyard.data.spans.tags import OUTSIDE, is_tag, spans_of_tags, split_tag, token_spans

LIST_KEYS = ("spans", "entities", "ents", "named_entities", "mentions", "slots", "results", "annotations")
"""The keys under which an object holds its list of mentions."""
# The keys of one mention, without their underscores.
_START_KEYS = ("start", "startposition", "startoffset", "startchar", "startindex", "begin", "beginoffset", "offset")
_END_KEYS = ("end", "endposition", "endoffset", "endchar", "endindex", "stop")
_LABEL_KEYS = ("label", "labels", "type", "entitytype", "entitygroup", "tag", "category", "class", "slot", "entity")
_TEXT_KEYS = ("text", "entityvalue", "entitytext", "value", "word", "mention", "span", "name", "phrase", "entity")
_CONFIDENCE_KEYS = ("confidence", "score")

_NOTHING = re.compile(r"\W*(none|n/a|null|(there (are|is) )?no (named )?(entities|spans)\b.*)\W*", re.IGNORECASE)
_BRACKETED = re.compile(r"[\[{].*[]}]", re.DOTALL)
_LIST_MARK = re.compile(r"^\s*([-*\u2022]|\d+[.)])\s+")
# `PER: Ada`, `Ada - PER`, `Ada | PER` and `Ada (PER)`, with the label on either side.
_DIVIDER = r"\s*(?::|\||\t|->|=>?|\s[-\u2013\u2014]\s)\s*"
_LABEL_FIRST = re.compile(rf"(?P<label>[^:|\t=]{{1,60}}?){_DIVIDER}(?P<text>.*)")
_LABEL_LAST = re.compile(rf"(?P<text>.+)(?:{_DIVIDER}|[(\[])(?P<label>[^:|\t=()\[\]]{{1,60}})[)\]]?\.?")
# `<PER>Ada</PER>`, `[Ada](PER)` and `[PER: Ada]`, in a copy of the text.
_INLINE_MARKS = (
    re.compile(r"<(?P<label>[\w -]{1,60})>(?P<text>[^<>]+)</(?P=label)>"),
    re.compile(r"\[(?P<text>[^][]+)]\((?P<label>[\w -]{1,60})\)"),
    re.compile(r"\[(?P<label>[\w -]{1,60}?) ?: (?P<text>[^][]+)]"),
)
_MAX_LINE_CHARS = 2000

IsLabel = Callable[[str], bool]


class Mention(NamedTuple):
    """A span as it was stated. It has a text, or a start and an end, or all three."""

    label: str
    text: str | None = None
    start: int | None = None
    end: int | None = None
    confidence: float | None = None


def read_mentions(answer: str, text: str, is_label: IsLabel) -> list[Mention] | None:
    """Return the mentions in an answer about `text`, or None if it is in no known form.

    `is_label` tells the types from the texts, in the forms that do not say which is which.
    """
    if bracketed := _BRACKETED.search(answer):
        with suppress(BadRow):
            mentions = _in_value(unpack(bracketed[0], "the answer"), text, is_label)
            if mentions is not None:
                return mentions
    if answer.strip() == text.strip() or _NOTHING.fullmatch(answer.strip()):
        return []
    tagged = _in_tags(answer.split(), text)
    if tagged is not None and all(map(is_tag, answer.split())):
        return tagged
    return _marked_inline(answer, is_label) or _in_lines(answer, text, is_label)


def as_mention(item: Any, is_label: IsLabel = lambda _: False) -> Mention | None:
    """Return the mention that one item of a list states, as an object or a list such as [0, 3, "PER"], or else None."""
    if isinstance(item, Mapping):
        return _of_object(item)
    if not isinstance(item, list | tuple):
        return None
    offsets = [offset for part in item if not isinstance(part, str) and (offset := _offset(part)) is not None]
    words = [part for part in item if isinstance(part, str)]
    if len(words) == 2 and is_label(words[0]) and not is_label(words[1]):
        words.reverse()
    if len(offsets) == 2 and len(words) in (1, 2):
        return Mention(words[-1], words[0] if len(words) == 2 else None, offsets[0], offsets[1])
    return Mention(words[1], words[0]) if len(item) == len(words) == 2 else None


def _of_object(item: Mapping[Any, Any]) -> Mention | None:
    if isinstance(item.get("value"), Mapping):  # Label Studio's.
        item = item["value"]
    fields = {column_key(key).replace("_", ""): value for key, value in item.items() if value is not None}

    def take(keys: tuple[str, ...]) -> Any:
        return next((fields.pop(key) for key in keys if key in fields), None)

    label = take(_LABEL_KEYS)
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    text = take(_TEXT_KEYS)
    text = str(text) if isinstance(text, str | int | float) else None
    start = _offset(take(_START_KEYS))
    end = _offset(take(_END_KEYS))
    if start is not None and end is None and (length := _offset(fields.get("length"))):
        end = start + length
    confidence = take(_CONFIDENCE_KEYS)
    if not isinstance(confidence, int | float) or not 0 <= confidence <= 1:
        confidence = None
    if not isinstance(label, str | int) or not str(label).strip() or (text is None and None in (start, end)):
        return None
    return Mention(str(label).strip(), text, start, end, None if confidence is None else float(confidence))


def _offset(value: Any) -> int | None:
    """Return a whole number, however a table stored it, or None for anything else."""
    number = re.fullmatch(r"(-?[0-9]{1,12})(\.0*)?", str(value).strip())
    return int(number[1]) if number else None


def _in_value(value: Any, text: str, is_label: IsLabel) -> list[Mention] | None:
    """Return the mentions in a JSON value: a list of them, a list of tags, or an object."""
    if isinstance(value, dict):
        return _in_object(value, text, is_label)
    if not isinstance(value, list):
        return None
    if value and all(isinstance(item, str) for item in value):
        tagged = _in_tags(value, text)
        return _in_lines("\n".join(value), text, is_label) if tagged is None else tagged
    mentions: list[Mention] = []
    for item in value:
        mention = as_mention(item, is_label)
        found = [mention] if mention else _by_label(item, is_label) if isinstance(item, dict) else None
        if found is None:
            return None
        mentions += found
    are_tokens = mentions and all(is_tag(mention.label) and not is_label(mention.label) for mention in mentions)
    return _of_tagged_tokens(mentions) if are_tokens else mentions


def _in_object(value: dict[str, Any], text: str, is_label: IsLabel) -> list[Mention] | None:
    for key, held in value.items():
        holds_objects = isinstance(held, list) and any(isinstance(item, dict) for item in held)
        if not is_label(key) and (column_key(key) in (*LIST_KEYS, "ner_tags", "tags") or holds_objects):
            mentions = _in_value(held, text, is_label)
            if mentions is not None:
                return mentions
    mention = _of_object(value)
    if mention and (is_label(mention.label) or not any(map(is_label, value))):
        return [mention]
    return _by_label(value, is_label)


def _by_label(value: dict[str, Any], is_label: IsLabel) -> list[Mention] | None:
    """Return the mentions in an object such as {"PER": ["Ada"], "LOC": "London"}, or such as {"Ada": "PER"}."""
    mentions = []
    for key, held in value.items():
        for item in held if isinstance(held, list) else [held]:
            if isinstance(item, dict):
                mention = _of_object(item | {"label": key})
                if not mention:
                    return None
                mentions.append(mention)
            elif isinstance(item, str) and is_label(item) and not is_label(key):
                mentions.append(Mention(item, key))
            elif item not in (None, ""):
                mentions.append(Mention(key, item if isinstance(item, str) else json.dumps(item)))
    return mentions


def _in_tags(tags: list[str], text: str) -> list[Mention] | None:
    """Return the mentions that a tag for each of the text's words marks, or None if these are no such tags."""
    words = [word.span() for word in re.finditer(r"\S+", text)]
    if len(tags) != len(words) or not any(map(is_tag, tags)):
        return None
    return [Mention(span.label, None, span.start, span.end) for span in spans_of_tags(tags, words)]


def _of_tagged_tokens(tokens: list[Mention]) -> list[Mention]:
    """Return the mentions that tokens with tags, such as ("Ada", "B-PER"), make together."""
    tags = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        # Tokens that are outside every span may have been left out.
        follows_gap = before and before.end is not None and (token.start or 0) > before.end + 1
        tags.append(f"B-{split_tag(token.label)[1]}" if follows_gap and token.label != OUTSIDE else token.label)
    mentions = []
    for span in token_spans(tags):
        parts = tokens[span.start : span.end]
        if parts[0].start is None:
            mentions.append(Mention(span.label, " ".join(part.text or "" for part in parts)))
        else:
            mentions.append(Mention(span.label, None, parts[0].start, parts[-1].end))
    return mentions


def _marked_inline(answer: str, is_label: IsLabel) -> list[Mention]:
    """Return the mentions that are marked in a copy of the text, each with its place in that copy."""
    for marks in _INLINE_MARKS:
        mentions = []
        removed = 0
        for marked in marks.finditer(answer):
            mentions.append(Mention(marked["label"], marked["text"], marked.start() - removed))
            removed += len(marked[0]) - len(marked["text"])
        if any(is_label(mention.label) for mention in mentions):
            return mentions
    return []


def _in_lines(answer: str, text: str, is_label: IsLabel) -> list[Mention] | None:
    """Return the mentions in lines such as `PER: Ada, Charles` or `Ada (PER)`, or None if no line is one."""
    mentions = None
    for line in re.split(r"\n|; |(?<=\)), ", answer):
        line = _LIST_MARK.sub("", line.replace("**", "")).strip()[:_MAX_LINE_CHARS]
        for form in (_LABEL_FIRST, _LABEL_LAST):
            stated = form.fullmatch(line)
            if not stated or not is_label(stated["label"].strip()):
                continue
            listed = stated["text"].strip()
            texts = [listed] if listed in text else [part.strip("\"' ") for part in listed.split(",")]
            mentions = mentions or []
            mentions += [Mention(stated["label"].strip(), one) for one in texts if one and not _NOTHING.fullmatch(one)]
            break
    return mentions
