"""A small schema that stands for a vast text is refused before anything is compiled, and a usual one is not."""

import json

import pytest
from serving.test_requests import MESSAGES, refusal, with_schema

from tiltyard.data.answers.schema_parts import flattened
from tiltyard.serving import schemas
from tiltyard.serving.requests import read_request
from tiltyard.serving.schema_lengths import pattern_length, required_length

LONG = {"const": "a" * 1000}


def string(pattern):
    return {"type": "string", "pattern": pattern}


def array(items, least):
    return {"type": "array", "items": items, "minItems": least}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(levels, link):
    """A schema in which each definition is `link` of a reference to the next."""
    definitions = {f"d{level}": link({"$ref": f"#/$defs/d{level + 1}"}) for level in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": {"const": 1}}}


@pytest.mark.parametrize(
    ("pattern", "shortest", "longest"),
    [
        ("^(a{30}){20}$", "a" * 600, "a" * 600),
        ("(?:ab{2,3}){2,4}c", "abbabbc", "abbb" * 4 + "c"),
        ("a{3}{4}b{2,}", "a" * 12 + "bb", "a" * 12 + "bb"),
        (r"\p{L}{3}\x{1000}\{9}", "aaaက{9}", "aaaက{9}"),
        (r"(a{5}[])[:alpha:]{9}]\)){ 2 }", "aaaaab)" * 2, "aaaaab)" * 2),
    ],
    ids=range(5),
)
def test_a_pattern_is_as_long_as_the_texts_that_it_matches(pattern, shortest, longest):
    assert pattern_length(pattern, longest=False) == len(shortest)
    assert pattern_length(pattern, longest=True) == len(longest)


def test_a_schema_requires_about_the_length_of_its_shortest_value():
    schema = record(rows=array(array(LONG, 3), 5), name={"minLength": 500}, note={"anyOf": [LONG, {"type": "null"}]})
    shortest = {"rows": [[LONG["const"]] * 3] * 5, "name": "a" * 500, "note": None}
    assert required_length(flattened(schema)) == pytest.approx(len(json.dumps(shortest)), rel=0.01)


@pytest.mark.parametrize(
    "schema",
    [
        string("^(a{1000}){1000}$"),
        string("^((a{1,100}){1,100}){1,100}$"),
        string("(?x)(a{1000}) # )\n {1000}"),
        string("a{" + "9" * 5000 + "}"),
        {"patternProperties": {"^(a{1000}){1000}$": {}}},
        record(**{f"key{index}": string("^a{0,9000}$") for index in range(20)}),
        string("^a+$") | {"minLength": 10**400},
        array(LONG, 1000),
        array(string("^a{1000}$"), 1000),
        array(array({"enum": ["abcdefgh"]}, 100), 100),
        {"allOf": [{"items": LONG}, {"minItems": 1000}]},
        {"anyOf": [{"type": "null"}, array(LONG, 1000)]},
        {"properties": {"optional": array(LONG, 1000)}},
        chain(30, lambda inner: record(left=inner, right=inner)),
        chain(30, lambda inner: {"prefixItems": [inner, inner], "minItems": 2}),
    ],
    ids=range(15),
)
def test_a_schema_that_stands_for_a_vast_text_is_refused_uncompiled(schema, monkeypatch):
    for compiler in ("checker_for", "decoding_fault", "answer_rules", "tool_rules"):
        monkeypatch.setattr(schemas, compiler, lambda *_, **__: pytest.fail("it was compiled"))
    for fields in (with_schema(schema), {"tools": [{"name": "a", "parameters": {"type": "object"} | schema}]}):
        message = refusal(**fields)["message"]
        assert "limit of 100,000 characters" in message or "over 50,000 characters" in message


@pytest.mark.parametrize(
    "schema",
    [
        string(r"^([a-z0-9-]{1,63}\.){1,127}[a-z]{2,63}$"),
        array(string("^.{0,65535}$"), 3),
        {"type": "array", "items": {"type": "string", "maxLength": 10**9}, "maxItems": 10**6},
        array({"type": "number"}, 3072),
        array({"enum": [f"v{index}" for index in range(5000)]}, 10),
        chain(30, lambda inner: record(left={"anyOf": [inner, {"type": "null"}]}, right=array(inner, 0))),
        record(children=array({"$ref": "#"}, 0)),
    ],
    ids=range(7),
)
def test_large_bounds_that_force_little_text_are_accepted(schema):
    assert read_request({"messages": MESSAGES} | with_schema(schema), chat=True).schema == schema
