"""The large model behind a served one, which answers what that is unsure of."""

import asyncio
from copy import copy
from time import monotonic
from typing import Any

import openai
from anyio import CapacityLimiter, to_thread

from tiltyard.arena.sides import text_or_file
from tiltyard.contestants.calls import as_message
from tiltyard.contestants.endpoints.connection import post
from tiltyard.contestants.endpoints.endpoint import Endpoint
from tiltyard.contestants.endpoints.replies import CallFailed, Refused
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import first_line
from tiltyard.serving.choices import Choice, in_format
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
        system = text_or_file(settings.fallback_system, "fallback")
        own = settings.only(AnswerSettings, **{} if system is None else {"system": system})
        # One retry is enough, since a client is waiting and the small model's answer is ready.
        self.endpoint = Endpoint(str(settings.fallback), "fallback", own, retries=1, reply_tokens=10**6)
        self.name = self.endpoint.name.partition("#")[2]
        self._client = openai.AsyncOpenAI(**self.endpoint.connection.client_options())
        self._threads = CapacityLimiter(MAX_CALLS)
        self._notice = Notice()
        self._counts = {"answered": 0, "failed": 0, "skipped": 0}
        self._pause = 0.0
        self._paused_until = 0.0

    @property
    def status(self) -> dict[str, Any]:
        """For /health. A request is skipped when it comes during a pause."""
        return {"paused": self._is_paused(), **self._counts}

    async def answer(self, asked: CompletionRequest, target: Target) -> list[Choice] | None:
        """Return the endpoint's choices, or None if it gives nothing usable, so that the model's own stand."""
        if self._is_paused():
            self._counts["skipped"] += 1
            return None
        answered_before = self._counts["answered"]
        transport = _CancellableTransport(self._client)
        try:
            async with asyncio.timeout(TIME_LIMIT_SECONDS):
                choices = await to_thread.run_sync(
                    self._ask, asked, target, transport, abandon_on_cancel=True, limiter=self._threads
                )
        except TimeoutError:
            # If it has answered others meanwhile, this request was slow, and the endpoint is up.
            down = self._counts["answered"] == answered_before
            self._note_failure(f"it took over {TIME_LIMIT_SECONDS:g} seconds", down=down)
        except Exception as error:
            self._note_failure(first_line(error), down=isinstance(error, Refused))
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
        """Only a fault of the whole endpoint starts a pause, so that no odd request can shut others out of it."""
        self._counts["failed"] += 1
        self._notice.warn(f"the fallback gave no answer ({reason}), so the model's own was sent.")
        if down and not self._is_paused():
            self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            self._paused_until = monotonic() + self._pause

    def _ask(self, asked: CompletionRequest, target: Target, transport: "_CancellableTransport") -> list[Choice]:
        """Runs in a thread, and raises if any choice has no usable answer."""
        own = asked.options
        given = {
            "temperature": own.temperature,
            "top_p": own.top_p,
            "top_k": own.top_k and max(own.top_k, 0),
            "max_new_tokens": own.max_completion_tokens or own.max_tokens,
        }
        endpoint = copy(self.endpoint)
        endpoint.connection = endpoint.connection.through(transport)
        endpoint.settings = endpoint.settings.model_copy(update={key: x for key, x in given.items() if x is not None})
        endpoint.target = Json(asked.schema) if asked.schema and not target.classifies else target
        # An endpoint that rejects one of these fails the call, and the model's own answer, which keeps to it, stands.
        names = ["stop", "min_p", "repetition_penalty", "reasoning_effort"]
        if asked.callable:  # OpenAI refuses these where there are no tools.
            names += ["tool_choice", "parallel_tool_calls"]
        passed = {name: asked.body[name] for name in names if asked.body.get(name) not in (None, "", [])}

        choices = []
        for index, row in enumerate(row for row in asked.rows for _ in range(own.n)):
            said = endpoint.ask(row, (own.seed or 0) + index, passed)
            text = said.text or ""
            if said.refused:
                raise CallFailed("it refused")
            if target.classifies:
                try:
                    text = in_format(target.normalise(text), target, asked)
                except ValueError as error:
                    raise CallFailed(f"its answer {target.violation}") from error
            elif not said.cut_short:
                _require_what_was_asked(text, asked)
            read, written = said.tokens or (0, 0)
            ending = "length" if said.cut_short else "stop"
            choices.append(Choice(index, read, text=text, tokens=written, ending=ending))
        return choices


def _require_what_was_asked(text: str, asked: CompletionRequest) -> None:
    """Raise for an answer that lacks a required call or breaks the schema, since not every endpoint enforces those."""
    if "tool_calls" in as_message(text, asked.callable):
        return
    if asked.must_call:
        raise CallFailed("it called no tool")
    if asked.answer_format and not asked.answer_format.checker.fits(text):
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

    def __call__(self, request: dict[str, Any], retries: int) -> Any:
        return asyncio.run_coroutine_threadsafe(self._post(request, retries), self._loop).result()

    def cancel(self) -> None:
        self._cancelled = True
        if self._task:
            self._task.cancel()

    async def _post(self, request: dict[str, Any], retries: int) -> Any:
        if self._cancelled:
            raise CallFailed("nobody is waiting for the answer")
        self._task = asyncio.current_task()
        return await post(self._client, request, retries)
