"""The routes: who may call them, how a body is read, and how a reply or an error is sent."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tiltyard.serving.formats import CompletionsFormat, Format, strict_json
from tiltyard.serving.pending import as_api_error, unavailable
from tiltyard.serving.pipeline import Part, Pipeline
from tiltyard.serving.requests import ApiError
from tiltyard.serving.responses_format import ResponsesFormat
from tiltyard.serving.settings import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES

# An upload that sends nothing for this long is given up.
READ_TIMEOUT_SECONDS = 10.0
_LOCAL_ORIGIN = r"(?i)[a-z][a-z0-9+.-]*://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
# nginx's status for a request whose client has gone. Nobody reads it.
_CLIENT_LEFT = 499


class Routes:
    """The HTTP side of the server. `app` is its ASGI application."""

    def __init__(self, pipeline: Pipeline, key: str | None) -> None:
        self.pipeline = pipeline
        self._key = key
        self._started = int(time.time())
        # Any page in a browser can reach this machine's ports, and would spend the fallback's credit.
        self._any_origin = bool(key) or pipeline.settings.allow_anyone

        routes = FastAPI(openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            routes.add_exception_handler(kind, _error_response)
        routes.get("/health")(self.health)
        routes.get("/v1/health")(self.health)
        routes.get("/v1/models")(self.models)
        routes.get("/v1/models/{name:path}")(self.model)
        routes.post("/v1/chat/completions")(self.chat)
        routes.post("/v1/completions")(self.complete)
        routes.post("/v1/responses")(self.respond)
        routes.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])(self.stored_response)
        self.app = CORSMiddleware(
            routes,
            allow_origins=["*"] if self._any_origin else [],
            allow_origin_regex=_LOCAL_ORIGIN,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def health(self) -> Response:
        """Say whether requests get answers. It needs no key."""
        report = self.pipeline.health()
        return JSONResponse(report, status_code=200 if report["status"] == "ok" else 503)

    async def models(self, request: Request) -> Response:
        """List the one model that is served."""
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._model_object()]})

    async def model(self, request: Request) -> Response:
        """Describe the served model, whatever name was asked for."""
        self._authorise(request)
        return JSONResponse(self._model_object())

    async def chat(self, request: Request) -> Response:
        """Answer /v1/chat/completions."""
        return await self._answer(request, CompletionsFormat(chat=True))

    async def complete(self, request: Request) -> Response:
        """Answer /v1/completions."""
        return await self._answer(request, CompletionsFormat(chat=False))

    async def respond(self, request: Request) -> Response:
        """Answer /v1/responses."""
        return await self._answer(request, ResponsesFormat())

    async def stored_response(self, request: Request) -> Response:
        """Refuse the parts of the Responses API that need a stored response."""
        self._authorise(request)
        raise ApiError("This server stores no responses. Of that API, it has only POST /v1/responses.", status=404)

    async def _answer(self, request: Request, api: Format) -> Response:
        self._authorise(request)
        limit = MAX_IMAGE_BODY_BYTES if self.pipeline.model_host.worker.accepts_images else MAX_BODY_BYTES
        try:
            parts = self.pipeline.answer(api, await _read_body(request, limit))
            # The status line waits for the first part, so that a prompt that is too long still gets its 400.
            first = await _first_part(parts, request)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except asyncio.CancelledError:  # uvicorn cancels what is left when the time to finish is up.
            raise unavailable("The server is stopping.") from None
        except Exception as error:
            raise api.error(as_api_error(error)) from error
        if first.streams:
            return _EventStream(api, first, parts)
        await parts.aclose()
        return Response(first.content, media_type="application/json")

    def _authorise(self, request: Request) -> None:
        """Raise if the caller lacks the key, or is a web page that may not call."""
        if self._key:
            sent_key = request.headers.get("authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(sent_key.encode(), self._key.encode()):
                raise ApiError("The key is missing or wrong.", status=401, code="invalid_api_key")
        origin = request.headers.get("origin")
        if origin and not self._any_origin and not re.fullmatch(_LOCAL_ORIGIN, origin):
            raise ApiError("A web page may call this server only with a key.", status=403)

    def _model_object(self) -> dict[str, Any]:
        return {
            "id": self.pipeline.model_host.name,
            "object": "model",
            "created": self._started,
            "owned_by": "tiltyard",
        }


class _EventStream(EventSourceResponse):
    """A streamed reply. It closes its source even if the client leaves before a byte is sent."""

    def __init__(self, api: Format, first: Part, rest: AsyncGenerator[Part, None]) -> None:
        async def contents() -> AsyncIterator[bytes]:
            yield first.content
            try:
                async for part in rest:
                    yield part.content
            except Exception as error:
                yield api.error_event(api.error(as_api_error(error)))

        super().__init__(contents())
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            with suppress(asyncio.CancelledError):  # The server is stopping, and uvicorn would print a traceback.
                await super().__call__(scope, receive, send)


async def _read_body(request: Request, limit: int) -> bytes:
    """Return the body, or refuse one that is too large or stalls.

    Starlette's limit is put around the reading alone. Around the whole route, it would send its 413 as plain text.
    """
    body = b""

    async def receive_in_time() -> Message:
        async with asyncio.timeout(READ_TIMEOUT_SECONDS):
            return await request.receive()

    async def read(scope: Scope, receive: Receive, _: Send) -> None:
        nonlocal body
        try:
            body = await Request(scope, receive).body()
        except HTTPException as error:
            raise ApiError(f"The body is over the limit of {limit:,} bytes.", status=413) from error
        except TimeoutError as error:
            raise ApiError(f"No more of the body came for {READ_TIMEOUT_SECONDS:g} seconds.", status=408) from error

    async def send_nothing(_: Message) -> None:
        raise AssertionError("reading a body sends nothing")

    await RequestBodyLimitMiddleware(read, limit)(request.scope, receive_in_time, send_nothing)
    return body


async def _first_part(parts: AsyncGenerator[Part, None], request: Request) -> Part:
    """Wait for the first part of a reply. If the client leaves first, the work on it is cancelled."""
    first = asyncio.ensure_future(anext(parts))
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([first, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not first.done():
            raise ClientDisconnect
        return first.result()
    finally:
        first.cancel()
        disconnect.cancel()


async def _error_response(_: Request, error: Exception) -> Response:
    """Return any error as JSON in OpenAI's shape."""
    api_error = ApiError(error.detail, error.status_code) if isinstance(error, HTTPException) else as_api_error(error)
    headers = {}
    if api_error.status in (429, 503):
        headers["Retry-After"] = "1"
    if api_error.status == 408:
        headers["Connection"] = "close"
    return Response(strict_json(api_error.body), api_error.status, headers, media_type="application/json")
