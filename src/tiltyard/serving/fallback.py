"""The fallback: an endpoint with a larger model, which answers the requests that the served model is unsure of."""

import asyncio
from copy import copy
from time import monotonic
from typing import Any

import openai
from anyio import CapacityLimiter, to_thread

from tiltyard.arena.sides import read_system_prompt
from tiltyard.contestants.calls import as_message
from tiltyard.contestants.endpoints.connection import post
from tiltyard.contestants.endpoints.endpoint import Endpoint
from tiltyard.contestants.endpoints.replies import CallFailed, EndpointUnavailable
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import first_line
from tiltyard.data.rows.row import Row
from tiltyard.serving.choices import Choice
from tiltyard.serving.label_batches import formatted_label
from tiltyard.serving.notices import Notice
from tiltyard.serving.requests import CompletionRequest
from tiltyard.serving.settings import ServeSettings
from tiltyard.targets.structured import Json
from tiltyard.targets.target import Target

# The requests that are at the fallback at once. Others wait for a place.
MAX_CALLS = 32
# All the time that one request may spend on the fallback, waiting and retries included.
TIME_LIMIT_SECONDS = 60.0
# An endpoint that is down is left alone for a while, which doubles each time that it is still down.
FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 30.0


class Fallback:
    """Asks the endpoint, within a time limit and in threads of its own. Its methods run on the event loop."""

    def __init__(self, settings: ServeSettings) -> None:
        system = read_system_prompt(settings.fallback_system, "fallback")
        overrides = {} if system is None else {"system": system}
        answer_settings = settings.only(AnswerSettings, **overrides)
        # One retry is enough, since a client is waiting and the small model's answer is ready.
        self.endpoint = Endpoint(str(settings.fallback), "fallback", answer_settings, retries=1, reply_tokens=10**6)
        self.name = self.endpoint.name.partition("#")[2]
        self._client = openai.AsyncOpenAI(**self.endpoint.connection.client_options())
        self._threads = CapacityLimiter(MAX_CALLS)
        self._notice = Notice()
        self._counts = {"answered": 0, "failed": 0, "skipped": 0}
        self._pause = 0.0
        self._paused_until = 0.0

    @property
    def status(self) -> dict[str, Any]:
        """What /health reports of the fallback. A request is skipped when it comes during a pause."""
        return {"paused": self._is_paused(), **self._counts}

    async def answer(self, request: CompletionRequest, target: Target) -> list[Choice] | None:
        """Return the endpoint's choices, or None if it gives nothing usable, so that the model's own stand."""
        if self._is_paused():
            self._counts["skipped"] += 1
            return None
        answered_before = self._counts["answered"]
        transport = _CancellableTransport(self._client)
        try:
            async with asyncio.timeout(TIME_LIMIT_SECONDS):
                choices = await to_thread.run_sync(
                    self._ask, request, target, transport, abandon_on_cancel=True, limiter=self._threads
                )
        except TimeoutError:
            # If it has answered others meanwhile, this request was slow, and the endpoint is up.
            down = self._counts["answered"] == answered_before
            self._note_failure(f"it took over {TIME_LIMIT_SECONDS:g} seconds", down=down)
        except Exception as error:
            self._note_failure(first_line(error), down=isinstance(error, EndpointUnavailable))
        else:
            self._counts["answered"] += 1
            self._pause = 0.0
            self._notice.clear()
            return choices
        finally:
            transport.cancel()
        return None

    def _is_paused(self) -> bool:
        return monotonic() < self._paused_until

    def _note_failure(self, reason: str, down: bool) -> None:
        """Count a failure. Only an endpoint that is `down` is paused, so no odd request can shut others out of it."""
        self._counts["failed"] += 1
        self._notice.warn(f"the fallback gave no answer ({reason}), so the model's own was sent.")
        if down and not self._is_paused():
            self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            self._paused_until = monotonic() + self._pause

    def _ask(self, request: CompletionRequest, target: Target, transport: "_CancellableTransport") -> list[Choice]:
        """Return the endpoint's choices, and raise if any has no usable answer. It runs in a thread."""
        options = request.options
        endpoint = copy(self.endpoint)
        endpoint.connection = endpoint.connection.through(transport)
        endpoint.settings = endpoint.settings.model_copy(update=options.sampling_overrides)
        endpoint.target = Json(request.schema) if request.schema and not target.classifies else target
        extra_fields = _fields_to_pass_on(request)

        choices: list[Choice] = []
        for row in request.rows:
            for _ in range(options.n):
                index = len(choices)
                completion = endpoint.ask(row, (options.seed or 0) + index, extra_fields)
                if completion.refused:
                    raise CallFailed("it refused")
                text = completion.text or ""
                if target.classifies:
                    text = _as_label(text, row, target, request)
                elif not completion.cut_short:
                    _require_what_was_asked(text, request)
                prompt_tokens, completion_tokens = completion.tokens or (0, 0)
                choice = Choice(index, prompt_tokens, text=text, completion_tokens=completion_tokens)
                choice.finish_reason = "length" if completion.cut_short else "stop"
                choices.append(choice)
        return choices


def _fields_to_pass_on(request: CompletionRequest) -> dict[str, Any]:
    """Return the fields of a request that go to the endpoint as they came.

    An endpoint that rejects one fails the call, and the model's own answer, which keeps to that field, stands.
    """
    names = ["stop", "min_p", "repetition_penalty", "reasoning_effort"]
    if request.callable_tools:  # OpenAI refuses these where there are no tools.
        names += ["tool_choice", "parallel_tool_calls"]
    return {name: request.body[name] for name in names if request.body.get(name) not in (None, "", [])}


def _as_label(text: str, row: Row, target: Target, request: CompletionRequest) -> str:
    """Return the endpoint's answer as the served model would give that label, or raise if it is no label."""
    try:
        return formatted_label(target.normalise(text, row), row, target, request)
    except ValueError as error:
        raise CallFailed(f"its answer {target.violation}") from error


def _require_what_was_asked(text: str, request: CompletionRequest) -> None:
    """Raise for an answer that lacks a required call or breaks the schema, since not every endpoint enforces those."""
    if "tool_calls" in as_message(text, request.callable_tools):
        return
    if request.must_call:
        raise CallFailed("it called no tool")
    if request.answer_format and not request.answer_format.checker.fits(text):
        raise CallFailed("its answer breaks the schema")


class _CancellableTransport:
    """Makes one request's HTTP calls on the event loop, for a thread that waits for them.

    A blocking call could not be stopped. This one can, which closes its connection and frees the thread.
    """

    def __init__(self, client: openai.AsyncOpenAI) -> None:
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def __call__(self, body: dict[str, Any], retries: int) -> Any:
        return asyncio.run_coroutine_threadsafe(self._post(body, retries), self._loop).result()

    def cancel(self) -> None:
        self._cancelled = True
        if self._task:
            self._task.cancel()

    async def _post(self, body: dict[str, Any], retries: int) -> Any:
        if self._cancelled:
            raise CallFailed("nobody is waiting for the answer")
        self._task = asyncio.current_task()
        return await post(self._client, body, retries)
