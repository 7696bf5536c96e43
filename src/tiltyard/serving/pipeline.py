"""The path that every request takes: the queue, the model, the fallback and the log.

This runs on the event loop, so whatever takes longer as a request or an answer grows is sent to a thread.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anyio import CapacityLimiter, to_thread

from tiltyard.arena.cascade import agree
from tiltyard.serving.cascade import confidence_of
from tiltyard.serving.choices import Choice
from tiltyard.serving.fallback import MAX_CALLS, Fallback
from tiltyard.serving.formats import Format
from tiltyard.serving.model_host import ModelHost, Served
from tiltyard.serving.monitor import Monitor
from tiltyard.serving.pending import Event, PendingRequest, Piece, unavailable
from tiltyard.serving.replies import CompletionReply
from tiltyard.serving.request_log import RequestLog
from tiltyard.serving.requests import ApiError, CompletionRequest, parse_body
from tiltyard.serving.settings import ServeSettings
from tiltyard.serving.upstream import Headers
from tiltyard.targets.target import Target

# Larger bodies are read in a thread of their own, so that a flood of them holds up no ordinary request.
LARGE_BODY_BYTES = 2**14
SMALL_BODY_THREADS = 8
# Python runs one thread at a time, so that thread rests for this many times as long as it worked, and the model runs.
LARGE_BODY_REST = 1.0
# A chat for an encoder needs no thread if it is no larger than this, and has only these fields. A schema, tools or an
# image may take long to check, however short they are.
QUICK_BODY_BYTES = 2**12
_QUICK_FIELDS = {"model", "messages", "temperature", "seed", "max_tokens", "max_completion_tokens", "stream", "user"}


@dataclass
class Part:
    """Some bytes of a reply, and whether that reply is a stream."""

    content: bytes
    streams: bool


@dataclass
class _Accepted:
    """A request that is valid, and the model that will answer it."""

    request: CompletionRequest
    served: Served

    @property
    def target(self) -> Target:
        return self.served.worker.target


class Pipeline:
    """Answers requests in any `Format`, and knows how the server is doing."""

    def __init__(
        self, settings: ServeSettings, model_host: ModelHost, fallback: Fallback | None, log: RequestLog | None
    ) -> None:
        self.settings = settings
        self.model_host = model_host
        self.fallback = fallback
        self.log = log
        self.monitor = Monitor()
        self._audits: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._queued: set[PendingRequest] = set()  # The requests that the model has not finished.
        self._small_bodies = CapacityLimiter(SMALL_BODY_THREADS)
        self._large_bodies = CapacityLimiter(1)
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.

    def health(self) -> dict[str, Any]:
        """Return the body of /health."""
        fault = self._fault()
        report: dict[str, Any] = {"status": "failing" if fault else "ok", "in_flight": self._in_flight}
        if fault:
            report["reason"] = fault
        if self.fallback:
            report["fallback"] = self.fallback.status
        if self.log:
            report["log_failures"] = self.log.failures
        return report

    def _fault(self) -> str | None:
        return self.model_host.served.worker.fault if self.model_host.served else None

    async def answer(self, api: Format, content: bytes, headers: Headers) -> AsyncGenerator[Part, None]:
        """Yield the parts of the reply. However this ends, the request gives up its place."""
        began = time.monotonic()
        if fault := self._fault():
            raise unavailable(fault)
        if len(self._queued) >= self.settings.max_queue:
            message = f"The queue of {self.settings.max_queue:,} requests is full. Try again shortly."
            raise ApiError(message, status=429, code="queue_full")

        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # The loop is closed, since the server has stopped.
                loop.call_soon_threadsafe(events.put_nowait, event)

        pending = PendingRequest(emit)
        self._queued.add(pending)
        self._in_flight += 1
        try:
            is_quick = self._is_quick(content)
            accepted = self._submit(api, content, pending) if is_quick else await self._accept(api, content, pending)
            request = accepted.request
            reply = CompletionReply(request, accepted.served.name)
            # A call is known only once it is whole, and so is whether the fallback must answer.
            target = accepted.target
            is_final_as_written = target.streams and not request.callable_tools and not self.fallback
            streams_live = request.options.stream and is_final_as_written
            choices: list[Choice] = []
            while len(choices) < len(request.rows) * request.options.n:
                event = await events.get()
                if isinstance(event, ApiError):
                    raise event
                if event.last:
                    choices.append(event.choice)
                if streams_live:
                    yield Part(await self._encode_piece(api, reply, event), streams=True)
            self._queued.discard(pending)

            choices.sort(key=lambda choice: choice.index)
            if not (target.streams or request.answer_format):
                await to_thread.run_sync(_rewrite_as_served, accepted, choices)
            choices, reason = await self._ask_fallback_if_unsure(accepted, reply, choices, headers)
            self.monitor.count_request("fallback" if reason else "model", time.monotonic() - began, reason)
            if is_quick and not (self.log or reason):
                yield self._finish(api, reply, choices, streams_live)
            else:
                yield await to_thread.run_sync(self._finish, api, reply, choices, streams_live)
        finally:
            pending.cancelled = True
            self._queued.discard(pending)
            self._in_flight -= 1

    def _is_quick(self, content: bytes) -> bool:
        """Return whether a request is a short text for an encoder, which takes less time than a change of thread."""
        served = self.model_host.served
        if len(content) > QUICK_BODY_BYTES or not (served and served.worker.is_encoder):
            return False
        with suppress(ValueError, RecursionError):
            body = json.loads(content)
            if isinstance(body, dict) and body.keys() <= _QUICK_FIELDS and isinstance(body.get("messages"), list):
                return all(isinstance(one, dict) and isinstance(one.get("content"), str) for one in body["messages"])
        return False

    async def _accept(self, api: Format, content: bytes, pending: PendingRequest) -> _Accepted:
        """Check a request and hand it to the model."""
        outcome: asyncio.Future[_Accepted] = asyncio.get_running_loop().create_future()
        # A task of its own keeps the thread's place taken even if the client leaves, since no thread can be stopped.
        task = asyncio.create_task(self._submit_in_turn(api, content, pending, outcome))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await outcome

    async def _submit_in_turn(
        self, api: Format, content: bytes, pending: PendingRequest, outcome: asyncio.Future[_Accepted]
    ) -> None:
        """Wait for a thread that takes bodies of this size, run `_submit` in it, and set `outcome`."""
        large = len(content) > LARGE_BODY_BYTES
        async with self._large_bodies if large else self._small_bodies:
            if pending.cancelled:
                return
            began = time.monotonic()
            try:
                accepted = await to_thread.run_sync(self._submit, api, content, pending)
                if not outcome.cancelled():
                    outcome.set_result(accepted)
            except Exception as error:
                if not outcome.cancelled():
                    outcome.set_exception(error)
            if large:
                await asyncio.sleep(LARGE_BODY_REST * (time.monotonic() - began))

    def _submit(self, api: Format, content: bytes, pending: PendingRequest) -> _Accepted:
        """Parse a body, and queue its request with the model. It runs in a thread, unless it is quick."""
        request = api.read(parse_body(content))
        most = max(self.settings.max_queue, request.options.n)
        if len(request.rows) * request.options.n > most:
            raise ApiError(f"One request may ask for at most {most:,} answers. Send fewer prompts.", param="prompt")
        return _Accepted(request, self.model_host.submit(request, pending))

    async def _encode_piece(self, api: Format, reply: CompletionReply, piece: Piece) -> bytes:
        if piece.last and piece.choice.wants_logprobs:  # It carries the log-probabilities of the whole answer.
            return await to_thread.run_sync(api.piece, reply, piece)
        return api.piece(reply, piece)

    async def _ask_fallback_if_unsure(
        self, accepted: _Accepted, reply: CompletionReply, choices: list[Choice], headers: Headers
    ) -> tuple[list[Choice], str | None]:
        """Return the choices to send and, if they are the fallback's, why. The reply is told whose they are."""
        cascade = accepted.served.cascade
        if not (cascade and self.fallback):
            return choices, None
        reason = cascade.why_pass_on(accepted.request, choices)
        audit_rate = cascade.draw_audit(answered=reason is None)
        # Audits take at most half of the places at the fallback, since no client waits for them.
        if audit_rate and 2 * len(self._audits) < MAX_CALLS:
            task = asyncio.create_task(self._audit(accepted, choices, headers, audit_rate))
            self._audits.add(task)
            task.add_done_callback(self._audits.discard)

        if reason is None:
            return choices, None
        fallback_choices = await self.fallback.answer(accepted.request, headers)
        if not fallback_choices:
            self.monitor.count_unsure_answer()
            return choices, None
        self.monitor.count_tokens(fallback_choices[0])
        reply.head |= self._fallback_head(accepted.request, choices)
        return fallback_choices, reason

    async def _audit(self, accepted: _Accepted, choices: list[Choice], headers: Headers, rate: float) -> None:
        """Ask the fallback what the model has answered, and compare the two. The fallback's answer is logged too."""
        request = accepted.request
        assert self.fallback and accepted.served.cascade
        fallback_choices = await self.fallback.answer(request, headers)
        if not fallback_choices:
            return
        own = choices[0]
        theirs = fallback_choices[0]
        row = request.rows[0]
        agreed = await to_thread.run_sync(agree, own.text, theirs.text, row, accepted.target)
        accepted.served.cascade.add_audit(rate, confidence_of(choices), agreed)
        self.monitor.count_tokens(theirs)
        self.monitor.count_audit(agreed, row.prompt[-1]["content"], own.text, confidence_of(choices), theirs.text)
        if self.log:
            reply = CompletionReply(request, accepted.served.name)
            reply.head |= self._fallback_head(request, choices) | {"audit": True}
            await to_thread.run_sync(self.log.add, request.body, reply.whole(fallback_choices))

    def _fallback_head(self, request: CompletionRequest, own_choices: list[Choice]) -> dict[str, Any]:
        """Return the fields which say that a reply is the fallback's."""
        assert self.fallback
        name = self.fallback.upstream.model or request.body.get("model")
        return {"model": name, "answered_by": "fallback", "model_confidence": confidence_of(own_choices)}

    def _finish(self, api: Format, reply: CompletionReply, choices: list[Choice], streamed: bool) -> Part:
        """Log the answer, and return what is left to send of it."""
        completion = reply.whole(choices)
        if self.log:
            self.log.add(reply.request.body, completion)
        if reply.request.options.stream:
            return Part(api.ending(reply, choices, completion, streamed), streams=True)
        return Part(api.body(completion), streams=False)


def _rewrite_as_served(accepted: _Accepted, choices: list[Choice]) -> None:
    """Put what a language model wrote into the form that clients get, such as spans with their offsets."""
    request = accepted.request
    for choice in choices:
        if choice.sampler_request is not None:
            choice.text = accepted.target.served(choice.text, request.rows[choice.index // request.options.n])
