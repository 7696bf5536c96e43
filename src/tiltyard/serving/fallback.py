"""The fallback: an endpoint with a larger model, which answers the requests that the served model is unsure of.

It gets a request as the client sent it, so it may give an answer that the served model does not know.
"""

import asyncio
import json
from time import monotonic
from typing import Any

import httpx2

from tiltyard.contestants.calls import as_message
from tiltyard.contestants.endpoints.replies import CallFailed, EndpointUnavailable, ErrorResponse, read_completion
from tiltyard.core.errors import first_line
from tiltyard.serving.choices import Choice
from tiltyard.serving.notices import Notice
from tiltyard.serving.requests import CompletionRequest
from tiltyard.serving.upstream import Headers, Upstream

# The requests that are at the fallback at once. Others wait for a place.
MAX_CALLS = 32
# All the time that one request may spend on the fallback, waiting and retries included.
TIME_LIMIT_SECONDS = 60.0
# An endpoint that is down is left alone for a while, which doubles each time that it is still down.
FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 30.0
# One retry is enough, since a client is waiting and the small model's answer is ready.
RETRY_SECONDS = 0.25
_SHOWN_CHARS = 300


class Fallback:
    """Asks the endpoint, within a time limit. Its methods run on the event loop."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._places = asyncio.Semaphore(MAX_CALLS)
        self._notice = Notice()
        self._counts = {"answered": 0, "failed": 0, "skipped": 0}
        self._pause = 0.0
        self._paused_until = 0.0

    @property
    def status(self) -> dict[str, Any]:
        """What /health reports of the fallback. A request is skipped when it comes during a pause."""
        return {"paused": self._is_paused(), **self._counts}

    async def answer(self, request: CompletionRequest, headers: Headers) -> list[Choice] | None:
        """Return the endpoint's choices, or None if it gives nothing usable, so that the model's own stand."""
        if self._is_paused():
            self._counts["skipped"] += 1
            return None
        answered_before = self._counts["answered"]
        try:
            async with asyncio.timeout(TIME_LIMIT_SECONDS), self._places:
                content = await self._post(request, headers)
            choices = await asyncio.to_thread(_read_choices, content, request)
        except TimeoutError:
            # If it has answered others meanwhile, this request was slow, and the endpoint is up.
            down = self._counts["answered"] == answered_before
            self._note_failure(f"it took over {TIME_LIMIT_SECONDS:g} seconds", down=down)
        except Exception as error:
            self._note_failure(first_line(error)[:_SHOWN_CHARS], down=isinstance(error, EndpointUnavailable))
        else:
            self._counts["answered"] += 1
            self._pause = 0.0
            self._notice.clear()
            return choices
        return None

    def _is_paused(self) -> bool:
        return monotonic() < self._paused_until

    def _note_failure(self, reason: str, down: bool) -> None:
        """Count a failure. Only an endpoint that is `down` is paused, so no odd request can shut others out of it."""
        self._counts["failed"] += 1
        self._notice.warn(f"the fallback gave no answer ({reason}), so the model's own stands.")
        if down and not self._is_paused():
            self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            self._paused_until = monotonic() + self._pause

    async def _post(self, request: CompletionRequest, headers: Headers) -> bytes:
        """Return the body of the endpoint's answer. It is asked for whole, so that the model's can still stand in."""
        body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
        content = json.dumps(self.upstream.addressed(body)).encode()
        route = "chat/completions" if "messages" in body else "completions"
        headers = {**headers, "content-type": "application/json", "accept": "application/json"}

        result = await self._attempt(route, headers, content)
        if isinstance(result, ErrorResponse) and result.retryable and not result.fatal:
            await asyncio.sleep(RETRY_SECONDS)
            result = await self._attempt(route, headers, content)
        if isinstance(result, bytes):
            return result
        # A client's own key that is turned down says nothing of other clients'. The error may quote that key.
        if result.fatal and not self.upstream.key:
            raise CallFailed(f"status {result.status}. Check the client's key, or set TILTYARD_FALLBACK_API_KEY")
        raise (EndpointUnavailable if result.fatal else CallFailed)(str(result))

    async def _attempt(self, route: str, headers: Headers, content: bytes) -> bytes | ErrorResponse:
        try:
            response = await self.upstream.send("POST", route, headers, content)
            body = await self.upstream.read(response)
        except httpx2.HTTPError as error:
            return ErrorResponse(status=0, message=first_line(error) or type(error).__name__, retryable=True)
        status = response.status_code
        if status == 200:
            return body
        return ErrorResponse.parse(status, body.decode(errors="replace"), retryable=status == 429 or status >= 500)


def _read_choices(content: bytes, request: CompletionRequest) -> list[Choice]:
    """Return the choices in the endpoint's reply, and raise if any has no usable answer. It runs in a thread."""
    reply = json.loads(content)
    choices: list[Choice] = []
    for entry in reply.get("choices") or [{}]:
        as_chat = entry if "text" not in entry else entry | {"message": {"content": entry["text"]}}
        completion = read_completion(reply | {"choices": [as_chat]}, max_tokens=0, estimated_input_tokens=0)
        if isinstance(completion, ErrorResponse):
            raise CallFailed(str(completion))
        if completion.refused:
            raise CallFailed("it refused")
        if not completion.cut_short:
            _require_what_was_asked(completion.text, request)
        # The reply's counts are of all its choices together.
        prompt_tokens, completion_tokens = (0, 0) if choices else completion.tokens or (0, 0)
        choice = Choice(len(choices), prompt_tokens, text=completion.text, completion_tokens=completion_tokens)
        choice.finish_reason = "length" if completion.cut_short else "stop"
        choice.logprobs = (entry.get("logprobs") or {}).get("content") or []
        choices.append(choice)
    return choices


def _require_what_was_asked(text: str, request: CompletionRequest) -> None:
    """Raise for an answer that lacks a required call or breaks the schema, since not every endpoint enforces those."""
    if "tool_calls" in as_message(text, request.callable_tools):
        return
    if request.must_call:
        raise CallFailed("it called no tool")
    if request.answer_format and not request.answer_format.checker.fits(text):
        raise CallFailed("its answer breaks the schema")
