"""Any loss that is a function of whole rows. DPO is one, and `tiltyard.train` takes the user's own."""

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
from tiltyard.training.gradients import added
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Columns of metrics.jsonl that the loop writes itself.
_TAKEN = {"step", "loss", "grad_norm", "lr", "epoch", "seconds", "tokens", "tokens_per_second"}


class _Batch(NamedTuple):
    indices: list[int]
    mean_length: float


class RowLoss(LanguageObjective):
    """Held-out rows are numbered after the others."""

    def __init__(
        self, function: Callable[..., Any], model: LanguageModel, rows: Sequence[Example], held_out: Sequence[Example]
    ) -> None:
        super().__init__(model, len(rows))
        self.function, every = function, range(len(rows) + len(held_out))
        self.rows = LazyMap(lambda at: rows[at] if at < len(rows) else held_out[at - len(rows)], every)
        self.held_out = list(range(self.size, len(self.rows)))
        self.wants = {key for key, part in inspect.signature(function).parameters.items() if part.default is part.empty}
        self.reference = torch.full((len(self.rows), len(self.rows[0].sides)), torch.nan)

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Compute the reference, for the rows that the run will reach. No checkpoint has been loaded yet."""
        super().start(run, settings)
        if "reference" not in self.wants:
            return
        path, began = run.path / "reference.safetensors", time.perf_counter()
        order = Order(self.size, settings, groups=self.groups)
        with suppress(FileNotFoundError, SafetensorError):  # Whatever is missing is computed.
            self.reference.copy_(load(path.read_bytes())["logprobs"])
        draws = [order.rows(step) for step in range(min(order.steps, order.steps_per_epoch))]
        draws += [self.held_out] * (settings.eval_steps != 0)
        if missing := [rows for rows in draws if self.reference[rows].isnan().any()]:
            with progress("reference", sum(map(len, missing))) as advance:
                for rows in missing:
                    scored = self.model.score_together([self.rows[at].branches for at in rows])
                    for at, parts in zip(rows, scored, strict=True):
                        self.reference[at] = torch.stack([side.sum() for side in by_side(self.rows[at], iter(parts))])
                    advance(len(rows))
            write_bytes(
                path, save({"logprobs": self.reference}, {"format_version": str(REFERENCE_LOGPROBS_VERSION)}), "named"
            )
            run.update(reference_seconds=time.perf_counter() - began)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        units = [self.learnt(self.rows[at]) for at in rows]
        length = sum(branch.count for at in rows for branch in self.rows[at].sides[0]) / len(rows)
        batches = [_Batch([rows[at] for at in cut], length) for cut in self.model.cut(units)]
        return Step(batches, len(rows), sum(len(branch) for unit in units for branch in unit))

    def learnt(self, row: Example) -> list[Branch]:
        """The branches that the loss computes."""
        return row.branches

    def loss(self, batch: _Batch) -> tuple[Tensor, Tally]:
        rows, reference = [self.rows[at] for at in batch.indices], self.reference[batch.indices]
        offered = {"reference": reference.to(self.hardware.device), "mean_length": batch.mean_length}
        given = self.function(self.model, rows, **{key: offered[key] for key in offered.keys() & self.wants})
        losses, figures = given if isinstance(given, tuple) else (given, {})
        shaped = all(isinstance(part, Tensor) and part.shape == (len(rows),) for part in (losses, *figures.values()))
        if not shaped or (torch.is_grad_enabled() and not losses.requires_grad) or figures.keys() & _TAKEN:
            raise TiltyardError(
                "The loss must return a tensor with one value for each row, computed from `tiltyard.logprobs`. "
                f"It may add a dict of such tensors to log, under names other than {', '.join(sorted(_TAKEN))}."
            )
        return losses.sum(), {name: (part.sum().item(), len(rows)) for name, part in figures.items()}

    def evaluate(self) -> dict[str, float]:
        def work(batches: Sequence[_Batch]) -> list[Tally]:
            with self.model.in_step():
                return [{"loss": (total.item(), 0)} | tally for total, tally in map(self.loss, batches)]

        tally = added(ranks.spread(work, self.step(0, self.held_out).batches)) if self.held_out else {}
        return {f"eval_{name}": total / len(self.held_out) for name, (total, _) in tally.items()}
