"""Measure how much text a small schema stands for, without compiling it.

Where a schema leaves no choice, the grammar works out all the text ahead in one step, and every request in the batch
waits for that. Counts multiply, so a few bytes can stand for gigabytes: `(a{1000}){1000}`, or a long `const` under a
large `minItems`. The measures here take time in step with the schema's own size.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tiltyard.data.answers.schema_parts import Schema, children, definition

# Lengths stop growing here, far past any limit, so that the arithmetic stays quick.
_HUGE = 10**12
_COUNT = re.compile(r"\{\s*+(?P<least>\d*+)\s*+(?:,\s*+(?P<most>\d*+)\s*+)?\}")
# One piece of a pattern: an escape, the start of a class or of a plain group, a count, or any other character.
_PIECE = re.compile(rf"\\[pPxuU]\{{[^}}]{{0,64}}\}}|\\.|\[\^?\]?|\(\?:|{_COUNT.pattern}|.", re.DOTALL)
_MATCHES_NO_CHARACTER = ("^", "$", "|", "?", "*", "+")
_VERBOSE_FLAG = re.compile(r"\(\?[a-wyzA-Z-]*+x")
# A comma and a space, or a pair of brackets or quotes.
_PUNCTUATION = 2


def pattern_length(pattern: Any, longest: bool) -> int:
    """Return the length of a regular expression with each counted repetition written out, at least once.

    `{m,n}` counts as n copies if `longest`, and otherwise as m. A class or an escape is one character.
    """
    if not isinstance(pattern, str):
        return 0
    if _VERBOSE_FLAG.search(pattern):
        # Blanks and comments may then hide what a count repeats, so any number is taken to repeat everything.
        length = len(pattern)
        for digits in re.findall(r"\d+", pattern):
            length = min(length * _copies(digits), _HUGE)
        return length

    open_groups = [0]  # The length so far of each group that is open, the outermost first.
    last_length = 0  # The length of what a count would repeat.
    for piece in _pieces(pattern):
        if piece[0] in _MATCHES_NO_CHARACTER:
            continue
        if piece[0] in ("(", "(?:"):
            open_groups.append(0)
            last_length = 0
            continue
        if piece["least"] is not None:
            digits = piece["most"] if longest and piece["most"] else piece["least"]
            open_groups[-1] -= last_length
            last_length = min(last_length * _copies(digits), _HUGE)
        elif piece[0] == ")" and len(open_groups) > 1:
            last_length = max(open_groups.pop(), 1)
        else:
            last_length = 1
        open_groups[-1] += last_length
    return sum(open_groups)


def _pieces(pattern: str) -> Iterator[re.Match[str]]:
    """Yield the pieces of a pattern. A class, which may hold other classes, is yielded as its opening bracket alone."""
    open_classes = 0
    for piece in _PIECE.finditer(pattern):
        if not open_classes:
            yield piece
        if piece[0].startswith("["):
            open_classes += 1
        elif piece[0] == "]" and open_classes:
            open_classes -= 1


def _copies(digits: str) -> int:
    """Return a count as a number from 1 to `_HUGE`. `int` would refuse thousands of digits."""
    return max(int(min(float(digits or 0), _HUGE)), 1)


@dataclass(frozen=True)
class _Length:
    """The characters that a subschema requires of a value.

    The number of items and their length are kept apart, since `allOf` may take them from different subschemas.
    """

    fixed: int = 0
    items: int = 0
    item_length: int = 0

    @property
    def total(self) -> int:
        return min(self.fixed + self.items * (self.item_length + _PUNCTUATION), _HUGE)


def required_length(flat: Schema) -> int:
    """Return about how many characters the most demanding part of a flat schema requires of its value.

    An optional part adds nothing to the value that holds it, but is measured by itself, since a model may choose it.
    """
    lengths: dict[int, _Length] = {}
    for part in _inner_parts_first(flat):
        lengths[id(part)] = _measure(flat, part, lengths)
    return max(length.total for length in lengths.values())


def _inner_parts_first(flat: Schema) -> Iterator[Schema]:
    """Yield each subschema after those that it holds or refers to, unless they lead back to it.

    A chain of `$ref`s may be deeper than Python lets a function recurse.
    """
    seen = set()
    stack = [(flat, False)]
    while stack:
        part, inner_parts_done = stack.pop()
        if inner_parts_done:
            yield part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            stack.append((part, True))
            stack.extend((child, False) for child in children(part))
            if "$ref" in part:
                stack.append((definition(flat, part["$ref"]), False))


def _measure(flat: Schema, part: Schema, lengths: dict[int, _Length]) -> _Length:
    """Return the length of one subschema, from the `lengths` of its inner parts. A malformed keyword adds nothing."""

    def length_of(inner: Any) -> _Length:
        return lengths.get(id(inner), _Length())

    # What this subschema says itself of a constant, a string, an object or an array.
    constants = [part["const"]] if "const" in part else _keyword(part, "enum", list)
    constant_length = max((len(json.dumps(value, ensure_ascii=False)) for value in constants), default=0)
    string_length = max(_count(part, "minLength"), pattern_length(part.get("pattern"), longest=False))

    properties = _keyword(part, "properties", dict)
    required_keys = {str(key) for key in _keyword(part, "required", list)}
    members_length = sum(len(key) + _PUNCTUATION + length_of(properties.get(key)).total for key in required_keys)
    leading_items = _keyword(part, "prefixItems", list) or _keyword(part, "items", list)
    members_length += sum(length_of(item).total + _PUNCTUATION for item in leading_items)

    repeated = [part.get(keyword) for keyword in ("items", "additionalItems", "additionalProperties")]
    repeated += _keyword(part, "patternProperties", dict).values()
    unlisted_keys = len(required_keys - properties.keys())
    direct_length = _Length(
        fixed=max(constant_length, string_length, members_length),
        items=max(_count(part, "minItems"), _count(part, "minProperties"), unlisted_keys),
        item_length=max(length_of(inner).total for inner in repeated),
    )

    # The other subschemas that describe the same value.
    demands = [direct_length, *map(length_of, _keyword(part, "allOf", list))]
    if "$ref" in part:
        demands.append(length_of(definition(flat, part["$ref"])))
    for keyword in ("anyOf", "oneOf"):
        if alternatives := _keyword(part, keyword, list):
            demands.append(min(map(length_of, alternatives), key=lambda length: length.total))
    return _Length(
        fixed=max(demand.fixed for demand in demands),
        items=max(demand.items for demand in demands),
        item_length=max(demand.item_length for demand in demands),
    )


def _keyword(part: Schema, keyword: str, kind: type) -> Any:
    """Return a keyword's list or dict, or an empty one if it is absent or of another type."""
    value = part.get(keyword)
    return value if isinstance(value, kind) else kind()


def _count(part: Schema, keyword: str) -> int:
    value = part.get(keyword)
    return int(min(max(value, 0), _HUGE)) if isinstance(value, int | float) else 0
