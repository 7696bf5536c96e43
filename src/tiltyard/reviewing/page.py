"""The review's page, served on 127.0.0.1 alone.

`GET /state` gives what the page shows. `POST /choose`, `/undo` and `/stop` change it, and reply with the new state. No
reply says which side wrote which answer, or who is ahead, until the verdict is known.

Any site that the person has open could send requests to this port. So a request is refused unless its `Host` is this
very address, which defeats DNS rebinding, and unless it comes from this page.
"""

import json
import re
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any

from tiltyard.arena.unreferenced.choices import Disagreement
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import IMAGES
from tiltyard.core.storage import read_log
from tiltyard.reviewing.differences import marked_answers
from tiltyard.reviewing.session import OPTIONS, ReviewSession
from tiltyard.reviewing.threshold import ThresholdReview

_ASSETS = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)
_LARGEST_BODY = 2**20
# Once the verdict is known, the last choice can be undone for this long.
_SECONDS_TO_UNDO = 15
_IMAGE_PLACEHOLDER = re.compile("<image [0-9a-f]{16}>")


class ReviewServer(ThreadingHTTPServer):
    """Serves one review, from the moment that `run` is called until it is over."""

    timeout = 0.2  # How often `run` looks at the clock.

    def __init__(self, session: ReviewSession, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise TiltyardError(f"Port {port} cannot be used: {error.strerror}. Leave out --port.") from error
        self.session = session
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.hosts = {f"{name}:{self.server_port}" for name in ("127.0.0.1", "localhost")}
        self.lock = threading.Lock()
        self._images = {image["mark"]: image["url"] for image in read_log(session.folder / IMAGES)}
        self._question = session.aim.next_question()
        self._ends_at: float | None = None

    def run(self) -> None:
        """Answer requests until the person stops, or shortly after the verdict is known."""
        try:
            while self._ends_at is None or time.monotonic() < self._ends_at:
                self.handle_request()
        finally:
            self.lock.acquire()  # A reply that is being sent is finished, and no later request changes anything.

    def act(self, path: str, body: dict[str, Any]) -> None:
        """Do what a POST asks. Raises ValueError if it asks for nothing that is known."""
        session = self.session
        if path == "/stop":
            self._ends_at = time.monotonic()
            return
        if path == "/undo":
            self._question = session.undo() or self._question
        elif path == "/choose":
            question = self._question
            if question is None or body.get("key") != question.key:
                return  # A second tab, or a key that was pressed twice. The reply brings the page up to date.
            answer = body.get("answer")
            if isinstance(answer, str) and answer.strip():
                answer.encode()  # Half of a character could not be stored.
                session.choose(question, session.typed_choice(question, answer, by="page"))
            elif body.get("option") in OPTIONS:
                session.choose(question, session.choice_of(question, body["option"], by="page"))
            else:
                raise ValueError("no choice")
            self._question = session.aim.next_question()
        else:
            raise ValueError("no such action")
        self._ends_at = None if self._question else time.monotonic() + _SECONDS_TO_UNDO
        session.save_result()

    def state(self) -> dict[str, Any]:
        """Return what the page shows."""
        review = self.session.review
        state = {
            "judged": len(review.differences),
            "disagreements": len(review.disagreements),
            "progress": review.test.progress(review.tested_differences),
            "labels": sorted(part.name for part in review.label_parts) if review.reader.are_labels else [],
        }
        aim = self.session.aim
        proof = aim.proof() if isinstance(aim, ThresholdReview) else None
        if self._question and self._ends_at is None:
            if proof:
                state["status"] = f"Proven so far: {proof.share:.0%} of calls"
            elif state["progress"] == 1:
                to_check = len(review.frequent_questions()) + len(review.doubt_questions())
                state["status"] = f"Last checks: at most {to_check} more" if to_check else None
            return state | {"question": self._shown(self._question)}
        result = self.session.save_result()
        seconds_left = max(0, (self._ends_at or 0) - time.monotonic())
        state["seconds_left"] = seconds_left
        if proof:
            return state | {"verdict": "", "heading": f"{proof.share:.0%} of calls", "summary": proof.summary}
        summary = result.summary.removeprefix(f"{result.verdict}: ")
        return state | {"verdict": result.verdict, "heading": result.verdict, "summary": summary}

    def _shown(self, question: Disagreement) -> dict[str, Any]:
        prompt = question.item.prompt
        reader = self.session.review.reader
        answers = [question.answers[side] for side in question.shown_order]
        if reader.are_labels:  # A side's own spelling of a label would give it away.
            answers = [reader.key(answer) for answer in answers]
        return {
            "key": question.key,
            "prompt": _IMAGE_PLACEHOLDER.sub("", prompt) if self._images else prompt,
            "images": [self._images[mark] for mark in _IMAGE_PLACEHOLDER.findall(prompt) if mark in self._images],
            "answers": [[piece._asdict() for piece in pieces] for pieces in marked_answers(prompt, *answers)],
        }


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        if not self._is_allowed(needs_origin=False):
            return
        if self.path == "/state":
            with self.server.lock:
                self._send(HTTPStatus.OK, json.dumps(self.server.state()), "application/json")
        elif self.path in _ASSETS:
            name, content_type = _ASSETS[self.path]
            self._send(HTTPStatus.OK, (files("tiltyard.reviewing") / "assets" / name).read_text("utf-8"), content_type)
        else:
            self._send(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        if not self._is_allowed(needs_origin=True):
            return
        try:
            length = int(self.headers.get("Content-Length", ""))
            if not 0 <= length <= _LARGEST_BODY:
                raise ValueError("too long")
            body = dict(json.loads(self.rfile.read(length)))
            with self.server.lock:
                self.server.act(self.path, body)
                self._send(HTTPStatus.OK, json.dumps(self.server.state()), "application/json")
        except (ValueError, TypeError, RecursionError):
            self._send(HTTPStatus.BAD_REQUEST, "That is no request of the review's page.")
        except (TiltyardError, OSError) as error:
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    def _is_allowed(self, needs_origin: bool) -> bool:
        """Return whether the request is for this address and from this page, and refuse it if not."""
        host = self.headers.get("Host", "")
        origin = self.headers.get("Origin", None if needs_origin else f"http://{host}")
        site = self.headers.get("Sec-Fetch-Site", "none")
        # A link to the page may be followed from anywhere, since the page alone holds no data.
        is_own = origin == f"http://{host}" and (site in ("none", "same-origin") or self.path == "/")
        if host in self.server.hosts and is_own:
            return True
        self._send(HTTPStatus.FORBIDDEN, f"The review answers only its own page, at {self.server.url}")
        return False

    def _send(self, status: HTTPStatus, text: str, content_type: str = "text/plain") -> None:
        content = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        """Keep the terminal for the verdict."""
