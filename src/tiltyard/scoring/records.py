"""Answers that are JSON: the whole value, and field by field."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tiltyard.generation.thinking import after_thinking
from tiltyard.scoring.reading import one_form, within_tags

_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


def same_json(answer: str, reference: str) -> float | None:
    found = parse_json(answer)
    return None if found is None else float(found == parse_json(reference))


def fields(answer: str, reference: str) -> float | None:
    """The share of the fields in either that are the same in both, so an invented field costs as a missing one does."""
    if parse_json(answer) is None:
        return None
    ours, theirs = (dict(_leaves(parse_json(text))) for text in (answer, reference))
    paths = ours.keys() | theirs.keys()
    return sum(ours.get(path) == theirs.get(path) for path in paths) / len(paths)


def field_parts(answer: str, reference: str) -> dict[str, float]:
    found, wanted = parse_json(answer), parse_json(reference)
    ours = {} if found is None else dict(_leaves(found))
    each = {f"field {'.'.join(path)}": float(ours.get(path) == leaf) for path, leaf in _leaves(wanted) if path}
    return {"wholly right": float(found == wanted), "valid JSON": float(found is not None), **each}


def parse_json(text: str) -> Any:
    """The text, or its first code block, as a value that equals another only if they are the same JSON."""
    # Inside a JSON string, a tag or a wide quotation mark is content, so `stated` is applied in its parts.
    text = after_thinking(text)
    for candidate in (text, within_tags(text), *_FENCE.findall(within_tags(text))[:1], *_FENCE.findall(text)[:1]):
        try:
            return typed(json.loads(candidate.strip(), parse_float=Decimal))
        except (ValueError, RecursionError, ArithmeticError):
            continue
    return None


def typed(value: Any) -> Any:
    """In Python, true equals 1."""
    if isinstance(value, dict):
        return {one_form(key): typed(part) for key, part in value.items()}
    if isinstance(value, list):
        return [typed(part) for part in value]
    return one_form(value) if isinstance(value, str) else (isinstance(value, bool), value)


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A list is one field, unless it holds objects."""
    if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
        value = {f"[{at}]": one for at, one in enumerate(value)}
    if not isinstance(value, dict) or not value:
        yield path, value
        return
    for key, part in value.items():
        yield from _leaves(part, (*path, key))
