"""The settings of an upload and of an export."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from tiltyard.arena.settings import Tolerance
from tiltyard.core.settings import Settings
from tiltyard.data.settings import Source


class HubSettings(Settings):
    """Whether and where a command uploads the model that it makes."""

    push_to_hub: str | None = Field(None, pattern=r"^([\w.-]+/)?[\w.-]+$")
    """Upload the result to this Hub repository, with a model card, unless its verdict is no-go."""
    public: bool = False
    """Make a new Hub repository public. It is private otherwise."""


class MergeSettings(HubSettings):
    """How an adapter is merged into its base. Every command that exports shares these."""

    base: str | Path | None = None
    """The weights to merge into. Default: those the adapter was trained on."""
    drift: bool = True
    """Reload the export and compare it with the adapter. This loads each model whole."""
    cpu: bool = False
    """Measure the drift on the processor even when there is a GPU."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    overwrite: bool = False
    """Replace a different model in the folder."""


class ExportSettings(MergeSettings):
    """The settings of `tiltyard export`."""

    model: str | Path | None = None
    """What to export: an adapter to merge, a fully trained model or an encoder."""
    adapter: str | Path | None = None
    """The same as --model."""
    out: Path
    """The folder to write."""
    genesis: str | Path | None = None
    """The model whose tensor names, dtypes and metadata files the export keeps. Default: the base."""
    gguf: bool = False
    """Also write a GGUF file for llama.cpp, and a Modelfile for Ollama (needs the `gguf` extra)."""
    gguf_type: Literal["F16", "Q8_0"] | None = None
    """How the GGUF file stores matrices. Naming one implies --gguf. Default: F16."""
    onnx: bool = False
    """Also write an encoder as model.onnx, which runs without torch (needs the `onnx` extra)."""
    int8: bool = True
    """Round model.onnx to 8 bits, if a duel against the model proves that no worse."""
    data: Source = None
    """The rows of that duel. Default: those that the model's run held out."""
    tolerance: Tolerance = None
    """The loss that this duel must rule out. Default: 1%, or for scores 2% of their standard deviation."""

    @property
    def source(self) -> str | Path:
        """The model, under whichever flag it was given."""
        return self.model or self.adapter or ""

    @model_validator(mode="after")
    def _require_one_model(self) -> Self:
        if (self.model is None) == (self.adapter is None):
            raise ValueError("name what to export with --model, once")
        if not self.onnx and (self.data is not None or self.tolerance is not None):
            raise ValueError("--data and --tolerance are for the duel of an int8 graph. Pass --onnx too")
        return self

    @field_serializer("data")
    def _name_data(self, data: Source) -> str | None:
        return None if data is None else str(data) if isinstance(data, str | Path) else "<rows in memory>"

    @field_validator("gguf_type", mode="before")
    @classmethod
    def _accept_any_case(cls, gguf_type: object) -> object:
        return gguf_type.upper() if isinstance(gguf_type, str) else gguf_type
