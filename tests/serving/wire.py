"""Plain HTTP to a server that a test has started, for what the stock client would not send or show."""

import json
import socket
import time
from http.client import HTTPConnection

QUESTION = "What is 1 and 1?"


def chat_body(text=QUESTION, **options):
    return {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 4} | options


def chat(client, text=QUESTION, **options):
    return client.chat.completions.create(**chat_body(text, **options))


def exchange(client, method, path, body=None, headers=None):
    """Return the status, the headers and the body of the reply. A dict is sent as JSON."""
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    try:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()
    finally:
        connection.close()


def begin_request(port, body, missing=0):
    """Send a chat request, less its last `missing` bytes, and return the open socket."""
    content = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content) + missing}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(head.encode() + content)
    return connection


def strict_loads(text):
    """Python's reader would take NaN and Infinity, which are not JSON."""

    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


def health(client):
    status, _, body = exchange(client, "GET", "/health")
    return strict_loads(body) | {"http": status}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
