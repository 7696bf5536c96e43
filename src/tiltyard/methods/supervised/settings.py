"""The settings of pretraining."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tiltyard.core.settings import Settings
from tiltyard.data.settings import ReadSettings, Source
from tiltyard.exporting.settings import HubSettings
from tiltyard.models.settings import DeviceSettings, MemorySettings
from tiltyard.training.settings import LoopSettings

DEFAULT_DATA = "/data/processed/train.jsonl"
DEFAULT_OUT = "/data/outputs/tiny-50M"
# A number of parameters as people write it: 5M, 1.5b, 500,000 or 2e6.
_COUNT = re.compile(r"(?P<number>(\d{1,3}([,_]\d{3})+|\d+)(\.\d+)?(e\d\d?)?) ?(?P<unit>[kmb]?)")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class _NewModelSettings(Settings):
    """The text to learn from, and the shape of the new model and its tokenizer."""

    data: Source = Field(default_factory=lambda: os.environ.get("ALFA_DATA") or DEFAULT_DATA)
    """A file, a folder, a quoted glob or a Hub data set. Default: $ALFA_DATA, else /data/processed/train.jsonl."""
    out: Path = Field(default_factory=lambda: Path(os.environ.get("ALFA_OUT") or DEFAULT_OUT))
    """The run's folder. Repeat the command to resume. Default: $ALFA_OUT, else /data/outputs/tiny-50M."""
    minutes: float | None = Field(None, gt=0, le=10**6)
    """Take about this long, and choose the size, vocabulary, steps and regularisation to suit. Given flags are kept."""
    params: str | int | None = None
    """About how many parameters, such as 5M or 500k. Default: from --minutes, or else 512 wide and 8 layers deep."""
    config: str | Path | dict[str, Any] | None = None
    """Any other shape, as a transformers config: a JSON file, a model folder or a Hub id."""
    tokenizer: str | Path | None = None
    """A tokenizer.json, a folder or a Hub id. Default: byte-level BPE, trained on the data."""
    vocab_size: int | None = Field(None, ge=257, le=2**20)
    """The most tokens in the trained tokenizer. Default: from the sizes of the data and the model."""
    max_seq_len: int | None = Field(None, ge=2)
    """Tokens in a row. Documents are packed into rows, and long ones go on in the next. Default: 512."""
    optimizer: Literal["muon", "adamw"] | None = None
    """Default: muon, or adamw with --fsdp and, without --minutes, on hardware that has no bf16 instructions."""
    holdout: float | None = Field(None, ge=0)
    """Passages, or a fraction, set aside to measure bits per byte; 0 for none. Default: a tenth, at most 200."""
    eval_data: Source = None
    """Text for the held-out curve. Without --holdout or --keep-best, the closing figure is taken on it too."""
    cache_dir: Path | None = None
    """Where the tokenised corpus is kept. Default: assets/tiltyard in the Hugging Face cache."""
    fsdp: bool = False
    """With several processes, split the model among them instead of giving each a copy."""

    @field_validator("params")
    @classmethod
    def _parse_count(cls, written: str | int | None) -> int | None:
        if written is None:
            return None
        match = _COUNT.fullmatch(str(written).strip().lower())
        count = float(match["number"].replace(",", "")) * _UNITS[match["unit"]] if match else 0
        if not 50e3 <= count <= 30e9:
            raise ValueError("give a number of parameters from 50k to 30B, such as 5M")
        return round(count)

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.params and self.config:
            raise ValueError("--params and --config both give the model's shape. Leave one out")
        if self.tokenizer and self.vocab_size:
            raise ValueError("--vocab-size is for a new tokenizer, and --tokenizer names one. Leave one out")
        if self.minutes and self.fsdp:
            raise ValueError("--minutes chooses a model that fits one device, and --fsdp splits one. Leave one out")
        return self

    @property
    def has_planned_shape(self) -> bool:
        """Whether the model is of the kind that --minutes builds."""
        return bool(self.minutes and not self.config)


class PretrainSettings(HubSettings, ReadSettings, MemorySettings, DeviceSettings, LoopSettings, _NewModelSettings):
    """The settings of `pretrain`."""

    batch_size: int = Field(8, ge=1)
    """Rows of --max-seq-len tokens in an optimiser step."""
    lr: float | None = Field(None, ge=0)
    """The peak learning rate. Default: from the optimiser and the model's width."""
    weight_decay: float = Field(0.1, ge=0)
    """The decay of matrices."""
