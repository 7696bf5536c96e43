"""JSON Schemas: read one, say what a value breaks, and write a value as constrained decoding would.

Validation takes bounded time, whatever the schema. Patterns run on a linear-time engine, and the validator remembers
each definition's verdict on each value.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import read_small
from tiltyard.data.answers.schema_parts import BadSchema, children, definition, flattened, standalone_schema, subschemas
from tiltyard.data.answers.schema_parts import Schema as Schema
from tiltyard.data.files.records import MAX_DEPTH, too_deep

# The spacing of constrained JSON, which is that of `json.dumps`.
# Free spacing would let a weak model write blanks until it is cut short.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The compiled size of all of a schema's patterns together, which also bounds the time to compile them.
_PATTERN_BYTES = 2**25
_REMEDY = "--schema takes a file that holds a JSON Schema, `tools` or `none`."


def read_schema(source: Any) -> Schema:
    """Return the schema in a file, a dict or a pydantic class, once it is known that decoding can enforce all of it."""
    where = str(source) if isinstance(source, str | Path) else "schema"
    try:
        if isinstance(source, str | Path):
            text = read_small(Path(source).expanduser(), _REMEDY)
        elif hasattr(source, "model_fields"):
            text = json.dumps(source.model_json_schema())
        else:
            text = json.dumps(source)
        schema = json.loads(text)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TiltyardError(f"{where} is not valid JSON ({error}). {_REMEDY}") from error
    # It may be saved as OpenAI's `response_format` wraps it.
    if isinstance(schema, dict):
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    if not isinstance(schema, dict) or too_deep(schema):
        raise TiltyardError(f"{where} must be a JSON object of at most {MAX_DEPTH} levels. {_REMEDY}")
    checker_for(schema, where)
    if fault := decoding_fault(schema):
        raise TiltyardError(f"{where} cannot guide decoding: {fault}. Simplify that part of it.")
    return schema


def checker_for(schema: Schema, where: str) -> "Checker":
    """Return the checker of a schema. Raises if it is no valid JSON Schema, or says nothing about a value."""
    try:
        checker = Checker(schema)
    except BadSchema as error:
        raise TiltyardError(f"{where} cannot guide decoding: {error}. Simplify that part of it.") from error
    except ValueError as error:
        reason = str(getattr(error, "message", error))[:300]
        if reason.endswith('"regex"'):
            reason = f"the pattern {reason}, or it is too large, or it looks around or refers back"
        raise TiltyardError(f"{where} is not a valid JSON Schema: {reason}.") from error
    if not schema.keys() & {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}:
        raise TiltyardError(f'{where} allows anything. Give a JSON Schema with a "type", and not an example.')
    return checker


def decoding_fault(schema: Schema) -> str:
    """Return why constrained decoding cannot enforce all of a schema, which names the keyword. Empty if it can."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(flattened(schema)), overrides=SPACING)
        return grammar_fault(grammar)
    except ValueError as error:
        return str(error)


def grammar_fault(grammar: str) -> str:
    """Return why llguidance cannot compile a grammar, on one line. Empty if it can."""
    fault = LLMatcher.validate_grammar(grammar)
    if not fault:
        return ""
    lines = fault.splitlines()
    if lines[0].endswith("regex parse error:"):  # The pattern and the reason follow.
        return f"the pattern {lines[1].strip()[:100]} cannot be used"
    return lines[0][:300]


def patterns_in(schema: Schema) -> list[Any]:
    """Return the regular expressions of a schema."""
    patterns = []
    for part in subschemas(schema):
        if "pattern" in part:
            patterns.append(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            patterns.extend(part["patternProperties"])
    return patterns


@dataclass
class _Requirement:
    """That the value at a JSON path, such as `$.items[0]`, is valid under a subschema."""

    value: Any
    part: Any
    path: str


class Checker:
    """Validates answers under one schema. It never fetches a `$ref`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._flat = flattened(schema)
        distinct_patterns = len(set(map(str, patterns_in(self._flat))))
        self._regex_options = jsonschema_rs.RegexOptions(size_limit=_PATTERN_BYTES // max(distinct_patterns, 1))
        self._validators = {id(self._flat): self._validator_of(self._flat)}
        """The validator of each subschema that has been needed, by the subschema's `id()`."""

    def fits(self, text: str) -> bool:
        """Return whether `text` is JSON that is valid under the schema."""
        try:
            return self._is_valid(_parsed(text), self._flat)
        except (ValueError, RecursionError):
            return False

    def fault(self, text: str) -> str | None:
        """Return the first thing that `text` breaks, with its keyword and its place, or None if it is valid."""
        if self.fits(text):
            return None
        try:
            return self._first_fault(_parsed(text))
        except (ValueError, RecursionError):
            return "it is not JSON"

    def in_schema_order(self, text: str) -> str:
        """Return a valid answer with its keys in the schema's order, as a model that is trained on it writes them."""
        return json.dumps(self._ordered(json.loads(text), [self._flat]), ensure_ascii=False)

    def _validator_of(self, schema: Schema) -> Any:
        """Return a new validator for a self-contained schema, under the same draft as the whole."""
        draft = {"$schema": self._flat["$schema"]} if "$schema" in self._flat else {}
        return jsonschema_rs.validator_for(
            draft | schema, pattern_options=self._regex_options, validate_formats=False, offline=True
        )

    def _is_valid(self, value: Any, part: Any) -> bool:
        """Return whether `value` is valid under a subschema of the flat schema, which may be `true` or `false`."""
        if not isinstance(part, dict):
            return bool(part)
        if id(part) not in self._validators:
            self._validators[id(part)] = self._validator_of(standalone_schema(self._flat, part))
        return bool(self._validators[id(part)].is_valid(value))

    def _first_fault(self, value: Any) -> str:
        """Return how an invalid value breaks the schema, by following one failing path down to its keyword.

        The validator's own report lists every failing choice of every `anyOf`, which can take exponential time.
        """
        failure = _Requirement(value, self._flat, path="$")
        while deeper := self._failure_within(failure):
            failure = deeper
        for keyword in failure.part:
            if keyword in ("$defs", "$schema"):
                continue
            reason = self._keyword_fault(failure.value, failure.part, keyword)
            if reason:
                return f"{reason[:200]} ({keyword}, at {failure.path})"
        return f"the schema does not allow this value (at {failure.path})"

    def _failure_within(self, failure: _Requirement) -> _Requirement | None:
        """Return the first narrower requirement that a failed one implies, and that fails too."""
        value = failure.value
        part = failure.part
        path = failure.path
        implied = [_Requirement(value, conjunct, path) for conjunct in self._conjuncts(part)]
        non_null_choices = [choice for choice in _choices(part) if choice != {"type": "null"}]
        if len(non_null_choices) == 1 and value is not None:  # An optional field.
            implied.append(_Requirement(value, non_null_choices[0], path))
        if isinstance(value, dict):
            properties = part.get("properties", {})
            additional = None if "patternProperties" in part else part.get("additionalProperties")
            for key, item in value.items():
                implied.append(_Requirement(item, properties.get(key, additional), f"{path}.{key}"))
        if isinstance(value, list) and "prefixItems" not in part:
            for index, item in enumerate(value):
                implied.append(_Requirement(item, part.get("items"), f"{path}[{index}]"))

        for requirement in implied:
            if isinstance(requirement.part, dict) and not self._is_valid(requirement.value, requirement.part):
                return requirement
        return None

    def _keyword_fault(self, value: Any, part: Schema, keyword: str) -> str:
        """Return how `value` breaks one keyword of `part`, or an empty text."""
        # Three keywords mean nothing without their neighbours, which are added.
        isolated = {keyword: part[keyword]}
        if keyword == "additionalProperties":
            for neighbour in ("properties", "patternProperties"):
                if neighbour in part:
                    isolated[neighbour] = dict.fromkeys(part[neighbour], True)
        elif keyword == "if":
            isolated |= {neighbour: part[neighbour] for neighbour in ("then", "else") if neighbour in part}
        elif keyword == "items" and "prefixItems" in part:
            isolated["prefixItems"] = [True] * len(part["prefixItems"])
        validator = self._validator_of(standalone_schema(self._flat, isolated))
        if validator.is_valid(value):
            return ""
        has_subschemas = next(children(isolated), None) is not None
        if keyword == "$ref" or has_subschemas:
            return f"{json.dumps(value, ensure_ascii=False)[:100]} is not allowed"
        return str(next(validator.iter_errors(value)).message)

    def _conjuncts(self, part: Schema) -> list[Any]:
        """Return the subschemas that a value of `part` must also fit: the target of its `$ref`, and its `allOf`."""
        referred = [definition(self._flat, part["$ref"])] if "$ref" in part else []
        return [*referred, *part.get("allOf", ())]

    def _ordered(self, value: Any, schemas: list[Any]) -> Any:
        """Return `value` with each object's keys in order: the listed properties, other required keys, the rest."""
        if not isinstance(value, list | dict):
            return value
        parts = self._applicable_parts(value, schemas)
        if isinstance(value, list):
            item_schemas = [part.get("items") for part in parts]
            return [self._ordered(item, item_schemas) for item in value]
        properties = {}
        required = []
        for part in parts:
            properties.update(part.get("properties", {}))
            required.extend(part.get("required", ()))
        additional: Any = next((part["additionalProperties"] for part in parts if "additionalProperties" in part), {})
        keys = [key for key in dict.fromkeys([*properties, *required, *value]) if key in value]
        return {key: self._ordered(value[key], [properties.get(key, additional)]) for key in keys}

    def _applicable_parts(self, value: Any, schemas: list[Any]) -> list[Schema]:
        """Return the schemas, and those within them that describe this same value, each once."""
        parts_by_id: dict[int, Schema] = {}
        stack = schemas[::-1]
        while stack:
            part = stack.pop()
            if not isinstance(part, dict) or id(part) in parts_by_id:
                continue
            parts_by_id[id(part)] = part
            fitting_choice = next((choice for choice in _choices(part) if self._is_valid(value, choice)), None)
            stack += [fitting_choice, *reversed(self._conjuncts(part))]
        return list(parts_by_id.values())


def _choices(part: Schema) -> list[Any]:
    """Return the subschemas in a schema's `anyOf` and `oneOf`."""
    return [*part.get("anyOf", ()), *part.get("oneOf", ())]


def _parsed(text: str) -> Any:
    """Return the JSON value of a text. Raises ValueError for NaN and for nesting past the limit of any row."""
    value = json.loads(text)
    json.dumps(value, allow_nan=False)
    if isinstance(value, dict | list) and too_deep(value):
        raise ValueError("the value nests too deeply")
    return value
