"""From the environment or the tools that a user names, to episodes."""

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
from tiltyard.core.plugins import call_plugin, imports_hash, load_plugin, name_of, source_hash
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.dedup import near_duplicate_keys
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Environment, Episode, play
from tiltyard.environments.tools import GENERATORS, ToolEnvironment, method_names


class Environments:
    """Makes one for each episode. It is false if the settings name none, and an episode is then a single answer."""

    def __init__(self, settings: EnvironmentSettings, beside: Path = Path()) -> None:
        self.settings = settings = settings.only(EnvironmentSettings)
        self.factory, *self.functions = (
            _loaded(one, beside) if at or one is not None else None
            for at, one in enumerate([settings.environment, *settings.tools])
        )
        self._make: Any = self.factory and partial(
            call_plugin, self.factory, f"The environment {name_of(self.factory)}", settings.environment_kwargs
        )
        if settings.environment_kwargs and not self._make:
            raise TiltyardError("--environment-kwargs are for an environment. Name one with --environment.")
        probe: Any = self._make and self._make()
        if self._make and not callable(getattr(probe, "reset", None)):
            raise TiltyardError(f"The environment {name_of(self.factory)} needs a reset method, as in TRL.")
        self.name, self._native = type(probe).__name__, isinstance(probe, Environment)
        self.rewarded = self._native or hasattr(probe, "get_reward")
        methods = (
            [getattr(probe, name) for name in method_names(type(probe))] if self._make and not self._native else []
        )
        self.schemas = list(map(_schema, [*self.functions, *methods]))
        self._columns = _named_by(probe.reset) | {*getattr(probe, "_task_columns", ())} if self._make else set()

    def __bool__(self) -> bool:
        return self.settings.plays

    @property
    def identity(self) -> list[str]:
        """A hash of the environment and its tools in a list, which is empty if there are none."""
        code = [(source_hash(one), imports_hash(one)) for one in filter(None, [self.factory, *self.functions])]
        return [digest(self.settings.model_dump(mode="json"), self.schemas, code)] if self else []

    @property
    def loaded(self) -> dict[str, Any]:
        """Its settings, with what they name in place of the names."""
        return dict(self.settings) | {"environment": self.factory, "tools": self.functions}

    def task(self, row: Row) -> Row:
        """A row as its episode starts. Of a recorded conversation, that is the opening, with the last answer."""
        if not self:
            return row
        if len(turns := row.turns) > 1:
            row = replace(row, messages=[*row.messages[: turns[0]], row.messages[turns[-1]]], start=turns[0])
        columns = self._read(row) or ({} if any(one["content"] for one in row.question[-1:]) else row.fields)
        return replace(row, task=digest(columns) if columns else "", tools=self.schemas or row.tools)

    def new(self, row: Row, salt: tuple[Any, ...]) -> Environment:
        """A task that is drawn at random follows from `salt` and the row's columns alone."""
        if not self._native:
            using = ToolEnvironment(
                self._make, self.functions, self.schemas, self.settings, seed_of(*salt, digest(row.fields))
            )
            named = (x for key, x in row.fields.items() if key != "prompt" and key in self._columns)
            using.owns_prompt = any(one["content"] == x for x in named for one in row.prompt[-1:])
            return using
        made: Environment = self._make()
        made.max_turns = self.settings.max_turns
        return made

    def play(
        self, contestant: Contestant, rows: Sequence[Row], seeds: Sequence[tuple[Any, ...]], salt: tuple[Any, ...]
    ) -> Iterator[Episode]:
        return play(contestant, rows, seeds, [self.new(row, salt) for row in rows] if self else None)

    def opened(self, row: Row, salt: tuple[Any, ...]) -> tuple[Row, str]:
        """(the row as it is first asked, a hash that is the same for rows that turn out to be one task)."""
        asked = (environment := self.new(row, salt)).reset(row)
        state = dict(getattr(getattr(environment, "instance", None), "__dict__", {}))
        environment.close()
        state = {name: part for name, part in state.items() if not isinstance(part, GENERATORS)}
        plain = {name: repr(part) for name, part in state.items() if _is_plain(part)}
        # Where its state cannot be read, the columns that it was made from stand in.
        columns = self._read(row) if self._native or len(plain) < len(state) else {}
        return asked, digest([*near_duplicate_keys(replace(asked, task=""))], columns, plain)

    def _read(self, row: Row) -> dict[str, Any]:
        """The columns that `reset` names. The prompt is compared by its gist, and so is left out."""
        said, named = [message["content"] for message in row.prompt], self._columns - {"prompt"}
        return {key: x for key, x in row.fields.items() if {key, column_key(key)} & named and x not in said}


def _loaded(given: Any, beside: Path) -> Any:
    if not callable(found := load_plugin(given, beside) if isinstance(given, str) else given):
        raise TiltyardError(f"{name_of(given)} is no class or function. Name one as file.py:name.")
    return found


def _schema(tool: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # It brings torch.

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise TiltyardError(
            f"The tool {name_of(tool)} cannot be described to a model: {first_line(error)}. Give it type hints and a "
            "docstring with `Args:` or, if it is a method and no tool, start its name with an underscore."
        ) from error


def _named_by(reset: Any) -> set[str]:
    """Its parameters, and the texts in its code, which is how it would read `kwargs`."""
    constants = getattr(getattr(reset, "__code__", None), "co_consts", ())
    return {*inspect.signature(reset).parameters, *(one for one in constants if isinstance(one, str))}


def _is_plain(value: Any, depth: int = 4) -> bool:
    if isinstance(value, list | tuple | set | dict):
        parts = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
    return value is None or isinstance(value, int | float | str | np.generic | np.ndarray)
