"""The routes. They check a request, hand it to the model's thread, and send what comes back."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import append_log
from tiltyard.serving.choices import Choice
from tiltyard.serving.fallback import Fallback
from tiltyard.serving.replies import Reply
from tiltyard.serving.requests import Asked, Refusal, read_request
from tiltyard.serving.settings import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, ServeSettings
from tiltyard.serving.throne import Throne
from tiltyard.serving.worker import Event, Ticket


class Routes:
    def __init__(self, settings: ServeSettings, throne: Throne, fallback: Fallback | None, key: str | None) -> None:
        self.settings, self.throne, self.fallback, self._key = settings, throne, fallback, key
        self.busy, self._started = 0, int(time.time())
        app = self.app = FastAPI(openapi_url=None)
        app.add_exception_handler(Refusal, _refused)
        app.add_exception_handler(HTTPException, _refused)
        for path in ("/health", "/v1/health"):
            app.get(path)(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        for path in ("/v1/chat/completions", "/v1/completions"):
            app.post(path)(self.complete)

    async def health(self) -> Response:
        return JSONResponse({"status": "ok", "in_flight": self.busy})

    async def models(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse(self._card())

    async def complete(self, request: Request) -> Response:
        self._admit(request)
        content = await _body(request, MAX_IMAGE_BODY_BYTES if self.throne.worker.sees else MAX_BODY_BYTES)
        asked = await run_in_threadpool(read_request, content, "/chat/" in request.url.path)
        parts = self._answer(asked)
        # The status line waits for the first part, so that a prompt that is too long still gets its 400.
        first, left = asyncio.ensure_future(anext(parts)), asyncio.ensure_future(request.receive())
        await asyncio.wait([first, left], return_when=asyncio.FIRST_COMPLETED)
        left.cancel()
        if not first.done():
            first.cancel()
            return Response(status_code=499)
        if not asked.options.stream:
            async with aclosing(parts):
                return Response(first.result(), media_type="application/json")
        return _Stream(first.result(), parts)

    async def _answer(self, asked: Asked) -> Any:
        """Yields the body's parts. However it ends, its rows give up their slots."""
        count = len(asked.rows) * asked.options.n
        if self.busy + count > self.settings.max_queue:
            raise Refusal(
                f"The queue of {self.settings.max_queue:,} answers is full. Try again shortly.", 429, "queue_full"
            )
        events, loop = asyncio.Queue[Event](), asyncio.get_running_loop()
        ticket, choices = (
            Ticket(asked, lambda event: loop.is_closed() or loop.call_soon_threadsafe(events.put_nowait, event)),
            list[Choice](),
        )
        self.busy += count
        try:
            name, bound = self.throne.submit(ticket)
            # A call is known only once it is whole, and so is whether the fallback must answer.
            reply, live = Reply(asked, name), asked.options.stream and not asked.callable and not self.fallback
            while len(choices) < count:
                if isinstance(event := await events.get(), Refusal):
                    raise event
                choices += [event[0]] * event[2]
                if live:
                    yield reply.chunk(*event)
            choices.sort(key=lambda one: one.index)
            sure = min(one.confidence for one in choices)
            unsure = sure < (self.settings.min_confidence or 0)
            if self.fallback and unsure and (passed := await run_in_threadpool(self.fallback.answer, asked, bound)):
                choices = passed
                reply.head |= {"model": self.fallback.name, "answered_by": "fallback", "model_confidence": sure}
            self._log(asked, whole := reply.whole(choices))
            if asked.options.stream:
                yield "".join(reply.chunk(one, one.text, True) for one in choices if not live) + reply.closing(choices)
            else:
                yield json.dumps(whole)
        finally:
            ticket.cancelled, self.busy = True, self.busy - count

    def _admit(self, request: Request) -> None:
        if self._key:
            given = request.headers.get("authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(given.encode(), self._key.encode()):
                raise Refusal("The key is missing or wrong.", 401, "invalid_api_key")
        # Any page in a browser can reach this machine's ports, and would spend the fallback's credit.
        elif (origin := request.headers.get("origin")) and not self.settings.allow_anyone and not _is_local(origin):
            raise Refusal("A web page may call this server only with a key.", 403)

    def _card(self) -> dict[str, Any]:
        return {"id": self.throne.name, "object": "model", "created": self._started, "owned_by": "tiltyard"}

    def _log(self, asked: Asked, response: dict[str, Any]) -> None:
        try:
            if self.settings.log:
                append_log(self.settings.log, {"request": asked.body, "response": response})
        except (OSError, TiltyardError) as error:
            warn(f"a request was answered and not logged: {error}")


class _Stream(StreamingResponse):
    """It closes its source even if the client leaves before a byte is sent."""

    def __init__(self, first: str, rest: Any) -> None:
        async def parts() -> AsyncIterator[str]:
            yield first
            try:
                async for part in rest:
                    yield part
            except Refusal as error:
                yield f"data: {json.dumps(error.body)}\n\n"

        super().__init__(parts(), media_type="text/event-stream")
        self._rest = rest

    async def __call__(self, *given: Any) -> None:
        async with aclosing(self._rest):
            await super().__call__(*given)


async def _body(request: Request, limit: int) -> bytes:
    content, refusal = bytearray(), Refusal(f"The body is over the limit of {limit:,} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    try:
        async for part in request.stream():
            content += part
            if len(content) > limit:
                raise refusal
    except ClientDisconnect as error:
        raise Refusal("The body was cut short.") from error
    return bytes(content)


def _is_local(origin: str) -> bool:
    try:
        return urlsplit(origin).hostname in ("localhost", "127.0.0.1", "::1")
    except ValueError:
        return False


async def _refused(_: Request, error: Any) -> Response:
    refusal = error if isinstance(error, Refusal) else Refusal(error.detail, error.status_code)
    return Response(
        json.dumps(refusal.body),
        refusal.status,
        {"Retry-After": "1"} if refusal.status == 429 else None,
        "application/json",
    )
