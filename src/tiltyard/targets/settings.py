"""The settings that ask for a kind of answer."""

import re
import warnings
from typing import Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator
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
    frozen_layers: int | None = Field(None, ge=0)
    """Leave this many of an encoder's lowest layers untrained. Default: a third of them."""
    recall: str | None = None
    """LABEL=0.9 gives that label readily enough to find nine in ten of its rows."""
    precision_of: str | None = None
    """LABEL=0.9 gives that label only where it is right nine times in ten."""
    none_label: str | None = Field(None, min_length=1)
    """An encoder's answer to a text that fits no label, such as `other`. No training row needs to have it."""
    none_share: float = Field(0.1, gt=0, lt=1)
    """The share of texts like the training rows that get --none-label too. More catches more that fit no label."""

    @field_validator("recall", "precision_of")
    @classmethod
    def _check_goal(cls, given: str | None) -> str | None:
        if given is not None and not re.fullmatch(r".+= *(0?\.\d*[1-9]\d*|1(\.0*)?) *", given):
            raise ValueError("give a label and a number above 0 and at most 1, such as fraud=0.9")
        return given

    @model_validator(mode="after")
    def _refuse_two_goals(self) -> Self:
        if self.recall and self.precision_of:
            raise ValueError("--recall and --precision-of both set a threshold. Leave one out")
        return self


def is_word(setting: Any, word: str) -> bool:
    """Return whether a setting is the keyword `word`, such as `auto`, and not a file or a value."""
    return isinstance(setting, str) and setting.strip().lower() == word
