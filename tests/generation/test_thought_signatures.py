"""A loopback server imitates Gemini 3, which signs its tool calls and wants each signature back."""

import json

from loopback import Raw, completion, serving

import tiltyard
from tiltyard.contestants.endpoints.endpoint import Endpoint
from tiltyard.contestants.settings import AnswerSettings, EnvironmentSettings
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import play
from tiltyard.environments.tools import ToolEnvironment

TOOLS = [{"type": "function", "function": {"name": "look", "input_schema": {"type": "object"}}}]
MISSING = {"error": {"code": 400, "message": "Function call is missing a thought_signature in functionCall parts."}}


def look():
    return "Nothing."


def signatures(request):
    calls = [message["tool_calls"][0] for message in request["messages"] if "tool_calls" in message]
    return [call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in calls]


def gemini(request):
    known = signatures(request)
    if None in known:
        return Raw(400, [MISSING])
    if len(known) == 2:
        return "Done."
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    signature = f"{request['messages'][0]['content']} {len(known)}"
    signed = call | {"extra_content": {"google": {"thought_signature": signature}}}
    return completion(None, "tool_calls", tool_calls=[signed, call])


def test_each_episode_sends_back_its_own_signatures():
    rows = [Row(messages=[{"role": "user", "content": text}]) for text in ("one", "two")]
    environments = [ToolEnvironment(None, [look], TOOLS, EnvironmentSettings(), 0) for _ in rows]
    with serving(gemini) as server:
        episodes = list(
            play(Endpoint(f"{server.url}#gemini", "king", AnswerSettings()), rows, [(0,), (1,)], environments)
        )
    assert [episode.answers[-1].text for episode in episodes] == ["Done."] * 2
    sent = sorted(map(signatures, server.requests))
    assert sent == [[], [], ["one 0"], ["one 0", "one 1"], ["two 0"], ["two 0", "two 1"]]
    assert "signature" not in json.dumps([episode.messages for episode in episodes])
    assert server.requests[0]["tools"][0]["function"] == {"name": "look", "parameters": {"type": "object"}}


def test_a_call_in_a_rows_own_history_gets_the_stand_in_signature(tmp_path):
    turn = [{"role": "assistant", "content": "", "tool_calls": [{"name": "look"}]}, {"role": "tool", "content": "No."}]
    row = {"messages": [{"role": "user", "content": "Look."}, *turn, *turn, {"role": "assistant", "content": "Done."}]}
    with serving(gemini) as server:
        out = tiltyard.predict(f"{server.url}#gemini", [row], tmp_path / "said.jsonl").out
    assert json.loads(out.read_text())["prediction"] == "Done."
    assert signatures(server.requests[-1]) == ["skip_thought_signature_validator"] * 2
