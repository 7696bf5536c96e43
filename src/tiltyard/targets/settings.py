"""The settings that ask for a kind of answer."""

import warnings
from typing import Any, Literal

from pydantic import Field, field_serializer
from pydantic_core import to_jsonable_python

from tiltyard.core.settings import Settings

# pydantic keeps a deprecated method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "\\w+" shadows')

TaskName = Literal["label", "multi-label", "spans", "score", "json", "tool-calls", "text"]


class TargetSettings(Settings):
    """What every answer must be."""

    labels: Any = None
    """Make every answer a label: `auto` for those in the data, or a file of them. `none` drops a model's saved ones."""
    task: TaskName | None = None
    """The kind of answer that the rows hold. Default: it is read from the data."""
    schema: Any = None
    """Make every answer valid under the JSON Schema in this file. `tools` holds each call to its row's tools."""

    @field_serializer("labels", "schema")
    def _recorded(self, given: Any) -> Any:
        return to_jsonable_python(given, fallback=repr)


class HeadSettings(Settings):
    """How a model that picks labels is fitted."""

    frozen: bool | None = None
    """Fit only an encoder's head, which takes seconds. Default: if there are few rows for each label."""
    frozen_layers: int = Field(0, ge=0)
    """Leave this many of an encoder's lowest layers untrained, which is faster."""


def is_word(setting: Any, word: str) -> bool:
    """Return whether a setting is the keyword `word`, such as `auto`, and not a file or a value."""
    return isinstance(setting, str) and setting.strip().lower() == word
