"""The JSON Schema of a tool's arguments, wherever the tool's author put it and however they spelt its types."""

import json
import re
from contextlib import suppress
from typing import Any

from tiltyard.data.answers.schema_parts import BadSchema, Schema, definition, flattened, rewritten

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
"""Where OpenAI, Anthropic, MCP and Gemini keep a tool's schema."""
_PLAIN_KEYS = {"name", "description", "type", "strict", "cache_control", *SCHEMA_KEYS}
# Python's names for types, which BFCL, xLAM and hand-written tools use.
_PYTHON_TYPES = {
    **dict.fromkeys(["list", "tuple", "set"], "array"),
    "dict": "object",
    "float": "number",
    "int": "integer",
    "str": "string",
    "bool": "boolean",
    "none": "null",
    "nonetype": "null",
}


def declared_schema(function: dict[str, Any]) -> Any:
    """Return a tool's schema as it was written, or None if the tool has none."""
    declared = next((function[key] for key in SCHEMA_KEYS if function.get(key)), None)
    if isinstance(declared, str):  # A table keeps it as text.
        with suppress(ValueError, RecursionError):
            return json.loads(declared)
    return declared


def arguments_schema(function: dict[str, Any]) -> Schema:
    """Return the flat, standard schema of a tool's arguments. Raises `BadSchema` for a `$ref` that leads nowhere.

    A tool that describes its arguments in some unknown way takes any object, and not none.
    """
    declared = declared_schema(function)
    if not declared and function.keys() <= _PLAIN_KEYS:
        declared = {"properties": {}}
    if not isinstance(declared, dict):
        return {"type": "object"}
    if _lists_arguments(declared):
        declared = {"properties": declared}
    schema = {"type": "object"} | rewritten(flattened(declared), _in_standard_words)
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "required"}:
        schema["additionalProperties"] = bool(schema.get("required"))
    return schema


def argument_types(function: dict[str, Any]) -> dict[str, set[str]]:
    """Return the JSON types that each of a tool's arguments may have. The set is empty where the tool does not say."""
    try:
        flat = arguments_schema(function)
    except BadSchema:
        return {}
    types: dict[str, set[str]] = {}
    for part in _alternatives(flat, flat):
        properties = part.get("properties")
        for name, schema in properties.items() if isinstance(properties, dict) else ():
            types.setdefault(name, set()).update(*map(_own_types, _alternatives(flat, schema)))
    return types


def for_openai(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool with its schema under `parameters`, the only place where an OpenAI-compatible server looks."""
    function = tool["function"]
    if not isinstance(function, dict) or not function.keys() & set(SCHEMA_KEYS[1:]):
        return tool
    rest = {key: value for key, value in function.items() if key not in SCHEMA_KEYS}
    return tool | {"function": rest | {"parameters": declared_schema(function) or {"type": "object"}}}


def _alternatives(flat: Schema, schema: Any) -> list[Schema]:
    """Return a subschema, and those that it combines or refers to, each once."""
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            if "$ref" in part:
                waiting.append(definition(flat, part["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(part.get(keyword), list):
                    waiting += part[keyword]
    return list(found.values())


def _own_types(part: Schema) -> set[str]:
    """Return the types that a subschema names, or that its listed values have."""
    named = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
    listed = part["enum"] if isinstance(part.get("enum"), list) else []
    if "const" in part:
        listed = [part["const"]]
    named = [*named, *(_standard_type(type(value).__name__) for value in listed)]
    return {name for name in named if isinstance(name, str)}


def _lists_arguments(declared: Schema) -> bool:
    """Return whether this maps each argument's name to its schema, with no `properties` around them, as in xLAM."""
    if declared.keys() & {"properties", "additionalProperties", "patternProperties", "$defs", "definitions"}:
        return False
    return all(isinstance(one, dict) for one in declared.values())


def _in_standard_words(part: Schema) -> Schema:
    """Return a subschema with JSON Schema's names for its types, and without a `required` that is no list."""
    part = dict(part)
    if isinstance(part.get("required"), bool):
        del part["required"]
    if isinstance(part.get("type"), str | list):
        listed = part["type"] if isinstance(part["type"], list) else [part["type"]]
        types = [_standard_type(one) for one in listed]
        if "any" in types:
            del part["type"]
        else:
            part["type"] = types if isinstance(part["type"], list) else types[0]
    return part


def _standard_type(name: Any) -> Any:
    """Return JSON Schema's name for a type such as `STRING`, `List[int]` or `str, optional`."""
    if not isinstance(name, str):
        return name
    word = re.split(r"[\[, ]", name.lower())[0]
    return "any" if word in ("optional", "union") else _PYTHON_TYPES.get(word, word)
