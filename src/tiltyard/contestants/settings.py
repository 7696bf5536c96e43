"""Settings for asking a contestant, for its environment, and for the commands `chat` and `predict`.

No settings module imports torch, so that help and usage errors are quick.
"""

from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer
from pydantic_core import to_jsonable_python

from tiltyard.core.plugins import name_of
from tiltyard.core.settings import Settings
from tiltyard.data.settings import ReadSettings, RenderSettings, Source
from tiltyard.models.settings import Int8Settings
from tiltyard.targets.settings import TargetSettings


class AnswerSettings(TargetSettings, RenderSettings, Int8Settings):
    """How a model is loaded, asked and sampled."""

    max_new_tokens: int = Field(256, ge=1)
    """The most tokens in an answer."""
    temperature: float = Field(0, ge=0)
    """The sampling temperature; 0 always takes the likeliest token."""
    top_k: int = Field(0, ge=0)
    """Sample among this many likeliest tokens; 0 for all."""
    top_p: float = Field(1, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    seed: int = Field(0, ge=0)
    """Seeds every random draw."""


class EnvironmentSettings(Settings):
    """What answers a model's tool calls."""

    environment: Any = None
    """Play each row as an episode of this class, named as file.py:Class and written as for TRL."""
    environment_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the environment's constructor."""
    tools: list[Any] = Field(default_factory=list)
    """Functions that the model may call, each named as file.py:name."""
    max_turns: int = Field(10, ge=1)
    """The most answers in an episode."""
    tool_seconds: float = Field(30, gt=0, le=10**6)
    """How long a tool may take before the model is told that it failed."""
    tool_chars: int = Field(10_000, ge=100)
    """The most of a tool's result that the model is shown."""

    @property
    def has_environment(self) -> bool:
        """Whether rows are played as episodes of several turns, because an environment or a tool is named."""
        return self.environment is not None or bool(self.tools)

    @field_serializer("environment", "environment_kwargs", "tools")
    def _serialize_by_name(self, value: Any) -> Any:
        """Store a class or a function as its name."""
        return to_jsonable_python(value, fallback=name_of)


class _Model(Settings):
    """The contestant that a command uses. As the last base class, it makes `model` the first setting."""

    model: str | Path
    """A Hub id, a model folder, an adapter folder, an endpoint as URL#MODEL, or a function as file.py:name."""


class ChatSettings(EnvironmentSettings, AnswerSettings, _Model):
    """The settings of `tiltyard chat`."""

    against: str | Path | None = None
    """A second model, which answers the same messages beside the first."""
    max_new_tokens: int = Field(512, ge=1)
    """The most tokens in an answer."""


class PredictSettings(EnvironmentSettings, ReadSettings, AnswerSettings, _Model):
    """The settings of `tiltyard predict`."""

    data: Source
    """A file, a folder, a quoted glob or a Hub data set."""
    out: Path
    """The file to write: .jsonl, .json, .csv or .tsv."""
    limit: int | None = Field(None, ge=1)
    """Use only the first rows."""
    overwrite: bool = False
    """Replace the file if it exists."""

    @property
    def needs_true_answers(self) -> bool:
        return False
