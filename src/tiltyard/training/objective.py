"""What the loop asks of a method: batches, and a summed loss with its count."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.engine.model import LanguageModel
from tiltyard.models.hardware import Hardware
from tiltyard.training.optimizers import adamw, standard_schedule
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# A figure to log as (sum, count). The loop adds both over a step, and divides once.
Tally = dict[str, tuple[float, float]]


@dataclass
class Step:
    """The work of one optimiser step. Its loss is the sum of its batches' losses, divided by `count`.

    Every rank prepares the same batches, and computes those that are dealt to it.
    """

    batches: Sequence[Any]
    count: float
    tokens: int = 0
    tally: Tally = field(default_factory=dict)


class Objective(ABC):
    module: nn.Module
    """Holds every trainable parameter. The loop leaves its training mode alone."""
    hardware: Hardware
    size: int
    """The number of rows."""
    steps_per_draw: int = 1
    """How many steps in a row are given the same rows."""
    groups: tuple[int, ...] = ()
    """As `Order` takes them."""

    def start(self, run: Run, settings: LoopSettings) -> None:  # noqa: B027
        """Called once the run's folder is open, while the weights are still those that the run began with."""

    @abstractmethod
    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Prepare step `number`, counted from 0. Seed any randomness by the step and the row."""

    @abstractmethod
    def loss(self, batch: Any) -> tuple[Tensor, Tally]:
        """A batch's summed loss."""

    def shrink(self) -> str | None:
        """Make batches smaller after memory ran out, and say how. None if they cannot be."""
        return None

    def in_step(self) -> AbstractContextManager[list[Tensor]]:
        """Goes around each batch's forward passes. The tensors that it yields are added to the loss."""
        return nullcontext([])

    def evaluate(self) -> dict[str, float]:
        """Held-out figures, named `eval_*`. The lowest `eval_loss` marks the best weights."""
        return {}

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return [adamw(self.module.parameters(), settings)]

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        """The factor on every learning rate at a step."""
        return standard_schedule(settings, steps)

    def after_step(self, done: int) -> None:  # noqa: B027
        """Called when `done` steps are complete, before any evaluation or checkpoint."""

    def state(self) -> dict[str, Tensor]:
        """Whatever a resumed run needs besides trainable weights and optimisers."""
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """The inverse of `state`."""


class LanguageObjective(Objective):
    def __init__(self, model: LanguageModel, size: int) -> None:
        self.module = self.model = model
        self.hardware, self.size = model.hardware, size

    def start(self, run: Run, settings: LoopSettings) -> None:
        run.update(path=self.model.route.path)

    def shrink(self) -> str | None:
        return self.model.memory.shrink()

    def in_step(self) -> AbstractContextManager[list[Tensor]]:
        return self.model.in_step(learning=True)
