"""A recipe file, and the settings of the stages that have no command's settings to use."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from tiltyard.core.settings import Settings


class Recipe(Settings):
    """A recipe as its YAML file gives it. Each stage is a dictionary of one key, its kind, which holds its options."""

    out: Path
    model: str | Path | None = None
    """What the first stage starts from, unless that is pretrain."""
    stages: list[dict[str, dict[str, Any]]] = Field(min_length=1)

    @field_validator("stages", mode="before")
    @classmethod
    def _normalise_stages(cls, stages: Any) -> Any:
        """Write a stage that is only named, such as `- export`, as one with no options."""
        if not isinstance(stages, list):
            raise ValueError("this must be a list, with a dash before each stage's name")
        stages = [{stage: None} if isinstance(stage, str) else stage for stage in stages]
        if any(not isinstance(stage, dict) or len(stage) != 1 for stage in stages):
            raise ValueError("each entry is one stage's name, with its settings indented under that name")
        return [{str(kind).lower(): options or {} for kind, options in stage.items()} for stage in stages]


class Guard(Settings):
    """What a guard must have besides the settings of a duel."""

    tolerance: float = Field(ge=0)
    """How much worse than the king the challenger may be."""


class CheckSettings(Settings):
    """The settings of a `check` stage."""

    genesis: str | Path | None = None


class PublishSettings(Settings):
    """The settings of a `publish` stage."""

    repo: str = Field(pattern=r"^([\w.-]+/)?[\w.-]+$")
    public: bool = False
