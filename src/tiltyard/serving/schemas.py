"""The schemas that a client sends, in `response_format` and in its tools: their limits, and what can be enforced."""

import json
from dataclasses import dataclass
from typing import Any

from tiltyard.contestants.grammar.rules import ToolRules, answer_rules, tool_rules
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.schema import Checker, Schema, checker_for, decoding_fault, patterns_in
from tiltyard.data.answers.schema_parts import BadSchema, flattened, subschemas
from tiltyard.data.answers.tool_schemas import arguments_schema
from tiltyard.serving.schema_lengths import pattern_length, required_length
from tiltyard.serving.settings import MAX_SCHEMA_BYTES

# Compiling takes time that grows faster than these do. Each limit is for all of a request's schemas together.
MAX_PROPERTIES = 1000
MAX_PATTERNS = 100
MAX_ALTERNATIVES = 200
MAX_PATTERN_CHARACTERS = 100_000
# For any one value. Text that a schema forces is worked out in a single step, for which the whole batch waits.
MAX_REQUIRED_CHARACTERS = 50_000


@dataclass(frozen=True)
class AnswerFormat:
    """A request's `response_format`, ready to be enforced."""

    checker: Checker
    rules: str
    """The Lark rules of the answer, for a grammar that also lets the model call a tool."""
    strict: bool
    """As at OpenAI, a strict schema is enforced whole, and its keys come in its own order."""
    enforced_whole: bool
    """False if decoding passes over some keyword, so that the finished answer must be checked."""


def check_limits(response_format: dict[str, Any], tools: list[dict[str, Any]]) -> None:
    """Raise if the schemas of a request are too costly to enforce. This takes time in step with their size."""
    if len(json.dumps([tools, response_format])) > MAX_SCHEMA_BYTES:
        raise TiltyardError(f"The tools and the schema are over the limit of {MAX_SCHEMA_BYTES:,} bytes.")
    try:
        schemas = [flattened(_wanted_schema(response_format) or {})]
        schemas += [arguments_schema(tool["function"]) for tool in tools]
    except BadSchema as error:
        raise TiltyardError(f"A schema of this request cannot guide decoding: {error}.") from error
    parts = [part for schema in schemas for part in subschemas(schema)]
    patterns = [pattern for schema in schemas for pattern in patterns_in(schema)]
    formats = {json.dumps(part) for part in parts if "format" in part}
    counts = (
        ("properties", sum(map(_keys_named_by, parts)), MAX_PROPERTIES),
        ("patterns", len(patterns) + len(formats), MAX_PATTERNS),
        ("alternatives in anyOf or oneOf", sum(map(_further_alternatives, parts)), MAX_ALTERNATIVES),
    )
    for what, count, limit in counts:
        if count > limit:
            raise TiltyardError(f"The tools and the schema hold {count:,} {what}. The limit is {limit:,}.")

    if sum(pattern_length(pattern, longest=True) for pattern in patterns) > MAX_PATTERN_CHARACTERS:
        raise TiltyardError(
            "With their counted repetitions written out, the patterns of the tools and the schema are over the limit "
            f"of {MAX_PATTERN_CHARACTERS:,} characters. Lower the counts, or use + with maxLength."
        )
    if max(map(required_length, schemas)) > MAX_REQUIRED_CHARACTERS:
        raise TiltyardError(
            f"A schema of this request requires a value of over {MAX_REQUIRED_CHARACTERS:,} characters, which is the "
            "limit. Lower its minItems, its minLength or the counts in its patterns."
        )


def read_format(response_format: dict[str, Any]) -> AnswerFormat | None:
    """Return what a `response_format` asks for, or None for plain text."""
    schema = _wanted_schema(response_format)
    if schema is None:
        return None
    checker = checker_for(schema, "The schema")
    strict = response_format["type"] == "json_schema" and _is_strict(response_format["json_schema"])
    fault = decoding_fault(schema)
    if fault and strict:
        raise TiltyardError(f"The schema cannot guide decoding: {fault}. Simplify it, or set strict to false.")
    return AnswerFormat(checker, answer_rules(schema, in_order=strict), strict, enforced_whole=not fault)


def read_tools(tools: list[dict[str, Any]]) -> ToolRules:
    """Return the rules for calls to `tools`. Raises if a strict one has a keyword that cannot be enforced."""
    for tool in tools:
        function = tool["function"]
        if not (_is_strict(function) or _is_strict(tool)):
            continue
        if fault := decoding_fault(arguments_schema(function)):
            raise TiltyardError(
                f"The schema of the tool {function['name'][:100]!r} cannot guide decoding: {fault}. "
                "Simplify it, or set strict to false."
            )
    return tool_rules(tools)


def _wanted_schema(response_format: dict[str, Any]) -> Schema | None:
    kind = response_format.get("type")
    described = response_format.get("json_schema")
    if kind == "json_schema" and isinstance(described, dict) and isinstance(described.get("schema"), dict):
        return dict(described["schema"])
    if kind in (None, "text", "json_object") and described is None:
        return {"type": "object"} if kind == "json_object" else None
    raise TiltyardError("response_format must be text, json_object, or json_schema with a schema.")


def _is_strict(described: dict[str, Any]) -> bool:
    if not isinstance(described.get("strict"), bool | None):
        raise TiltyardError("strict must be true or false.")
    return bool(described.get("strict"))


def _further_alternatives(part: Schema) -> int:
    """Return the number of a subschema's alternatives after the first. A constant or a null costs nothing."""
    alternatives = []
    for keyword in ("anyOf", "oneOf"):
        if isinstance(part.get(keyword), list):
            alternatives += [alternative for alternative in part[keyword] if isinstance(alternative, dict)]
    costly = [schema for schema in alternatives if "const" not in schema and schema != {"type": "null"}]
    return max(len(costly) - 1, 0)


def _keys_named_by(part: Schema) -> int:
    """Return the number of distinct keys in a subschema's `properties` and `required`."""
    keys: set[str] = set()
    for keyword in ("properties", "required"):
        if isinstance(part.get(keyword), dict | list):
            keys.update(map(str, part[keyword]))
    return len(keys)
