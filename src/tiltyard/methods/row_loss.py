"""The objective for any loss that is a function of whole rows. DPO is one, and `tiltyard.train` takes the user's own.

Such a loss often compares the model with the one that training began with. That reference needs no second model: its
log-probabilities are computed once, before the first step, and stored in the run's folder.
"""

import inspect
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.records import REFERENCE_LOGPROBS_VERSION
from tiltyard.core.storage import write_bytes
from tiltyard.data.cache.row_cache import LazyMap
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.model import LanguageModel, by_side
from tiltyard.training.gradients import sum_tallies
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Columns of metrics.jsonl that the loop writes itself.
_RESERVED_NAMES = {"step", "loss", "grad_norm", "lr", "epoch", "seconds", "tokens", "tokens_per_second"}


class _MicroBatch(NamedTuple):
    """The rows of one call of the loss."""

    rows: list[int]
    mean_length: float
    """The mean number of trained tokens in a row's first side, over the whole step."""


class RowLoss(LanguageObjective):
    """An objective that calls `function(model, examples)` for each row's loss. `research.train` has the contract.

    Held-out rows are numbered after the training rows, so that one table holds the reference of both.
    """

    def __init__(
        self, function: Callable[..., Any], model: LanguageModel, train: Sequence[Example], held_out: Sequence[Example]
    ) -> None:
        super().__init__(model, len(train))

        def example_at(row: int) -> Example:
            return train[row] if row < len(train) else held_out[row - len(train)]

        self.function = function
        self.examples = LazyMap(example_at, range(len(train) + len(held_out)))
        self.held_out = list(range(self.size, len(self.examples)))
        parameters = inspect.signature(function).parameters.values()
        self.required_parameters = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
        # The starting model's summed log-probabilities, shaped [row, side]. NaN marks those not computed.
        self.reference = torch.full((len(self.examples), len(self.examples[0].sides)), torch.nan)

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Compute the reference, for the rows that the run will reach. No checkpoint has been loaded yet."""
        super().start(run, settings)
        if "reference" not in self.required_parameters:
            return
        began = time.perf_counter()
        path = run.path / "reference.safetensors"
        with suppress(FileNotFoundError, SafetensorError):  # Whatever is missing is computed.
            self.reference.copy_(load(path.read_bytes())["logprobs"])

        order = Order(self.size, settings, groups=self.groups)
        batches = [order.rows(step) for step in range(min(order.steps, order.steps_per_epoch))]
        if settings.eval_steps != 0:
            batches.append(self.held_out)
        missing = [rows for rows in batches if self.reference[rows].isnan().any()]
        if not missing:
            return

        with progress("reference", sum(map(len, missing))) as advance:
            for rows in missing:
                self._compute_reference(rows)
                advance(len(rows))
        metadata = {"format_version": str(REFERENCE_LOGPROBS_VERSION)}
        write_bytes(path, save({"logprobs": self.reference}, metadata), kind="named")
        run.update(reference_seconds=time.perf_counter() - began)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Cut the rows into micro-batches. A row is never divided."""
        branches_by_row = [self.trained_branches(self.examples[row]) for row in rows]
        first_sides = [self.examples[row].sides[0] for row in rows]
        mean_length = sum(branch.count for side in first_sides for branch in side) / len(rows)
        batches = [_MicroBatch([rows[index] for index in cut], mean_length) for cut in self.model.cut(branches_by_row)]
        tokens = sum(len(branch) for branches in branches_by_row for branch in branches)
        return Step(batches, count=len(rows), tokens=tokens)

    def trained_branches(self, example: Example) -> list[Branch]:
        """Return the branches that the loss computes, which decide how much memory a row takes."""
        return example.branches

    def loss(self, batch: _MicroBatch) -> tuple[Tensor, Tally]:
        """Call the function, and check what it returns."""
        examples = [self.examples[row] for row in batch.rows]
        offered = {"reference": self.reference[batch.rows].to(self.hardware.device), "mean_length": batch.mean_length}
        arguments = {name: value for name, value in offered.items() if name in self.required_parameters}
        returned = self.function(self.model, examples, **arguments)
        losses, figures = returned if isinstance(returned, tuple) else (returned, {})
        _check_returned(losses, figures, len(examples))
        return losses.sum(), {name: (values.sum().item(), len(examples)) for name, values in figures.items()}

    def evaluate(self) -> dict[str, float]:
        """Return the mean of the loss, and of each figure, over the held-out rows."""
        if not self.held_out:
            return {}

        def measure(batches: Sequence[_MicroBatch]) -> list[Tally]:
            with self.model.lockstep():
                return [{"loss": (total.item(), 0)} | tally for total, tally in map(self.loss, batches)]

        tally = sum_tallies(ranks.spread(measure, self.step(0, self.held_out).batches))
        return {f"eval_{name}": total / len(self.held_out) for name, (total, _) in tally.items()}

    def _compute_reference(self, rows: Sequence[int]) -> None:
        examples = [self.examples[row] for row in rows]
        scored = self.model.score_together([example.branches for example in examples])
        for row, example, branch_logprobs in zip(rows, examples, scored, strict=True):
            sides = by_side(example, iter(branch_logprobs))
            self.reference[row] = torch.stack([side.sum() for side in sides])


def _check_returned(losses: Any, figures: dict[str, Any], rows: int) -> None:
    """Refuse a loss that cannot be trained on, or figures that cannot be logged."""
    one_per_row = all(isinstance(values, Tensor) and values.shape == (rows,) for values in (losses, *figures.values()))
    trainable = one_per_row and (losses.requires_grad or not torch.is_grad_enabled())
    if not trainable or figures.keys() & _RESERVED_NAMES:
        raise TiltyardError(
            "The loss must return a tensor with one value for each row, computed from `tiltyard.logprobs`. "
            f"It may add a dict of such tensors to log, under names other than {', '.join(sorted(_RESERVED_NAMES))}."
        )
