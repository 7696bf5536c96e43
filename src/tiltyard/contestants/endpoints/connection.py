"""One endpoint, and the calls to it. The openai package retries rate limits, server errors and lost connections."""

import json
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from tiltyard.contestants.endpoints.replies import (
    BadReply,
    CallFailed,
    Completion,
    ErrorResponse,
    Refused,
    TooLong,
    Unanswered,
    read_completion,
)
from tiltyard.contestants.endpoints.request_fixes import ROOM, change_for, changed
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import first_line, require
from tiltyard.data.rows.row import Message

Given = TypeVar("Given")
Made = TypeVar("Made")
Transport = Callable[[dict[str, Any], int], Any]
"""Stands in for `post`, with a client of its own: from a request and a number of retries to the raw response."""
ROUNDS, _CHARS_PER_TOKEN, _PROBE_TOKENS = 3, 4, 16
_CHECK = "Check the key, the account's credit, the address and the model's name."
_REPEAT = "Repeat the command: only what is missing is asked again."


@dataclass(frozen=True)
class Call:
    messages: list[Message]
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    model: str | None = None
    provider: dict[str, Any] = field(default_factory=dict)
    """OpenRouter's routing. Its `order` turns by one with each round."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further fields of the request, such as sampling settings."""

    @property
    def tokens(self) -> int:
        """An estimate of the input: the endpoint's tokenizer is not at hand."""
        return math.ceil(sum(len(message["content"]) for message in self.messages) / _CHARS_PER_TOKEN)


def post(client: Any, request: dict[str, Any], retries: int) -> Any:
    """Send a chat request with a client of the openai package. Returns its raw response, or an awaitable of that."""
    completions = client.with_options(max_retries=retries).chat.completions
    return completions.with_raw_response.create(model=request["model"], messages=[], extra_body=request)


class Connection:
    """Calls to one endpoint, from any number of threads."""

    def __init__(self, settings: EndpointSettings, role: str = "judge") -> None:
        """`role` names the variable that holds the key."""
        self.settings, self.role = settings, role
        self.usage: Counter[str] = Counter()
        self._openai: Any = None
        self._transport: Transport | None = None
        self._key: str | None = None
        self._stop: BaseException | None = None
        self._lock = threading.Lock()
        self._changes: dict[str, set[str]] = defaultdict(set)  # By model.
        self._misses = 0  # Calls in a row that went unanswered.
        self._witness = Call([{"role": "user", "content": "Say OK."}])  # Then the latest call that was answered.

    def connect(self) -> Any:
        with self._lock:
            if not self._openai:
                self._openai = require("openai", "judge").OpenAI(**self.client_options())
        return self._openai

    def client_options(self) -> dict[str, Any]:
        """Return the arguments that point either of the openai package's clients at this endpoint."""
        own = self.settings
        self._key = own.key(self.role)
        timeout = require("openai", "judge").Timeout(own.timeout, connect=min(10, own.timeout))
        return {"base_url": own.url, "api_key": self._key or "none", "timeout": timeout}

    def through(self, transport: Transport) -> Self:
        """Return a copy whose calls go through `transport`.

        It shares what has been learnt about the endpoint's dialect. A refusal stops the copy alone.
        """
        connection = copy(self)
        connection._transport = transport
        return connection

    def max_tokens(self, call: Call) -> int:
        return min(call.max_tokens or self.settings.reply_tokens, self.settings.reply_tokens)

    def answer(self, call: Call) -> Completion:
        """Return the endpoint's reply. Raises CallFailed, or Refused."""
        return self._answer_as(call, lambda said: said)

    def _answer_as(self, call: Call, read: Callable[[Completion], Made]) -> Made:
        """Return what `read` makes of the reply.

        This is the one loop that repeats a call, for the faults that the openai package takes for successes: an error
        inside a 200, a malformed reply, and a reply for which `read` raises ValueError.
        """
        failure: CallFailed
        for round in range(ROUNDS):
            got = self._send(call, round, self.settings.retries)
            if isinstance(got, Completion):
                self._misses = 0
                if not got.refused:
                    self._witness = call
                try:
                    return read(got)
                except ValueError as error:
                    failure = BadReply(f"the reply was unusable {ROUNDS} times: {first_line(error)[:200]}")
                    continue
            # A firewall may forbid one prompt alone, and OpenRouter find no provider for one row's tools.
            if got.fatal or (got.status in (403, 404) and self._probe()):
                self._stop = Refused(f"{self._quoted(got)}. {_CHECK}")
                raise self._stop
            if got.too_long:
                raise TooLong(self._quoted(got))
            failure = Unanswered(self._quoted(got))
            if not got.passing:
                break
        if isinstance(failure, Unanswered):
            self._misses += 1
        raise failure

    def sweep(self, work: Callable[[Given], Made], jobs: Sequence[Given]) -> Iterator[tuple[int, Made | CallFailed]]:
        """Run jobs side by side, and yield each one's index and result as it ends.

        A job is to blame for going unanswered only if it does so twice, and the endpoint answers another call after
        each time. An outage raises instead, once the results under way have been yielded.
        """
        pool, waiting, self._stop = ThreadPoolExecutor(self.settings.concurrency), list(range(len(jobs))), None
        try:
            for _ in range(2):
                asked, failed = {pool.submit(work, jobs[at]): at for at in waiting}, dict[int, Unanswered]()
                for reply in as_completed(asked):
                    error = reply.exception()
                    if isinstance(error, Unanswered):
                        failed[asked[reply]] = error
                    elif isinstance(error, CallFailed):
                        yield asked[reply], error
                    elif not (self._stop and isinstance(error, Refused)):
                        yield asked[reply], reply.result()
                    if self._misses >= self.settings.concurrency:
                        self._stop_if_down()
                if waiting := list(failed):
                    self._stop_if_down()
                if self._stop:
                    raise self._stop
        except BaseException as error:
            self._stop = error  # No further call is made, also after an interrupt.
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        yield from failed.items()

    def _stop_if_down(self) -> None:
        if not self._stop and (fault := self._probe()):
            busy = fault.status == 429 or fault.status >= 500
            advice = _REPEAT if busy else _CHECK if fault.status else f"Check the address and the server. {_REPEAT}"
            self._stop = Refused(f"Every call fails at {self._quoted(fault)}. {advice}")

    def _probe(self) -> ErrorResponse | None:
        """What, if anything, keeps the endpoint from answering a call that has nothing odd about it."""
        with suppress(Refused):  # Another thread has found out meanwhile.
            got = self._send(replace(self._witness, max_tokens=_PROBE_TOKENS), 0, min(1, self.settings.retries))
            if isinstance(got, ErrorResponse):
                return got
            self._misses = 0
        return None

    def _send(self, call: Call, round: int, retries: int) -> Completion | ErrorResponse:
        """A change is kept only once it has brought an answer, since one row's error may name a field by chance."""
        request, tried = self._request(call, round), set[str]()
        known = self._changes[request["model"]]
        while True:
            with self._lock:
                tried |= known
            got = self._post(sent := changed(request, tried), retries, call)
            got = got.said or got if isinstance(got, ErrorResponse) else got
            if isinstance(got, Completion):
                break
            if not (change := change_for(sent, got)) or change in tried:
                return got
            tried.add(change)
        with self._lock:
            if new := sorted(tried - known - {ROOM}):
                known.update(new)
                warn(f"{request['model']} rejected the usual request, so it is sent {' and '.join(new)}.")
        if self._key and (len(self._key) < 8 or self._key.isalpha()):  # A placeholder, which an answer may well hold.
            return got
        return replace(got, text=self._hidden(got.text), reasoning=self._hidden(got.reasoning))

    def _post(self, request: dict[str, Any], retries: int, call: Call) -> Completion | ErrorResponse:
        if self._stop:
            raise self._stop
        openai = require("openai", "judge")
        client = self.connect()
        began = time.perf_counter()
        try:
            reply = self._transport(request, retries) if self._transport else post(client, request, retries)
            body = json.loads(reply.text)
        except openai.APIStatusError as error:
            return ErrorResponse.of(error.status_code, error.response.text)
        except openai.APIError as error:
            return ErrorResponse(0, first_line(error))
        except (ValueError, RecursionError):
            return ErrorResponse(0, "the reply is not JSON", passing=True)
        with suppress(AttributeError):
            usage = body.get("usage") or {}
            self._count(calls=1, **{name: usage.get(name) for name in ("prompt_tokens", "completion_tokens", "cost")})
        got = read_completion(body, self.max_tokens(call), call.tokens)
        return replace(got, seconds=time.perf_counter() - began) if isinstance(got, Completion) else got

    def _request(self, call: Call, round: int) -> dict[str, Any]:
        own = self.settings
        request = {"model": call.model or own.judge_model, "messages": call.messages, "temperature": 0}
        # OpenAI's newer models refuse the old name, and many other servers ignore the new one.
        limit = "max_completion_tokens" if urlsplit(own.url).hostname == "api.openai.com" else "max_tokens"
        request[limit] = self.max_tokens(call)
        if call.schema and own.json_schema:
            schema = {"name": "reply", "strict": True, "schema": call.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        if own.openrouter:  # It would otherwise drop the middle of a prompt that is too long for a small model.
            request["plugins"] = [{"id": "context-compression", "enabled": False}]
        if own.openrouter and self.role == "judge":
            provider: dict[str, Any] = {"require_parameters": True} | call.provider
            if order := provider.get("order"):
                provider["order"] = order[round % len(order) :] + order[: round % len(order)]
            quiet = {"enabled": False, "exclude": True}
            request |= {"reasoning": quiet, "usage": {"include": True}, "provider": provider}
        return request | call.options

    def _count(self, **amounts: Any) -> None:
        with self._lock:
            self.usage.update({name: amount for name, amount in amounts.items() if isinstance(amount, int | float)})

    def _hidden(self, text: str) -> str:
        """Some servers echo the key that they turn down."""
        return text.replace(self._key, "HIDDEN") if self._key and len(self._key) > 3 else text

    def _quoted(self, fault: ErrorResponse) -> str:
        return f"{self.settings.url}: {self._hidden(str(fault))}"[:300].encode(errors="replace").decode()
