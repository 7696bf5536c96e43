"""The JSON Schema of a tool's arguments, wherever the tool's author put it and however they spelt its types."""

import json
import re
from contextlib import suppress
from typing import Any

from tiltyard.data.answers.schema_parts import BadSchema, Schema, definition, flattened, rewritten

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
"""Where OpenAI, Anthropic, MCP and Gemini keep a tool's schema."""
_KNOWN_KEYS = {"name", "description", "type", "strict", "cache_control", *SCHEMA_KEYS}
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
    if not declared and function.keys() <= _KNOWN_KEYS:
        declared = {"properties": {}}
    if not isinstance(declared, dict):
        return {"type": "object"}
    if _lists_arguments(declared):
        declared = {"properties": declared}
    schema = {"type": "object"} | rewritten(flattened(declared), _with_standard_types)
    # A tool with no properties takes no arguments, unless it requires some that it does not describe.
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
        if not isinstance(properties, dict):
            continue
        for name, schema in properties.items():
            allowed = types.setdefault(name, set())
            for alternative in _alternatives(flat, schema):
                allowed.update(_direct_types(alternative))
    return types


def for_openai(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool with its schema under `parameters`, the only place where an OpenAI-compatible server looks."""
    function = tool["function"]
    other_schema_keys = set(SCHEMA_KEYS) - {"parameters"}
    if not isinstance(function, dict) or not function.keys() & other_schema_keys:
        return tool
    rest = {key: value for key, value in function.items() if key not in SCHEMA_KEYS}
    parameters = declared_schema(function) or {"type": "object"}
    return tool | {"function": rest | {"parameters": parameters}}


def _alternatives(flat: Schema, schema: Any) -> list[Schema]:
    """Return a subschema, and those that it combines or refers to, each once."""
    parts_by_id: dict[int, Schema] = {}
    stack = [schema]
    while stack:
        part = stack.pop()
        if isinstance(part, dict) and id(part) not in parts_by_id:
            parts_by_id[id(part)] = part
            if "$ref" in part:
                stack.append(definition(flat, part["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(part.get(keyword), list):
                    stack += part[keyword]
    return list(parts_by_id.values())


def _direct_types(part: Schema) -> set[str]:
    """Return the types that a subschema names, or that its listed values have."""
    declared_types = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
    values = part["enum"] if isinstance(part.get("enum"), list) else []
    if "const" in part:
        values = [part["const"]]
    value_types = [_standard_type(type(value).__name__) for value in values]
    return {name for name in (*declared_types, *value_types) if isinstance(name, str)}


def _lists_arguments(declared: Schema) -> bool:
    """Return whether this maps each argument's name to its schema, with no `properties` around them, as in xLAM."""
    if declared.keys() & {"properties", "additionalProperties", "patternProperties", "$defs", "definitions"}:
        return False
    return all(isinstance(value, dict) for value in declared.values())


def _with_standard_types(part: Schema) -> Schema:
    """Return a subschema with JSON Schema's names for its types, and without a `required` that is no list."""
    part = dict(part)
    if isinstance(part.get("required"), bool):
        del part["required"]
    if isinstance(part.get("type"), str | list):
        type_names = part["type"] if isinstance(part["type"], list) else [part["type"]]
        types = [_standard_type(name) for name in type_names]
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
