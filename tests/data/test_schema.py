"""Schemas are validated in bounded time. The slow cases here would take years on a backtracking validator."""

import json
import socket

import jsonschema
import pytest

from tiltyard import TiltyardError
from tiltyard.data.answers.schema import Checker, read_schema


def doubled(keyword, levels, last):
    definitions = {f"d{at}": {keyword: [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": last}}


@pytest.mark.parametrize(("pattern", "valid"), [("^(.*.*)*(.*.*)*!$", "a!"), ("^([A-Za-z]+ ?)*$", "a b")])
def test_a_pattern_never_backtracks(pattern, valid):
    mismatch = "a" * 5000 + "?"
    for schema, wrap in (
        ({"type": "string", "pattern": pattern}, json.dumps),
        ({"patternProperties": {pattern: {}}, "additionalProperties": False}, lambda key: json.dumps({key: 1})),
    ):
        assert Checker(schema).fault(wrap(valid)) is None
        assert "at $)" in Checker(schema).fault(wrap(mismatch))


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_doubled_references_are_each_followed_once(keyword):
    checker = Checker(doubled(keyword, 60, {"type": "object", "properties": {"a": {}, "b": {"type": "integer"}}}))
    assert checker.in_schema_order('{"b": 1, "a": 2}') == '{"a": 2, "b": 1}'
    assert checker.fault('{"b": 1}') is None
    assert checker.fault('{"b": "one"}')


def test_choices_that_recur_are_each_followed_once():
    choices = [{"type": "object", "properties": {"x": {"$ref": "#"}, "z": {"const": at}}} for at in range(2)]
    checker = Checker({"anyOf": choices})
    assert checker.fault('{"x": ' * 60 + "{}" + ', "z": 1}' * 60) is None
    assert "anyOf" in checker.fault('{"x": ' * 60 + "1" + ', "z": 1}' * 60)


def test_the_deepest_schema_and_value_that_are_allowed_do_not_fill_the_stack():
    schema = doubled("allOf", 62, {"type": "array", "items": {"$ref": "#/$defs/d0"}})
    assert Checker(schema).fits("[" * 63 + "]" * 63)
    assert not Checker(schema).fits("[" * 63 + "1" + "]" * 63)


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for schema in ({"$ref": f"{url}/schema.json"}, {"$schema": f"{url}/draft", "type": "string"}):
            with pytest.raises(TiltyardError, match=r"points to nothing inside it|meta-schema"):
                read_schema(schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # Nobody has connected.
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"json_schema": True}, "must be a JSON object"),
        ({"type": "string", "pattern": "a{99999999999999999999}"}, r"the pattern .*a\{9"),
        ({"type": "string", "pattern": "((a{1000}){1000}){1000}b"}, "too large"),
        ({"type": "object", "properties": 3}, "not a valid JSON Schema"),
        ({"$ref": 3}, "points to nothing"),
        ({"type": "string", "$schema": 3}, "not a valid JSON Schema"),
        (doubled("anyOf", 1001, {}), "more than 1,000 levels"),
        (doubled("allOf", 64, {}), "128 levels deep"),
        ({"anyOf": [{"$ref": "#"}, {"type": "string"}]}, "in a circle"),
    ],
    ids=range(9),
)
def test_a_schema_that_cannot_be_compiled_gets_a_message(schema, message):
    with pytest.raises(TiltyardError, match=message):
        read_schema(schema)


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ({"tags": ["a", "a"]}, "non-unique elements (uniqueItems, at $.tags)"),
        ({"tags": ["a", 1]}, '1 is not of type "string" (type, at $.tags[1])'),
        ({"tags": [], "more": 1}, "('more' was unexpected) (additionalProperties, at $)"),
        ({}, '"tags" is a required property (required, at $)'),
        ({"tags": [], "floor": -1}, "(minimum, at $.floor)"),
    ],
)
def test_a_fault_names_its_keyword_and_its_place(value, fault):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    floor = {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]}
    schema = {"properties": {"tags": {"$ref": "#/$defs/tags"}, "floor": floor}, "$defs": {"tags": tags}}
    schema |= {"required": ["tags"], "additionalProperties": False}
    assert not jsonschema.Draft202012Validator(schema).is_valid(value)
    assert Checker(schema).fault(json.dumps(value)).endswith(fault)


@pytest.mark.parametrize("field", [{"type": "integer"}, {"enum": [1]}, {"allOf": [{"$ref": "#/$defs/number"}]}])
@pytest.mark.parametrize("keyword", ["nullable", "x-nullable"])
def test_a_nullable_field_may_be_null(field, keyword):
    for nullable in (True, False):
        schema = {"properties": {"nullable": field | {keyword: nullable}}, "$defs": {"number": {"type": "integer"}}}
        assert read_schema(schema) == schema  # It is stored and hashed as it was given.
        verdicts = [Checker(schema).fits(json.dumps({"nullable": value})) for value in (1, None, "a")]
        assert verdicts == [True, nullable, False]
