"""An environment made of a user's tools: functions, or the methods of a class, as TRL's GRPOTrainer takes them.

Each answer is searched for tool calls, and their results are the next observation. An answer with no call ends the
episode. A call that fails may be the model's fault, so the model is shown the error and goes on. A failure in `reset`
or `get_reward` never is, so it stops the command.
"""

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
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from tiltyard.contestants.calls import CALL_TAG, ToolCall, read_calls, with_calls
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

RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_NUMPY_SEED_LIMIT = 2**32
_MAX_CALLS_PER_TURN = 16
# `reset` and `get_reward` may build a project or run its tests, so they get this many times as long as a tool.
_HOOK_TIMEOUT_FACTOR = 20
_MALFORMED_CALL = "The call could not be read. It needs a name, and its arguments as a JSON object."


def tool_method_names(environment_class: type) -> list[str]:
    """Return the names of a class's tools, which are its public methods other than `reset` and `get_reward`."""
    names = (name for name, _ in inspect.getmembers(environment_class, inspect.isfunction))
    return [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]


class ToolEnvironment(Environment):
    """Runs a model's tool calls for one episode."""

    max_open = 64
    instance: Any = None
    """This episode's instance of the user's class. It is None before `reset`, and where there are only functions."""
    replaces_prompt = False
    """Whether the text that `reset` returns takes the place of the row's prompt, and is not appended to it.

    That is so when the prompt was taken from a column that `reset` reads. TRL would not show that column, and it may
    hold the answer.
    """

    def __init__(
        self,
        make_instance: Callable[[], Any] | None,
        functions: Sequence[Any],
        schemas: list[dict[str, Any]],
        settings: EnvironmentSettings,
        seed: int,
    ) -> None:
        """`make_instance` is None where there are only `functions`. `seed` decides what the instance draws."""
        self.make_instance = make_instance
        self.schemas = schemas
        self.settings = settings
        self.seed = seed
        self.max_turns = settings.max_turns
        self.tools = {name_of(function): function for function in functions}

    def reset(self, row: Row) -> Row:
        self._thread = _WorkerThread()
        self._where = row.where
        try:
            opening = self._opening_text(row)
        except BaseException:
            self.close()
            raise
        row = _with_opening(row, opening, replaces_prompt=bool(opening) and self.replaces_prompt)
        return replace(row, tools=self.schemas or row.tools)

    def read(self, said: Answer) -> Message:
        calls = self._calls_in(said)
        if not calls or not all(map(_is_well_formed, calls)):
            return super().read(said)
        message = with_calls(said.full_text, calls)
        for position, call in enumerate(message["tool_calls"]):
            call["id"] = self._call_id(position)
        return message

    def step(self, answer: Answer) -> list[Message] | None:
        calls = self._calls_in(answer)
        if not calls:
            return None
        if not all(map(_is_well_formed, calls)):
            self.counts[CALLS] += 1
            # The error comes from the user, because a template may refuse a tool's message that follows no call.
            return [{"role": "user", "content": self._record_failure("malformed call", _MALFORMED_CALL)}]
        results = []
        for position, call in enumerate(calls):
            result = self._run_call(call, position)
            call_id = self._call_id(position)
            results.append({"role": "tool", "name": call.name, "tool_call_id": call_id, "content": result})
        self.counts[CALLS] += len(calls)
        return results

    def reward(self) -> float | None:
        get_reward = getattr(self.instance, "get_reward", None)
        if not get_reward:
            return None

        def reward_as_float() -> float | None:
            value = _awaited(get_reward())
            return None if value is None else float(value)

        reward = self._run_hook("get_reward", reward_as_float)
        if reward is not None and not math.isfinite(reward):
            raise TiltyardError(f"{self._where}: the environment's get_reward gave {reward}. Make it a finite number.")
        return reward

    def close(self) -> None:
        self._thread.stop()

    def _opening_text(self, row: Row) -> str:
        """Start the user's environment, and return the text that its `reset` adds to the prompt, if any."""
        prompt = row.prompt
        opening = None
        if self.make_instance:
            with _seeded_global_generators(self.seed):
                opening = self._run_hook("reset", lambda: self._start_instance(row))
        if opening is not None and not isinstance(opening, str):
            raise TiltyardError(f"{row.where}: the environment's reset must return a text, or None.")
        if not opening and not any(message["content"] for message in prompt if message["role"] != "system"):
            raise TiltyardError(f"{row.where} has no prompt, and reset returns none. Name it with --prompt-column.")
        return opening or ""

    def _start_instance(self, row: Row) -> Any:
        """Make an instance of the user's class, and return what its `reset` gives for the row's columns."""
        assert self.make_instance
        instance = self.make_instance()
        self.instance = instance
        self.tools |= {name: getattr(instance, name) for name in tool_method_names(type(instance))}
        _seed_generators_of(instance, self.seed)
        arguments = {"prompt": row.prompt} | {str(name): cell for name, cell in row.fields.items()}
        if "_row" in inspect.signature(instance.reset).parameters:
            arguments |= {"_row": row}
        return call_plugin(instance.reset, f"{row.where}: the environment's reset", {}, deepcopy(arguments))

    def _calls_in(self, answer: Answer) -> list[ToolCall]:
        """Return the tool calls that an answer means to make.

        JSON with a name in it may as well be the final answer, unless it is tagged, names a tool or has arguments.
        """
        if answer.cut_short:
            return []
        text = after_thinking(answer.full_text)
        calls = read_calls(text, self.schemas)
        names_a_tool = any(f'"{name}"' in text for name in self.tools)
        if CALL_TAG.search(text) or names_a_tool or any(call.arguments for call in calls):
            return calls
        return []

    def _call_id(self, position: int) -> str:
        """Return the id of the call at this position in the turn. Mistral's template wants nine letters or digits."""
        return f"call{self.counts[CALLS] + position + 1:05d}"

    def _run_call(self, call: ToolCall, position: int) -> str:
        """Run a tool call, and return what the model is shown: its result, or why it failed."""
        if position >= _MAX_CALLS_PER_TURN:
            return self._record_failure("too many calls", f"A turn may make {_MAX_CALLS_PER_TURN} calls.")
        if call.name not in self.tools:
            return self._record_failure("unknown tool", f"Tool {call.name} not found.")
        tool = self.tools[call.name]
        arguments = deepcopy(call.arguments)
        seconds = self.settings.tool_seconds
        future = self._run_with_timeout(lambda: str(_awaited(tool(**arguments))), seconds)
        if future is None:
            return self._record_failure(TIMED_OUT, f"It did not finish within {seconds:g} seconds.")
        if error := future.exception():
            return self._record_failure("tool raised", redacted(str(error)))
        return self._for_the_model(future.result())

    def _record_failure(self, kind: str, reason: str) -> str:
        """Count a failed call, and return the error that the model is shown."""
        self.counts.update([FAILED_CALLS, kind])
        return self._for_the_model(str({"error": reason}))

    def _for_the_model(self, text: str) -> str:
        """Return a text cut to `--tool-chars`, and without the lone surrogates that no tokenizer takes."""
        return clipped(text, self.settings.tool_chars).encode(errors="replace").decode()

    def _run_hook(self, name: str, function: Callable[[], Any]) -> Any:
        """Run the user's `reset` or `get_reward`, and return its result. Any failure stops the command."""
        seconds = _HOOK_TIMEOUT_FACTOR * self.settings.tool_seconds
        future = self._run_with_timeout(function, seconds)
        if future is None:
            raise TiltyardError(
                f"{self._where}: the environment's {name} took over {seconds:g} s. Fix it, or raise --tool-seconds."
            )
        error = future.exception()
        if error and not isinstance(error, TiltyardError):
            raise TiltyardError(
                f"{self._where}: the environment's {name} failed ({type(error).__name__}: {error}). "
                "Fix it, and repeat the command."
            ) from error
        return future.result()

    def _run_with_timeout(self, function: Callable[[], Any], seconds: float) -> Future[Any] | None:
        """Run a function on this episode's thread. Return its finished future, or None if it took too long."""
        future = self._thread.submit(function)
        if wait([future], timeout=seconds).done:
            return future
        # Python cannot interrupt a thread, so one that hangs is left behind, and a new one takes over.
        self._thread.stop()
        self._thread = _WorkerThread()
        return None


def _with_opening(row: Row, opening: str, replaces_prompt: bool) -> Row:
    """Return a row with the text from `reset` on the end of its prompt's last message, as in TRL, or in its place."""
    prompt = row.prompt
    if not prompt or prompt[-1]["role"] == "system":
        prompt = [*prompt, {"role": "user", "content": ""}]
    *earlier, last = prompt
    content = opening if replaces_prompt else last["content"] + opening
    prompt = [*earlier, last | {"content": content}]
    reference = [row.messages[turn] for turn in row.answer_indices[-1:]]
    return replace(row, messages=prompt + reference, text=None, start=len(prompt))


def _is_well_formed(call: ToolCall) -> bool:
    return bool(call.name) and isinstance(call.arguments, dict) and not too_deep(call.arguments)


class _WorkerThread:
    """One thread that runs functions in turn. An instance does all its work on one thread, as SQLite demands.

    It is a daemon. An executor's thread is not, so a tool that hangs would keep the program from exiting.
    """

    def __init__(self) -> None:
        self._queue = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future = Future[Any]()
        self._queue.put((future, function))
        return future

    def stop(self) -> None:
        """Let the thread end once it has run all that was submitted."""
        self._queue.put(None)

    def _run(self) -> None:
        for future, function in iter(self._queue.get, None):
            try:
                future.set_result(function())
            except BaseException as error:  # A tool that calls `exit` has only failed.
                future.set_exception(error)


def _awaited(value: Any) -> Any:
    """Return the result of a coroutine, or any other value as it is."""
    if inspect.iscoroutine(value):
        return asyncio.run_coroutine_threadsafe(value, _event_loop()).result()
    return value


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that all async tools share, because a client belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextmanager
def _seeded_global_generators(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators within the block, and restore them after it.

    An environment that draws its task then gives the same one to both sides of a duel, and to all of a GRPO group.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEED_LIMIT)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _seed_generators_of(instance: Any, seed: int) -> None:
    """Seed the random generators among an instance's attributes.

    In TRL one instance serves many episodes, so a generator with a fixed seed draws a new task each time. Here each
    episode has a new instance, which would otherwise always draw the first.
    """
    for position, value in enumerate(getattr(instance, "__dict__", {}).values()):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed + position).state
        elif isinstance(value, random.Random | np.random.RandomState):
            value.seed((seed + position) % _NUMPY_SEED_LIMIT)
