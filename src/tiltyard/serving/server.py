"""`serve`: bind the port, load the model, and answer until stopped."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, require
from tiltyard.serving.request_log import RequestLog
from tiltyard.serving.settings import KEY, ServeSettings, is_loopback

# After Ctrl-C or SIGTERM, requests under way have this long to finish. Kubernetes waits 30 seconds before it kills.
GRACE_SECONDS = 20
# The connections that may wait to be accepted, as in uvicorn's own sockets.
_BACKLOG = 2048


def serve(model: str | Path | None = None, **options: Any) -> None:
    """Answer OpenAI's API until Ctrl-C or SIGTERM, then finish the rest. Options are `tiltyard serve`'s flags."""
    with opened(ServeSettings.parse({"model": model, **options})) as (server, listener):
        server.run([listener])


@contextmanager
def opened(settings: ServeSettings) -> Iterator[tuple[Any, socket.socket]]:
    """Load the model, and yield a uvicorn server that is ready to run, with its socket."""
    uvicorn = require("uvicorn", "serve")
    for package in ("fastapi", "httpx2", "prometheus_client"):
        require(package, "serve")
    key = os.environ.get(KEY, "").strip() or None
    if not (is_loopback(settings.host) or key or settings.allow_anyone):
        raise TiltyardError(f"Others could reach {settings.host!r}. Set a key in {KEY}, or pass --allow-anyone.")
    log = RequestLog(settings.log) if settings.log else None
    # These need the `serve` extra, and bring torch.
    from tiltyard.serving.app import Routes
    from tiltyard.serving.fallback import Fallback
    from tiltyard.serving.model_host import ModelHost
    from tiltyard.serving.pipeline import Pipeline
    from tiltyard.serving.upstream import Upstream

    with ExitStack() as stack:
        listener = stack.enter_context(_bound_socket(settings.host, settings.port))
        fallback = Fallback(Upstream(settings, has_key=bool(key))) if settings.fallback else None
        model_host = ModelHost(settings)
        stack.callback(model_host.close)
        listener.listen(_BACKLOG)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        say(f"Serving {model_host.name or 'the fallback alone'} at {address}/v1")
        if fallback:
            say(f"Its status is at {address}/status")
        app = Routes(Pipeline(settings, model_host, fallback, log), key).app
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS
        )
        yield uvicorn.Server(config), listener


def _bound_socket(host: str, port: int) -> socket.socket:
    """Return a bound socket, which takes no connection until it listens.

    It is bound before the model loads, so that a port in use is found at once.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise TiltyardError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error
    return listener
