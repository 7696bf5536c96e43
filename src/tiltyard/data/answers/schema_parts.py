"""The parts of a JSON Schema: walk its subschemas, and rewrite it in one flat, standard form.

A flat schema keeps every target of a `$ref` in one `$defs` at its top, so any part can be taken out and used alone.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any]
"""A JSON Schema, or a subschema of one. A subschema is also called a part."""

# The validator and the grammar compiler recurse through `$ref`s in native code, where a full stack ends the process.
MAX_LEVELS = 1000
"""The most levels that all the definitions may have together, each down to its deepest `$ref`."""
MAX_LEVELS_FOR_ONE_VALUE = 128
"""The longest chain of subschemas that all describe the same value. It is followed again for each nested value."""

_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_DESCRIBES_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_HOLDS_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
# These say nothing about which values are valid.
_ANNOTATIONS_AND_NAMES = (
    "$defs",
    "definitions",
    "$id",
    "$anchor",
    "$comment",
    "title",
    "description",
    "default",
    "examples",
)
_DEFINITIONS = "#/$defs/"
_BASE_URI = "http://schema.invalid/"


class BadSchema(ValueError):
    """Why a schema cannot be used, as a clause. The caller adds the name of the schema and the remedy."""


def children(schema: Schema) -> Iterator[Schema]:
    """Yield the subschemas directly inside `schema`. A malformed keyword yields none."""
    for keyword, value in schema.items():
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            held = list(value.values())
        elif keyword in _HOLDS_SCHEMAS:
            held = value if isinstance(value, list) else [value]
        else:
            held = []
        yield from (child for child in held if isinstance(child, dict))


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield `schema` and every subschema inside it, without following a `$ref`."""
    stack = [schema]
    while stack:
        part = stack.pop()
        yield part
        stack.extend(children(part))


def rewritten(schema: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    """Return a copy of `schema` in which `rewrite` has replaced each subschema, the outer ones first."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(rewrite(schema))
    for keyword, value in copy.items():
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: rewritten(child, rewrite) for name, child in value.items()}
        elif keyword in _HOLDS_SCHEMAS:
            copy[keyword] = rewritten(value, rewrite)
    return copy


def flattened(schema: Schema) -> Schema:
    """Return the flat form of `schema`. It allows the same values, and OpenAPI's `nullable` is spelt out.

    Raises `BadSchema` for a `$ref` that points outside the schema, so nothing is ever fetched.
    """
    references = _References(schema)
    targets: list[Any] = []
    numbers: dict[int, int] = {}  # Each target's position in `targets`, by its `id()`.

    def with_numbered_reference(part: Schema) -> Schema:
        """Return a part without its annotations, and with its `$ref` pointing to a numbered definition."""
        for keyword in part.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise BadSchema(f"{keyword} is not supported")
        kept = {keyword: value for keyword, value in part.items() if keyword not in _ANNOTATIONS_AND_NAMES}
        if "$ref" in part:
            target = references.target_of(part)
            if id(target) not in numbers:
                numbers[id(target)] = len(targets)
                targets.append(target)
            kept["$ref"] = f"{_DEFINITIONS}{numbers[id(target)]}"
        return kept

    flat = rewritten(schema, with_numbered_reference)
    definitions = {}
    levels = 0
    for number, target in enumerate(targets):  # The list grows as the definitions refer to others.
        definitions[str(number)] = rewritten(target, with_numbered_reference)
        levels += _levels_to_deepest_reference(definitions[str(number)])
        if levels > MAX_LEVELS:
            raise BadSchema(f"its definitions refer to each other through more than {MAX_LEVELS:,} levels")
    if definitions:
        flat["$defs"] = definitions
    flat = dict(rewritten(flat, _without_nullable))

    # Refuse a circle or an endless chain here, before any native code follows it.
    lengths: dict[int, int] = {}
    for part in subschemas(flat):
        _chain_length(flat, part, lengths, room=MAX_LEVELS_FOR_ONE_VALUE)
    return flat


def definition(flat: Schema, reference: str) -> Any:
    """Return the subschema that a `$ref` of a flat schema points to."""
    return flat["$defs"][reference.removeprefix(_DEFINITIONS)]


def standalone_schema(flat: Schema, part: Schema) -> Schema:
    """Return a part of a flat schema as a schema of its own, with the definitions that it needs."""
    standalone = {keyword: value for keyword, value in part.items() if keyword != "$defs"}
    needed = {}
    stack = [standalone]
    while stack:
        for inner in subschemas(stack.pop()):
            name = inner.get("$ref", "").removeprefix(_DEFINITIONS)
            if name and name not in needed:
                needed[name] = flat["$defs"][name]
                if isinstance(needed[name], dict):
                    stack.append(needed[name])
    return standalone | {"$defs": needed} if needed else standalone


def _levels_to_deepest_reference(part: Any) -> int:
    """Return how many levels of subschemas lead down to the deepest `$ref` in `part`, or 0 if it has none."""
    if not isinstance(part, dict):
        return 0
    deepest = max(map(_levels_to_deepest_reference, children(part)), default=0)
    return deepest + 1 if deepest or "$ref" in part else 0


def _chain_length(flat: Schema, part: Any, lengths: dict[int, int], room: int) -> int:
    """Return the longest chain of subschemas from `part` that describe one value. Raises if it is over `room`.

    `lengths` remembers the result for each subschema, by its `id()`.
    """
    if not isinstance(part, dict):
        return 0
    if id(part) not in lengths and room > 0:
        combinators = {keyword: part[keyword] for keyword in _DESCRIBES_SAME_VALUE if keyword in part}
        next_links = list(children(combinators))
        if "$ref" in part:
            next_links.append(definition(flat, part["$ref"]))
        longest_rest = max((_chain_length(flat, link, lengths, room - 1) for link in next_links), default=0)
        lengths[id(part)] = 1 + longest_rest
    if lengths.get(id(part), 1) > room:
        raise BadSchema(f"its $refs go round in a circle, or {MAX_LEVELS_FOR_ONE_VALUE} levels deep, for one value")
    return lengths[id(part)]


def _without_nullable(part: Schema) -> Schema:
    """Return a subschema that OpenAPI marks as nullable in JSON Schema's own words."""
    if part.get("nullable") is not True and part.get("x-nullable") is not True:
        return part
    top_level: Schema = {keyword: part[keyword] for keyword in ("$schema", "$defs", "x-guidance") if keyword in part}
    inner = {keyword: value for keyword, value in part.items() if keyword not in ("nullable", "x-nullable", *top_level)}
    return {"anyOf": [inner, {"type": "null"}], **top_level}


class _References:
    """Finds the target of each `$ref` within one schema: by JSON pointer, by `$anchor` or by `$id`."""

    def __init__(self, schema: Schema) -> None:
        self._parts_by_uri: dict[str, Any] = {_BASE_URI: schema}
        self._base_uris: dict[int, str] = {}
        self._index(schema, _BASE_URI)

    def target_of(self, part: Schema) -> Any:
        """Return the subschema that the `$ref` of `part` points to. Raises `BadSchema` if this schema has none."""
        try:
            uri = urljoin(self._base_uris[id(part)], part["$ref"])
            base_uri, fragment = urldefrag(uri)
            base_uri = base_uri or self._base_uris[id(part)]  # `urljoin` drops a base such as a URN.
            if fragment and not fragment.startswith("/"):
                return self._parts_by_uri[f"{base_uri}#{fragment}"]
            target = self._parts_by_uri[base_uri]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")  # A JSON pointer's two escapes.
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadSchema(f"its $ref {str(part['$ref'])[:100]!r} points to nothing inside it") from error
        if isinstance(target, dict) and id(target) not in self._base_uris:  # It lies under an unknown keyword.
            self._index(target, base_uri)
        if not isinstance(target, dict | bool):
            raise BadSchema(f"its $ref {str(part['$ref'])[:100]!r} points to no schema")
        return target

    def _index(self, part: Schema, base_uri: str) -> None:
        """Record the URIs that name `part` and its subschemas, and the base against which each one's `$ref` is read."""
        if isinstance(part.get("$id"), str):
            name, _, anchor = part["$id"].partition("#")
            if name:
                try:
                    base_uri = urljoin(base_uri, name)
                except ValueError as error:
                    raise BadSchema(f"its $id {name[:100]!r} is no URI") from error
            self._parts_by_uri[f"{base_uri}#{anchor}" if anchor else base_uri] = part
        if "$anchor" in part:
            self._parts_by_uri[f"{base_uri}#{part['$anchor']}"] = part
        self._base_uris[id(part)] = base_uri
        for child in children(part):
            self._index(child, base_uri)
