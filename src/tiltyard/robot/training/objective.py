"""Imitation, as the common loop sees it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.models.hardware import Hardware
from tiltyard.robot.settings import TrainSettings
from tiltyard.robot.training.batches import BatchLoader, LoadedBatch
from tiltyard.robot.training.validation import MEAN, validate
from tiltyard.training.muon import StackedMuon
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.settings import LoopSettings

_TRAIN_BATCHES, _VAL_BATCHES = 10, 1250
_TRISTAGE_PEAK = 2e-5
_MUON_SIDE = 16  # Thinner matrices read or write raw coordinates.


def loop_of(settings: TrainSettings) -> LoopSettings:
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


class Imitation(Objective):
    """The loop's rows are runs of `chunk_size` rows of the store."""

    def __init__(self, training: BatchLoader, held_out: BatchLoader | None, hardware: Hardware) -> None:
        self.training, self.held_out, self.hardware = training, held_out, hardware
        self.settings = settings = training.settings
        self.module = self.network = training.network.train()
        self.size = -(-len(training.store) // settings.chunk_size)
        self.loop = loop_of(settings)
        self.forward = torch.compile(self.network, fullgraph=True) if settings.use_compile else self.network
        self.trainable = {name: part for name, part in self.network.named_parameters() if part.requires_grad}
        self.average = {name: part.detach().clone() for name, part in self.trainable.items() if settings.use_ema}
        self.record = -math.inf
        """The best held-out `merit` so far."""
        self.pieces = 1
        """Micro-batches on each rank."""
        self.readers = ThreadPoolExecutor(max(1, settings.num_workers))
        self._ahead: dict[tuple[int, tuple[int, ...]], Future[LoadedBatch]] = {}

    def step(self, number: int, rows: Sequence[int]) -> Step:
        order = Order(self.size, self.loop)
        for later in range(number + 1, min(number + 1 + self.settings.num_workers, order.steps)):
            for cut in ranks.mine(self._cuts(order.rows(later))):
                if (later, cut) not in self._ahead:
                    self._ahead[later, cut] = self.readers.submit(self.training.load, cut, later)
        cuts, valid = self._cuts(rows), self.training.store.valid
        return Step([(number, cut) for cut in cuts], sum(valid[list(cut)].sum().item() for cut in cuts))

    def loss(self, batch: tuple[int, tuple[int, ...]]) -> tuple[Tensor, Tally]:
        step, rows = batch
        loaded = self._ahead.pop(batch).result() if batch in self._ahead else self.training.load(rows, step)
        inputs, targets = self.training.prepare(loaded)
        with self.hardware.autocast():
            losses = self.forward(inputs, targets).sum(0)
        parts = zip(self.network.losses, losses.tolist(), strict=True)
        return losses.sum(), {name: (loss, loaded.arrays["valid"].sum().item()) for name, loss in parts}

    def shrink(self) -> str | None:
        if self.pieces * ranks.size() >= self.loop.batch_size:
            return None
        self.pieces *= 2
        self._ahead.clear()
        return f"{self.pieces} micro-batches"

    def evaluate(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        splits = (("train", self.training, _TRAIN_BATCHES), ("val", self.held_out, _VAL_BATCHES))
        with self.deployed():
            for split, batches, most in splits:
                for task, found in validate(batches, self.hardware, most).items() if batches else ():
                    group = f"{split}-losses/mean" if task == MEAN else f"{split}-loss/{task}"
                    figures |= {f"{group}/{name}": found[name] for name in self.network.metrics}
                    figures |= {"eval_loss": found["loss"]} if (split, task) == ("val", MEAN) else {}
        return figures

    @contextmanager
    def deployed(self) -> Iterator[None]:
        """The network as a robot gets it: no dropout, and the averaged weights if there are any."""
        self._swap()
        self.network.eval()
        try:
            yield
        finally:
            self._swap()
            self.network.train()

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        own = self.settings
        lr, backbone_lr = (_TRISTAGE_PEAK,) * 2 if own.lr_scheduler == "tristage_flower" else (own.lr, own.backbone_lr)
        groups: dict[tuple[bool, bool, bool], list[Tensor]] = defaultdict(list)
        for name, part in self.trainable.items():
            backbone = name.startswith("image.") and self.network.image.pretrained
            inner = name.startswith(("scene.", "head.")) and part.ndim == 2 and min(part.shape) >= _MUON_SIDE
            groups[inner and own.optimizer == "muon", backbone, part.ndim > 1].append(part)
        plain, matrices = list[dict[str, Any]](), list[dict[str, Any]]()
        for (muon, backbone, decays), parts in groups.items():
            group = {"params": parts, "lr": backbone_lr if backbone else lr, "weight_decay": own.wd * decays}
            (matrices if muon else plain).append(group)
        adamw = torch.optim.AdamW(plain, betas=(0.9, 0.95), fused=True)
        return [adamw, StackedMuon(matrices)] if matrices else [adamw]

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        return tristage if self.settings.lr_scheduler == "tristage_flower" else super().schedule(settings, steps)

    @torch.no_grad()
    def after_step(self, done: int) -> None:
        if self.average:
            decay = min(0.9999, 1 - max(1, done - 1) ** (-2 / 3))
            torch._foreach_lerp_(list(self.average.values()), list(self.trainable.values()), 1 - decay)

    def state(self) -> dict[str, Tensor]:
        return self.average | {"record": torch.tensor(self.record, dtype=torch.float64)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.record = state["record"].item()
        for name, part in self.average.items():
            part.copy_(state.get(name, self.trainable[name].detach()))

    def _cuts(self, chunks: Sequence[int]) -> list[tuple[int, ...]]:
        size, total = self.settings.chunk_size, len(self.training.store)
        count = min(len(chunks), self.pieces * ranks.size())
        shares = (chunks[at::count] for at in range(count))
        return [tuple(row for at in share for row in range(at * size, min(total, (at + 1) * size))) for share in shares]

    def _swap(self) -> None:
        for name, average in self.average.items():
            self.trainable[name].data, self.average[name] = average, self.trainable[name].data


def tristage(step: int) -> float:
    """As a share of the peak: up from a tenth over 2,500 steps, flat for 5,000, then down to half over 42,500."""
    if step < 2500:
        return 0.1 + 0.9 * step / 2500
    return 0.75 + 0.25 * math.cos(math.pi * min(1, max(0, step - 7500) / 42_500))
