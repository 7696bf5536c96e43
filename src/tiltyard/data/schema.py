"""JSON Schemas: read one, say what a value breaks, and write a value as constrained decoding would."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from llguidance import LLMatcher
from referencing import Registry

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import read_small
from tiltyard.data.files.records import MAX_DEPTH, too_deep

Schema = dict[str, Any]
# As `json.dumps` writes it. Free spacing would let a weak model write blanks until it is cut short.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMEDY = "--schema takes a file that holds a JSON Schema, `tools` or `none`."


def read_schema(given: Any) -> Schema:
    """`given` is a file, a dict or a pydantic class."""
    where = str(given) if isinstance(given, str | Path) else "schema"
    try:
        if isinstance(given, str | Path):
            schema = json.loads(read_small(Path(given).expanduser(), _REMEDY))
        else:
            schema = json.loads(json.dumps(given.model_json_schema() if hasattr(given, "model_fields") else given))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TiltyardError(f"{where} is not valid JSON ({error}). {_REMEDY}") from error
    if not isinstance(schema, dict) or too_deep(schema):
        raise TiltyardError(f"{where} must be a JSON object of at most {MAX_DEPTH} levels. {_REMEDY}")
    # It may be saved as OpenAI's `response_format` wraps it.
    schema = schema.get("json_schema", schema)
    schema = schema["schema"] if isinstance(schema, dict) and isinstance(schema.get("schema"), dict) else schema
    try:
        _kind(schema).check_schema(schema)
    except (SchemaError, TypeError, AttributeError) as error:
        raise TiltyardError(f"{where} is not a valid JSON Schema: {getattr(error, 'message', error)}.") from error
    if not schema.keys() & {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}:
        raise TiltyardError(f'{where} allows anything. Give a JSON Schema with a "type", and not an example.')
    if fault := LLMatcher.validate_grammar(grammar_of(schema)):
        raise TiltyardError(f"{where} cannot guide decoding: {fault.splitlines()[0]}. Simplify that part of it.")
    return dict(schema)


def grammar_of(schema: Schema) -> str:
    return LLMatcher.grammar_from_json_schema(schema, overrides=SPACING)


class Checker:
    def __init__(self, schema: Schema) -> None:
        self.schema, self._validator = schema, _kind(schema)(schema, registry=Registry())  # It fetches no $ref.

    def fault(self, text: str) -> str | None:
        try:
            error = best_match(self._validator.iter_errors(json.loads(text)))
        except (ValueError, RecursionError):
            return "it is not JSON"
        return error and f"{error.message[:200]} (at {error.json_path})"

    def spelt(self, text: str) -> str:
        """A valid answer with its keys in the schema's order, which is the only one that decoding allows."""
        return json.dumps(self._ordered(json.loads(text), self.schema), ensure_ascii=False)

    def _ordered(self, value: Any, schema: Any) -> Any:
        parts = list(self._parts(value, schema))
        if isinstance(value, list):
            items = {"allOf": [part["items"] for part in parts if isinstance(part.get("items"), dict)]}
            return [self._ordered(one, items) for one in value]
        if not isinstance(value, dict):
            return value
        named = {key: inner for part in parts for key, inner in part.get("properties", {}).items()}
        required = [key for part in parts for key in part.get("required", ())]
        others: Any = next((part["additionalProperties"] for part in parts if "additionalProperties" in part), {})
        keys = dict.fromkeys([*named, *required, *value])
        return {key: self._ordered(value[key], named.get(key, others)) for key in keys if key in value}

    def _parts(self, value: Any, schema: Any) -> Iterator[Schema]:
        """The schema, and those within it that describe this same value."""
        if not isinstance(schema, dict):
            return
        yield schema
        choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
        fitting = [one for one in choices if self._validator.evolve(schema=one).is_valid(value)][:1]
        referred = [self._validator._resolver.lookup(schema["$ref"]).contents] if "$ref" in schema else []
        for inner in (*referred, *schema.get("allOf", ()), *fitting):
            yield from self._parts(value, inner)


def _kind(schema: Schema) -> Any:
    return validator_for(schema, default=Draft202012Validator)
