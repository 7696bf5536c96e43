"""Compare answers that are JSON, as whole values (the `json` metric) or field by field (the `fields` metric)."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.answers.unicode_forms import normalise_unicode
from tiltyard.data.rows.row import Row
from tiltyard.scoring.reading import inside_answer_tags

FieldPath = tuple[str, ...]

_CODE_BLOCK = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)
# From a text's first bracket to its last. That is valid JSON only if the text holds one whole object or list.
_BRACKETED = re.compile(r"[^][{}]*+([\[{].*[]}])[^][{}]*+", re.DOTALL)


def same_json(answer: str, reference: str) -> float | None:
    """Return 1 if the two are the same JSON value, or None if the answer is not JSON."""
    value = _json_answer(answer)
    if value is None:
        return None
    return float(value == parse_json(reference))


def fields(answer: str, reference: str) -> float | None:
    """Return the share of the fields in either text that are the same in both, or None if the answer is not JSON.

    An invented field therefore costs as much as a missing one.
    """
    value = _json_answer(answer)
    if value is None:
        return None
    answer_fields = dict(_flatten(value))
    reference_fields = dict(_flatten(parse_json(reference)))
    paths = answer_fields.keys() | reference_fields.keys()
    matching = sum(answer_fields.get(path) == reference_fields.get(path) for path in paths)
    return matching / len(paths)


def field_subscores(answer: str, row: Row) -> dict[str, float]:
    """Return whether the answer is wholly right, whether it is JSON, and whether each field of the reference is."""
    value = _json_answer(answer)
    expected = parse_json(row.answer)
    subscores = {"wholly right": float(value == expected), "valid JSON": float(parse_json(answer) is not None)}
    answer_fields = {} if value is None else dict(_flatten(value))
    for path, expected_field in _flatten(expected):
        if path:
            subscores[f"field {'.'.join(path)}"] = float(answer_fields.get(path) == expected_field)
    return subscores


def without_prose(text: str) -> str:
    """Return a text from its first bracket to its last, which drops the sentences around one JSON object or list."""
    bracketed = _BRACKETED.fullmatch(text)
    return bracketed[1] if bracketed else text


def _json_answer(answer: str) -> Any:
    """Return what `parse_json` does, for an answer that may have sentences around its JSON. A reference may not."""
    value = parse_json(answer)
    if value is not None:
        return value
    return parse_json(without_prose(inside_answer_tags(after_thinking(answer))))


def parse_json(text: str) -> Any:
    """Return the JSON in a text or in its first code block, in the form that `comparable` gives, or else None."""
    # Inside a JSON string, a tag or a wide quotation mark is content. So the steps of `stated` are taken one by one:
    # the text is tried before its tags are read, and Unicode is normalised after parsing.
    text = after_thinking(text)
    tagged = inside_answer_tags(text)
    candidates = [text, tagged]
    for source in (tagged, text):
        block = _CODE_BLOCK.search(source)
        if block:
            candidates.append(block[1])
    for candidate in candidates:
        try:
            return comparable(json.loads(candidate.strip(), parse_float=Decimal))
        except (ValueError, RecursionError, ArithmeticError):
            continue
    return None


def comparable(value: Any) -> Any:
    """Return a JSON value in a form that equals another only if the two are the same JSON.

    Text has its Unicode normalised. Any other scalar is paired with whether it is a truth value, since in Python true
    equals 1. That also keeps JSON's null apart from None.
    """
    if isinstance(value, dict):
        return {normalise_unicode(key): comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, str):
        return normalise_unicode(value)
    return isinstance(value, bool), value


def _flatten(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each field of a JSON value with the keys that lead to it. A list is one field, unless it holds objects."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(item, (*path, key))
    else:
        yield path, value
