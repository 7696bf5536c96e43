"""Imitation learning as an `Objective` of the common training loop.

Besides the loss, this holds what is particular to robot training: reading ahead in threads, the optimisers' groups,
and an exponential moving average (EMA) of the weights.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.models.hardware import Hardware
from tiltyard.robot.settings import TrainSettings
from tiltyard.robot.training.batches import BatchLoader, LoadedBatch
from tiltyard.robot.training.validation import MEAN, metric_tag, validate
from tiltyard.training.muon import StackedMuon
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.settings import LoopSettings

# The most batches that a round of validation reads, of the training data and of the held-out data.
_MAX_TRAIN_BATCHES = 10
_MAX_VAL_BATCHES = 1250
_MIN_MUON_SIDE = 16  # Thinner matrices read or write raw coordinates.
_MAX_EMA_DECAY = 0.9999
_TRISTAGE_PEAK_LR = 2e-5
_TRISTAGE_WARMUP_STEPS = 2500
_TRISTAGE_FLAT_STEPS = 5000
_TRISTAGE_DECAY_STEPS = 42_500


class MicroBatch(NamedTuple):
    """The rows of one forward pass, and the step that seeds their random draws."""

    step: int
    rows: tuple[int, ...]


def loop_settings(settings: TrainSettings) -> LoopSettings:
    """Translate 3DFA's flags into the settings of the common loop."""
    return LoopSettings(
        max_steps=settings.train_iters,
        batch_size=settings.batch_size // settings.chunk_size * ranks.size(),
        lr=settings.lr,
        schedule="cosine" if settings.lr_scheduler == "cosine" else "constant",
        warmup=settings.warmup,
        weight_decay=settings.wd,
        max_grad_norm=10,
        seed=settings.seed,
        save_steps=settings.val_freq,
        eval_steps=settings.val_freq,
        report_to=settings.report_to,
        overwrite=settings.overwrite,
    )


class ImitationObjective(Objective):
    """Trains a network to denoise recorded actions. What the loop calls a row is a chunk of `chunk_size` rows."""

    def __init__(self, training: BatchLoader, held_out: BatchLoader | None, hardware: Hardware) -> None:
        settings = training.settings
        self.settings = settings
        self.training = training
        self.held_out = held_out
        self.hardware = hardware
        self.network = training.network.train()
        self.module = self.network
        self.size = -(-len(training.data) // settings.chunk_size)
        self.loop = loop_settings(settings)
        self.forward = torch.compile(self.network, fullgraph=True) if settings.use_compile else self.network
        self.trainable = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        self.ema = {name: weight.detach().clone() for name, weight in self.trainable.items() if settings.use_ema}
        self.best_score = -math.inf
        """The highest `selection_score` on held-out data so far."""
        self.micro_batches_per_rank = 1
        self.readers = ThreadPoolExecutor(max(1, settings.num_workers))
        self._prefetched: dict[MicroBatch, Future[LoadedBatch]] = {}

    def step(self, number: int, rows: Sequence[int]) -> Step:
        self._prefetch_after(number)
        batches = self._micro_batches(number, rows)
        valid_steps = sum(self.training.data.valid[list(batch.rows)].sum().item() for batch in batches)
        return Step(batches, valid_steps)

    def loss(self, batch: MicroBatch) -> tuple[Tensor, Tally]:
        if batch in self._prefetched:
            loaded = self._prefetched.pop(batch).result()
        else:
            loaded = self.training.load(batch.rows, batch.step)
        inputs, targets = self.training.prepare(loaded)
        with self.hardware.autocast():
            losses = self.forward(inputs, targets).sum(0)
        valid_steps = loaded.arrays["valid"].sum().item()
        named_losses = zip(self.network.loss_names, losses.tolist(), strict=True)
        return losses.sum(), {name: (loss, valid_steps) for name, loss in named_losses}

    def shrink(self) -> str | None:
        if self.micro_batches_per_rank * ranks.size() >= self.loop.batch_size:
            return None
        self.micro_batches_per_rank *= 2
        self._prefetched.clear()
        return f"{self.micro_batches_per_rank} micro-batches"

    def evaluate(self) -> dict[str, float]:
        with self.inference_weights():
            by_split = {"train": validate(self.training, self.hardware, _MAX_TRAIN_BATCHES)}
            if self.held_out:
                by_split["val"] = validate(self.held_out, self.hardware, _MAX_VAL_BATCHES)
        logged: dict[str, float] = {}
        for split, by_task in by_split.items():
            for task, metrics in by_task.items():
                logged |= {metric_tag(split, task, name): metrics[name] for name in self.network.metric_names}
                if split == "val" and task == MEAN:
                    logged["eval_loss"] = metrics["loss"]
        return logged

    @contextmanager
    def inference_weights(self) -> Iterator[None]:
        """Within the block, the network is as a robot gets it: with no dropout, and with the EMA if there is one."""
        self._swap_ema()
        self.network.eval()
        try:
            yield
        finally:
            self._swap_ema()
            self.network.train()

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        lr = self.settings.lr
        backbone_lr = self.settings.backbone_lr
        if self.settings.lr_scheduler == "tristage_flower":
            lr = backbone_lr = _TRISTAGE_PEAK_LR

        groups: dict[tuple[bool, bool, bool], list[Tensor]] = defaultdict(list)
        for name, weight in self.trainable.items():
            is_hidden_matrix = (
                name.startswith(("scene.", "head.")) and weight.ndim == 2 and min(weight.shape) >= _MIN_MUON_SIDE
            )
            uses_muon = is_hidden_matrix and self.settings.optimizer == "muon"
            is_backbone = name.startswith("image.") and self.network.image.pretrained
            decays = weight.ndim > 1
            groups[uses_muon, is_backbone, decays].append(weight)

        adamw_groups: list[dict[str, Any]] = []
        muon_groups: list[dict[str, Any]] = []
        for (uses_muon, is_backbone, decays), weights in groups.items():
            group = {
                "params": weights,
                "lr": backbone_lr if is_backbone else lr,
                "weight_decay": self.settings.wd if decays else 0.0,
            }
            if uses_muon:
                muon_groups.append(group)
            else:
                adamw_groups.append(group)
        adamw = torch.optim.AdamW(adamw_groups, betas=(0.9, 0.95), fused=True)
        return [adamw, StackedMuon(muon_groups)] if muon_groups else [adamw]

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        return (
            tristage_schedule if self.settings.lr_scheduler == "tristage_flower" else super().schedule(settings, steps)
        )

    @torch.no_grad()
    def after_step(self, done: int) -> None:
        """Update the EMA. Its decay starts at 0 and rises, so that the random first weights leave no trace."""
        if self.ema:
            decay = min(_MAX_EMA_DECAY, 1 - max(1, done - 1) ** (-2 / 3))
            torch._foreach_lerp_(list(self.ema.values()), list(self.trainable.values()), 1 - decay)

    def state(self) -> dict[str, Tensor]:
        """Return the EMA's weights, and the best score so far, which checkpoints call `record`."""
        return self.ema | {"record": torch.tensor(self.best_score, dtype=torch.float64)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.best_score = state["record"].item()
        for name, average in self.ema.items():
            average.copy_(state.get(name, self.trainable[name].detach()))

    def _prefetch_after(self, step: int) -> None:
        """Start loading this rank's micro-batches of the next `num_workers` steps."""
        order = Order(self.size, self.loop)
        for later in range(step + 1, min(step + 1 + self.settings.num_workers, order.steps)):
            for batch in ranks.mine(self._micro_batches(later, order.rows(later))):
                if batch not in self._prefetched:
                    self._prefetched[batch] = self.readers.submit(self.training.load, batch.rows, batch.step)

    def _micro_batches(self, step: int, chunks: Sequence[int]) -> list[MicroBatch]:
        """Deal a step's chunks out to the micro-batches of all ranks."""
        chunk_size = self.settings.chunk_size
        count = min(len(chunks), self.micro_batches_per_rank * ranks.size())
        batches = []
        for index in range(count):
            rows: list[int] = []
            for chunk in chunks[index::count]:
                rows += range(chunk * chunk_size, min(len(self.training.data), (chunk + 1) * chunk_size))
            batches.append(MicroBatch(step, tuple(rows)))
        return batches

    def _swap_ema(self) -> None:
        for name, average in self.ema.items():
            self.ema[name] = self.trainable[name].data
            self.trainable[name].data = average


def tristage_schedule(step: int) -> float:
    """Return the learning rate as a share of its peak: up from a tenth, then flat, then down to half on a cosine."""
    if step < _TRISTAGE_WARMUP_STEPS:
        return 0.1 + 0.9 * step / _TRISTAGE_WARMUP_STEPS
    steps_of_decay = max(0, step - _TRISTAGE_WARMUP_STEPS - _TRISTAGE_FLAT_STEPS)
    return 0.75 + 0.25 * math.cos(math.pi * min(1, steps_of_decay / _TRISTAGE_DECAY_STEPS))
