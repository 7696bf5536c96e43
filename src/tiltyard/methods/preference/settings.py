"""The settings of preference tuning."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from tiltyard.core.settings import Settings
from tiltyard.data.rows.feedback import FEEDBACK_COLUMNS
from tiltyard.data.settings import ReadSettings, RenderSettings, SplitSettings
from tiltyard.exporting.settings import HubSettings
from tiltyard.methods.settings import FinetuneSettings, Training
from tiltyard.models.settings import TrainableSettings
from tiltyard.training.settings import LoopSettings


class PreferenceSettings(Settings):
    """Which loss DPO uses, and that loss's constants."""

    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """sigmoid is DPO's own loss. ipo and simpo average over tokens, and simpo has no reference."""
    beta: float | None = Field(None, gt=0)
    """How sharply a margin counts. Default: 0.1, or 2 for simpo."""
    label_smoothing: float = Field(0, ge=0, lt=0.5)
    """The chance that a pair is labelled the wrong way round. Not for ipo."""
    simpo_gamma: float = Field(0.5, ge=0)
    """The margin that simpo asks for."""
    sft_weight: float = Field(0, ge=0)
    """Add this much of the mean token loss on the chosen answers."""

    @field_validator("loss", mode="before")
    @classmethod
    def _ignore_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name


class DpoSettings(PreferenceSettings, FinetuneSettings):
    """The settings of `dpo`."""

    epochs: float = Field(1, gt=0)
    """Passes over the data."""
    batch_size: int = Field(8, ge=1)
    """Pairs in an optimiser step."""
    metric: str = "preference"
    """The closing duel's metric: any that `tiltyard duel` takes. Default: the one that suits the chosen answers.
    For free text that is preference, which gives a `go` only if you name it."""


class KtoSettings(FinetuneSettings):
    """The settings of `kto`."""

    beta: float = Field(0.1, gt=0)
    """How sharply a change in an answer's probability counts."""
    good_weight: float | None = Field(None, gt=0)
    """The weight of a good answer. Default: such that both kinds weigh the same in all."""
    bad_weight: float | None = Field(None, gt=0)
    """The weight of a bad answer."""
    epochs: float = Field(1, gt=0)
    """Passes over the data."""
    batch_size: int = Field(8, ge=2)
    """Answers in an optimiser step."""
    metric: str = "feedback"
    """The closing duel's metric: any that `tiltyard duel` takes. The default gives a `go` only if you name it."""

    def logged_columns(self) -> list[str]:
        """Return the usual columns, and those that may mark an answer as good or bad."""
        return [*super().logged_columns(), *FEEDBACK_COLUMNS]


class RewardSettings(
    HubSettings, SplitSettings, ReadSettings, RenderSettings, TrainableSettings, LoopSettings, Training
):
    """The settings of `reward`."""

    epochs: float = Field(1, gt=0)
    """Passes over the data."""
    batch_size: int = Field(8, ge=1)
    """Pairs in an optimiser step."""
    centring: float = Field(0, ge=0)
    """Keep rewards near 0, by adding this much of the square of a pair's sum."""
    king: str | Path | None = None
    """A reward model to beat. Default: the rule that the longer answer wins, or the shorter if that does better."""
