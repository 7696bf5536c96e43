"""/v1/responses answers what /v1/chat/completions answers, to the stock client and to OpenAI's Agents SDK."""

import asyncio
import json
from itertools import groupby
from typing import Literal, get_type_hints

import agents
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loopback import completion, serving
from models.test_images import drawn, save_viewer
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel, TypeAdapter
from serving.wire import QUESTION, chat, exchange, health, strict_loads

from tiltyard.core.storage import read_log
from tiltyard.data.images.image_ref import as_bytes, data_url
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.serving.choices import Writer

SIZE = {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"]}
PICK = {"type": "function", "name": "pick", "description": "Pick a size.", "parameters": SIZE, "strict": False}
TEXT_EVENTS = ["output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
CALL_EVENTS = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"]
EVENT = TypeAdapter(ResponseStreamEvent)


class Pick(BaseModel):
    size: Literal["small", "large"]


def respond(client, **fields):
    """The stock client builds its objects unchecked, so the body is held to the API's types here."""
    reply = client.responses.with_raw_response.create(**{"model": "any", "input": QUESTION} | fields)
    return Response.model_validate(strict_loads(reply.text))


def events_of(content):
    events = []
    for number, block in enumerate(content.decode().removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = strict_loads(data.removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        events.append(event)
    return events


def streamed(client, **fields):
    """Return the kinds of event in order, with repeats merged, and the response that the stock client's helper saw."""
    fields = {"model": "any", "input": QUESTION} | fields
    events = events_of(exchange(client, "POST", "/v1/responses", fields | {"stream": True})[2])
    checked = [EVENT.validate_python(event) for event in events]
    response = checked[-1].response
    deltas = "".join(event.delta for event in checked if event.type.endswith(".delta"))
    assert deltas == response.output_text + "".join(getattr(item, "arguments", "") for item in response.output)
    assert [event.item for event in checked if event.type == "response.output_item.done"] == response.output
    with client.responses.stream(**fields) as stream:
        assert [event.type for event in stream] == [event.type for event in checked]
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in checked)], response


def test_text_usage_and_logprobs_are_those_of_the_same_chat(served, llama):
    client = served(llama)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_logprobs": 2}
    expected = chat(client, messages=messages, max_tokens=12, logprobs=True, seed=3, **sampling)
    (choice,) = expected.choices
    parts = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    developer = {"type": "message", "role": "developer", "content": "Be brief."}
    for fields in ({"instructions": "Be brief."}, {"input": [developer, *parts]}):
        response = respond(client, max_output_tokens=12, extra_body={"seed": 3}, **sampling, **fields)
        assert response.output_text == choice.message.content
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 12)
        logprobs = [entry.logprob for entry in response.output[0].content[0].logprobs]
        assert logprobs == pytest.approx([entry.logprob for entry in choice.logprobs.content], abs=1e-4)


def test_a_stream_has_the_apis_events_in_order(served, llama):
    client = served(llama)
    kinds, response = streamed(client, max_output_tokens=12)
    assert kinds == ["created", "in_progress", *TEXT_EVENTS, "output_item.done", "incomplete"]
    assert response.output_text == chat(client, max_tokens=12).choices[0].message.content

    kinds, response = streamed(client, tools=[PICK], tool_choice={"type": "function", "name": "pick"})
    assert kinds == ["created", "in_progress", *CALL_EVENTS, "output_item.done", "completed"]
    assert Pick.model_validate_json(response.output[0].arguments)
    assert isinstance(client.responses.parse(model="any", input=QUESTION, text_format=Pick).output_parsed, Pick)


def test_a_stream_that_fails_says_so(served, llama, monkeypatch):
    client = served(llama)
    extend = Writer.extend
    monkeypatch.setattr(Writer, "extend", lambda own, one, token: 1 / 0 if one.text else extend(own, one, token))
    events = events_of(exchange(client, "POST", "/v1/responses", {"input": QUESTION, "stream": True})[2])
    assert [EVENT.validate_python(event).type for event in events[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="The server failed"):
        list(client.responses.create(model="any", input=QUESTION, stream=True))


def test_the_fallback_and_the_log_see_a_chat_and_its_calls_come_back_as_items(served, llama, tmp_path):
    calls = [{"id": "x", "function": {"name": "pick", "arguments": f'{{"size": "{size}"}}'}} for size in ("a", "b")]
    with serving(lambda _: "Done.") as big:
        client = served(llama, fallback=f"{big.url}#big", min_confidence=1, log=tmp_path / "log.jsonl")
        big.first = [completion("Let me see.", "tool_calls", tool_calls=calls)] * 2
        kinds, first = streamed(client, tools=[PICK], max_output_tokens=2)
        items = [*TEXT_EVENTS, "output_item.done", *[*CALL_EVENTS, "output_item.done"] * 2]
        assert kinds == ["created", "in_progress", *items, "completed"]
        assert (first.model, first.answered_by, first.output_text) == ("big", "fallback", "Let me see.")

        results = [{"type": "function_call_output", "call_id": one.call_id, "output": "ok"} for one in first.output[1:]]
        history = [{"role": "user", "content": QUESTION}, *first.output, *results]
        assert respond(client, input=history, tools=[PICK], max_output_tokens=2).output_text == "Done."
    sent = big.requests[-1]
    assert sent["tools"] == [{"type": "function", "function": {key: PICK[key] for key in PICK if key != "type"}}]
    assert [(one["role"], one["content"]) for one in sent["messages"]] == [
        ("user", QUESTION),
        ("assistant", [{"type": "text", "text": "Let me see."}]),
        ("tool", "ok"),
        ("tool", "ok"),
    ]
    assert [call["function"] for call in sent["messages"][1]["tool_calls"]] == [call["function"] for call in calls]
    assert read_rows(tmp_path / "log.jsonl", ReadSettings(), ReadReport())[-1].answer == "Done."


def test_an_encoder_gives_its_label_and_confidence(served, ticket_encoder):
    client = served(ticket_encoder)
    (choice,) = chat(client).choices
    kinds, response = streamed(client)
    assert kinds == ["created", "in_progress", *TEXT_EVENTS, "output_item.done", "completed"]
    assert (response.output_text, response.confidence) == (choice.message.content, choice.confidence)


def test_an_image_is_read_as_in_a_chat(served, tmp_path):
    client = served(save_viewer("idefics3", tmp_path / "viewer"))
    url = data_url(as_bytes(drawn(0, (40, 40)), "png"), "png")
    expected = chat(client, [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}])
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    response = respond(client, input=[{"role": "user", "content": parts}], max_output_tokens=4)
    assert response.output_text == expected.choices[0].message.content
    assert response.usage.input_tokens == expected.usage.prompt_tokens > chat(client).usage.prompt_tokens


def test_the_agents_sdk_runs_an_agent_with_a_tool_and_one_with_an_output_type(served, llama, tmp_path):
    agents.set_tracing_disabled(True)
    client = served(llama, max_new_tokens=80, log=tmp_path / "log.jsonl")
    picked = []

    @agents.function_tool(is_enabled=lambda *_: not picked)  # A random model would call it for ever.
    def pick(size: Literal["small", "large"]) -> str:
        """Pick a size."""
        picked.append(size)
        return f"You picked {size}."

    async def run_agents():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none", max_retries=0) as own:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=own), tracing_disabled=True)
            # They name no model, so they send the settings of the SDK's default one.
            typed = agents.Agent("Sizer", instructions="Give a size.", output_type=Pick)
            caller = typed.clone(tools=[pick], model_settings=agents.ModelSettings(tool_choice="pick"))
            whole = await agents.Runner.run(typed, QUESTION, run_config=config)
            stream = agents.Runner.run_streamed(caller, QUESTION, run_config=config)
            async for _ in stream.stream_events():
                pass
            return whole.final_output, stream.final_output

    assert [type(output) for output in asyncio.run(run_agents())] == [Pick, Pick]
    last = read_log(tmp_path / "log.jsonl")[-1]["request"]["messages"]
    assert [message["role"] for message in last[:4]] == ["system", "user", "assistant", "tool"]
    assert last[3]["content"] == f"You picked {picked[0]}."


REFUSED = {
    "previous_response_id": {"previous_response_id": "resp_1"},
    "conversation": {"conversation": "conv_1"},
    "background": {"background": True},
    "prompt": {"prompt": {"id": "pmpt_1"}},
    "context_management": {"context_management": [{"type": "compaction"}]},
    "moderation": {"moderation": {"model": "omni-moderation-latest"}},
    "truncation": {"truncation": "auto"},
    "reasoning.effort": {"reasoning": {"effort": "high"}},
    "text.verbosity": {"text": {"verbosity": "high"}},
    "text.format.type": {"text": {"format": {"type": "grammar"}}},
    "tools[1].type": {"tools": [PICK, {"type": "web_search"}]},
    "tools[0].defer_loading": {"tools": [PICK | {"defer_loading": True}]},
    "tool_choice.type": {"tool_choice": {"type": "file_search"}},
    "input[0].type": {"input": [{"type": "item_reference", "id": "msg_1"}]},
    "input[0].content[0].type": {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]},
    "max_output_tokens": {"max_output_tokens": 0},
    "frequency_penalty": {"frequency_penalty": 1},
    "guided_choice": {"guided_choice": ["a"]},
}


def test_what_cannot_be_kept_to_is_refused_by_name(served, llama):
    client = served(llama)
    for name, fields in REFUSED.items():
        status, _, body = exchange(client, "POST", "/v1/responses", {"input": QUESTION} | fields)
        error = strict_loads(body)["error"]
        assert (status, error["param"]) == (400, name)
        assert name.removesuffix(".type") in error["message"]
    harmless = {"store": True, "background": False, "truncation": "disabled", "include": [], "metadata": {"a": "b"}}
    assert respond(client, max_output_tokens=1, **harmless).metadata == {"a": "b"}


# One sound value for each of the API's shapes. The property test spoils parts of them.
SOUND = {
    "input": [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "b"}, {"type": "refusal", "refusal": "c"}]},
        {"type": "function_call", "call_id": "1", "name": "pick", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "d"}]},
    ],
    "instructions": "Be brief.",
    "tools": [PICK],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "pick"}]},
    "text": {"format": {"type": "json_schema", "name": "size", "strict": True, "schema": SIZE}, "verbosity": "low"},
    "reasoning": {"effort": "none", "summary": "auto"},
    "include": ["message.output_text.logprobs"],
    "metadata": {"a": "b"},
    "temperature": 1,
    "top_p": 0.5,
    "top_logprobs": 2,
    "max_output_tokens": 2,
    "parallel_tool_calls": False,
}
ODD_NUMBERS = [0, -1, 3, 1e-50, 1e-320, 1e308, -(2**70), float("nan"), float("inf")]
ODD_TEXTS = ["", "\ud800", "a" * 9000, "function", "input_image", "required", "("]
ODD = st.sampled_from(
    [None, True, False, *ODD_NUMBERS, *ODD_TEXTS, [], [None], [[]], {}, {"type": ["x"]}, {"$ref": "#"}]
)


@st.composite
def spoilt(draw, value):
    """The value with one part, at any depth, replaced by something odd."""
    if not isinstance(value, dict | list) or draw(st.integers(0, 4)) == 4:
        return draw(ODD)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(spoilt(value[key]))
    return copy


@st.composite
def bodies(draw):
    body = {"input": "a", "stream": draw(st.booleans())}
    body |= {name: SOUND[name] for name in draw(st.lists(st.sampled_from(list(SOUND)), max_size=5))}
    any_field = st.sampled_from([*SOUND] * 4 + sorted(get_type_hints(ResponseCreateParamsStreaming)))
    for name in draw(st.lists(any_field, max_size=2)):
        body[name] = draw(spoilt(SOUND.get(name)))
    return body


@pytest.mark.parametrize("kind", ["llama", "ticket_encoder"])
def test_any_request_gets_an_answer_or_a_400_and_the_next_one_succeeds(served, kind, request):
    client = served(request.getfixturevalue(kind), max_new_tokens=2)
    expected = respond(client).output_text
    statuses = set()

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(bodies())
    def attempt(body):
        status, headers, content = exchange(client, "POST", "/v1/responses", body)
        statuses.add(status)
        if status != 200:
            assert (status, strict_loads(content)["error"]["type"]) == (400, "invalid_request_error")
        elif headers.get_content_type() == "text/event-stream":
            assert events_of(content)[-1]["response"]["status"] in ("completed", "incomplete")
        else:
            assert strict_loads(content)["status"] in ("completed", "incomplete")
        plain = exchange(client, "POST", "/v1/responses", {"input": QUESTION})[2]
        assert json.loads(plain)["output"][0]["content"][0]["text"] == expected
        assert health(client)["http"] == 200

    attempt()
    assert statuses == {200, 400}
