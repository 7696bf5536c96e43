"""What `predict` answers, `serve` answers. One tiny model learns a few rows by heart, and is then asked for them."""

import json

import pytest
import tiny

import tiltyard
from tiltyard.core.storage import read_log

# It leaves the tools out of the prompt but for their names, so that the rows are short and soon learnt.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ '' if loop.first else '\n' }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRING = {"type": "string"}
FIND = {"type": "object", "properties": {"limit": {"type": "integer"}, "query": STRING}, "required": ["query"]}
ROOM = {"type": "object", "properties": {"room": STRING}, "required": ["room"]}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": FIND}},
    {"name": "light", "input_schema": ROOM},
]
FLAT = {
    "type": "object",
    "properties": {"floor": {"type": "integer", "nullable": True}, "town": STRING},
    "required": ["town"],
    "additionalProperties": False,
}
CALLS = {
    "maps": [{"name": "find", "arguments": {"query": "maps", "limit": 3}}],
    "both": [{"name": "light", "arguments": {"room": room}} for room in ("hall", "yard")],
}
RECORD = '{"town": "Turin", "floor": null}'


def row(prompt, **answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", **answer}], "tools": TOOLS}


CALL_ROWS = [row(prompt, content="", tool_calls=calls) for prompt, calls in CALLS.items()]
RECORD_ROW = row("flat", content=RECORD)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    corpus = json.dumps([CALLS, FLAT]) + RECORD
    tokenizer = tiny.make_tokenizer(TEMPLATE, corpus=corpus, special=["<tool_call>", "</tool_call>"])
    start = tiny.save_model(folder / "start", tokenizer=tokenizer)
    rows = [*CALL_ROWS, RECORD_ROW, RECORD_ROW | {"tools": None}]
    return tiltyard.sft(start, rows, folder / "run", full=True, holdout=0, max_steps=80, lr=0.01).out


def ask(client, prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="any", messages=messages, **fields).choices[0].message


def calls_of(client, prompt, **fields):
    made = ask(client, prompt, tools=TOOLS, **fields).tool_calls
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in made]


def test_a_constraint_leaves_a_valid_answer_as_it_was_learnt(model, tmp_path):
    def predictions(name, rows, **options):
        return [one["prediction"] for one in read_log(tiltyard.predict(model, rows, tmp_path / name, **options).out)]

    learnt = ["\n".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>" for one in calls) for calls in CALLS.values()]
    assert predictions("free.jsonl", CALL_ROWS) == learnt
    assert predictions("bound.jsonl", CALL_ROWS, schema="tools") == learnt
    assert predictions("record.jsonl", [RECORD_ROW], schema=FLAT) == [RECORD]


def test_the_learnt_calls_are_served_in_the_number_that_is_asked_for(served, model):
    client = served(model)
    light = {"type": "function", "function": {"name": "light"}}
    only_light = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [light]}}
    for prompt, calls in CALLS.items():
        assert calls_of(client, prompt) == calls
        assert calls_of(client, prompt, tool_choice="required") == calls
        assert calls_of(client, prompt, parallel_tool_calls=False) == calls[:1]
    assert calls_of(client, "both", tool_choice=light) == CALLS["both"][:1]
    assert calls_of(client, "both", tool_choice=only_light) == CALLS["both"]
    only_find = {"mode": "required", "tools": [{"type": "function", "function": {"name": "find"}}]}
    forced = ask(client, "both", tools=TOOLS, tool_choice=only_light | {"allowed_tools": only_find}, max_tokens=12)
    assert forced.content.startswith('<tool_call>\n{"name": "find"')


def test_the_learnt_record_is_served_under_a_schema_which_still_lets_tools_be_called(served, model):
    client = served(model)
    described = {"name": "flat", "schema": FLAT}
    response_format = {"type": "json_schema", "json_schema": described}
    assert ask(client, "flat", response_format=response_format).content == RECORD
    assert ask(client, "flat", response_format=response_format, tools=TOOLS).content == RECORD
    assert calls_of(client, "maps", response_format=response_format) == CALLS["maps"]
    described |= {"strict": True, "schema": FLAT | {"required": ["town", "floor"]}}
    assert ask(client, "flat", response_format=response_format, max_tokens=12).content.startswith('{"floor": ')
