"""One optimiser step.

`Learner.step` sets the learning rate, accumulates the gradient over the step's micro-batches, sums it over the ranks,
clips it and applies it. Each micro-batch's summed loss is divided by the count of the whole step, so micro-batches and
ranks change nothing but rounding. The backward pass and that division are in `accumulate_gradients` (`gradients.py`),
and `loop.py` calls `step` until the run ends.

A step is computed again if memory runs out, or if its gradient overflows fp16. It is never skipped, which would leave
its rows untrained.
"""

import math
import time
from typing import Any

import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.models.hardware import is_out_of_memory
from tiltyard.models.sharded import is_sharded
from tiltyard.training.gradients import accumulate_gradients, clip_gradients, sum_over_ranks, sum_tallies
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.settings import LoopSettings

_OUT_OF_MEMORY = "The device ran out of memory. Earlier checkpoints are intact."
# A gradient that overflows fp16 even under so small a loss scale is not finite at all.
_MIN_LOSS_SCALE = 2.0**-8


class Diverged(TiltyardError):
    """A loss or a gradient was not finite."""


class Learner:
    """Trains an `Objective`, one step at a time. It holds all that changes as a run goes on, which checkpoints save."""

    def __init__(self, objective: Objective, settings: LoopSettings) -> None:
        self.objective = objective
        self.settings = settings
        self.order = Order(objective.size, settings, objective.steps_per_draw, objective.groups)
        self.optimizers = objective.optimizers(settings)
        self.schedule = objective.schedule(settings, self.order.steps)
        self.peak_lrs = [group["lr"] for group in self._param_groups()]

        # Only fp16 needs its loss scaled. In any other precision the scaler's methods pass straight through.
        hardware = objective.hardware
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)

        # The number of finished steps, which is also the number of the next step, counted from 0.
        self.done = 0

        # With --keep-best, the step that has had the lowest held-out loss so far.
        self.best_step: int | None = None
        self.best_loss: float | None = None
        self.best_weights: dict[str, Tensor] = {}

    def step(self) -> dict[str, Any]:
        """Take one optimiser step, and return its metrics, which become a row of metrics.jsonl."""
        start_time = time.perf_counter()
        for group, peak_lr in zip(self._param_groups(), self.peak_lrs, strict=True):
            group["lr"] = peak_lr * self.schedule(self.done)

        metrics = None
        while metrics is None:  # This repeats only after an overflow in fp16.
            step, tally = self._compute_gradient()
            try:
                metrics = self._apply_gradient(tally)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # The optimiser's state does not depend on the batches, so smaller ones would not help.
                raise TiltyardError(f"{_OUT_OF_MEMORY} Train fewer weights, or use more GPUs with --fsdp.") from error

        seconds = time.perf_counter() - start_time
        metrics["lr"] = self._param_groups()[0]["lr"]
        metrics["epoch"] = self.done / self.order.steps_per_epoch
        metrics["seconds"] = seconds
        if step.tokens:
            metrics["tokens"] = step.tokens
            metrics["tokens_per_second"] = step.tokens / seconds
        self.objective.after_step(self.done)
        return metrics

    def shorten(self, steps: int) -> None:
        """End the run after this many steps, which must be more than are done. The schedule then spans only those."""
        self.order.settings = self.settings.changed(max_steps=steps)
        self.schedule = self.objective.schedule(self.order.settings, steps)

    def _compute_gradient(self) -> tuple[Step, Tally]:
        """Leave this rank's share of the gradient in the module. Return the step, and its metrics from all ranks.

        If memory runs out on any rank, all of them make their micro-batches smaller and start the step again.
        """
        objective = self.objective
        while True:
            # Dropout then depends on the step alone, so a repeated or resumed step draws the same numbers.
            torch.manual_seed(seed_of(self.settings.seed, self.done))
            step = None
            tally = None
            try:
                step = objective.step(self.done, self.order.rows(self.done))
                tally = accumulate_gradients(objective, step, self.scaler)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # Other ranks may be waiting inside a rollout or a sharded layer, where they cannot be told to retry.
                if ranks.size() > 1 and (step is None or self._is_sharded()):
                    remedy = "Lower --micro-batch-tokens, and repeat the command."
                    raise TiltyardError(f"{_OUT_OF_MEMORY} {remedy}") from error

            # A rank that ran out of memory has no tally.
            rank_tallies = ranks.gather(tally)
            finished = [rank_tally for rank_tally in rank_tallies if rank_tally is not None]
            if step is not None and len(finished) == len(rank_tallies):
                return step, sum_tallies([step.tally, *finished])

            change = objective.shrink()
            if not change:
                raise TiltyardError(f"{_OUT_OF_MEMORY} Use shorter rows, a smaller model, or more GPUs with --fsdp.")
            warn(f"out of memory. Repeating step {self.done + 1} with {change}.")
            objective.hardware.empty_cache()

    def _apply_gradient(self, tally: Tally) -> dict[str, Any] | None:
        """Update the weights and return the step's metrics, or return None if the step must be computed again."""
        scaler = self.scaler
        loss, _ = tally.pop("loss", (0.0, 0))  # It has already been divided by the step's count.
        gradients = [parameter.grad for parameter in self.objective.module.parameters() if parameter.grad is not None]
        sum_over_ranks(gradients)

        # The scaler initialises itself when it first scales a loss, and this rank may have had no batch.
        scaler.scale(torch.zeros((), device=gradients[0].device))
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        grad_norm = clip_gradients(gradients, self.settings.max_grad_norm)

        # An overflow is routine in fp16, above all in the first steps. Try again with half the loss scale.
        overflowed = scaler.is_enabled() and math.isfinite(loss) and not math.isfinite(grad_norm)
        if overflowed and scaler.get_scale() > _MIN_LOSS_SCALE:
            scaler.update(scaler.get_scale() / 2)
            return None
        if not math.isfinite(loss) or not math.isfinite(grad_norm):
            quantity = "gradient" if math.isfinite(loss) else "loss"
            raise Diverged(
                f"The {quantity} is not finite at step {self.done + 1}. "
                "That step was not applied, and earlier checkpoints are intact. Lower the learning rate."
            )

        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()
        self.done += 1

        means = {name: total / count for name, (total, count) in tally.items() if count}
        return {"step": self.done, "loss": loss, "grad_norm": grad_norm} | means

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """Return the held-out metrics. With --keep-best, also keep a copy of the weights if they are the best yet."""
        metrics = self.objective.evaluate()
        # The untrained model is evaluated too, but is never the one to keep.
        is_candidate = self.settings.keep_best and self.done > 0 and bool(metrics)
        if is_candidate and (self.best_loss is None or metrics["eval_loss"] < self.best_loss):
            self.best_step = self.done
            self.best_loss = metrics["eval_loss"]
            for name, weight in self.weights().items():
                self.best_weights[name] = weight.clone() if is_sharded(weight) else weight.to("cpu", copy=True)
        return metrics

    def weights(self) -> dict[str, Tensor]:
        """Return the trainable parameters and the buffers that training may move, such as running means, uncopied."""
        module = self.objective.module
        persistent = module.state_dict().keys()
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in persistent}
        trainable = {name: weight.detach() for name, weight in module.named_parameters() if weight.requires_grad}
        return trainable | buffers

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Copy tensors that are named as in `weights()` into the module."""
        for name, weight in self.weights().items():
            weight.copy_(weights[name])

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _is_sharded(self) -> bool:
        return any(is_sharded(parameter) for parameter in self.objective.module.parameters())
