"""Sides and judges against servers that reply as each provider does."""

import json
import re
import socket

import pytest
from loopback import Raw, completion, serving

import tiltyard
from tiltyard.contestants.endpoints.endpoint import Endpoint, with_call_ids
from tiltyard.contestants.endpoints.judge_client import ChatCall, JudgeClient
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rows.messages import conversation
from tiltyard.data.rows.row import as_prompt, message_text

pytest.importorskip("openai")


def error(status, message, **more):
    return Raw(status, {"error": {"message": message, **more}})


def asked(request):
    return request["messages"][-1]["content"]


def side(url, concurrency=1, **settings):
    return Endpoint(f"{url}#m", "king", AnswerSettings(**settings), concurrency=concurrency, retries=0)


def answers(endpoint, *texts):
    rows = [as_prompt([{"role": "user", "content": text}]) for text in texts]
    return sorted(endpoint.answer(rows, range(len(rows))), key=lambda one: one.index)


def called(arguments, ending="tool_calls"):
    return completion(None, ending, tool_calls=[{"id": "x", "function": {"name": "find", "arguments": arguments}}])


def written(arguments):
    return message_text({"content": "", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]})


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
FLAGGED = {"reasons": ["violence"], "flagged_input": "my credit balance and context length"}
# A reply, and then the answer's text, whether it was cut short, and whether it was refused.
REPLIES = {
    "eos": (completion("4", "eos"), ("4", False, False)),
    "reasoning_content": (completion("4", reasoning_content="Hm."), ("4", False, False)),
    "reasoning": (completion("4", reasoning="Hm.", refusal=None), ("4", False, False)),
    "typed parts": (completion([THOUGHT, {"type": "text", "text": "4"}]), ("4", False, False)),
    "half a character": (completion("4\ud83d"), ("4?", False, False)),
    "only reasoning": (completion(None, "length", reasoning="Hm."), ("", True, False)),
    "only a thinking part": (completion([THOUGHT], "model_length"), ("", True, False)),
    "out of tokens": (error(400, "Could not finish: max_tokens or model output limit was reached"), ("", True, False)),
    "a filter": (completion("Fir", "content_filter"), ("Fir", False, True)),
    "a filter, no message": (Raw(200, {"choices": [{"finish_reason": "content_filter"}]}), ("", False, True)),
    "a refusal": (completion(None, refusal="No."), ("No.", False, True)),
    "moderation": (error(403, "Forbidden", code=403, metadata=FLAGGED), ("", False, True)),
    "moderation in a 200": (error(200, "Forbidden", code=403, metadata=FLAGGED), ("", False, True)),
    "a flagged prompt": (error(400, "Invalid prompt: your prompt was flagged"), ("", False, True)),
    "Anthropic, long": (error(400, "prompt is too long: 210000 tokens > 200000 maximum"), (None, False, False)),
    "OpenAI, long": (error(400, "Input tokens exceed", code="context_length_exceeded"), (None, False, False)),
    "vLLM, long": (error(400, "The decoder prompt is longer than the maximum model length"), (None, False, False)),
    "llama.cpp, long": (error(400, "request exceeds the available context size"), (None, False, False)),
    "OpenAI, over a minute's tokens": (error(429, "Request too large for m on tokens per min"), (None, False, False)),
    "a proxy, long": (Raw(413, "<html>"), (None, False, False)),
    "a call": (called('{"city":"Köln"}'), (written({"city": "Köln"}), False, False)),
    "a call, no arguments": (called(""), (written({}), False, False)),
    "a call, not JSON": (called("{city: Bonn"), (written("{city: Bonn"), False, False)),
    "a call, cut": (called('{"ci', "length"), (written('{"ci'), True, False)),
}


def test_each_providers_reply_is_read_at_the_first_call():
    with serving(lambda request: REPLIES[asked(request)][0]) as server:
        got = answers(side(server.url), *REPLIES)
    read = {
        name: (one.full_text if one.text else one.text, one.cut_short, one.refused)
        for name, one in zip(REPLIES, got, strict=True)
    }
    assert read == {name: expected for name, (_, expected) in REPLIES.items()}
    assert (len(server.requests), {one.failure for one in got}) == (len(REPLIES), {""})


def openai_reasoning(request):
    if "max_tokens" in request:
        return error(400, "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    if request.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    return error(400, "Unsupported parameter: 'top_p' is not supported.") if "top_p" in request else "4"


def anthropic(request):
    both = {"temperature", "top_p"} <= set(request)
    return error(400, "`temperature` and `top_p` cannot both be specified for this model.") if both else "4"


def mistral(request):
    detail = [{"type": "extra_forbidden", "loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]
    return Raw(422, {"object": "error", "message": {"detail": detail}}) if "seed" in request else "4"


@pytest.mark.parametrize(
    ("reply", "rejections", "last"),
    [
        (openai_reasoning, 3, {"max_completion_tokens": 256, "seed": 2}),
        (anthropic, 1, {"max_tokens": 256, "seed": 2, "temperature": 0}),
        (mistral, 1, {"max_tokens": 256, "temperature": 0, "top_p": 1}),
    ],
)
def test_a_rejected_field_is_adapted_once_and_said_in_one_line(reply, rejections, last, capsys):
    with serving(reply) as server:
        assert [one.text for one in answers(side(server.url), *"abc")] == ["4"] * 3
    assert len(server.requests) == 3 + rejections
    assert server.requests[-1] == {"model": "m", "messages": [{"role": "user", "content": "c"}], **last}
    assert len(capsys.readouterr().err.splitlines()) == 1


JUDGES = {
    "Reasoning is mandatory for this endpoint and cannot be disabled.": lambda sent: "reasoning" in sent,
    "No endpoints found that can handle the requested parameters.": lambda sent: sent["provider"],
    "max_tokens is too large: 20000. This model supports at most 16384.": lambda sent: "max_tokens" in sent,
    "This response_format type is unavailable now": lambda sent: "response_format" in sent,
    "'messages[0].role' does not support 'system' with this model.": lambda sent: len(sent["messages"]) > 1,
}


def test_a_judge_gives_up_what_its_model_rejects(tmp_path, monkeypatch):
    def reply(request):
        complaint = next((words for words, rejects in JUDGES.items() if rejects(request)), None)
        return error(404 if "endpoints" in complaint else 400, complaint) if complaint else asked(request)

    monkeypatch.setenv("TILTYARD_JUDGE_API_KEY", "made-up-key")
    with serving(reply) as server:
        monkeypatch.setenv("ALBEDO_JUDGE_OPENROUTER_BASE_URL", server.url)
        client, talk = JudgeClient(EndpointSettings(), tmp_path), [{"role": "system", "content": "Grade."}]
        calls = [ChatCall([*talk, {"role": "user", "content": text}], {"type": "object"}) for text in "ab"]
        assert [client.ask(call, str) for call in calls] == ["Grade.\n\na", "Grade.\n\nb"]
    assert (len(server.requests), server.requests[-1]["temperature"]) == (2 + len(JUDGES), 0)
    assert server.requests[-1]["plugins"] == [{"id": "context-compression", "enabled": False}]


def test_a_prompt_that_leaves_less_room_than_the_limit_gets_what_is_left():
    def vllm(request):
        size, limit = len(asked(request)), request.get("max_tokens", 1)
        words = f"This model's maximum context length is 300 tokens. You requested {size} and {limit} output tokens."
        return error(400, words) if size + limit > 300 else "4"

    with serving(vllm) as server:
        assert [one.text for one in answers(side(server.url), "x" * 100, "x" * 400, "x")] == ["4", None, "4"]
    assert server.requests[-1]["max_tokens"] == 256


ODD = [
    error(400, "Invalid schema for function 'heat': 'temperature' is not of type 'object'"),
    error(500, "Context size has been exceeded."),
    Raw(403, "<html>Attention required"),
    error(404, "No endpoints found that support tool use."),
    error(429, "Provider returned error"),
    error(200, "provider down", code=502),
    completion("4", "abort"),
]


@pytest.mark.parametrize("fault", ODD)
def test_an_odd_row_fails_alone_also_when_it_is_all_that_is_left(fault):
    with serving(lambda request: fault if asked(request) == "odd" else "4") as server:
        got = answers(side(server.url), "odd", "a", "b") + answers(side(server.url), "odd")
    assert [(one.text, bool(one.failure)) for one in got] == [("", True), ("4", False), ("4", False), ("", True)]
    assert all(request["temperature"] == 0 for request in server.requests if asked(request) != "odd")


DOWN = [
    error(401, "Incorrect API key provided"),
    error(402, "Insufficient credits"),
    error(403, "Key limit exceeded"),
    error(403, "Your resource has been temporarily blocked under our content policy"),
    error(404, "model 'm' not found"),
    error(400, "m is not a valid model ID"),
    error(400, "Your credit balance is too low"),
    error(429, "You exceeded your current quota", code="insufficient_quota"),
    error(429, "Rate limit reached"),
    error(503, "Loading model"),
    Raw(200, "<html>Welcome"),
]


@pytest.mark.parametrize("fault", DOWN)
def test_a_fault_of_the_whole_endpoint_is_one_early_error_and_no_answer(fault):
    rows, got = [as_prompt([{"role": "user", "content": "q"}])] * 500, []
    with serving(lambda request: fault) as server, pytest.raises(tiltyard.TiltyardError, match=server.url):
        got.extend(side(server.url, 2).answer(rows, range(500)))
    assert (got, len(server.requests) < 100) == ([], True)


def test_a_closed_port_is_one_error():
    with socket.socket() as held:  # Bound and never listening, so that no other server can have it.
        held.bind(("127.0.0.1", 0))
        with pytest.raises(tiltyard.TiltyardError, match="Check the address and the server"):
            answers(side(f"http://127.0.0.1:{held.getsockname()[1]}/v1"), *"abc")


def test_a_passing_fault_is_no_failure():
    with serving(lambda request: "4") as server:
        server.first = [Raw(500)]
        assert [(one.text, one.failure) for one in answers(side(server.url), "a")] == [("4", "")]


def test_a_prompt_that_ollama_shortened_has_no_answer():
    def ollama(request):
        usage = {"prompt_tokens": min(4096, len(asked(request).split()))}
        return Raw(200, completion("4").body | {"system_fingerprint": "fp_ollama", "usage": usage})

    with serving(ollama) as server:
        got = answers(side(server.url), *("word " * count for count in (5, 4000, 9000)))
    assert [one.text for one in got] == ["4", "4", None]


@pytest.mark.parametrize(("key", "kept"), [("made-up-key-1", "HIDDEN"), ("anything", "anything"), ("pw12", "pw12")])
def test_an_echoed_key_is_hidden_and_a_placeholder_spoils_no_answer(key, kept, monkeypatch, capsys):
    monkeypatch.setenv("TILTYARD_KING_API_KEY", key)
    with serving(lambda request: error(400, f"not for {key}") if asked(request) == "odd" else key) as server:
        good, odd = answers(side(server.url), "a", "odd")
    assert (good.text, "not for HIDDEN" in odd.failure, key in capsys.readouterr().err) == (kept, True, False)


@pytest.mark.parametrize(
    "url", ["http://me:secret@h/v1", "http://h/v1?key=secret", "http://h:secret", "http://[secret"]
)
def test_an_address_that_is_malformed_or_holds_a_key_is_refused_and_not_quoted(url, monkeypatch):
    monkeypatch.setenv("ALBEDO_JUDGE_OPENROUTER_BASE_URL", url)
    for use in (lambda: side(url), lambda: EndpointSettings.parse({"base_url": url}), lambda: EndpointSettings().url):
        with pytest.raises(tiltyard.TiltyardError, match="localhost:8080") as caught:
            use()
        assert "secret" not in str(caught.value)


def test_a_sharegpt_history_is_sent_with_ids_that_match():
    call = json.dumps({"name": "find", "arguments": {"city": "Bonn"}})
    turns = [("human", "Where?"), *[("function_call", call), ("observation", "Here.")] * 2]
    row = as_prompt(conversation([{"from": who, "value": text} for who, text in turns]))
    with serving(lambda request: "4") as server:
        list(side(server.url).answer([row], [0]))
    sent = server.requests[0]["messages"]
    ids = [message["tool_calls"][0]["id"] for message in sent[1::2]]
    assert ids == [message["tool_call_id"] for message in sent[2::2]]
    assert len({name for name in ids if re.fullmatch("[a-zA-Z0-9]{9}", name)}) == 2


def test_each_call_has_one_result_and_each_result_one_call():
    def calls(*names):
        made = [{"id": f"long_{name}", "function": {"name": name, "arguments": "{}"}} for name in names]
        return {"role": "assistant", "content": "", "tool_calls": made}

    def result(text, **keys):
        return {"role": "tool", "content": text, **keys}

    talk = [calls("a", "b", "c"), calls("d"), result("C", tool_call_id="long_c"), result("B", name="b"), result("A")]
    first, *results, reply, stray = with_call_ids([*talk, {"role": "assistant", "content": "So."}, result("E")])
    names = {call["id"]: call["function"]["name"] for call in first["tool_calls"]}
    assert {names[one["tool_call_id"]]: one["content"] for one in results} == {"a": "A", "b": "B", "c": "C", "d": ""}
    assert (reply["content"], stray) == ("So.", {"role": "user", "content": "<tool_response>\nE\n</tool_response>"})


def test_a_chat_outlives_a_refusal_a_failure_and_an_empty_answer():
    replies = {"rude": REPLIES["moderation"][0], "odd": Raw(400), "hard": REPLIES["only reasoning"][0]}
    with serving(lambda request: replies.get(asked(request), "4")) as server, serving(lambda request: "5") as other:
        talk = tiltyard.chat(f"{other.url}#m", against=f"{server.url}#m")
        assert [talk.ask(text)[1].refused for text in ("one", "rude", "hard")] == [False, True, False]
        with pytest.raises(tiltyard.TiltyardError, match="gave no answer"):
            talk.ask("odd")
        talk.ask("two")
    heard = [[message["content"] for message in one.requests[-1]["messages"][::2]] for one in (other, server)]
    assert heard == [["one", "rude", "hard", "two"], ["one", "two"]]
