"""The grammar with keys in any order allows a value exactly when the jsonschema package finds it valid."""

import json
import random
from itertools import permutations

import jsonschema
import pytest
import tiny

from tiltyard import TiltyardError
from tiltyard.contestants.grammar.masker import TokenMasker
from tiltyard.contestants.grammar.rules import answer_rules, tool_rules
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import RenderSettings
from tiltyard.targets.structured import ToolCalls

INTEGER = {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"], "additionalProperties": False}
SCHEMAS = {
    "optional keys": POINT,
    "other keys": POINT | {"additionalProperties": {"type": "string"}},
    "nested": POINT | {"properties": {"x": POINT, "y": {"type": "array", "items": POINT, "maxItems": 2}}},
    "null": POINT | {"type": ["object", "null"]},
    "no type": {"properties": {"x": INTEGER, "y": False}, "additionalProperties": True},
    "a map": {"type": "object", "additionalProperties": POINT},
    "array bounds": {"type": "array", "items": POINT, "minItems": 2},
    "choices": {"anyOf": [POINT, POINT | {"properties": {"x": {"type": "string"}, "z": {"const": 1}}}, INTEGER]},
    "choices of required keys": POINT | {"required": [], "anyOf": [{"required": ["x"]}, {"required": ["y"]}]},
    "inheritance": {
        "allOf": [{"$ref": "#/definitions/base"}, {"properties": {"y": INTEGER, "x": {"minimum": 1}}}],
        "definitions": {"base": {"type": "object", "properties": {"x": INTEGER, "z": {"type": "string"}}}},
    },
    "recursion": POINT | {"properties": {"x": INTEGER, "y": {"$ref": "#"}}},
    "an anchor": {"type": "array", "items": {"$ref": "#point"}, "$defs": {"a": POINT | {"$anchor": "point"}}},
}


@pytest.fixture(scope="module")
def guide():
    renderer = Renderer(tiny.make_tokenizer(), RenderSettings(), uses_tools=True)
    return TokenMasker(renderer, len(renderer.tokenizer), keeps_order=lambda _: False)


def accepts(guide, mask, text):
    ids = guide.renderer.tokenizer.encode(text) + guide.renderer.stop_ids[:1]
    return all(mask(ids[:at])[token] for at, token in enumerate(ids))


def fits(guide, schema, text):
    # Any split into tokens counts here, and not only the one that llguidance prefers.
    grammar = '%llguidance {"no_forcing": true}\n' + guide.schema_grammar(schema)
    return accepts(guide, guide.mask(grammar, ""), text)


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def may_call(guide, function, arguments):
    mask = guide.allowed(Row(tools=[{"function": {"name": "f", **function}}]), ToolCalls())
    return accepts(guide, mask, call("f", arguments))


def random_value(draw, depth=3):
    kind = draw.random()
    if depth == 0 or kind < 0.15:
        return draw.choice([1, 1, 1, 1, 0, "a", None])
    if kind < 0.3:
        return [random_value(draw, 1) for _ in range(draw.randint(0, 3))]
    keys = draw.choice(["", "x", "y", "xy", "yx", "yx", "zx", "zyx"])
    return {key: random_value(draw, draw.choice([0, 0, depth - 1])) for key in keys}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_value_is_allowed_in_any_order_exactly_when_it_is_valid(guide, name):
    draw = random.Random(0)
    validator = jsonschema.Draft202012Validator(SCHEMAS[name])
    verdicts = {json.dumps(value): validator.is_valid(value) for value in (random_value(draw) for _ in range(600))}
    valid = [text for text in verdicts if verdicts[text]][:25]
    invalid = [text for text in verdicts if not verdicts[text]][:40]
    assert len(valid) > 1
    assert [text for text in valid + invalid if fits(guide, SCHEMAS[name], text)] == valid


def test_no_key_repeats_and_unlisted_keys_wait_for_the_required_ones(guide):
    assert not fits(guide, POINT, '{"x": 1, "x": 1}')
    open_point = {key: value for key, value in POINT.items() if key != "additionalProperties"}
    assert fits(guide, open_point, '{"x": 1, "z": 1, "y": 1}')
    assert not fits(guide, open_point, '{"z": 1, "x": 1}')
    assert not fits(guide, open_point, '{"x": 1, "y": "a"}')


def test_every_order_of_a_tools_arguments_is_allowed(guide):
    parameters = {"properties": {"type": {"type": "string"}, 'é"': INTEGER, "at": POINT}, "required": ["type"]}
    for order in permutations([("type", "a"), ('é"', 1), ("at", {"y": 1, "x": 2})]):
        assert may_call(guide, {"parameters": parameters}, dict(order))
    assert not may_call(guide, {"parameters": parameters}, {"at": {"x": 1}})
    assert not may_call(guide, {"parameters": parameters}, {"type": "a", "unlisted": 1})


@pytest.mark.parametrize(("size", "required"), [(64, 64), (65, 3), (150, 100)])
def test_any_number_of_arguments_may_come_in_any_order(guide, size, required):
    names = [f"p{at}" for at in range(size)]
    function = {"parameters": {"properties": dict.fromkeys(names, INTEGER), "required": names[-required:]}}
    shuffled = random.Random(0).sample(names, size)
    assert may_call(guide, function, dict.fromkeys(shuffled, 1))
    for missing in (names[-1], names[-required]):
        assert not may_call(guide, function, {name: 1 for name in shuffled if name != missing})


def test_an_answer_with_too_many_required_keys_to_track_keeps_the_schemas_order(guide):
    names = [f"p{at}" for at in range(70)]
    schema = {"type": "object", "properties": dict.fromkeys(names, INTEGER), "required": names}
    text = json.dumps(dict.fromkeys(names, 1))
    assert fits(guide, schema, text)
    assert not fits(guide, schema, text.replace("p69", "p68"))


def test_the_grammar_grows_in_step_with_the_schema():
    def size(keys):
        return len(answer_rules({"type": "object", "properties": {f"p{at:03}": POINT for at in range(keys)}}))

    assert size(400) < 10 * size(40)


@pytest.mark.parametrize(
    "function",
    [
        {"input_schema": POINT},
        {"inputSchema": POINT},
        {"parameters": json.dumps(POINT)},
        {"parameters": {"$ref": "#/$defs/point", "$defs": {"point": POINT}}},
        {"parameters": {"type": "OBJECT", "properties": {"x": {"type": "INTEGER"}}}},
        {"parameters": {"x": {"type": "int, optional", "description": "Across."}}},
        {"parameters": {"properties": {"x": INTEGER, "mail": {"type": "string", "pattern": "^(?!a).*$"}}}},
        {"parameters": {"properties": {"x": INTEGER, "never": {"type": "integer", "minimum": 2, "maximum": 1}}}},
    ],
)
def test_a_tools_schema_is_found_however_it_is_spelt(guide, function):
    assert may_call(guide, function, {"x": 1})
    assert not may_call(guide, function, {"x": "one"})


def test_only_a_tool_that_has_no_parameters_takes_none(guide):
    for function in ({}, {"parameters": {}}, {"parameters": {"type": "object", "properties": {}}}):
        assert may_call(guide, function, {})
        assert not may_call(guide, function, {"x": 1})
    for function in ({"parameters": {"type": "object"}}, {"args": [{"name": "x"}]}):
        assert may_call(guide, function, {"x": 1})


def test_a_tool_whose_schema_is_broken_is_named(guide):
    with pytest.raises(TiltyardError, match=r"the tool 'f' cannot guide decoding: .*thing"):
        may_call(guide, {"parameters": {"properties": {"x": {"type": "thing"}}}}, {})


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")])
def test_the_number_of_calls_is_bound_as_asked(special):
    renderer = Renderer(tiny.make_tokenizer(special=special), RenderSettings(), uses_tools=True)
    guide = TokenMasker(renderer, len(renderer.tokenizer))
    rules = tool_rules([{"function": {"name": "f"}}])
    answers = {"words": "No.", "record": '{"x": 1}', "one": call("f", {}), "two": f"{call('f', {})}\n{call('f', {})}"}

    def allowed(**options):
        grammar = guide.calls_grammar(rules, **options)
        return [name for name, text in answers.items() if accepts(guide, guide.mask(grammar, ""), text)]

    assert allowed(must_call=False) == ["words", "record", "one", "two"]
    assert allowed(must_call=False, one_call=True) == ["words", "record", "one"]
    assert allowed(must_call=True) == ["one", "two"]
    assert allowed(must_call=True, one_call=True) == ["one"]
    assert allowed(must_call=False, otherwise=answer_rules(POINT)) == ["record", "one", "two"]
    unchecked = guide.unchecked_calls_grammar(answer_rules(POINT))
    assert [accepts(guide, guide.mask(unchecked, ""), text) for text in answers.values()] == [False, True, True, True]


@pytest.mark.parametrize(
    ("calls", "is_json"),
    [
        ("[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}", True),
        (
            "{% for c in m.tool_calls %}{{ '' if loop.first else '; ' }}"
            "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}",
            True,
        ),
        (
            "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
            "{% for k, x in c.function.arguments | items %}<parameter={{ k }}>{{ x }}</parameter>{% endfor %}"
            "</function></tool_call>{% endfor %}",
            False,
        ),
    ],
    ids=["a list", "bare", "xml"],
)
def test_calls_are_allowed_as_the_models_own_template_writes_them(calls, is_json):
    body = "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    template = "{{ tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    renderer = Renderer(tiny.make_tokenizer(template), RenderSettings(), uses_tools=True)
    guide = TokenMasker(renderer, len(renderer.tokenizer))
    assert (guide.call_format is not None) == is_json
    rules = tool_rules([{"function": {"name": "f", "parameters": POINT}}])
    if is_json:
        grammars = [guide.calls_grammar(rules, must_call) for must_call in (False, True)]
        grammars.append(guide.calls_grammar(rules, must_call=False, otherwise=answer_rules(POINT)))
    else:
        grammars = [guide.unchecked_calls_grammar(answer_rules(POINT))]
    for count in (1, 2):
        made = [{"function": {"name": "f", "arguments": {"y": 1, "x": 2}}}] * count
        text = renderer.decode(renderer.answer_ids({"content": "", "tool_calls": made}))
        assert all(accepts(guide, guide.mask(grammar, ""), text) for grammar in grammars), text
    assert accepts(guide, guide.mask(grammars[-1], ""), '{"y": 1, "x": 2}')
