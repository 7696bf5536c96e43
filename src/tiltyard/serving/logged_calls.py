"""Put a call that the proxy relayed into the log's form: a chat or completion request, with its whole response.

A stream's events are joined, and a call to the Responses API becomes a chat, as the model's own calls do.
"""

import json
from typing import Any

from tiltyard.serving.requests import ApiError, parse_body
from tiltyard.serving.responses_request import as_chat_request

Json = dict[str, Any]
Call = tuple[Json, Json]


def as_logged_call(route: str, request_body: bytes, response_body: bytes) -> Call | None:
    """Return a request and its response, or None for another route, or a call that holds no finished answer."""
    if route not in ("chat/completions", "completions", "responses"):
        return None
    try:
        request = parse_body(request_body)
        is_stream = not response_body.lstrip().startswith(b"{")
        if route == "responses":
            request = as_chat_request(request)
            response = _as_chat(_events(response_body)[-1]["response"] if is_stream else json.loads(response_body))
        else:
            response = _joined(_events(response_body)) if is_stream else json.loads(response_body)
        if not response["choices"][0]["finish_reason"]:
            return None
    except (ApiError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return request, response | {"answered_by": "fallback"}


def _events(stream: bytes) -> list[Json]:
    """Return the JSON in each of a stream's events."""
    data = [line.removeprefix(b"data:").strip() for line in stream.splitlines() if line.startswith(b"data:")]
    return [json.loads(event) for event in data if event != b"[DONE]"]


def _joined(chunks: list[Json]) -> Json:
    """Return the completion that a stream's chunks add up to, with its first choice alone."""
    parts = [choice for chunk in chunks for choice in chunk.get("choices") or () if not choice.get("index")]
    finish_reason = next((part["finish_reason"] for part in parts if part.get("finish_reason")), None)
    choice: Json = {"index": 0, "finish_reason": finish_reason}
    if "text" in parts[0]:
        choice["text"] = "".join(part.get("text") or "" for part in parts)
    else:
        choice["message"] = _joined_message([part.get("delta") or {} for part in parts])
    return {"model": chunks[-1].get("model"), "choices": [choice], "usage": chunks[-1].get("usage")}


def _joined_message(deltas: list[Json]) -> Json:
    message: Json = {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}
    if refusal := "".join(delta.get("refusal") or "" for delta in deltas):
        message["refusal"] = refusal
    calls: dict[int, Json] = {}
    for part in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        empty = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
        function = calls.setdefault(part.get("index", len(calls)), empty)["function"]
        for key in function:
            function[key] += (part.get("function") or {}).get(key) or ""
    return message | {"tool_calls": list(calls.values())} if calls else message


def _as_chat(response: Json) -> Json:
    """Return a response of the Responses API as a chat completion."""
    parts = [part for item in response["output"] if item["type"] == "message" for part in item["content"]]
    deltas: list[Json] = [{"content": part.get("text"), "refusal": part.get("refusal")} for part in parts]
    for item in response["output"]:
        if item["type"] == "function_call":
            deltas.append({"tool_calls": [{"id": item["call_id"], "function": item}]})
    finish_reason = {"completed": "stop", "incomplete": "length"}.get(response["status"])
    usage = response.get("usage") or {}
    return {
        "model": response.get("model"),
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": _joined_message(deltas)}],
        "usage": {"prompt_tokens": usage.get("input_tokens"), "completion_tokens": usage.get("output_tokens")},
    }
