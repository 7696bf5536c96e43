"""With no model, the server changes nothing in a request or a response, and logs what a student can learn from."""

import json

import pytest
from loopback import Raw, completion, serving
from serving.wire import chat, chat_body, exchange, wait_for

from tiltyard.core.storage import read_log
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.settings import ReadSettings

CHAT = "/v1/chat/completions"
CLIENT_KEY = {"Authorization": "Bearer sk-client-1234"}


def stream_of(*events):
    return Raw(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events), content_type="text/event-stream")


def chunk(finish_reason=None, **delta):
    return {"model": "big", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def test_requests_streams_and_errors_pass_unchanged_and_whole_answers_are_logged(served, tmp_path):
    call = [{"id": "x", "index": 0, "function": {"name": "f", "arguments": '{"a"'}}]
    rest = [{"index": 0, "function": {"arguments": ": 1}"}}]
    message = {"type": "message", "content": [{"type": "output_text", "text": "three"}]}
    response = {"status": "completed", "output": [message]}
    calls = [
        (CHAT, chat_body(frequency_penalty=1), completion("one")),
        (CHAT, chat_body(stream=True), stream_of(chunk(content="t"), chunk(content="wo"), chunk("stop"))),
        (CHAT, chat_body(stream=True), stream_of(chunk(tool_calls=call), chunk("tool_calls", tool_calls=rest))),
        ("/v1/responses", {"input": "Hi", "stream": True}, stream_of({"response": response})),
        (CHAT, chat_body(stream=True), stream_of(chunk(content="unfinished"))),
        (CHAT, chat_body(), Raw(429, {"error": {"message": "Slow down."}})),
        ("/v1/embeddings", {"input": "Hi"}, Raw(200, {"data": []})),
    ]
    with serving(None) as big:
        client = served(None, fallback=f"{big.url}#big", log=tmp_path / "log.jsonl")
        for path, body, reply in calls:
            big.first = [reply]
            status, headers, content = exchange(client, "POST", path, body, CLIENT_KEY)
            sent = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            assert (status, headers["Retry-After-Ms"], content.decode()) == (reply.status, "1", sent)
            assert big.requests[-1] == body
    assert big.keys == {"sk-client-1234"}
    wait_for(lambda: len(read_log(tmp_path / "log.jsonl")) == 4)
    answers = [row.answer for row in read_rows(tmp_path / "log.jsonl", ReadSettings(), ReadReport())]
    assert set(answers) == {"one", "two", "three", '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'}
    assert exchange(client, "POST", CHAT, chat_body())[0] == 502


@pytest.mark.parametrize("own_key", ["sk-fallback-1234", ""])
def test_the_servers_key_stays_here_and_the_fallbacks_is_lent_only_for_answers(served, monkeypatch, own_key):
    monkeypatch.setenv("TILTYARD_SERVE_API_KEY", "sk-server-1234")
    monkeypatch.setenv("TILTYARD_FALLBACK_API_KEY", own_key)
    key = {"Authorization": "Bearer sk-server-1234"}
    with serving(lambda _: Raw(401, f"{own_key} is wrong")) as big:
        client = served(None, key="sk-server-1234", fallback=big.url)
        assert exchange(client, "POST", CHAT, chat_body(), CLIENT_KEY)[0] == 401 and not big.requests
        assert b"1234" not in exchange(client, "POST", CHAT, chat_body(), key)[2] and big.keys == {own_key}
        big.keys.clear()
        exchange(client, "POST", "/v1/files", {}, key)
        assert big.keys == {""}


def test_what_the_model_cannot_take_goes_to_the_fallback(served, ticket_encoder):
    with serving(lambda _: "other") as big:
        client = served(ticket_encoder, fallback=f"{big.url}#big", min_confidence=0)
        assert chat(client, "Say the word 5").answered_by == "model"
        for text, options in [(" ", {}), ("word " * 20_000, {}), ("Say the word 5", {"frequency_penalty": 1})]:
            assert chat(client, text, **options).choices[0].message.content == "other"
            assert big.requests[-1] == chat_body(text, model="big", **options)


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
def test_a_header_in_any_encoding_passes(served, kind):
    content_type = f"{kind}; note=€".encode().decode("latin-1")
    with serving(lambda _: Raw(200, "{}", content_type=content_type)) as big:
        status, headers, _ = exchange(served(None, fallback=big.url), "POST", CHAT, chat_body())
    assert (status, headers["content-type"]) == (200, content_type)
