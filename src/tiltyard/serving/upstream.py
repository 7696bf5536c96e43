"""The connection to the fallback's endpoint, and the one place that decides which key goes there."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

import httpx2

from tiltyard.arena.sides import read_system_prompt
from tiltyard.contestants.endpoints.settings import EndpointSettings, is_address
from tiltyard.core.errors import TiltyardError
from tiltyard.serving.settings import ServeSettings

Headers = Mapping[str, str]

# These concern one connection, or the browser's dealings with this server, so they go no further.
_OWN_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|proxy-.*|content-length|accept-encoding"
    r"|date|server|cookie|set-cookie|origin|referer|access-control-.*"
)
_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
# The server's own key is lent only for answers. With any route, a client could read the account's files.
_ROUTES_FOR_OWN_KEY = re.compile(r"chat/completions|completions|responses|embeddings|moderations")
_TIMEOUT = httpx2.Timeout(600, connect=10)
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
# A shorter key is a placeholder, such as "EMPTY", which an answer may well hold.
_SHORTEST_REAL_KEY = 8


class Upstream:
    """Sends requests to the endpoint that --fallback names.

    They carry the key in TILTYARD_FALLBACK_API_KEY. Without that they carry the client's own, unless the server
    `has_key`, in which case what the client sent is the key to this server.
    """

    def __init__(self, settings: ServeSettings, has_key: bool) -> None:
        url, _, self.model = str(settings.fallback).partition("#")
        if not is_address(url):  # It is not quoted, since it may hold a password.
            raise TiltyardError(
                "Name the fallback's endpoint as URL#MODEL, such as http://localhost:8080/v1#my-model. "
                "A key goes in TILTYARD_FALLBACK_API_KEY."
            )
        endpoint = EndpointSettings.parse({"base_url": url} | ({"judge_model": self.model} if self.model else {}))
        self.url = endpoint.url
        self.key = endpoint.key("fallback")
        self._system = read_system_prompt(settings.fallback_system, "fallback")
        self._passes_client_key = not has_key
        self._client = httpx2.AsyncClient(timeout=_TIMEOUT, limits=_LIMITS)

    def addressed(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return a request's body with the fallback's model, and with --fallback-system if that was given."""
        changes: dict[str, Any] = {"model": self.model} if self.model else {}
        messages = body.get("messages")
        if self._system is not None and isinstance(messages, list):
            has_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
            changes["messages"] = [{"role": "system", "content": self._system}, *messages[has_system:]]
        elif self._system is not None and "input" in body:
            changes["instructions"] = self._system
        return body | changes

    async def send(self, method: str, route: str, headers: Headers, content: bytes) -> httpx2.Response:
        """Return the response as soon as its headers have come. `route` is what follows /v1/, with any query."""
        sent = end_to_end(headers) | {"accept-encoding": "identity"}
        lends_key = self.key and method == "POST" and _ROUTES_FOR_OWN_KEY.fullmatch(route.partition("?")[0])
        if lends_key or not self._passes_client_key:
            sent = {name: value for name, value in sent.items() if name not in _KEY_HEADERS}
        if lends_key:
            sent["authorization"] = f"Bearer {self.key}"
        encoded = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in sent.items()]
        request = httpx2.Request(method, f"{self.url}/{route}", headers=encoded, content=content)
        response = await self._client.send(request, stream=True)
        response.headers.encoding = "latin-1"  # Any bytes then reach the client as they came.
        return response

    async def read(self, response: httpx2.Response) -> bytes:
        """Return a response's whole body. Some servers echo a key that they turn down, so the server's is taken out."""
        try:
            content = await response.aread()
        finally:
            await asyncio.shield(response.aclose())
        if self.key and len(self.key) >= _SHORTEST_REAL_KEY and not self.key.isalpha():
            return content.replace(self.key.encode(), b"HIDDEN")
        return content


def end_to_end(headers: Headers) -> dict[str, str]:
    """Return those of a request's or a response's headers that a proxy passes on."""
    return {name.lower(): value for name, value in headers.items() if not _OWN_HEADERS.fullmatch(name.lower())}
