"""The APIs that the server speaks. Each turns a body into a chat or completion request, and the answer back."""

import json
from collections.abc import Sequence
from typing import Any, Protocol

from fastapi.sse import format_sse_event

from tiltyard.serving.choices import Choice
from tiltyard.serving.pending import Piece
from tiltyard.serving.replies import CompletionReply
from tiltyard.serving.requests import ApiError, CompletionRequest, read_request


class Format(Protocol):
    """One request in one API. `completion` is always the whole answer, as `CompletionReply.whole` gives it."""

    def read(self, body: dict[str, Any]) -> CompletionRequest:
        """Return what a parsed body asks of the model, or raise an `ApiError`."""

    def body(self, completion: dict[str, Any]) -> bytes:
        """Return the reply to a request that does not stream."""

    def piece(self, reply: CompletionReply, piece: Piece) -> bytes:
        """Return the events that stream a piece of text as it is written."""

    def ending(
        self, reply: CompletionReply, choices: Sequence[Choice], completion: dict[str, Any], streamed: bool
    ) -> bytes:
        """Return the rest of a stream, which is all of it unless its pieces were `streamed`."""

    def error(self, api_error: ApiError) -> ApiError:
        """Return the error with this API's names for the fields."""

    def error_event(self, api_error: ApiError) -> bytes:
        """Return the events that end a stream which has failed."""


class CompletionsFormat:
    """/v1/chat/completions and /v1/completions, which need no translation."""

    def __init__(self, chat: bool) -> None:
        self._chat = chat

    def read(self, body: dict[str, Any]) -> CompletionRequest:
        return read_request(body, self._chat)

    def body(self, completion: dict[str, Any]) -> bytes:
        return strict_json(completion).encode()

    def piece(self, reply: CompletionReply, piece: Piece) -> bytes:
        return _event(reply.chunk(piece.choice, piece.text, piece.last))

    def ending(
        self, reply: CompletionReply, choices: Sequence[Choice], completion: dict[str, Any], streamed: bool
    ) -> bytes:
        chunks = []
        if not streamed:
            chunks = [reply.chunk(choice, choice.text, last=True) for choice in choices]
        if reply.request.options.stream_options.get("include_usage"):
            chunks.append(reply.usage_chunk(choices))
        return b"".join(map(_event, chunks)) + format_sse_event(data_str="[DONE]")

    def error(self, api_error: ApiError) -> ApiError:
        return api_error

    def error_event(self, api_error: ApiError) -> bytes:
        return _event(api_error.body)


def strict_json(value: Any) -> str:
    """Return JSON that any client can read. Python would otherwise write NaN and Infinity, which are not JSON."""
    return json.dumps(value, allow_nan=False)


def _event(data: dict[str, Any]) -> bytes:
    return format_sse_event(data_str=strict_json(data))
