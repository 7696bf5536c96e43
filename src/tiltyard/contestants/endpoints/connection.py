"""Chat calls to one OpenAI-compatible endpoint, and what is done when they fail.

Each kind of failure is handled in one place. From the inside out:

1. The openai package retries rate limits, server errors and lost connections.
2. `_send` alters a request of which the endpoint rejects a part, and remembers the change.
3. `_answer_as` repeats a call whose reply came as a success but is unusable.
4. `sweep` runs many calls, and tells a call that is at fault from an outage by sending a probe.
"""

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
    EndpointUnavailable,
    ErrorResponse,
    TooLong,
    Unanswered,
    read_completion,
)
from tiltyard.contestants.endpoints.request_fixes import NO_LIMIT_FOR_LONG_PROMPT, apply_fixes, fix_for
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import first_line, require
from tiltyard.data.rows.row import Message

Input = TypeVar("Input")
Result = TypeVar("Result")
Transport = Callable[[dict[str, Any], int], Any]
"""Stands in for `post`, with a client of its own: from a request and a number of retries to the raw response."""

_MAX_ATTEMPTS = 3
_SWEEP_PASSES = 2
_CHARACTERS_PER_TOKEN = 4
_PROBE_TOKENS = 16
_MAX_CONNECT_SECONDS = 10
_SHORTEST_REAL_KEY = 8
_SHORTEST_HIDDEN_KEY = 4
_CHECK_ADVICE = "Check the key, the account's credit, the address and the model's name."
_REPEAT_ADVICE = "Repeat the command: only what is missing is asked again."


@dataclass(frozen=True)
class ChatCall:
    """One chat completion to ask for. Where `max_tokens` or `model` is None, the connection's settings decide."""

    messages: list[Message]
    schema: dict[str, Any] | None = None
    """The JSON schema that the reply must fit."""
    max_tokens: int | None = None
    model: str | None = None
    provider: dict[str, Any] = field(default_factory=dict)
    """OpenRouter's routing. Its `order` is rotated by one with each attempt."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further fields of the request, such as sampling settings."""

    @property
    def tokens(self) -> int:
        """The number of input tokens. It is an estimate, because the endpoint's tokenizer is not at hand."""
        characters = sum(len(message["content"]) for message in self.messages)
        return math.ceil(characters / _CHARACTERS_PER_TOKEN)


def post(client: Any, request: dict[str, Any], retries: int) -> Any:
    """Send a chat request with a client of the openai package. Returns its raw response, or an awaitable of that."""
    completions = client.with_options(max_retries=retries).chat.completions
    return completions.with_raw_response.create(model=request["model"], messages=[], extra_body=request)


class Connection:
    """Makes calls to one endpoint, from any number of threads."""

    def __init__(self, settings: EndpointSettings, role: str = "judge") -> None:
        """`role` names the variable that holds the key."""
        self.settings = settings
        self.role = role
        self.usage: Counter[str] = Counter()
        self._client: Any = None
        self._transport: Transport | None = None
        self._key: str | None = None
        self._lock = threading.Lock()
        self._fixes_by_model: dict[str, set[str]] = defaultdict(set)
        self._unanswered_in_a_row = 0
        # Once this is set, every further call raises it.
        self._stop_error: BaseException | None = None
        # What a probe sends. It becomes the latest call that was answered, which is known to be acceptable.
        self._probe_call = ChatCall([{"role": "user", "content": "Say OK."}])

    def connect(self) -> Any:
        """Return the openai package's client, which is made on first use. Raises if a key is needed and missing."""
        with self._lock:
            if not self._client:
                self._client = require("openai", "judge").OpenAI(**self.client_options())
        return self._client

    def client_options(self) -> dict[str, Any]:
        """Return the arguments that point either of the openai package's clients at this endpoint."""
        settings = self.settings
        self._key = settings.key(self.role)
        openai = require("openai", "judge")
        timeout = openai.Timeout(settings.timeout, connect=min(_MAX_CONNECT_SECONDS, settings.timeout))
        return {"base_url": settings.url, "api_key": self._key or "none", "timeout": timeout}

    def through(self, transport: Transport) -> Self:
        """Return a copy whose calls go through `transport`.

        It shares the fixes that this endpoint's requests are known to need. A refusal stops the copy alone.
        """
        connection = copy(self)
        connection._transport = transport
        return connection

    def max_tokens(self, call: ChatCall) -> int:
        """Return the most tokens in the reply to a call: its own limit, if that is lower than the settings'."""
        return min(call.max_tokens or self.settings.reply_tokens, self.settings.reply_tokens)

    def answer(self, call: ChatCall) -> Completion:
        """Return the endpoint's reply. Raises CallFailed, or Refused."""
        return self._answer_as(call, lambda completion: completion)

    def sweep(
        self, work: Callable[[Input], Result], jobs: Sequence[Input]
    ) -> Iterator[tuple[int, Result | CallFailed]]:
        """Run `work`, which makes calls, on the jobs side by side. Yield each job's index and result as it ends.

        A job is to blame for going unanswered only if it does so twice, and the endpoint answers another call after
        each time. An outage raises instead, once the results under way have been yielded.
        """
        pool = ThreadPoolExecutor(self.settings.concurrency)
        pending = list(range(len(jobs)))
        self._stop_error = None
        try:
            for _ in range(_SWEEP_PASSES):
                index_of = {pool.submit(work, jobs[index]): index for index in pending}
                unanswered: dict[int, Unanswered] = {}
                for future in as_completed(index_of):
                    index = index_of[future]
                    error = future.exception()
                    if isinstance(error, Unanswered):
                        unanswered[index] = error
                    elif isinstance(error, CallFailed):
                        yield index, error
                    elif self._stop_error and isinstance(error, EndpointUnavailable):
                        pass  # It is raised below, after the results that are still under way.
                    else:
                        yield index, future.result()
                    if self._unanswered_in_a_row >= self.settings.concurrency:
                        self._stop_if_down()

                pending = list(unanswered)
                if pending:
                    self._stop_if_down()
                if self._stop_error:
                    raise self._stop_error
        except BaseException as error:
            self._stop_error = error  # No further call is made, also after an interrupt.
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        yield from unanswered.items()

    def _stop_if_down(self) -> None:
        """Send a probe, and stop all further calls if that fails too."""
        if self._stop_error:
            return
        error = self._probe()
        if not error:
            return
        if error.status == 429 or error.status >= 500:
            advice = _REPEAT_ADVICE
        elif error.status:
            advice = _CHECK_ADVICE
        else:
            advice = f"Check the address and the server. {_REPEAT_ADVICE}"
        self._stop_error = EndpointUnavailable(f"Every call fails at {self._describe(error)}. {advice}")

    def _probe(self) -> ErrorResponse | None:
        """Send a short call that has nothing odd about it. Return the endpoint's error, or None if it answers."""
        call = replace(self._probe_call, max_tokens=_PROBE_TOKENS)
        with suppress(EndpointUnavailable):  # Another thread has found the endpoint down meanwhile.
            response = self._send(call, attempt=0, retries=min(1, self.settings.retries))
            if isinstance(response, ErrorResponse):
                return response
            self._unanswered_in_a_row = 0
        return None

    def _answer_as(self, call: ChatCall, read: Callable[[Completion], Result]) -> Result:
        """Return what `read` makes of the reply.

        This is the one loop that repeats a call, for the failures that the openai package takes for successes: an error
        inside a 200, a malformed reply, and a reply for which `read` raises ValueError.
        """
        failure: CallFailed
        for attempt in range(_MAX_ATTEMPTS):
            response = self._send(call, attempt, self.settings.retries)
            if isinstance(response, Completion):
                self._unanswered_in_a_row = 0
                if not response.refused:
                    self._probe_call = call
                try:
                    return read(response)
                except ValueError as error:
                    failure = BadReply(f"the reply was unusable {_MAX_ATTEMPTS} times: {first_line(error)[:200]}")
                    continue

            # A 403 or 404 may be about this call alone: a firewall may forbid one prompt, and OpenRouter may find no
            # provider for one row's tools. It is fatal only if a probe fails too.
            if response.fatal or (response.status in (403, 404) and self._probe()):
                self._stop_error = EndpointUnavailable(f"{self._describe(response)}. {_CHECK_ADVICE}")
                raise self._stop_error
            if response.too_long:
                raise TooLong(self._describe(response))
            failure = Unanswered(self._describe(response))
            if not response.retryable:
                break
        if isinstance(failure, Unanswered):
            self._unanswered_in_a_row += 1
        raise failure

    def _send(self, call: ChatCall, attempt: int, retries: int) -> Completion | ErrorResponse:
        """Send a call, and send it again with a fix for as long as the endpoint's error suggests a new one.

        A fix is remembered only once it has brought an answer, since one row's error may name a field by chance.
        """
        request = self._request(call, attempt)
        known_fixes = self._fixes_by_model[request["model"]]
        fixes: set[str] = set()
        while True:
            with self._lock:
                fixes |= known_fixes  # Another thread may have found more of them meanwhile.
            fixed_request = apply_fixes(request, fixes)
            response = self._post(fixed_request, retries, call)
            if isinstance(response, ErrorResponse):
                response = response.as_completion() or response
            if isinstance(response, Completion):
                break
            fix = fix_for(fixed_request, response)
            if not fix or fix in fixes:
                return response
            fixes.add(fix)

        with self._lock:
            new_fixes = sorted(fixes - known_fixes - {NO_LIMIT_FOR_LONG_PROMPT})
            if new_fixes:
                known_fixes.update(new_fixes)
                warn(f"{request['model']} rejected the usual request, so it is sent {' and '.join(new_fixes)}.")

        # A short or alphabetic key is a placeholder, such as "EMPTY", which an answer may well hold.
        if self._key and (len(self._key) < _SHORTEST_REAL_KEY or self._key.isalpha()):
            return response
        return replace(response, text=self._hide_key(response.text), reasoning=self._hide_key(response.reasoning))

    def _post(self, request: dict[str, Any], retries: int, call: ChatCall) -> Completion | ErrorResponse:
        """Send one request through the openai package, count its usage, and read the response."""
        if self._stop_error:
            raise self._stop_error
        openai = require("openai", "judge")
        client = self.connect()
        start = time.perf_counter()
        try:
            raw_response = self._transport(request, retries) if self._transport else post(client, request, retries)
            body = json.loads(raw_response.text)
        except openai.APIStatusError as error:
            return ErrorResponse.parse(error.status_code, error.response.text)
        except openai.APIError as error:
            return ErrorResponse(status=0, message=first_line(error))
        except (ValueError, RecursionError):
            return ErrorResponse(status=0, message="the reply is not JSON", retryable=True)

        with suppress(AttributeError):  # The body or its usage is no JSON object.
            usage = body.get("usage") or {}
            amounts = {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens", "cost")}
            self._add_usage(calls=1, **amounts)
        response = read_completion(body, self.max_tokens(call), call.tokens)
        if isinstance(response, Completion):
            return replace(response, seconds=time.perf_counter() - start)
        return response

    def _request(self, call: ChatCall, attempt: int) -> dict[str, Any]:
        """Return the body of the usual request for a call, before any fixes."""
        settings = self.settings
        request = {"model": call.model or settings.judge_model, "messages": call.messages, "temperature": 0}
        # OpenAI's newer models refuse the old name, and many other servers ignore the new one.
        is_openai = urlsplit(settings.url).hostname == "api.openai.com"
        request["max_completion_tokens" if is_openai else "max_tokens"] = self.max_tokens(call)
        if call.schema and settings.json_schema:
            schema = {"name": "reply", "strict": True, "schema": call.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        if settings.openrouter:  # It would otherwise drop the middle of a prompt that is too long for a small model.
            request["plugins"] = [{"id": "context-compression", "enabled": False}]
        if settings.openrouter and self.role == "judge":
            provider: dict[str, Any] = {"require_parameters": True} | call.provider
            if order := provider.get("order"):
                first = attempt % len(order)
                provider["order"] = order[first:] + order[:first]
            no_reasoning = {"enabled": False, "exclude": True}
            request |= {"reasoning": no_reasoning, "usage": {"include": True}, "provider": provider}
        return request | call.options

    def _add_usage(self, **amounts: Any) -> None:
        """Add to `usage` those of the amounts that are numbers."""
        with self._lock:
            self.usage.update({name: amount for name, amount in amounts.items() if isinstance(amount, int | float)})

    def _hide_key(self, text: str) -> str:
        """Return a text from the endpoint without the key. Some servers echo a key that they turn down."""
        if self._key and len(self._key) >= _SHORTEST_HIDDEN_KEY:
            return text.replace(self._key, "HIDDEN")
        return text

    def _describe(self, error: ErrorResponse) -> str:
        """Return the endpoint's address and its error, as a short text that is safe to print."""
        description = f"{self.settings.url}: {self._hide_key(str(error))}"
        return description[:300].encode(errors="replace").decode()
