import threading

import pytest
from loopback import Raw, completion, serving

from tiltyard import TiltyardError
from tiltyard.contestants.endpoints.judge_client import (
    BadReply,
    CallFailed,
    ChatCall,
    EndpointUnavailable,
    JudgeClient,
    Reply,
    parse_reply,
)
from tiltyard.contestants.endpoints.settings import EndpointSettings

pytest.importorskip("openai")
KEY = "made-up-key-1234"
FAULTS = {
    "429": Raw(429, {"error": {"message": "slow down"}}),
    "500": Raw(500, "oops"),
    "an error in a 200": Raw(200, {"error": {"code": 502, "message": "provider down"}}),
    "an error in a choice": Raw(200, {"choices": [{"error": {"code": 502}, "message": {"content": '{"n": 1}'}}]}),
    "cut by the limit": completion('{"n": 1}', "length"),
    "never finished": completion('{"n": 1}', None),
    "cut on the wire": Raw(200, completion('{"n": 1}').body, cut=True),
    "not JSON": Raw(200, "<html>"),
    "no choices": Raw(200, {"choices": []}),
    "prose": completion("I would say one."),
    "two answers": completion('It wrote {"n": 9}, but I say {"n": 1}'),
    "only reasoning": completion('<think>Perhaps {"n": 1}'),
    "the wrong type": completion('{"n": "1"}'),
    "an extra field": completion('{"n": 1, "m": 1}'),
}


class Number(Reply):
    n: int


def ask(server, folder, text="q", **settings):
    client = JudgeClient(EndpointSettings(**{"base_url": server.url, "retries": 1} | settings), folder)
    return client.ask(ChatCall([{"role": "user", "content": text}]), lambda reply: parse_reply(reply, Number)).n


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_asked_again_and_is_never_an_answer(tmp_path, fault):
    with serving(lambda request: FAULTS[fault]) as server:
        with pytest.raises(CallFailed):
            ask(server, tmp_path)
        assert not list(tmp_path.iterdir())
        server.first, server.reply = [FAULTS[fault]], lambda request: 'Sure:\n```json\n{"n": 2}\n```'
        server.requests.clear()
        assert (ask(server, tmp_path), ask(server, tmp_path), len(server.requests)) == (2, 2, 2)


def test_calls_run_side_by_side_and_equal_ones_are_paid_once(tmp_path):
    together = threading.Barrier(3, timeout=60)
    with serving(lambda request: str(together.wait() * 0) + request["messages"][0]["content"]) as server:
        client = JudgeClient(EndpointSettings(base_url=server.url, concurrency=6), tmp_path)
        calls = [ChatCall([{"role": "user", "content": text}]) for text in "abcabc"]
        replies = client.each(lambda call: client.ask(call, str), calls, lambda: None)
    assert (replies, len(server.requests)) == (["0a", "0b", "0c"] * 2, 3)


def test_a_refusal_stops_at_once_and_hides_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TILTYARD_JUDGE_API_KEY", KEY)
    with (
        serving(lambda request: Raw(401, {"error": f"bad key {KEY}"})) as server,
        pytest.raises(EndpointUnavailable) as caught,
    ):
        ask(server, tmp_path)
    assert (len(server.requests), server.keys, "bad key HIDDEN" in str(caught.value)) == (1, {KEY}, True)


def test_openrouters_key_and_fields_go_to_it_alone(tmp_path, monkeypatch):
    for name in ("TILTYARD_JUDGE_API_KEY", "ALBEDO_JUDGE_OPENROUTER_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with serving(lambda request: "no number") as server:
        monkeypatch.setenv("ALBEDO_JUDGE_OPENROUTER_BASE_URL", server.url)
        with pytest.raises(TiltyardError, match="needs a key"):
            ask(server, tmp_path, base_url=None)
        monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
        with pytest.raises(BadReply):
            ask(server, tmp_path)
        assert (server.keys, "provider" in server.requests[0]) == ({"none"}, False)
        call = ChatCall([{"role": "user", "content": "q"}], provider={"order": ["a", "b"]})
        with pytest.raises(BadReply):
            JudgeClient(EndpointSettings(), tmp_path).ask(call, int)
    assert KEY in server.keys
    assert [request["provider"]["order"] for request in server.requests[3:]] == [["a", "b"], ["b", "a"], ["a", "b"]]
    assert (server.requests[-1]["model"], server.requests[-1]["reasoning"]["enabled"]) == ("z-ai/glm-5.2", False)


def test_faults_of_different_kinds_share_three_attempts(tmp_path):
    with serving(lambda request: '{"n": 1}') as server:
        server.first = [FAULTS["not JSON"], FAULTS["an error in a 200"], FAULTS["prose"]]
        with pytest.raises(BadReply):
            ask(server, tmp_path)
        assert len(server.requests) == 3
