"""How a model is loaded, which of its weights are trained, and in how much memory."""

from typing import Literal

from pydantic import Field, field_validator

from tiltyard.core.settings import Settings


class DeviceSettings(Settings):
    """The device, and the type to compute in."""

    cpu: bool = False
    """Use the processor even when there is a GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type to compute in. Trainable weights are always fp32."""


class LoadSettings(DeviceSettings):
    """How a language model's weights are loaded."""

    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    load_in_4bit: bool = False
    """Hold the frozen weights in 4 bits (needs the `qlora` extra)."""
    fsdp: bool = False
    """With several processes, split the model among them instead of giving each a copy."""


class Int8Settings(LoadSettings):
    """The same, for a command that may round the weights."""

    int8: bool = False
    """On a CPU, round a language model's weights to 8-bit integers, which is faster. A duel's king is never rounded."""


class AdapterSettings(Settings):
    """Which weights train: a LoRA adapter's, or all of them."""

    full: bool = False
    """Train every weight instead of a LoRA adapter."""
    lora_r: int = Field(16, ge=1, le=4096)
    """The adapter's rank."""
    lora_alpha: float = Field(32, gt=0)
    """The adapter's update is scaled by alpha / rank."""
    lora_targets: str = "all-linear"
    """Names of the modules to adapt, with commas between."""
    lora_layers: int | None = Field(None, ge=1)
    """Adapt only this many layers, from the top. The backward pass then stops early. Default: all."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _join_targets(cls, targets: object) -> object:
        return ",".join(targets) if isinstance(targets, list | tuple) else targets


class MemorySettings(Settings):
    """How a step is fitted into memory. These change its result only by rounding."""

    micro_batch_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass. Default: from the model and the hardware."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Default: only when they would not fit."""


class TrainableSettings(MemorySettings, AdapterSettings, Int8Settings):
    """All that is needed to load a language model for training."""
