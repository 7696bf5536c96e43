"""The judge's client. A call gives a reply that its caller could read, or it fails; each good reply is kept on disk."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from re import finditer
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tiltyard.contestants.endpoints.connection import Call, Connection, Given, Made
from tiltyard.contestants.endpoints.replies import BadReply, CallFailed, Completion, Refused
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.console import counted
from tiltyard.core.hashing import digest
from tiltyard.core.settings import explain
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.rows.row import Message

__all__ = ["BadReply", "Call", "CallFailed", "Client", "Plan", "Planned", "Refused", "Reply", "parse_reply", "prompted"]
Shape = TypeVar("Shape", bound=BaseModel)
_JSON_STARTS = 200


class Reply(BaseModel):
    """The base of every structured reply."""

    model_config = ConfigDict(extra="forbid", strict=True)


@dataclass
class Planned:
    item: str
    purpose: str
    calls: int
    input_tokens: int
    max_output_tokens: int


@dataclass
class Plan:
    """What a dry run lists."""

    model: str
    calls: int
    input_tokens: int
    max_output_tokens: int
    planned: list[Planned]

    @classmethod
    def of(cls, model: str, planned: list[Planned]) -> "Plan":
        read, written = sum(one.input_tokens for one in planned), sum(one.max_output_tokens for one in planned)
        return cls(model, sum(one.calls for one in planned), read, written, planned)


def prompted(instructions: str, material: dict[str, Any]) -> list[Message]:
    """What is judged travels as JSON, so nothing in it can pass for the end of the material."""
    text = json.dumps(material, ensure_ascii=False, indent=1)
    return [{"role": "system", "content": instructions}, {"role": "user", "content": text}]


def parse_reply(text: str, shape: type[Shape]) -> Shape:
    """The one object of that shape, also amid prose. Of two that differ, either might be quoted from the material."""
    if not text.lstrip().startswith("{"):
        text = text.split("</think>", 1)[-1] if "</think>" in text else text.partition("<think>")[0]
    found, fault = [], "it holds no JSON object"
    for start in islice(finditer(r"\{", text), _JSON_STARTS):
        try:
            found.append(shape.model_validate(json.JSONDecoder(strict=False).raw_decode(text, start.start())[0]))
        except ValidationError as error:
            fault = explain(error) if fault.startswith("it holds") else fault
        except (ValueError, RecursionError):
            continue
    if not found or found.count(found[0]) < len(found):
        raise ValueError("it holds several answers" if found else fault)
    return found[0]


class Client(Connection):
    def __init__(self, settings: EndpointSettings, cache: Path = Path(), role: str = "judge") -> None:
        super().__init__(settings, role)
        self.cache = cache
        self._turns: dict[Path, threading.Lock] = defaultdict(threading.Lock)

    def has(self, call: Call) -> bool:
        return self._place(call).exists()

    def ask(self, call: Call, read: Callable[[str], Made]) -> Made:
        """`read` raises ValueError for a reply that it cannot use, which is then asked for again."""

        def usable(said: Completion) -> tuple[Made, str]:
            if said.refused:
                raise CallFailed("the endpoint refused the material")
            if said.cut_short:
                raise ValueError("it was cut off; raise --reply-tokens")
            return read(said.text), said.text

        place = self._place(call)
        with self._lock:
            turn = self._turns[place]
        with turn:  # Equal calls wait for the first, and then find its reply.
            if place.exists():
                with suppress(ValueError):  # A stored reply that `read` refuses is asked for again.
                    made, self._witness = read(read_record(place)["reply"]), call
                    self._count(cached=1)
                    return made
            made, text = self._answer_as(call, usable)
            self.cache.mkdir(parents=True, exist_ok=True)
            write_record(place, {"reply": text}, cached=True)
            return made

    def each(self, work: Callable[[Given], Made], jobs: Sequence[Given], done: Callable[[], None]) -> Sequence[Made]:
        """The results in order, of work that deals with its own failed calls."""
        results = {}
        for at, result in self.sweep(work, jobs):
            if isinstance(result, CallFailed):
                raise result
            results[at] = result
            done()
        return [results[at] for at in range(len(jobs))]

    def spent(self) -> str:
        used = self.usage
        tokens = f"{used['prompt_tokens']:,} tokens in, {used['completion_tokens']:,} out"
        cost = f", costing {used['cost']:.4g}" * bool(used["cost"])
        return f"Made {counted(used['calls'], 'call')} ({tokens}{cost}), and found {used['cached']:,} in the cache."

    def _place(self, call: Call) -> Path:
        """The limit on tokens is no part of the name: a reply that ended within one limit would within another."""
        model = call.model or self.settings.judge_model
        return self.cache / f"{digest(self.settings.url, model, call.messages, call.schema)}.json"
