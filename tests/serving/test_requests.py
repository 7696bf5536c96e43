"""Each field of a request is kept to, or is harmless, or is refused by name. No request harms the next."""

import json
import random
import typing
from http.client import HTTPConnection

import pytest
import torch
from generation.test_labels import encoder
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from transformers import AutoModelForCausalLM, AutoTokenizer, BertForSequenceClassification

from tiltyard.serving import choices
from tiltyard.serving.requests import ApiError, parse_body, read_request

ROUNDS = 60
MESSAGES = [{"role": "user", "content": "What is 1 and 1?"}]
PLAIN = {"chat/completions": {"messages": MESSAGES}, "completions": {"prompt": "The answer"}}
PARAMETERS = {"type": "object", "properties": {"to": {"type": "integer"}}, "required": ["to"]}
TOOL = {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}


def no_constant(name):
    raise AssertionError(f"{name} is not JSON")


def post(client, route="chat/completions", **fields):
    """Return the status and the JSON of a reply, or of each event of a stream."""
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", f"/v1/{route}", json.dumps(PLAIN[route] | fields))
    reply = connection.getresponse()
    text = reply.read().decode()
    connection.close()
    if text.startswith("data: "):
        events = [line.removeprefix("data: ") for line in text.split("\n\n")[:-1] if line != "data: [DONE]"]
        return reply.status, [json.loads(event, parse_constant=no_constant) for event in events]
    return reply.status, json.loads(text, parse_constant=no_constant)


def first_choice(client, route="chat/completions", **fields):
    status, reply = post(client, route, **fields)
    assert status == 200, reply
    return reply["choices"][0]


def with_schema(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}}


def refusal(**fields):
    with pytest.raises(ApiError) as caught:
        read_request(parse_body(json.dumps({"messages": MESSAGES} | fields).encode()), chat=True)
    assert caught.value.status == 400
    return caught.value.body["error"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"guided_choice": ["open", "shut"]}, "guided_choice"),
        ({"guided_json": {}}, "guided_json"),
        ({"structured_outputs": {"choice": ["open"]}}, "structured_outputs"),
        ({"grammar": 'root ::= "shut"'}, "grammar"),
        ({"min_tokens": 4}, "min_tokens"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"invented_tomorrow": 0}, "invented_tomorrow"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": "It", "prefix": True}]}, "messages[1].prefix"),
        ({"messages": [{"role": "user", "content": [{"text": "a", "lang": "fr"}]}]}, "messages[0].content[0].lang"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [{"function": {"name": "a", "args": {}}}]}, "tools[0].function.args"),
    ],
)
def test_a_field_that_is_not_kept_to_is_refused_by_name(fields, name):
    error = refusal(**fields)
    assert error["param"] == name
    assert name in error["message"]


def numbered(count, schema):
    return {"type": "object", "properties": {f"{at:x}": schema for at in range(count)}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [{"type": ["x"]}]}]}, "whose type is a text"),
        ({"response_format": {"json_schema": True}}, "with a schema"),
        (with_schema({"json_schema": True}), "allows anything"),
        (with_schema({"type": "string", "pattern": "a{99999999999999999999}"}), "the pattern"),
        (with_schema({"$ref": "other.json"}), "points to nothing"),
        (with_schema({"type": "array", "uniqueItems": True}, strict=True), "uniqueItems"),
        ({"tools": [{"name": "a", "strict": True, "parameters": numbered(1, {"not": {}})}]}, '"not"'),
        (with_schema(numbered(4500, {})), "4,500 properties. The limit is 1,000"),
        ({"tools": [{"name": "a", "parameters": numbered(600, {})}] * 2}, "1,200 properties"),
        (with_schema(numbered(101, {"pattern": "a"})), "101 patterns. The limit is 100"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "cut"}}}, "names no tool"),
        ({"temperature": float("nan")}, "not valid JSON"),
        (with_schema({"anyOf": [{"maxItems": at} for at in range(800)]}), "799 alternatives"),
        ({"tools": [{"name": "a", "parameters": numbered(1, {"items": {}, "minItems": "a"})}]}, "minItems"),
    ],
    ids=range(14),
)
def test_a_bad_or_costly_request_is_refused_before_the_model_sees_it(fields, words):
    assert words in refusal(**fields)["message"]


def test_fields_that_ask_for_nothing_leave_the_answer_as_it_is(served, llama):
    client = served(llama, max_new_tokens=6)
    greedy = first_choice(client)["message"]
    for fields in (
        {
            "user": "a",
            "metadata": {"a": "b"},
            "store": False,
            "frequency_penalty": 0,
            "logit_bias": {},
            "grammar": None,
        },
        {"stop": ""},
        {"stop": [""]},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "top_p": 1e-50},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1e-40},
        {"temperature": 5e-324, "top_p": 0.5, "logprobs": True, "top_logprobs": 2},
    ):
        assert first_choice(client, **fields)["message"] == greedy, fields


def test_token_ids_and_a_repetition_penalty_give_what_transformers_does(served, llama):
    client = served(llama, max_new_tokens=12)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    ids = tokenizer.convert_tokens_to_ids(list("answer"))  # Its text would be split otherwise.
    texts = []
    for penalty in (1.0, 5.0):
        options = {"max_new_tokens": 12, "do_sample": False, "repetition_penalty": penalty}
        made = AutoModelForCausalLM.from_pretrained(llama).generate(torch.tensor([ids]), **options)
        texts.append(tokenizer.decode(made[0, len(ids) :]))
        for prompt in (ids, [ids]):
            assert first_choice(client, "completions", prompt=prompt, repetition_penalty=penalty)["text"] == texts[-1]
    assert texts[0] != texts[1]
    status, reply = post(client, "completions", prompt=[len(tokenizer)])
    assert (status, reply["error"]["param"]) == (400, "prompt")


def test_logprobs_give_each_tokens_own_bytes(served, llama):
    client = served(llama)
    options = with_schema({"const": "é€"}) | {"logprobs": True}
    entries = first_choice(client, **options)["logprobs"]["content"]
    assert [one["bytes"] for one in entries] == [[byte] for byte in '"é€"'.encode()]
    assert entries[1]["token"] == "\\xc3"
    assert first_choice(client, "completions", **options)["logprobs"]["text_offset"] == [0, 1, 1, 2, 2, 2, 3]


def test_any_earlier_turn_of_a_model_is_history(served, llama):
    client = served(llama, max_new_tokens=1)
    for arguments in ('{"to": ', "[1]", "not JSON"):
        call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": arguments}}
        history = [
            *MESSAGES,
            {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "Malformed."},
            {"role": "assistant", "content": None, "refusal": "I cannot."},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "Nor that."}]},
            *MESSAGES,
        ]
        assert post(client, messages=history, tools=[TOOL])[0] == 200
        (row,) = read_request({"messages": history}, chat=True).rows
        assert row.messages[1]["tool_calls"][0]["function"]["arguments"] == {"malformed_arguments": arguments}
        assert [one["content"] for one in row.messages[3:5]] == ["I cannot.", "Nor that."]


def test_a_keyword_that_decoding_cannot_enforce_is_checked_on_the_answer(served, llama):
    client = served(llama)
    tags = {"type": "array", "items": {"const": "a"}, "uniqueItems": True}
    assert first_choice(client, **with_schema(tags | {"minItems": 1, "maxItems": 1}))["message"]["content"] == '["a"]'
    status, reply = post(client, **with_schema(tags | {"minItems": 2, "maxItems": 2}))
    assert status == 400
    assert "uniqueItems" in reply["error"]["message"]


def test_a_schema_whose_masks_are_slow_ends_its_own_request_alone(served, llama, monkeypatch):
    client = served(llama, max_new_tokens=40)
    seconds = iter(range(10**6))
    monkeypatch.setattr(choices.time, "thread_time", lambda: next(seconds))
    status, reply = post(client, n=16, **with_schema({"type": "string", "minLength": 30}))
    assert (status, next(seconds)) == (400, 6)  # Three masks were made, each between two looks at the clock.
    assert "takes too long" in reply["error"]["message"]
    assert post(client)[0] == 200


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = encoder(tmp_path_factory.mktemp("encoder") / "model")
    labels = {"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 0, "yes": 1}}
    BertForSequenceClassification.from_pretrained(folder, **labels).save_pretrained(folder.parent / "classifier")
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder.parent / "classifier")
    return folder.parent / "classifier"


def test_an_encoder_answers_under_any_schema_and_reads_token_ids(served, classifier):
    client = served(classifier)
    label = first_choice(client)["message"]["content"]
    definitions = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(50)}
    doubled = {"$ref": "#/$defs/d0", "$defs": definitions | {"d50": {"type": "string"}}}
    assert first_choice(client, **with_schema(doubled))["message"]["content"] == json.dumps(label)
    assert post(client, **with_schema({"type": "string", "pattern": "^(.*.*)*(.*.*)*!$"}))[0] == 400
    ids = AutoTokenizer.from_pretrained(classifier)(["Say the word", "What is"]).input_ids
    by_ids, by_text = (post(client, "completions", prompt=one)[1] for one in (ids, ["Say the word", "What is"]))
    assert by_ids["choices"] == by_text["choices"]


NUMBERS = [0, 1, 2, -1, 16, 0.5, 1e-50, 1e-40, 5e-324, 1e38, 1e308, 2**31, 2**64, -(2**64), 10**400]
TEXTS = ["", "a", "add", "é\0\ufffc\ufdd0", "<|im_end|>", "{", "#", "a{99999999999999999999}", "^(.*.*)*!$", "data:,"]
ODD = [None, True, False, [], {}, [[]], ["x"], [{}], {"type": ["x"]}, {"json_schema": True}, *NUMBERS, *TEXTS]
KEYWORDS = [
    *("type", "properties", "required", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"),
    *("pattern", "format", "minimum", "multipleOf", "minItems", "maxItems", "maxLength", "uniqueItems", "nullable"),
    *("additionalProperties", "patternProperties", "$defs", "$id", "$schema", "x-guidance", "not"),
]


def random_schema(draw, depth=2):
    schema = {"type": draw.choice(["object", "array", "string", "number"])}
    if depth:
        inner = random_schema(draw, depth - 1)
        schema |= draw.choice([{"properties": {"a": inner, "b": {}}}, {"items": inner}, {"anyOf": [inner]}, {}])
    if draw.random() < 0.3:
        schema[draw.choice(KEYWORDS)] = draw.choice(ODD)
    return schema


def random_value(draw, shape, oddness):
    """Return a value of one of the openai package's request types, in which any part may be replaced by an odd one."""
    kind = typing.get_origin(shape) or shape
    parts = typing.get_args(shape)
    if draw.random() < oddness:
        return draw.choice(ODD)
    if typing.is_typeddict(shape):
        fields = typing.get_type_hints(shape, include_extras=True)
        chosen = [name for name, one in fields.items() if "Required" in str(one)[:30] or draw.random() < 0.4]
        return {name: random_value(draw, fields[name], oddness) for name in chosen}
    if kind is typing.Literal:
        return draw.choice(parts)
    if kind is dict:
        return random_schema(draw)
    if kind in (typing.Union, typing.Required):
        return random_value(draw, draw.choice(parts), oddness)
    if parts:
        return [random_value(draw, parts[0], oddness) for _ in range(draw.randint(1, 2))]
    return draw.choice({bool: [True, False], int: NUMBERS, float: NUMBERS, str: TEXTS}.get(shape, [None]))


def random_fields(draw, route):
    """Return a few fields for a request, mostly of those that the server keeps to."""
    module = chat_create_params if route.startswith("chat") else completion_create_params
    shapes = typing.get_type_hints(module.CompletionCreateParamsBase)
    shapes |= {"stream": bool, "top_k": int, "min_p": float, "repetition_penalty": float}
    favourites = ["messages", "prompt", "tools", "tool_choice", "response_format", "temperature", "top_p", "stream"]
    names = [draw.choice(list(shapes)), *draw.sample([name for name in favourites if name in shapes], 2)]
    oddness = draw.choice([0, 0.03, 0.2])
    fields = {name: random_value(draw, shapes[name], oddness) for name in names[draw.randint(0, 2) :]}
    if draw.random() < 0.15:
        fields |= with_schema(random_schema(draw))
    if draw.random() < 0.15 and "tools" in shapes:
        fields |= {"tools": [{"name": "add", "parameters": random_schema(draw)}], "tool_choice": "required"}
    if fields.keys() & {"max_tokens", "max_completion_tokens"}:
        fields["stop"] = list("aeiou \ufffd")  # It ends an answer whose limit is huge.
    return fields


@pytest.mark.parametrize("kind", ["language model", "label model", "encoder"])
def test_any_request_gets_json_with_a_200_or_a_400_and_the_next_is_answered(served, llama, classifier, capsys, kind):
    options = {"labels": ["yes", "no"]} if kind == "label model" else {}
    client = served(classifier if kind == "encoder" else llama, max_new_tokens=2, **options)
    expected = first_choice(client)["message"]
    draw = random.Random(kind)
    statuses = []
    for _ in range(ROUNDS):
        route = draw.choice(["chat/completions", "chat/completions", "completions"])
        fields = random_fields(draw, route)
        status, reply = post(client, route, **fields)
        statuses.append(status)
        assert status in (200, 400), (fields, reply)
        assert isinstance(reply, list) or ("choices" if status == 200 else "error") in reply
        assert first_choice(client)["message"] == expected, fields
    assert min(statuses.count(200), statuses.count(400)) > ROUNDS // 5
    assert "failed" not in capsys.readouterr().err


def test_a_role_that_is_no_text_is_refused():
    with pytest.raises(ApiError, match="has the role"):
        read_request({"messages": [{"role": ["user"], "content": "Hi"}]}, chat=True)
