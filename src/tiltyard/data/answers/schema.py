"""JSON Schemas: read one, say what a value breaks, and write a value as constrained decoding would.

Validation takes bounded time, whatever the schema. Patterns run on a linear-time engine, and the validator remembers
each definition's verdict on each value.
"""

import json
from pathlib import Path
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import read_small
from tiltyard.data.answers.schema_parts import BadSchema, children, definition, flattened, subschemas, taken_out
from tiltyard.data.answers.schema_parts import Schema as Schema
from tiltyard.data.files.records import MAX_DEPTH, too_deep

# As `json.dumps` writes it. Free spacing would let a weak model write blanks until it is cut short.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The compiled size of all of a schema's patterns together, which also bounds the time to compile them.
_PATTERN_BYTES = 2**25
_REMEDY = "--schema takes a file that holds a JSON Schema, `tools` or `none`."


def read_schema(given: Any) -> Schema:
    """Return the schema in a file, a dict or a pydantic class, once it is known that decoding can enforce all of it."""
    where = str(given) if isinstance(given, str | Path) else "schema"
    try:
        if isinstance(given, str | Path):
            schema = json.loads(read_small(Path(given).expanduser(), _REMEDY))
        else:
            schema = json.loads(json.dumps(given.model_json_schema() if hasattr(given, "model_fields") else given))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TiltyardError(f"{where} is not valid JSON ({error}). {_REMEDY}") from error
    # It may be saved as OpenAI's `response_format` wraps it.
    if isinstance(schema, dict):
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    if not isinstance(schema, dict) or too_deep(schema):
        raise TiltyardError(f"{where} must be a JSON object of at most {MAX_DEPTH} levels. {_REMEDY}")
    checked(schema, where)
    if fault := decoding_fault(schema):
        raise TiltyardError(f"{where} cannot guide decoding: {fault}. Simplify that part of it.")
    return schema


def checked(schema: Schema, where: str) -> "Checker":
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
        return grammar_fault(LLMatcher.grammar_from_json_schema(json.dumps(flattened(schema)), overrides=SPACING))
    except ValueError as error:
        return str(error)


def grammar_fault(grammar: str) -> str:
    """Return why llguidance cannot compile a grammar, on one line. Empty if it can."""
    fault = LLMatcher.validate_grammar(grammar)
    lines = fault.splitlines()
    if fault and lines[0].endswith("regex parse error:"):  # The pattern and the reason follow.
        return f"the pattern {lines[1].strip()[:100]} cannot be used"
    return lines[0][:300] if fault else ""


def patterns_in(schema: Schema) -> list[Any]:
    """Return the regular expressions of a schema."""
    patterns = []
    for part in subschemas(schema):
        if "pattern" in part:
            patterns.append(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            patterns.extend(part["patternProperties"])
    return patterns


class Checker:
    """Validates answers under one schema. It never fetches a `$ref`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._flat = flattened(schema)
        distinct_patterns = len(set(map(str, patterns_in(self._flat))))
        self._engine = jsonschema_rs.RegexOptions(size_limit=_PATTERN_BYTES // max(distinct_patterns, 1))
        self._validators = {id(self._flat): self._validator_of(self._flat)}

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

    def spelt(self, text: str) -> str:
        """Return a valid answer with its keys in the schema's order, as a model that is trained on it writes them."""
        return json.dumps(self._ordered(json.loads(text), [self._flat]), ensure_ascii=False)

    def _validator_of(self, schema: Schema) -> Any:
        draft = {"$schema": self._flat["$schema"]} if "$schema" in self._flat else {}
        return jsonschema_rs.validator_for(
            draft | schema, pattern_options=self._engine, validate_formats=False, offline=True
        )

    def _is_valid(self, value: Any, part: Any) -> bool:
        if not isinstance(part, dict):
            return bool(part)
        if id(part) not in self._validators:
            self._validators[id(part)] = self._validator_of(taken_out(self._flat, part))
        return bool(self._validators[id(part)].is_valid(value))

    def _first_fault(self, value: Any) -> str:
        """Follow one failing path down to its keyword.

        The validator's own report lists every failing choice of every `anyOf`, which can take exponential time.
        """
        part = self._flat
        path = "$"
        while step := self._failing_step(value, part, path):
            value, part, path = step
        for keyword in part:
            if keyword not in ("$defs", "$schema") and (reason := self._broken(value, part, keyword)):
                return f"{reason[:200]} ({keyword}, at {path})"
        return f"the schema does not allow this value (at {path})"

    def _failing_step(self, value: Any, part: Schema, path: str) -> tuple[Any, Schema, str] | None:
        """Return the first (value, subschema, path) that must hold for `value` to fit `part`, and does not."""
        steps = [(value, inner, path) for inner in self._conjuncts(part)]
        choices = [one for one in (*part.get("anyOf", ()), *part.get("oneOf", ())) if one != {"type": "null"}]
        if len(choices) == 1 and value is not None:  # An optional field.
            steps.append((value, choices[0], path))
        if isinstance(value, dict):
            named = part.get("properties", {})
            others = None if "patternProperties" in part else part.get("additionalProperties")
            steps += [(inner, named.get(key, others), f"{path}.{key}") for key, inner in value.items()]
        if isinstance(value, list) and "prefixItems" not in part:
            steps += [(inner, part.get("items"), f"{path}[{at}]") for at, inner in enumerate(value)]
        return next((step for step in steps if isinstance(step[1], dict) and not self._is_valid(*step[:2])), None)

    def _broken(self, value: Any, part: Schema, keyword: str) -> str:
        """Return how `value` breaks one keyword of `part`, or an empty text."""
        alone = {keyword: part[keyword]}
        if keyword == "additionalProperties":
            alone |= {key: dict.fromkeys(part[key], True) for key in ("properties", "patternProperties") if key in part}
        elif keyword == "if":
            alone |= {key: part[key] for key in ("then", "else") if key in part}
        elif keyword == "items" and "prefixItems" in part:
            alone["prefixItems"] = [True] * len(part["prefixItems"])
        validator = self._validator_of(taken_out(self._flat, alone))
        if validator.is_valid(value):
            return ""
        if keyword == "$ref" or any(True for _ in children(alone)):
            return f"{json.dumps(value, ensure_ascii=False)[:100]} is not allowed"
        return str(next(validator.iter_errors(value)).message)

    def _conjuncts(self, part: Schema) -> list[Any]:
        referred = [definition(self._flat, part["$ref"])] if "$ref" in part else []
        return [*referred, *part.get("allOf", ())]

    def _ordered(self, value: Any, schemas: list[Any]) -> Any:
        if not isinstance(value, list | dict):
            return value
        parts = self._parts(value, schemas)
        if isinstance(value, list):
            items = [part.get("items") for part in parts]
            return [self._ordered(one, items) for one in value]
        named = {key: inner for part in parts for key, inner in part.get("properties", {}).items()}
        required = [key for part in parts for key in part.get("required", ())]
        others: Any = next((part["additionalProperties"] for part in parts if "additionalProperties" in part), {})
        keys = dict.fromkeys([*named, *required, *value])
        return {key: self._ordered(value[key], [named.get(key, others)]) for key in keys if key in value}

    def _parts(self, value: Any, schemas: list[Any]) -> list[Schema]:
        """Return the schemas, and those within them that describe this same value, each once."""
        found: dict[int, Schema] = {}
        waiting = schemas[::-1]
        while waiting:
            part = waiting.pop()
            if not isinstance(part, dict) or id(part) in found:
                continue
            found[id(part)] = part
            choices = [*part.get("anyOf", ()), *part.get("oneOf", ())]
            fitting = next((one for one in choices if self._is_valid(value, one)), None)
            waiting += [fitting, *reversed(self._conjuncts(part))]
        return list(found.values())


def _parsed(text: str) -> Any:
    """Return the JSON value of a text. Raises ValueError for NaN and for nesting past the limit of any row."""
    value = json.loads(text)
    json.dumps(value, allow_nan=False)
    if isinstance(value, dict | list) and too_deep(value):
        raise ValueError("the value nests too deeply")
    return value
