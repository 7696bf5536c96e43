"""The settings of `auto` and `tune`."""

from pathlib import Path

from pydantic import Field

from tiltyard.arena.settings import ClosingSettings
from tiltyard.core.settings import Settings
from tiltyard.data.settings import ReadSettings, Source, SplitSettings
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.targets.settings import HeadSettings


class TuneSettings(FinetuneSettings):
    """The settings of `tune`: those of `sft`, and the time for the search."""

    minutes: float = Field(10, gt=0)
    """How long to search. Training the winner and its duel come on top."""


class _Race(Settings):
    """The flags that matter most to `auto`. As the last base class, they come first among its fields."""

    data: Source
    """A file, a folder, a quoted glob or a Hub data set."""
    out: Path
    """The run's folder, which ends up holding the winner. Repeat the command to resume."""
    minutes: float = Field(4.5, gt=0)
    """How long the race may take. Downloads and the winner's duel come on top."""
    model: str | Path | None = None
    """The encoder or language model to start from. Default: chosen by the task, the language and the hardware."""
    holdout: float | None = Field(None, ge=0)
    """Rows, or a fraction, set aside to measure the winner; 0 for none. Default: as for `sft`."""
    eval_data: Source = None
    """Rows to measure the winner on, in place of a holdout."""
    reviewed: Path | None = None
    """The folder of a `tiltyard review`, whose right answers are trained on and never tested on."""
    job: str | None = None
    """Which of a request log's jobs to learn, or `all`. Default: the largest, or all for a language model's sft."""
    overwrite: bool = False
    """Discard the run in the folder and start again."""


class AutoSettings(ClosingSettings, SplitSettings, ReadSettings, HeadSettings, _Race):
    """The settings of `auto`. It has none for training, since choosing those is its job."""

    king: str | Path | None = None
    """What the winner must beat: a model, URL#MODEL, column:NAME or file.py:name. With none, there is no verdict."""
    seeds: int = Field(1, ge=1, le=1)
    """A race is run once. `sft` can train several times."""
