"""An environment class or a list of tool functions, as TRL's GRPOTrainer takes them, serving one episode."""

import asyncio
import inspect
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from tiltyard.contestants.calls import TAGGED, Call, read_calls, with_calls
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.settings import EnvironmentSettings
from tiltyard.contestants.thinking import after_thinking
from tiltyard.core.errors import TiltyardError
from tiltyard.core.keys import redacted
from tiltyard.core.plugins import call_plugin, name_of
from tiltyard.core.text import clipped
from tiltyard.data.files.records import too_deep
from tiltyard.data.rows.row import Message, Row
from tiltyard.environments.episodes import CALLS, FAILED_CALLS, TIMED_OUT, Environment

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CALLS_A_TURN = 16
# Starting and scoring may build a project or run its tests, so they get this many times as long as a tool.
_SLOWER = 20
_MALFORMED = "The call could not be read. It needs a name, and its arguments as a JSON object."


def method_names(kind: type) -> list[str]:
    names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]


class ToolEnvironment(Environment):
    """It ends at an answer that calls nothing. `make` is None where there are only `functions`."""

    at_once, instance = 64, None
    owns_prompt = False
    """The prompt was taken from a column that `reset` reads. TRL would not show it, and it may be the answer."""

    def __init__(
        self,
        make: Callable[[], Any] | None,
        functions: Sequence[Any],
        schemas: list[dict[str, Any]],
        settings: EnvironmentSettings,
        seed: int,
    ) -> None:
        self.make, self.schemas, self.settings, self.seed, self.max_turns = (
            make,
            schemas,
            settings,
            seed,
            settings.max_turns,
        )
        self.tools = {name_of(function): function for function in functions}

    def reset(self, row: Row) -> Row:
        self._thread, self._where, prompt = _Thread(), row.where, row.prompt
        try:
            with _seeded(self.seed):
                opening = self._must("reset", lambda: self._start(row)) if self.make else None
            if opening is not None and not isinstance(opening, str):
                raise TiltyardError(f"{row.where}: the environment's reset must return a text, or None.")
            if not (opening or any(message["content"] for message in prompt if message["role"] != "system")):
                raise TiltyardError(f"{row.where} has no prompt, and reset returns none. Name it with --prompt-column.")
        except BaseException:
            self.close()
            raise
        return replace(
            with_opening(row, opening or "", not (opening and self.owns_prompt)), tools=self.schemas or row.tools
        )

    def read(self, said: Answer) -> Message:
        calls = self._calls(said)
        if not calls or not all(map(_is_whole, calls)):
            return super().read(said)
        message = with_calls(said.whole, calls)
        for at, call in enumerate(message["tool_calls"]):
            call["id"] = self._id(at)
        return message

    def step(self, said: Answer) -> list[Message] | None:
        if not (calls := self._calls(said)):
            return None
        if not all(map(_is_whole, calls)):  # A template may refuse a tool's message that follows no call.
            self.counts[CALLS] += 1
            return [{"role": "user", "content": self._failed("malformed call", _MALFORMED)}]
        heard = [
            {"role": "tool", "name": call.name, "tool_call_id": self._id(at), "content": self._result(call, at)}
            for at, call in enumerate(calls)
        ]
        self.counts[CALLS] += len(calls)
        return heard

    def reward(self) -> float | None:
        if not (function := getattr(self.instance, "get_reward", None)):
            return None
        value = self._must("get_reward", lambda: None if (x := _awaited(function())) is None else float(x))
        if value is not None and not math.isfinite(value):
            raise TiltyardError(f"{self._where}: the environment's get_reward gave {value}. Make it a finite number.")
        return value

    def close(self) -> None:
        self._thread.stop()

    def _start(self, row: Row) -> Any:
        assert self.make
        own = self.instance = self.make()
        self.tools |= {name: getattr(own, name) for name in method_names(type(own))}
        for at, part in enumerate(getattr(own, "__dict__", {}).values()):  # In TRL, one would serve many episodes.
            if isinstance(part, np.random.Generator):
                part.bit_generator.state = type(part.bit_generator)(self.seed + at).state
            elif isinstance(part, random.Random | np.random.RandomState):
                part.seed((self.seed + at) % 2**32)
        offered = {"prompt": row.prompt} | {str(key): cell for key, cell in row.fields.items()}
        offered |= {"_row": row} if "_row" in inspect.signature(own.reset).parameters else {}
        return call_plugin(own.reset, f"{row.where}: the environment's reset", {}, deepcopy(offered))

    def _calls(self, said: Answer) -> list[Call]:
        """JSON with a name in it may as well be the final answer, unless it is tagged or speaks of a tool."""
        text = after_thinking(said.whole)
        calls = [] if said.cut_short else read_calls(text, self.schemas)
        meant = TAGGED.search(text) or any(f'"{name}"' in text for name in self.tools)
        return calls if meant or any(call.arguments for call in calls) else []

    def _id(self, at: int) -> str:
        return f"call{self.counts[CALLS] + at + 1:05d}"  # Mistral's template wants nine letters or digits.

    def _result(self, call: Call, at: int) -> str:
        if at >= _CALLS_A_TURN:
            return self._failed("too many calls", f"A turn may make {_CALLS_A_TURN} calls.")
        if call.name not in self.tools:
            return self._failed("unknown tool", f"Tool {call.name} not found.")
        tool, arguments = self.tools[call.name], deepcopy(call.arguments)
        if not (work := self._within(self.settings.tool_seconds, lambda: str(_awaited(tool(**arguments))))):
            return self._failed(TIMED_OUT, f"It did not finish within {self.settings.tool_seconds:g} seconds.")
        if error := work.exception():
            return self._failed("tool raised", redacted(str(error)))
        return self._shown(work.result())

    def _failed(self, kind: str, why: str) -> str:
        self.counts.update([FAILED_CALLS, kind])
        return self._shown(str({"error": why}))

    def _shown(self, text: str) -> str:
        return clipped(text, self.settings.tool_chars).encode(errors="replace").decode()

    def _must(self, name: str, function: Callable[[], Any]) -> Any:
        """These are never the model's fault, so they stop the command."""
        if not (work := self._within(seconds := _SLOWER * self.settings.tool_seconds, function)):
            raise TiltyardError(
                f"{self._where}: the environment's {name} took over {seconds:g} s. Fix it, or raise --tool-seconds."
            )
        if (error := work.exception()) and not isinstance(error, TiltyardError):
            raise TiltyardError(
                f"{self._where}: the environment's {name} failed ({type(error).__name__}: {error}). "
                "Fix it, and repeat the command."
            ) from error
        return work.result()

    def _within(self, seconds: float, function: Callable[[], Any]) -> Future[Any] | None:
        """Python cannot stop a thread, so one that hangs is left behind."""
        if wait([work := self._thread.submit(function)], seconds).done:
            return work
        self._thread.stop()
        self._thread = _Thread()
        return None


def with_opening(row: Row, opening: str, keep: bool) -> Row:
    """As in TRL, what `reset` returns goes on the end of the prompt's last message."""
    prompt = row.prompt
    asked = prompt if prompt and prompt[-1]["role"] != "system" else [*prompt, {"role": "user", "content": ""}]
    asked = [*asked[:-1], asked[-1] | {"content": asked[-1]["content"] * keep + opening}]
    return replace(row, messages=[*asked, *(row.messages[at] for at in row.turns[-1:])], text=None, start=len(asked))


class _Thread:
    """An instance does all its work on one thread, as SQLite demands. An executor's would hold up the exit."""

    def __init__(self) -> None:
        self._inbox = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self.stop = partial(self._inbox.put, None)
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        self._inbox.put((work := Future[Any](), function))
        return work

    def _work(self) -> None:
        for work, function in iter(self._inbox.get, None):
            try:
                work.set_result(function())
            except BaseException as error:  # A tool that calls `exit` has only failed.
                work.set_exception(error)


def _is_whole(call: Call) -> bool:
    return bool(call.name) and isinstance(call.arguments, dict) and not too_deep(call.arguments)


def _awaited(value: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(value, _loop()).result() if inspect.iscoroutine(value) else value


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all async tools, since a client belongs to the loop that first used it."""
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """So that an environment which draws its task gives the same one to both sides, and to all of a group."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
