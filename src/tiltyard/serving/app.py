"""The routes: who may call them, how a body is read, and how a reply or an error is sent."""

import asyncio
import base64
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.sse import EventSourceResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tiltyard.serving.formats import CompletionsFormat, Format, strict_json
from tiltyard.serving.model_host import OTHER_JOB
from tiltyard.serving.pending import as_api_error, unavailable
from tiltyard.serving.pipeline import Part, Pipeline
from tiltyard.serving.proxy import Proxy
from tiltyard.serving.requests import ApiError, parse_body
from tiltyard.serving.responses_format import ResponsesFormat
from tiltyard.serving.settings import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, MAX_PROXIED_BODY_BYTES, is_loopback

T = TypeVar("T")

# An upload that sends nothing for this long is given up.
READ_TIMEOUT_SECONDS = 10.0
_LOCAL_ORIGIN = r"(?i)[a-z][a-z0-9+.-]*://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
# nginx's status for a request whose client has gone. Nobody reads it.
_CLIENT_LEFT = 499
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
    "Cache-Control": "no-store",
}
# Why a request went to the fallback, by the code of the error that the model gave it.
_REASONS = {
    OTHER_JOB: "other job",
    "context_length_exceeded": "too long",
    "queue_full": "busy",
    "unavailable": "busy",
}


class Routes:
    """The HTTP side of the server. `app` is its ASGI application."""

    def __init__(self, pipeline: Pipeline, key: str | None) -> None:
        self.pipeline = pipeline
        self._key = key
        self._started = int(time.time())
        # Any page in a browser can reach this machine's ports, and would spend the fallback's credit.
        self._any_origin = bool(key) or pipeline.settings.allow_anyone

        fallback = pipeline.fallback
        self._proxy = Proxy(fallback.upstream, pipeline.log, pipeline.monitor) if fallback else None

        routes = FastAPI(openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            routes.add_exception_handler(kind, _error_response)
        routes.get("/health")(self.health)
        routes.get("/v1/health")(self.health)
        routes.get("/metrics")(self.metrics)
        routes.get("/status")(self.status)
        routes.get("/v1/models")(self.models)
        routes.get("/v1/models/{name:path}")(self.model)
        # These are Starlette's plain routes, which skip FastAPI's search for each request's dependencies.
        routes.add_route("/v1/chat/completions", self.chat, methods=["POST"])
        routes.add_route("/v1/completions", self.complete, methods=["POST"])
        routes.add_route("/v1/responses", self.respond, methods=["POST"])
        routes.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])(self.stored_response)
        if self._proxy:
            routes.api_route("/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])(self.other_route)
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

    async def metrics(self, request: Request) -> Response:
        """Give the server's figures to Prometheus."""
        self._authorise(request)
        served = self.pipeline.model_host.served
        return Response(
            self.pipeline.monitor.metrics(served.cascade if served else None), media_type=CONTENT_TYPE_LATEST
        )

    async def status(self, request: Request) -> Response:
        """Show the status page. A browser asks for the key, as a password."""
        if self._key and not self._has_key(request):
            return Response("The key is missing or wrong.", 401, {"WWW-Authenticate": 'Basic realm="Tiltyard"'})
        # Without a key, a site whose name has been pointed at this machine could read what clients sent.
        is_local = is_loopback(request.url.hostname or "") and not self.pipeline.settings.allow_anyone
        host = self.pipeline.model_host
        cascade = host.served.cascade if host.served else None
        page = self.pipeline.monitor.page(host.name, cascade, shows_texts=bool(self._key) or is_local)
        return HTMLResponse(page, headers=_PAGE_HEADERS)

    async def other_route(self, request: Request) -> Response:
        """Pass a request that no model here answers, such as one for embeddings, to the fallback."""
        self._authorise(request)
        return await self._with_body(request, partial(self._pass_on, request, reason="no model"))

    async def models(self, request: Request) -> Response:
        """List the one model that is served."""
        if not self.pipeline.model_host.served:
            return await self.other_route(request)
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._model_object()]})

    async def model(self, request: Request) -> Response:
        """Describe the served model, whatever name was asked for."""
        if not self.pipeline.model_host.served:
            return await self.other_route(request)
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
        """Refuse the parts of the Responses API that need a stored response, unless a fallback may have it."""
        if self._proxy:
            return await self.other_route(request)
        self._authorise(request)
        raise ApiError("This server stores no responses. Of that API, it has only POST /v1/responses.", status=404)

    async def _answer(self, request: Request, api: Format) -> Response:
        if not self.pipeline.model_host.served:
            return await self.other_route(request)
        self._authorise(request)
        return await self._with_body(request, partial(self._reply, request, api))

    async def _with_body(self, request: Request, respond: Callable[[bytes], Awaitable[Response]]) -> Response:
        """Read a request's body, and return what `respond` makes of it. A client that leaves cancels that."""
        try:
            body = await _read_body(request, MAX_PROXIED_BODY_BYTES if self._proxy else self._body_limit())
            return await _unless_client_leaves(respond(body), request)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except asyncio.CancelledError:  # uvicorn cancels what is left when the time to finish is up.
            raise unavailable("The server is stopping.") from None

    def _body_limit(self) -> int:
        served = self.pipeline.model_host.served
        return MAX_IMAGE_BODY_BYTES if served and served.worker.accepts_images else MAX_BODY_BYTES

    async def _reply(self, request: Request, api: Format, body: bytes) -> Response:
        """Return the model's reply. Whatever it cannot take goes to the fallback, if there is one."""
        if len(body) > self._body_limit():
            return await self._pass_on(request, body, reason="too long")
        parts = self.pipeline.answer(api, body, request.headers)
        try:
            # The status line waits for the first part, so that a prompt that is too long still gets its 400.
            first = await anext(parts)
        except Exception as error:
            api_error = as_api_error(error)
            if not self._proxy:
                raise api.error(api_error) from error
            return await self._pass_on(
                request, body, _REASONS.get(api_error.body["error"]["code"] or "", "unsupported")
            )
        if first.streams:
            return _EventStream(api, first, parts)
        await parts.aclose()
        return Response(first.content, media_type="application/json")

    async def _pass_on(self, request: Request, body: bytes, reason: str) -> Response:
        """Return the fallback's own response. A request that was meant for the model is addressed to the fallback's."""
        assert self._proxy and self.pipeline.fallback
        upstream = self.pipeline.fallback.upstream
        sent_body = None
        if reason not in ("no model", "other job"):
            with suppress(ApiError):  # The endpoint will say what is wrong with it.
                sent_body = await asyncio.to_thread(lambda: strict_json(upstream.addressed(parse_body(body))).encode())
        return await self._proxy.forward(request, body, reason, sent_body)

    def _has_key(self, request: Request) -> bool:
        """Return whether a request has the server's key: as an API key or, for the status page, as a password."""
        scheme, _, sent_key = request.headers.get("authorization", "").partition(" ")
        # A browser would send a password with any site's request, so no other route takes one.
        if scheme.lower() == "basic" and request.url.path == "/status":
            with suppress(ValueError):
                sent_key = base64.b64decode(sent_key).decode().partition(":")[2]
        return secrets.compare_digest(sent_key.strip().encode(), (self._key or "").encode())

    def _authorise(self, request: Request) -> None:
        """Raise if the caller lacks the key, or is a web page that may not call."""
        if self._key and not self._has_key(request):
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


async def _unless_client_leaves(work: Awaitable[T], request: Request) -> T:
    """Return the result of `work`. If the client leaves first, the work is cancelled."""
    result = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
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
