"""One optimiser step. Its summed loss is divided once by the step's count, so micro-batches never change a result."""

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
from tiltyard.training.gradients import accumulate, added, clip, join_gradients
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.settings import LoopSettings

_NO_MEMORY = "The device ran out of memory. Earlier checkpoints are intact."
# A gradient that overflows fp16 even under so small a loss scale is not finite at all.
_LEAST_LOSS_SCALE = 2.0**-8


class Diverged(TiltyardError):
    """A loss or a gradient was not finite."""


class Learner:
    """Holds everything that changes as a run goes on."""

    def __init__(self, objective: Objective, settings: LoopSettings) -> None:
        self.objective, self.settings, hardware = objective, settings, objective.hardware
        self.order = Order(objective.size, settings, objective.steps_per_draw, objective.groups)
        self.optimizers, self.schedule = objective.optimizers(settings), objective.schedule(settings, self.order.steps)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self.peaks, self.done = [group["lr"] for group in self._groups()], 0
        self.best_step: int | None = None
        self.best_loss: float | None = None
        self.best_weights: dict[str, Tensor] = {}

    def step(self) -> dict[str, Any]:
        """Returns the step's row of metrics.jsonl."""
        began = time.perf_counter()
        for group, peak in zip(self._groups(), self.peaks, strict=True):
            group["lr"] = peak * self.schedule(self.done)
        row = None
        while row is None:
            work, tally = self._gradient()
            try:
                row = self._update(tally)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # The optimiser's state does not depend on the batches, so smaller ones would not help.
                raise TiltyardError(f"{_NO_MEMORY} Train fewer weights, or use more GPUs with --fsdp.") from error
        seconds = time.perf_counter() - began
        row |= {"lr": self._groups()[0]["lr"], "epoch": self.done / self.order.steps_per_epoch, "seconds": seconds}
        self.objective.after_step(self.done)
        return row | ({"tokens": work.tokens, "tokens_per_second": work.tokens / seconds} if work.tokens else {})

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        figures, choosing = self.objective.evaluate(), self.settings.keep_best and self.done
        if choosing and figures and (self.best_loss is None or figures["eval_loss"] < self.best_loss):
            self.best_step, self.best_loss = self.done, figures["eval_loss"]
            for name, part in self.weights().items():
                self.best_weights[name] = part.clone() if is_sharded(part) else part.to("cpu", copy=True)
        return figures

    def weights(self) -> dict[str, Tensor]:
        """Trainable parameters and the buffers that training may move, such as running means."""
        module = self.objective.module
        saved = module.state_dict().keys()
        buffers = {name: part for name, part in module.named_buffers() if name in saved}
        return {name: part.detach() for name, part in module.named_parameters() if part.requires_grad} | buffers

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, part in self.weights().items():
            part.copy_(weights[name])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _gradient(self) -> tuple[Step, Tally]:
        """If memory runs out on any rank, all of them make the batches smaller and start again."""
        objective = self.objective
        while True:
            torch.manual_seed(seed_of(self.settings.seed, self.done))
            work = tally = None
            try:
                work = objective.step(self.done, self.order.rows(self.done))
                tally = accumulate(objective, work, self.scaler)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # Other ranks may be waiting inside a rollout or a sharded layer, where they cannot be told.
                if ranks.size() > 1 and (work is None or any(map(is_sharded, objective.module.parameters()))):
                    raise TiltyardError(f"{_NO_MEMORY} Lower --micro-batch-tokens, and repeat the command.") from error
            tallies = ranks.gather(tally)
            if work is not None and None not in tallies:
                return work, added([work.tally, *filter(None, tallies)])
            if not (change := objective.shrink()):
                raise TiltyardError(f"{_NO_MEMORY} Use shorter rows, a smaller model, or more GPUs with --fsdp.")
            warn(f"out of memory. Repeating step {self.done + 1} with {change}.")
            objective.hardware.empty_cache()

    def _update(self, tally: Tally) -> dict[str, Any] | None:
        """Apply the gradient and return the step's figures, or return None if the step must be computed again."""
        scaler, loss = self.scaler, tally.pop("loss", (0.0, 0))[0]
        gradients = [part.grad for part in self.objective.module.parameters() if part.grad is not None]
        join_gradients(gradients)
        scaler.scale(torch.zeros((), device=gradients[0].device))  # The scaler must have started, even with no batch.
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        norm = clip(gradients, self.settings.max_grad_norm)
        overflowed = scaler.is_enabled() and math.isfinite(loss) and not math.isfinite(norm)
        if overflowed and scaler.get_scale() > _LEAST_LOSS_SCALE:
            # This is routine in fp16, above all at the start. Skipping the step would leave its rows untrained.
            scaler.update(scaler.get_scale() / 2)
            return None
        if not math.isfinite(loss) or not math.isfinite(norm):
            raise Diverged(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {self.done + 1}. "
                "That step was not applied, and earlier checkpoints are intact. Lower the learning rate."
            )
        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()
        self.done += 1
        means = {name: amount / count for name, (amount, count) in tally.items() if count}
        return {"step": self.done, "loss": loss, "grad_norm": norm} | means
