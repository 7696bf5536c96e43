"""A local stand-in for a paid endpoint. It replays the labels that GPT-4 gave to Banking77's messages.

They were logged for OCaTS (github.com/stoyian/OCaTS), beside PolyAI's true labels.
"""

import csv
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

_CHARACTERS_PER_TOKEN = 4


class Message(NamedTuple):
    """A customer's message."""

    text: str
    truth: str
    paid_answer: str


def read_messages(folder: Path, categories: Path) -> list[Message]:
    """Return the distinct messages of test.csv and dev.csv, whose labels are positions among the sorted categories."""
    names = [*sorted(json.loads(categories.read_text()), key=str.lower), "unknown"]
    messages = {}
    for name in ("test.csv", "dev.csv"):
        with (folder / name).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                text = row["text"].strip()
                messages[text] = Message(text, names[int(row["label"])], names[int(row["gpt-label"])])
    return list(messages.values())


@contextmanager
def paid_model(messages: list[Message]) -> Iterator[tuple[str, list[str]]]:
    """Serve the logged answers on this machine. Yields the URL, and the list of texts that it has been asked."""
    answers = {message.text: message.paid_answer for message in messages}
    asked: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = request["messages"][-1]["content"]
            asked.append(text)
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answers[text]}}
            characters = sum(len(message["content"]) for message in request["messages"])
            usage = {"prompt_tokens": characters // _CHARACTERS_PER_TOKEN, "completion_tokens": 5}
            body = json.dumps({"model": "gpt-4", "choices": [choice], "usage": usage}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", asked
        server.shutdown()
