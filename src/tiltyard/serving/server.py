"""`serve`: bind the port, load the model, and answer until stopped."""

import ipaddress
import json
import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tiltyard.core import owned
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError, require
from tiltyard.serving.settings import KEY, ServeSettings


def serve(model: str | Path, **options: Any) -> None:
    """Answer OpenAI's API until Ctrl-C or SIGTERM, then finish the rest. Options are `tiltyard serve`'s flags."""
    with opened(ServeSettings.parse({"model": model, **options})) as (server, listener):
        server.run([listener])


@contextmanager
def opened(settings: ServeSettings) -> Iterator[tuple[Any, socket.socket]]:
    """A uvicorn server that is ready to run, and its socket."""
    uvicorn, _ = require("uvicorn", "serve"), require("fastapi", "serve")
    key = os.environ.get(KEY, "").strip() or None
    if not (_is_loopback(settings.host) or key or settings.allow_anyone):
        raise TiltyardError(f"Others could reach {settings.host!r}. Set a key in {KEY}, or pass --allow-anyone.")
    if settings.log:
        _begin_log(settings.log)
    from tiltyard.serving.app import Routes
    from tiltyard.serving.fallback import Fallback
    from tiltyard.serving.throne import Throne

    with ExitStack() as stack:
        listener = stack.enter_context(_bound(settings.host, settings.port))
        fallback, throne = Fallback(settings) if settings.fallback else None, Throne(settings)
        stack.callback(throne.close)
        listener.listen(2048)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        say(f"Serving {throne.name} at http://{host}:{listener.getsockname()[1]}/v1")
        app = Routes(settings, throne, fallback, key).app
        yield uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off")), listener


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. It takes no connection until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise TiltyardError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error
    return listener


def _begin_log(path: Path) -> None:
    owned.require_free(path)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return
    with path.open("rb+") as file:
        if (first := file.readline(64)) and not first.startswith(b'{"request":'):
            raise TiltyardError(f"{path} is not a log of requests. Name another file with --log.")
        if first and file.seek(-1, os.SEEK_END) and file.read() != b"\n":
            _mend_last_line(file, path)


def _mend_last_line(file: BinaryIO, path: Path) -> None:
    """Half of a line, which a crash leaves, would be a broken row to whatever trains on the log."""
    file.seek(0)
    (last,) = deque(file, maxlen=1)
    try:
        json.loads(last)
        file.write(b"\n")
    except ValueError:
        file.truncate(file.tell() - len(last))
        warn(f"the last line of {path} was cut short, and has been removed.")
