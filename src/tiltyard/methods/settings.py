"""The settings that every fine-tuning method shares, and those of `inspect`."""

from pathlib import Path

from pydantic import Field, field_validator

from tiltyard.arena.settings import ClosingSettings
from tiltyard.core.settings import Settings
from tiltyard.data.settings import ReadSettings, RenderSettings, Source, SplitSettings
from tiltyard.exporting.settings import HubSettings
from tiltyard.models.settings import TrainableSettings
from tiltyard.targets.settings import HeadSettings, TargetSettings
from tiltyard.training.settings import LoopSettings


class _ModelAndData(Settings):
    """The two inputs that every command here has."""

    model: str | Path
    """A Hub id, a model folder or an adapter folder."""
    data: Source
    """A file, a folder, a quoted glob or a Hub data set."""


class Training(_ModelAndData):
    """A run's inputs and folder, and how many rows it holds out."""

    out: Path
    """The run's folder. Repeat the command to resume."""
    holdout: float | None = Field(None, ge=0)
    """Rows, or a fraction, set aside for the closing duel; 0 for none. Default: as it needs, up to a fifth."""
    skip_tokenizer_check: bool = False
    """Train an encoder even if its tokenizer seems unable to read the texts."""


class _TrainingWithEvalData(Training):
    """The same, with separate rows to evaluate on."""

    eval_data: Source = None
    """Rows for the held-out loss curve. Without --holdout or --keep-best, the duel uses them too."""
    reviewed: Path | None = None
    """The folder of a `tiltyard review`, whose right answers are trained on and never tested on."""
    job: str | None = None
    """Which of a request log's jobs to learn, or `all`. Default: the largest, or all for a language model's sft."""


class FinetuneSettings(
    HubSettings,
    ClosingSettings,
    SplitSettings,
    ReadSettings,
    HeadSettings,
    TrainableSettings,
    LoopSettings,
    _TrainingWithEvalData,
):
    """The settings of `sft`. The other ways to fine-tune add to them."""

    # These two may be None here. `defaults.with_defaults` fills them in before the loop sees them.
    epochs: float | None = Field(None, gt=0)  # type: ignore[assignment]
    """Passes over the data. Default: 2, or 1 from 12,000 rows; more for an encoder."""
    batch_size: int | None = Field(None, ge=1)  # type: ignore[assignment]
    """Rows (or pairs) in an optimiser step. Default: 8, or more for many rows."""
    add_tokens: str | None = None
    """New tokens to add to the vocabulary and train, with commas between."""

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _join_tokens(cls, tokens: object) -> object:
        return ",".join(map(str, tokens)) if isinstance(tokens, list | tuple) else tokens


class InspectSettings(TargetSettings, ReadSettings, RenderSettings, _ModelAndData):
    """The settings of `inspect`."""

    show: int = Field(3, ge=0)
    """How many rows to print."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
