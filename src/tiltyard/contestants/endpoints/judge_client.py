"""The client with which a judge calls its endpoint.

A call either gives a reply that its caller could read, or it fails. Each good reply is cached on disk, so that no call
is paid for twice.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tiltyard.contestants.endpoints.connection import ChatCall, Connection, Input, Result
from tiltyard.contestants.endpoints.replies import BadReply, CallFailed, Completion, EndpointUnavailable
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.console import counted
from tiltyard.core.hashing import digest
from tiltyard.core.settings import explain
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.rows.row import Message

__all__ = [
    "BadReply",
    "CallFailed",
    "ChatCall",
    "EndpointUnavailable",
    "JudgeClient",
    "Plan",
    "PlannedCalls",
    "Reply",
    "judge_messages",
    "parse_reply",
]
Shape = TypeVar("Shape", bound=BaseModel)
# A reply is searched for JSON from at most this many braces.
_MAX_JSON_STARTS = 200


class Reply(BaseModel):
    """The base of every structured reply."""

    model_config = ConfigDict(extra="forbid", strict=True)


@dataclass
class PlannedCalls:
    """One line of a dry run: the calls that would be made for one item and purpose, with their estimated tokens."""

    item: str
    purpose: str
    calls: int
    input_tokens: int
    max_output_tokens: int


@dataclass
class Plan:
    """What a dry run lists: all the calls that would be made, and their totals."""

    model: str
    calls: int
    input_tokens: int
    max_output_tokens: int
    planned: list[PlannedCalls]

    @classmethod
    def of(cls, model: str, planned: list[PlannedCalls]) -> "Plan":
        """Return the plan that adds up these lines."""
        return cls(
            model=model,
            calls=sum(line.calls for line in planned),
            input_tokens=sum(line.input_tokens for line in planned),
            max_output_tokens=sum(line.max_output_tokens for line in planned),
            planned=planned,
        )


def judge_messages(instructions: str, material: dict[str, Any]) -> list[Message]:
    """Return the messages that ask a judge about some material.

    The material is sent as JSON, so nothing in it can pass for its end, or for further instructions.
    """
    text = json.dumps(material, ensure_ascii=False, indent=1)
    return [{"role": "system", "content": instructions}, {"role": "user", "content": text}]


def parse_reply(text: str, shape: type[Shape]) -> Shape:
    """Return the one JSON object in a reply that fits `shape`, even amid prose. Raises ValueError if there is none.

    Two objects that differ are an error too, because either might be quoted from the material.
    """
    if not text.lstrip().startswith("{"):  # Leave out any thinking.
        text = text.split("</think>", 1)[-1] if "</think>" in text else text.partition("<think>")[0]
    objects = []
    first_error = None
    for brace in islice(re.finditer(r"\{", text), _MAX_JSON_STARTS):
        try:
            value, _ = json.JSONDecoder(strict=False).raw_decode(text, brace.start())
            objects.append(shape.model_validate(value))
        except ValidationError as error:
            first_error = first_error or explain(error)
        except (ValueError, RecursionError):
            continue
    if not objects:
        raise ValueError(first_error or "it holds no JSON object")
    if objects.count(objects[0]) < len(objects):
        raise ValueError("it holds several answers")
    return objects[0]


class JudgeClient(Connection):
    """A connection that keeps each usable reply as a file in the folder `cache`."""

    def __init__(self, settings: EndpointSettings, cache: Path = Path(), role: str = "judge") -> None:
        super().__init__(settings, role)
        self.cache = cache
        self._file_locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)

    def has(self, call: ChatCall) -> bool:
        """Return whether the reply to a call is cached."""
        return self._cache_file(call).exists()

    def ask(self, call: ChatCall, read: Callable[[str], Result]) -> Result:
        """Return what `read` makes of the reply to a call, from the cache if possible.

        `read` raises ValueError for a reply that it cannot use, which is then asked for again.
        """

        def read_and_keep_text(completion: Completion) -> tuple[Result, str]:
            if completion.refused:
                raise CallFailed("the endpoint refused the material")
            if completion.cut_short:
                raise ValueError("it was cut off; raise --reply-tokens")
            return read(completion.text), completion.text

        file = self._cache_file(call)
        with self._lock:
            file_lock = self._file_locks[file]
        with file_lock:  # Equal calls wait for the first, and then find its reply.
            if file.exists():
                with suppress(ValueError):  # A stored reply that `read` refuses is asked for again.
                    result = read(read_record(file)["reply"])
                    self._probe_call = call
                    self._add_usage(cached=1)
                    return result
            result, text = self._answer_as(call, read_and_keep_text)
            self.cache.mkdir(parents=True, exist_ok=True)
            write_record(file, {"reply": text}, cached=True)
            return result

    def each(
        self, work: Callable[[Input], Result], jobs: Sequence[Input], done: Callable[[], None]
    ) -> Sequence[Result]:
        """Run `work` on the jobs side by side, calling `done` after each. Return the results in order.

        `work` should deal with its own failed calls. One that it lets through is raised here.
        """
        results = {}
        for index, result in self.sweep(work, jobs):
            if isinstance(result, CallFailed):
                raise result
            results[index] = result
            done()
        return [results[index] for index in range(len(jobs))]

    def spent(self) -> str:
        """Return a sentence on the calls so far: their number, tokens and cost, and how many were cached."""
        usage = self.usage
        amounts = f"{usage['prompt_tokens']:,} tokens in, {usage['completion_tokens']:,} out"
        if usage["cost"]:
            amounts += f", costing {usage['cost']:.4g}"
        return f"Made {counted(usage['calls'], 'call')} ({amounts}), and found {usage['cached']:,} in the cache."

    def _cache_file(self, call: ChatCall) -> Path:
        """Return the file for a call's reply.

        The limit on tokens is no part of its name, because a reply that ended within one limit would within another.
        """
        model = call.model or self.settings.judge_model
        return self.cache / f"{digest(self.settings.url, model, call.messages, call.schema)}.json"
