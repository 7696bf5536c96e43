"""An `Objective` is what a training method supplies to the shared loop.

A training method implements two things. `step` only prepares a step: it turns some row numbers into micro-batches, and
counts what the loss is a mean over, such as trained tokens or rows. `loss` returns the summed loss of one micro-batch.
`Learner.step` (`learner.py`) then updates the weights, to minimise

    sum(objective.loss(batch) for batch in step.batches) / step.count

Every micro-batch is divided by the count of the whole step, so it does not matter how the step is cut into
micro-batches, or how those are shared among processes. The rest of `Objective` is optional.
"""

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

# Metrics to log, each as (sum, count), such as {"accuracy": (7, 8)}. The loop adds up both numbers over a step's
# micro-batches and processes, and logs their quotient.
Tally = dict[str, tuple[float, float]]


@dataclass
class Step:
    """The micro-batches of one optimiser step.

    Every process (or "rank") prepares the same `Step`, and computes the loss of its own share of the batches.
    """

    batches: Sequence[Any]
    """The micro-batches, in whatever form the objective's `loss` takes."""
    count: float
    """What the summed loss is divided by, such as the number of trained tokens in all of the batches."""
    tokens: int = 0
    """The number of tokens in the step. It is used only to log throughput."""
    tally: Tally = field(default_factory=dict)
    """Metrics that are known before any loss is computed, such as the rewards of sampled answers."""


class Objective(ABC):
    """A model together with its data and its loss. A subclass sets the attributes, and implements `step` and `loss`."""

    module: nn.Module
    """The module that holds every trainable parameter. The loop never calls its `train()` or `eval()`."""
    hardware: Hardware
    """The device and the precision that the module runs in."""
    size: int
    """The number of training rows."""
    steps_per_draw: int = 1
    """How many consecutive steps are given the same rows. GRPO uses this to train several times on one rollout."""
    groups: tuple[int, ...] = ()
    """For each row, the index of the first row of its group, such as the rows about one image. Shuffling keeps a group
    together. Empty if there are no groups."""

    # What every method implements.

    @abstractmethod
    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Return the micro-batches of step `number`, counted from 0, which trains on the rows with these indices.

        An objective may order each epoch itself and ignore `rows`, as an encoder's does to sort them by length.

        Seed any randomness by the step and the row, so that a resumed run repeats an unbroken one.
        """

    @abstractmethod
    def loss(self, batch: Any) -> tuple[Tensor, Tally]:
        """Return one micro-batch's loss, as a scalar that is a sum and not a mean, and its metrics to log."""

    # How it is optimised and evaluated.

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        """Return optimisers that together cover every trainable parameter. Checkpoints depend on their order."""
        return [adamw(self.module.parameters(), settings)]

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        """Return a function from a step's number to the factor on every learning rate, in a run of `steps` steps."""
        return standard_schedule(settings, steps)

    def evaluate(self) -> dict[str, float]:
        """Return metrics on untrained rows, each named `eval_*`. --keep-best keeps the step of lowest `eval_loss`."""
        return {}

    # Hooks that the loop calls.

    def start(self, run: Run, settings: LoopSettings) -> None:  # noqa: B027
        """Prepare to train. The run's folder is open, and no checkpoint has yet replaced the initial weights."""

    def after_step(self, done: int) -> None:  # noqa: B027
        """React to the end of a step, when `done` steps are complete. It precedes any evaluation or checkpoint."""

    def shrink(self) -> str | None:
        """Make micro-batches smaller after memory ran out. Return what changed, in words, or None if nothing can."""
        return None

    def lockstep(self) -> AbstractContextManager[list[Tensor]]:
        """Return the context that keeps the ranks in lockstep during each micro-batch's forward passes.

        The ranks of a sharded model must all make the same number of passes. A rank with less work makes dummy passes,
        and the context yields a zero for each. Those are added to the loss, so that the backward passes match too.
        """
        return nullcontext([])

    # What it adds to a checkpoint.

    def state(self) -> dict[str, Tensor]:
        """Return whatever a resumed run needs besides the trainable weights and the optimisers' state."""
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Load what `state` returned."""


class LanguageObjective(Objective):
    """The base of objectives that train a `LanguageModel`, which manages its own memory and sharding."""

    def __init__(self, model: LanguageModel, size: int) -> None:
        self.model = model
        self.module = model
        self.hardware = model.hardware
        self.size = size

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Record which implementation of the forward pass this run uses, and what its products are rounded to."""
        route = self.model.route
        arithmetic = route.linears.arithmetic if route.linears else self.hardware.precision
        run.update(path=route.path, arithmetic=arithmetic, in_int8=route.sampling == "int8")

    def shrink(self) -> str | None:
        """Let the model choose how to use less memory."""
        return self.model.memory.shrink()

    def lockstep(self) -> AbstractContextManager[list[Tensor]]:
        """Return the model's own context, which does nothing unless the model is sharded."""
        return self.model.lockstep(learning=True)
