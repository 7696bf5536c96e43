"""Turn the `--environment` and `--tools` that a user names into an `Environment` for each episode.

A user's class is one of two sorts. A subclass of `Environment` is used as it is. Any other class is written as for
TRL, with a `reset` method and tools as its public methods, and `ToolEnvironment` wraps it.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tiltyard.contestants.contestant import Contestant
from tiltyard.contestants.settings import EnvironmentSettings
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.plugins import call_plugin, imports_hash, load_plugin, name_of, source_hash, typed_options
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.dedup import near_duplicate_keys
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Environment, Episode, play
from tiltyard.environments.tools import RANDOM_GENERATORS, ToolEnvironment, tool_method_names


class EnvironmentFactory:
    """Makes an environment for each episode.

    It is false if the settings name neither an environment nor tools, and an episode is then a single answer.
    """

    factory: Any
    """The user's class, or a function that makes an instance. None if there are only tool functions."""
    functions: list[Any]
    """The functions that `--tools` names."""
    name: str
    """The name of the user's class."""
    gives_reward: bool
    """Whether the environment scores its own episodes."""
    schemas: list[dict[str, Any]]
    """The JSON schema of each tool, as a model is shown it."""

    def __init__(self, settings: EnvironmentSettings, beside: Path = Path()) -> None:
        """Load what the settings name. Files are looked for in the working folder, and then in `beside`."""
        settings = settings.only(EnvironmentSettings)
        self.settings = settings
        self.factory = None if settings.environment is None else _load_callable(settings.environment, beside)
        self.functions = [_load_callable(tool, beside) for tool in settings.tools]
        if settings.environment_kwargs and not self.factory:
            raise TiltyardError("--environment-kwargs are for an environment. Name one with --environment.")

        # One instance is made at once, to find its tools and to report its faults before anything is played.
        self._make_instance: Any = None
        self._reset_columns: set[str] = set()
        instance: Any = None
        if self.factory:
            description = f"The environment {name_of(self.factory)}"
            self._make_instance = partial(call_plugin, self.factory, description, settings.environment_kwargs)
            instance = self._make_instance()
            if not callable(getattr(instance, "reset", None)):
                raise TiltyardError(f"{description} needs a reset method, as in TRL.")
            self._reset_columns = _names_read_by(instance.reset) | set(getattr(instance, "_task_columns", ()))
        self.name = type(instance).__name__
        self._subclasses_environment = isinstance(instance, Environment)
        self.gives_reward = self._subclasses_environment or hasattr(instance, "get_reward")

        tools = list(self.functions)
        if self.factory and not self._subclasses_environment:
            tools += [getattr(instance, name) for name in tool_method_names(type(instance))]
        self.schemas = [_tool_schema(tool) for tool in tools]

    def __bool__(self) -> bool:
        return self.settings.has_environment

    @property
    def identity(self) -> list[str]:
        """A list that holds a hash of the environment and its tools, or is empty if there are none."""
        if not self:
            return []
        code = [(source_hash(plugin), imports_hash(plugin)) for plugin in [self.factory, *self.functions] if plugin]
        settings = self.settings.model_dump(mode="json")
        if self.factory:
            settings["environment_kwargs"] |= typed_options(self.factory, self.settings.environment_kwargs, self.name)
        return [digest(settings, self.schemas, code)]

    @property
    def loaded(self) -> dict[str, Any]:
        """The settings, with the loaded class and functions in place of their names."""
        return dict(self.settings) | {"environment": self.factory, "tools": self.functions}

    def task(self, row: Row) -> Row:
        """Return a row as the task of an episode: with the tools, and a hash of the columns that define the task."""
        if not self:
            return row
        turns = row.answer_indices
        if len(turns) > 1:  # Of a recorded episode, keep the first prompt, and the last answer as the reference.
            row = replace(row, messages=[*row.messages[: turns[0]], row.messages[turns[-1]]], start=turns[0])
        columns = self._task_columns(row)
        if not columns and not any(message["content"] for message in row.question[-1:]):
            columns = row.fields  # With no prompt, any of the columns may be what tells tasks apart.
        return replace(row, task=digest(columns) if columns else "", tools=self.schemas or row.tools)

    def new(self, row: Row, salt: tuple[Any, ...]) -> Environment:
        """Return the environment for one episode.

        If it draws its task at random, it is seeded by `salt`, such as (seed, step), and the row's columns alone.
        """
        if self._subclasses_environment:
            instance: Environment = self._make_instance()
            instance.max_turns = self.settings.max_turns
            return instance
        seed = seed_of(*salt, digest(row.fields))
        environment = ToolEnvironment(self._make_instance, self.functions, self.schemas, self.settings, seed)
        reset_cells = [cell for name, cell in row.fields.items() if name != "prompt" and name in self._reset_columns]
        environment.replaces_prompt = any(message["content"] in reset_cells for message in row.prompt[-1:])
        return environment

    def play(
        self, contestant: Contestant, rows: Sequence[Row], seeds: Sequence[tuple[Any, ...]], salt: tuple[Any, ...]
    ) -> Iterator[Episode]:
        """Play each row in a new environment. `seeds` decide the contestant's draws, and `salt` the environments'."""
        environments = [self.new(row, salt) for row in rows] if self else None
        return play(contestant, rows, seeds, environments)

    def opened(self, row: Row, salt: tuple[Any, ...]) -> tuple[Row, str]:
        """Start an episode and close it again. Return the row as it is first asked, and a hash of its task.

        Rows whose episodes start with the same prompt and the same state get the same hash: they are one task.
        """
        environment = self.new(row, salt)
        first_asked = environment.reset(row)
        instance = getattr(environment, "instance", None)
        attributes = dict(getattr(instance, "__dict__", {}))
        environment.close()

        state = {name: value for name, value in attributes.items() if not isinstance(value, RANDOM_GENERATORS)}
        plain_state = {name: repr(value) for name, value in state.items() if _is_plain_data(value)}
        # Where the state cannot be read whole, the columns that it was made from stand in for it.
        is_opaque = self._subclasses_environment or len(plain_state) < len(state)
        columns = self._task_columns(row) if is_opaque else {}
        prompt_keys = list(near_duplicate_keys(replace(first_asked, task="")))
        return first_asked, digest(prompt_keys, columns, plain_state)

    def _task_columns(self, row: Row) -> dict[str, Any]:
        """Return the row's columns that `reset` reads, without the prompt, which is compared for near duplicates."""
        prompt_texts = [message["content"] for message in row.prompt]
        wanted = self._reset_columns - {"prompt"}
        return {
            name: cell
            for name, cell in row.fields.items()
            if {name, column_key(name)} & wanted and cell not in prompt_texts
        }


def _load_callable(name_or_object: Any, beside: Path) -> Any:
    """Return the class or function that a setting names, or that it already holds."""
    loaded = load_plugin(name_or_object, beside) if isinstance(name_or_object, str) else name_or_object
    if not callable(loaded):
        raise TiltyardError(f"{name_of(name_or_object)} is no class or function. Name one as file.py:name.")
    return loaded


def _tool_schema(tool: Any) -> dict[str, Any]:
    """Return a tool's JSON schema, which transformers makes from its type hints and docstring."""
    from transformers.utils import get_json_schema  # It imports torch.

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise TiltyardError(
            f"The tool {name_of(tool)} cannot be described to a model: {first_line(error)}. Give it type hints and a "
            "docstring with `Args:` or, if it is a method and no tool, start its name with an underscore."
        ) from error


def _names_read_by(reset: Any) -> set[str]:
    """Return the columns that a `reset` method may read: its parameters, and any string that could key `kwargs`."""
    code = getattr(reset, "__code__", None)
    strings = {constant for constant in getattr(code, "co_consts", ()) if isinstance(constant, str)}
    return set(inspect.signature(reset).parameters) | strings


def _is_plain_data(value: Any, max_depth: int = 4) -> bool:
    """Return whether a value holds only numbers, texts and arrays, so that its `repr` describes it."""
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return max_depth > 0 and all(_is_plain_data(item, max_depth - 1) for item in items)
    return value is None or isinstance(value, int | float | str | np.generic | np.ndarray)
