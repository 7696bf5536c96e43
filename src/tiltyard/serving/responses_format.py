"""The stateless part of OpenAI's Responses API: a chat completion as a response, whole or as a stream of events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from fastapi.sse import format_sse_event

from tiltyard.serving.choices import Choice
from tiltyard.serving.formats import strict_json
from tiltyard.serving.pending import Piece
from tiltyard.serving.replies import CompletionReply
from tiltyard.serving.requests import ApiError, CompletionRequest, read_request
from tiltyard.serving.responses_request import Json, as_chat_request

# A chat request's fields, by their names in this API.
_RENAMED = {
    "messages": "input",
    "response_format": "text.format",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
# The fields that this server adds to a chat completion, and so to a response.
_EXTENSIONS = ("answered_by", "confidence", "model_confidence", "truncated", "unfamiliar")
# The fields that a response repeats from its request, with their defaults.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponsesFormat:
    """One request to /v1/responses, as a `Format`."""

    def __init__(self) -> None:
        self._request: Json = {}
        self._id = _new_id("resp")
        self._message_id = _new_id("msg")
        self._sequence = count()
        self._head: Json | None = None  # The chat reply's model and time, once the stream has begun.
        self._characters_sent = 0

    def read(self, body: Json) -> CompletionRequest:
        self._request = body
        return read_request(as_chat_request(body), chat=True)

    def body(self, completion: Json) -> bytes:
        return strict_json(self._finished(completion)).encode()

    def piece(self, reply: CompletionReply, piece: Piece) -> bytes:
        events: list[bytes] = []
        if self._head is None:
            events += self._start(reply.head)
            events += self._start_message()
        if not piece.last:  # The last piece goes with the ending, which has the log-probabilities.
            events.append(self._text_delta(piece.text, logprobs=[]))
        return b"".join(events)

    def ending(self, reply: CompletionReply, choices: Sequence[Choice], completion: Json, streamed: bool) -> bytes:
        response = self._finished(completion)
        events = [] if streamed else list(self._start(completion))
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                events += self._call_events(index, item)
            else:
                if not streamed:
                    events += self._start_message()
                events += self._end_message(item)
            events.append(self._event("response.output_item.done", output_index=index, item=item))
        events.append(self._event(f"response.{response['status']}", response=response))
        return b"".join(events)

    def error(self, api_error: ApiError) -> ApiError:
        error: Json = api_error.body["error"]
        if new_name := _RENAMED.get(error["param"]):
            if error["message"].startswith(error["param"]):
                error["message"] = new_name + error["message"].removeprefix(error["param"])
            error["param"] = new_name
        return api_error

    def error_event(self, api_error: ApiError) -> bytes:
        error = api_error.body["error"]
        # The API's reference puts an error's fields at the top of this event, and its clients look under `error`.
        fields = {name: error[name] for name in ("code", "message", "param")}
        reported = self._event("error", **fields, error=error | {"code": error["code"] or error["type"]})
        code = "server_error" if api_error.status >= 500 else "invalid_prompt"
        response = self._response(self._head or {}, "failed") | {"error": {"code": code, "message": error["message"]}}
        return reported + self._event("response.failed", response=response)

    def _response(self, head: Json, status: str) -> Json:
        """Return the response with no output yet. `head` has the chat reply's model and time."""
        repeated = {name: value for name, value in self._request.items() if name in _REPEATED and value is not None}
        return {
            "id": self._id,
            "object": "response",
            "created_at": head.get("created"),
            "model": head.get("model"),
            "status": status,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **_REPEATED,
            **repeated,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }

    def _finished(self, completion: Json) -> Json:
        """Return the whole response that a chat completion stands for."""
        (choice,) = completion["choices"]
        cut_short = choice["finish_reason"] == "length"
        status = "incomplete" if cut_short else "completed"
        response = self._response(completion, status)
        response["output"] = self._output(choice, status)
        response["usage"] = _usage(completion["usage"])
        if cut_short:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        chat_fields = completion | choice
        return response | {name: chat_fields[name] for name in _EXTENSIONS if name in chat_fields}

    def _output(self, choice: Json, status: str) -> list[Json]:
        text = choice["message"]["content"] or ""
        calls = choice["message"].get("tool_calls") or []
        items = []
        if text or not calls:
            logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
            items.append(self._message(status, [_text_part(text, logprobs)]))
        for call in calls:
            item = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "status": "completed"}
            items.append(item | call["function"])
        return items

    def _message(self, status: str, content: list[Json]) -> Json:
        return {"type": "message", "id": self._message_id, "role": "assistant", "status": status, "content": content}

    def _start(self, head: Json) -> Iterator[bytes]:
        self._head = head
        response = self._response(head, "in_progress")
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def _start_message(self) -> Iterator[bytes]:
        yield self._event("response.output_item.added", output_index=0, item=self._message("in_progress", []))
        yield self._text_event("response.content_part.added", part=_text_part("", []))

    def _end_message(self, item: Json) -> Iterator[bytes]:
        (part,) = item["content"]
        rest = part["text"][self._characters_sent :]
        if rest or part["logprobs"]:
            yield self._text_delta(rest, part["logprobs"])
        yield self._text_event("response.output_text.done", text=part["text"], logprobs=part["logprobs"])
        yield self._text_event("response.content_part.done", part=part)

    def _call_events(self, index: int, item: Json) -> Iterator[bytes]:
        place = {"item_id": item["id"], "output_index": index}
        arguments = item["arguments"]
        opened = item | {"arguments": "", "status": "in_progress"}
        yield self._event("response.output_item.added", output_index=index, item=opened)
        yield self._event("response.function_call_arguments.delta", **place, delta=arguments)
        yield self._event("response.function_call_arguments.done", **place, name=item["name"], arguments=arguments)

    def _text_delta(self, text: str, logprobs: list[Json]) -> bytes:
        self._characters_sent += len(text)
        return self._text_event("response.output_text.delta", delta=text, logprobs=logprobs)

    def _text_event(self, kind: str, **fields: Any) -> bytes:
        """A response has at most one message, which comes first and has one part."""
        return self._event(kind, item_id=self._message_id, output_index=0, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        data = {"type": kind, "sequence_number": next(self._sequence), **fields}
        return format_sse_event(event=kind, data_str=strict_json(data))


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _usage(chat: Json) -> Json:
    return {
        "input_tokens": chat["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": chat["total_tokens"],
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
