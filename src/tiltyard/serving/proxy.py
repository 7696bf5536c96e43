"""Pass a request to the fallback's endpoint, and its response back, with nothing changed.

That is all that a server with no model does. One with a model does it for every request that the model cannot take.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import httpx2
from anyio import to_thread
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from tiltyard.core.errors import first_line
from tiltyard.serving.logged_calls import as_logged_call
from tiltyard.serving.monitor import Monitor
from tiltyard.serving.request_log import RequestLog
from tiltyard.serving.requests import ApiError
from tiltyard.serving.upstream import Upstream, end_to_end


class Proxy:
    """Relays requests, and logs those that were answered. Its methods run on the event loop."""

    def __init__(self, upstream: Upstream, log: RequestLog | None, monitor: Monitor) -> None:
        self._upstream = upstream
        self._log = log
        self._monitor = monitor

    async def forward(self, request: Request, body: bytes, reason: str, sent_body: bytes | None = None) -> Response:
        """Return the endpoint's response to a request with this `body`. `reason` says why no model answers it.

        A `sent_body` goes to the endpoint in its place. The log has the client's own.
        """
        if ".." in request.url.path:
            raise ApiError("There is no such route.", status=404)
        route = request.scope["raw_path"].decode("latin-1").removeprefix("/v1/")
        with_query = f"{route}?{request.url.query}" if request.url.query else route
        began = time.monotonic()

        async def record(content: bytes) -> None:
            if response.status_code == 200 and await to_thread.run_sync(self._keep, route, body, content):
                self._monitor.count_request("fallback", time.monotonic() - began, reason)

        try:
            response = await self._upstream.send(request.method, with_query, request.headers, sent_body or body)
            headers = end_to_end(response.headers)
            headers.pop("content-encoding", None)  # The body has been decoded.
            if response.status_code == 200 and headers.get("content-type", "").startswith("text/event-stream"):
                return _RelayedStream(response, headers, record)
            content = await self._upstream.read(response)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            message = f"The fallback could not be reached: {first_line(error) or type(error).__name__}."
            raise ApiError(message, status=502, code="fallback_unreachable") from error
        await record(content)
        return Response(content, response.status_code, headers)

    def _keep(self, route: str, body: bytes, content: bytes) -> bool:
        """Return whether a call holds an answer, and log it if so. It runs in a thread."""
        call = as_logged_call(route, body, content)
        if call and self._log:
            self._log.add(*call)
        return call is not None


class _RelayedStream(Response):
    """A stream whose bytes are sent on as they come. If either end hangs up, so does the other."""

    def __init__(
        self, source: httpx2.Response, headers: dict[str, str], record: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self.background = None
        self._source = source
        self._sent_headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
        self._record = record
        self._chunks: list[bytes] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = asyncio.ensure_future(self._relay(self._source.aiter_bytes(), send))
        disconnect = asyncio.ensure_future(receive())
        with suppress(asyncio.CancelledError):  # The server is stopping, and uvicorn would print a traceback.
            await asyncio.wait([relay, disconnect], return_when=asyncio.FIRST_COMPLETED)
        relay.cancel()
        disconnect.cancel()
        await self._source.aclose()
        # A client may leave as soon as it has the last event. An answer that did not finish is not logged.
        await self._record(b"".join(self._chunks))

    async def _relay(self, chunks: AsyncIterator[bytes], send: Send) -> None:
        # A stream that breaks is left unfinished, which closes the client's connection as the endpoint closed ours.
        with suppress(httpx2.HTTPError, OSError):
            await send({"type": "http.response.start", "status": 200, "headers": self._sent_headers})
            async for chunk in chunks:
                self._chunks.append(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
