"""The settings of the training loop, which are the same whatever it trains."""

from typing import Any, Literal

from pydantic import Field

from tiltyard.core.settings import Settings

Schedule = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
# The settings that may change when a run is resumed. A change to any other is refused.
RESUMABLE = (
    "out",
    "overwrite",
    "epochs",
    "max_steps",
    "save_steps",
    "keep_checkpoints",
    "report_to",
    "cpu",
    "fsdp",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "trust_remote_code",
    "push_to_hub",
    "public",
)


class LoopSettings(Settings):
    """How long and how fast to train, and how often to evaluate and save."""

    epochs: float = Field(1, gt=0)
    """Passes over the data."""
    max_steps: int | None = Field(None, ge=1)
    """Train for exactly this many optimiser steps, whatever --epochs says."""
    batch_size: int = Field(8, ge=1)
    """Rows (or pairs) in an optimiser step."""
    lr: float | None = Field(None, ge=0)
    """The peak learning rate. The default depends on the command, the model's size and --full."""
    schedule: Schedule = "cosine"
    """How the learning rate changes after warm-up."""
    schedule_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the schedule, as transformers names them."""
    warmup: float = Field(0.05, ge=0)
    """Warm-up, in steps or as a fraction of them."""
    weight_decay: float = Field(0, ge=0)
    """AdamW's decay, for matrices only."""
    max_grad_norm: float = Field(1, ge=0)
    """Clip the gradient to this norm; 0 turns clipping off."""
    seed: int = Field(0, ge=0)
    """Seeds the order of the rows, the held-out set and every random draw."""
    shuffle: bool = True
    """Shuffle the rows in each epoch."""
    save_steps: int = Field(100, ge=0)
    """Steps between checkpoints; 0 saves only at the end."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints to keep."""
    eval_steps: int | None = Field(None, ge=0)
    """Steps between held-out evaluations; 0 for none. Default: four in a run."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss."""
    report_to: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Also send metrics here."""
    overwrite: bool = False
    """Discard the run in the folder and start again."""
