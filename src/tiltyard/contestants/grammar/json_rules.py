"""A grammar for the values of a JSON Schema, in which the keys of an object may come in any order.

llguidance's own compiler fixes the keys in the schema's order. A model that learnt another order loses the optional
keys that it passed, and is forced into values that it never meant. So objects, and the arrays and choices that hold
them, are written here as Lark rules, and every other value is left to that compiler. An object's rule carries a 64-bit
parameter that records which keys have been written, so the grammar grows in step with the schema and not with the
number of orders.
"""

import json
from typing import Any

from tiltyard.data.answers.schema import SPACING
from tiltyard.data.answers.schema_parts import Schema, definition, standalone_schema

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
_STRUCTURE_KEYWORDS = {"type", "$ref", "allOf", "anyOf", "oneOf", *_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS}
# llguidance enforces these, and no other keyword has any effect on decoding.
_ENFORCED_KEYWORDS = {
    *_STRUCTURE_KEYWORDS,
    *("enum", "const", "prefixItems", "additionalItems", "patternProperties", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_ANY_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'

_PARAMETER_BITS = 64
# An object with more keys than bits has flags for this many. The other bits count its further required keys.
_FLAGS_OF_A_WIDE_OBJECT = 52
# Choices within `allOf` multiply. Past this much text, a schema is left whole to llguidance, in its own order.
_MAX_CHARACTERS = 2**20


class _TooLarge(Exception):
    """The schema is too large for keys in any order."""


def ordered_rule(name: str, flat: Schema) -> str:
    """Return the Lark rule `name` for the values of a flat schema, with keys in the schema's order."""
    return f"{name}: {_compiled_by_llguidance(flat)}"


def any_order_rules(name: str, flat: Schema, is_tool: bool = False) -> str:
    """Return Lark rules in which `name` matches the values of a flat schema, with keys in any order.

    In a tool's arguments, an object that lists its keys takes no others unless it says so.
    """
    try:
        return _RuleWriter(name, flat, is_tool).rules()
    except (_TooLarge, TypeError, ValueError, AttributeError):  # Of a malformed schema, llguidance says what is wrong.
        return ordered_rule(name, flat)


def _compiled_by_llguidance(schema: Schema) -> str:
    """Return the Lark expression that leaves a schema to llguidance's own compiler.

    What cannot be enforced is passed over here. Whoever needs all of it enforced has asked `decoding_fault`.
    """
    options = SPACING | {"lenient": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _literal(value: Any) -> str:
    """Return the Lark literal that matches a value's JSON."""
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


class _RuleWriter:
    """Writes one rule for each distinct subschema of a flat schema."""

    def __init__(self, name: str, flat: Schema, is_tool: bool) -> None:
        self._name = name
        self._flat = flat
        self._is_tool = is_tool
        self._rule_names: dict[str, str] = {}
        self._unwritten: list[tuple[str, Schema]] = []
        self._lines: list[str] = []
        self._characters = 0

    def rules(self) -> str:
        """Return all the rules. Raises _TooLarge once they pass the limit on characters."""
        self._write(f"{self._name}: {self._rule_for(self._flat)}")
        while self._unwritten:
            name, schema = self._unwritten.pop()
            self._write(f"{name}: {' | '.join(self._alternatives(name, schema))}")
        return "\n".join(self._lines)

    def _write(self, line: str) -> None:
        self._count(line)
        self._lines.append(line)

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > _MAX_CHARACTERS:
            raise _TooLarge

    def _rule_for(self, schema: Any) -> str:
        """Return the name of the rule for a subschema. The rule is written later, so that a schema may hold itself."""
        schema = _enforced_part(schema)
        key = json.dumps(schema)
        self._count(key)
        if key not in self._rule_names:
            self._rule_names[key] = f"{self._name}_{len(self._rule_names)}"
            self._unwritten.append((self._rule_names[key], schema))
        return self._rule_names[key]

    def _alternatives(self, name: str, schema: Schema) -> list[str]:
        """Return the alternatives that make up the rule `name`, and write any further rules that they need."""
        if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            choices = self._choices(schema)
            if all(choice is not None for choice in choices):
                return [self._rule_for(choice) for choice in choices]
        elif _is_plain_container(schema):
            return self._by_type(name, schema)
        return [_compiled_by_llguidance(standalone_schema(self._flat, schema))]

    def _choices(self, schema: Schema) -> list[Schema | None]:
        """Return schemas that together allow what `schema` does, with one of its combining keywords worked out."""
        keyword = next(keyword for keyword in ("$ref", "allOf", "anyOf", "oneOf") if keyword in schema)
        rest = {key: value for key, value in schema.items() if key != keyword}
        if keyword == "$ref":
            return [self._merged([rest, {"$ref": schema["$ref"]}])]
        if keyword == "allOf":
            return [self._merged([rest, *schema["allOf"]])]
        return [self._merged([rest, choice]) for choice in schema[keyword]] or [None]

    def _merged(self, parts: list[Any]) -> Schema | None:
        """Return one schema for the values that fit all of `parts`, or None where that is not simple."""
        merged: Schema | None = {}
        for part in map(_enforced_part, parts):
            if part.keys() == {"$ref"}:
                part = _enforced_part(definition(self._flat, part["$ref"]))
            self._count(json.dumps(part))
            merged = None if merged is None else _both(merged, part)
        return merged

    def _by_type(self, name: str, schema: Schema) -> list[str]:
        """Return alternatives for each of the types that a schema allows."""
        types = schema.get("type", _TYPES)
        types = [types] if isinstance(types, str) else types
        alternatives = []
        if "object" in types:
            alternatives += self._object(name, schema)
        if "array" in types:
            alternatives += self._array(name, schema)
        other_types = [json_type for json_type in types if json_type not in ("object", "array")]
        if other_types:
            alternatives.append(self._rule_for({"type": other_types}))
        return alternatives

    def _array(self, name: str, schema: Schema) -> list[str]:
        """Return the alternatives for an array, within its limits on the number of items."""
        fewest = int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) if "maxItems" in schema else None
        alternatives = ['"[" "]"'] if fewest == 0 else []
        item = self._rule_for(schema.get("items", {}))
        if most == 1:
            alternatives.append(f'"[" {item} "]"')
        elif most != 0:
            self._write(f'{name}_item: ", " {item}')
            fewest_more = max(fewest - 1, 0)
            most_more = "" if most is None else most - 1
            repeats = f"{{{fewest_more},{most_more}}}"
            alternatives.append(f'"[" {item} {name}_item{repeats} "]"')
        return alternatives

    def _object(self, name: str, schema: Schema) -> list[str]:
        """Return the alternatives for an object, and write the two rules that they need.

        `member` is a key that has not been written yet, with its value. `rest` is what follows a member: a comma and
        another member, or the closing brace. Both carry the parameter, in which each key sets a bit of its own.
        """
        listed = schema.get("properties", {})
        required = list(dict.fromkeys(schema.get("required", ())))
        others = schema.get("additionalProperties", not (self._is_tool and listed))
        # Required keys come first, so they have the lowest bits.
        values = {key: listed.get(key, schema.get("additionalProperties", True)) for key in required}
        values |= {key: value for key, value in listed.items() if value is not False}
        flags = len(values) if len(values) <= _PARAMETER_BITS else _FLAGS_OF_A_WIDE_OBJECT
        counter = f"[{flags}:{_PARAMETER_BITS}]"

        # The object may close once every required key has been written.
        complete = f"is_ones([0:{min(len(required), flags)}])" if required else ""
        if len(required) > flags:
            # A key that is only counted could be written twice in place of another. An answer must be valid for sure.
            if not self._is_tool:
                raise _TooLarge
            complete = f"and({complete}, ge({counter}, {len(required) - flags}))"
        if_complete = f" %if {complete}" if complete else ""

        members = []
        for position, (key, value) in enumerate(values.items()):
            if position < flags:
                state = f"set_bit({position}) %if bit_clear({position})"
            elif position < len(required):
                state = f"incr({counter})"
            else:
                state = "_"  # The parameter is passed on unchanged.
            members.append(f'{_literal(key)} ": " {self._rule_for(value)} {name}_rest::{state}')
        if others is not False:
            known_keys = " | ".join(map(_literal, listed | values))
            except_known = f" & ~({known_keys})" if known_keys else ""
            self._write(f"{name.upper()}_KEY: {_ANY_STRING}{except_known}")
            # Unless the schema invites other keys, they wait for the required ones, or a model might never reach those.
            condition = "" if "additionalProperties" in schema else if_complete
            members.append(f'{name.upper()}_KEY ": " {self._rule_for(others)} {name}_rest::_{condition}')

        empty = [] if required else ['"{" "}"']
        if not members:
            return empty
        if_any_left = f" %if not(is_ones([0:{flags}]))" if others is False and flags == len(values) else ""
        self._write(f"{name}_member::_: " + "\n  | ".join(members))
        self._write(f'{name}_rest::_: "}}"{if_complete}\n  | ", " {name}_member::_{if_any_left}')
        return [*empty, f'"{{" {name}_member::0x0']


def _is_plain_container(schema: Schema) -> bool:
    """Return whether a schema describes objects or arrays, and only with keywords that the rules here can follow."""
    describes_contents = bool(schema.keys() & {*_OBJECT_KEYWORDS, "items"})
    return describes_contents and schema.keys() <= _STRUCTURE_KEYWORDS and isinstance(schema.get("items", {}), dict)


def _enforced_part(schema: Any) -> Schema:
    """Return a subschema as a dict, without the keywords that have no effect on decoding."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    return {keyword: value for keyword, value in schema.items() if keyword in _ENFORCED_KEYWORDS}


def _both(first: Schema, second: Schema) -> Schema | None:
    """Return one schema for the values that fit both, or None where their keywords cannot simply be joined."""
    if not first or not second or first == second:
        return first or second
    if not first.keys() | second.keys() <= _STRUCTURE_KEYWORDS:
        return None
    if _restricts_keys_of(first, second) or _restricts_keys_of(second, first):
        return None
    both = first | second
    for keyword in first.keys() & second.keys():
        if keyword in ("required", "allOf"):
            both[keyword] = [*first[keyword], *second[keyword]]
        elif keyword == "properties":
            shared = [key for key in first[keyword] if key in second[keyword]]
            joined = {key: {"allOf": [first[keyword][key], second[keyword][key]]} for key in shared}
            both[keyword] = first[keyword] | second[keyword] | joined
        elif first[keyword] != second[keyword]:
            return None
    return both


def _restricts_keys_of(schema: Schema, other: Schema) -> bool:
    """Return whether a schema's `additionalProperties` applies to a key that the other one lists."""
    if "additionalProperties" not in schema:
        return False
    return bool(other.get("properties", {}).keys() - schema.get("properties", {}).keys())
