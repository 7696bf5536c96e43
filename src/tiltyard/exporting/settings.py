"""The settings of an upload and of an export."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from tiltyard.core.settings import Settings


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

    adapter: str | Path
    """The adapter to merge, or a fully trained model."""
    out: Path
    """The folder to write."""
    genesis: str | Path | None = None
    """The model whose tensor names, dtypes and metadata files the export keeps. Default: the base."""
    gguf: bool = False
    """Also write a GGUF file for llama.cpp, and a Modelfile for Ollama (needs the `gguf` extra)."""
    gguf_type: Literal["F16", "Q8_0"] | None = None
    """How the GGUF file stores matrices. Naming one implies --gguf. Default: F16."""

    @field_validator("gguf_type", mode="before")
    @classmethod
    def _accept_any_case(cls, gguf_type: object) -> object:
        return gguf_type.upper() if isinstance(gguf_type, str) else gguf_type
