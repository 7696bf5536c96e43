"""An OpenAI-compatible server on the loopback interface, whose replies a test decides."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """A reply exactly as given. `cut` promises more bytes than it sends."""

    status: int = 200
    body: object = ""
    cut: bool = False
    content_type: str = "application/json"


@dataclass
class Server:
    url: str
    reply: object
    """A function from the request to a text, a JSON value or a Raw."""
    first: list = field(default_factory=list)
    """Replies that are sent before `reply` is asked."""
    requests: list = field(default_factory=list)
    keys: set = field(default_factory=set)


def completion(text, ending="stop", **message):
    choice = {"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": text, **message}}
    return Raw(200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def material(request):
    return json.loads(request["messages"][-1]["content"])


@contextmanager
def serving(reply):
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                server.requests.append(request)
                server.keys.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
                given = server.first.pop(0) if server.first else None
            given = server.reply(request) if given is None else given
            if not isinstance(given, Raw):
                given = completion(given if isinstance(given, str) else json.dumps(given))
            body = (given.body if isinstance(given.body, str) else json.dumps(given.body)).encode()
            self.send_response(given.status)
            self.send_header("Content-Type", given.content_type)
            self.send_header("Content-Length", str(len(body) + 50 * given.cut))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        server = Server(f"http://127.0.0.1:{http.server_port}/v1", reply)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            http.shutdown()
