"""Which parts of an answer are tool calls, and what their arguments are."""

import json

import pytest

from tiltyard.contestants.calls import ToolCall, as_message, read_calls
from tiltyard.data.rows.row import Row
from tiltyard.scoring.tool_calls import call_subscores, expected_calls


def tool(**properties):
    return [{"type": "function", "function": {"name": "post", "parameters": {"properties": properties}}}]


TOOLS = tool(code={"type": "string"})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "20121", "20121"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "str"}, '"quoted"', '"quoted"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": true}', {"a": True}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "20121", "20121"),
        ({"type": "string", "nullable": True}, "None", None),
        ({}, "7", 7),
    ],
)
def test_an_argument_in_xml_has_the_type_that_its_tool_declares(schema, text, value):
    answer = f"<tool_call>\n<function=post>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = as_message(answer, tool(x=schema))["tool_calls"]
    assert json.dumps(call["function"]["arguments"]) == json.dumps({"x": value})
    reference = {"role": "assistant", "content": "", "tool_calls": [{"function": call["function"]}]}
    row = Row(messages=[{"role": "user", "content": "q"}, reference], tools=tool(x=schema))
    assert min(call_subscores(answer, row).values()) == 1


@pytest.mark.parametrize(
    "words",
    [
        'Sure: {"name": "Gull", "seats": 80}',
        'Sure: {"seats": 80, "name": "Gull"}',
        '{"name": "Gull"}',
        '[{"name": "Gull", "seats": 80}, {"name": "Tern", "sea',
        '{"name": "Gull", "input": "diesel"}',
        '{"name": "Gull", "parameters": {"length": 30}, "seats": 80}',
    ],
)
def test_json_with_a_name_in_it_is_no_call(words):
    row = Row(messages=[{"role": "user", "content": "q"}, {"role": "assistant", "content": words}], tools=TOOLS)
    assert expected_calls(row) == []
    assert call_subscores(words, row) == {"calling": 1}


@pytest.mark.parametrize(
    ("answer", "calls"),
    [
        ('{"name": "post"}', [ToolCall("post", {})]),
        ('{"name": "other", "parameters": {"a": 1}}', [ToolCall("other", {"a": 1})]),
        ('{"code": "EC1", "name": "post"}', [ToolCall("", None)]),
        ('{"name": "post", "argu', [ToolCall("", None)]),
        ('{"name": "other", "arguments": {', [ToolCall("", None)]),
        ('<tool_call>{"name": "Gull", "seats": 80}</tool_call>', [ToolCall("", None)]),
        (
            '<tool_call>{"name": "post", "arguments": {"code": "<tool_call>"}}',
            [ToolCall("post", {"code": "<tool_call>"})],
        ),
    ],
)
def test_json_that_tries_to_call_is_never_taken_for_words(answer, calls):
    assert read_calls(answer, TOOLS) == calls


def test_a_record_before_a_call_stays_in_the_words():
    words = 'I found {"name": "Gull", "seats": 80}.'
    for call in ('<tool_call>{"name": "post", "arguments": {}}</tool_call>', '{"arguments": {}, "name": "post"}'):
        message = as_message(f"{words}\n{call}", TOOLS)
        assert (message["content"], len(message["tool_calls"])) == (words, 1)
