"""Train an encoder to pick a label."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tiltyard.data.examples import Example
from tiltyard.generation.classifier import BATCH_TOKENS, in_batches, like_lengths
from tiltyard.generation.labelling import FEWEST_TO_CALIBRATE, best_temperature
from tiltyard.methods.finetune import remember
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.optimizers import with_quick_head
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Rows are sorted by length within this many batches, which saves most padding and keeps the batches mixed.
_POOL = 16


class Classification(Objective):
    module: Encoder

    def __init__(self, data: Prepared, settings: FinetuneSettings, seed: int) -> None:
        self.data = data
        self.size = len(data.train)
        hardware = choose_hardware(settings.cpu, settings.precision)
        torch.manual_seed(seed)
        self.module = Encoder(data.start, hardware, settings.trust_remote_code, data.constraint.labels).train()
        self.hardware = self.module.hardware  # In fp32, if the encoder fails in mixed precision.
        # Half of a small encoder's weights, of which a step would move a few rows.
        self.module.network.get_input_embeddings().requires_grad_(False)
        self.texts, self.labels = _split(data.train)
        self.budget, self._epoch = settings.micro_batch_tokens or BATCH_TOKENS, lru_cache(maxsize=1)(self._batches)

    def start(self, run: Run, settings: LoopSettings) -> None:
        self.loop = settings

    def step(self, number: int, rows: Sequence[int]) -> Step:
        if self.loop.shuffle:
            epoch, within = divmod(number, -(-self.size // self.loop.batch_size))
            rows = self._epoch(epoch, self.loop.seed, self.loop.batch_size)[within]
        lengths = [len(self.texts[at]) for at in rows]
        batches = [[rows[at] for at in batch] for batch in like_lengths(lengths, self.budget)]
        return Step(batches, len(rows), sum(lengths))

    def loss(self, batch: list[int]) -> tuple[Tensor, Tally]:
        logits, labels = self.module([self.texts[at] for at in batch]), self.labels[batch].to(self.hardware.device)
        right = (logits.argmax(-1) == labels).sum().item()
        return cross_entropy(logits, labels, reduction="sum"), {"accuracy": (right, len(batch))}

    def shrink(self) -> str | None:
        self.budget //= 2
        return f"micro-batches of {self.budget:,} tokens" if self.budget >= 64 else None

    def evaluate(self) -> dict[str, float]:
        if not self.data.curve:
            return {}
        logits, labels = self._held_out(self.data.curve)
        right = (logits.argmax(-1) == labels).float().mean().item()
        return {"eval_loss": cross_entropy(logits, labels).item(), "eval_accuracy": right}

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return with_quick_head(self.module, self.module.head, settings)

    def save(self, run: Run) -> None:
        data, enough = self.data, len(self.data.calibration) >= FEWEST_TO_CALIBRATE
        temperature = best_temperature(*self._held_out(data.calibration)) if enough else 1.0
        run.update(temperature=temperature)
        remember(data.start, data.train.rows, run)
        self.module.save(data.renderer.tokenizer, temperature, run.path)

    def _held_out(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        texts, labels = _split(examples)
        logits = in_batches(self.module.eval(), texts)
        self.module.train()
        return logits, labels

    def _batches(self, epoch: int, seed: int, size: int) -> list[list[int]]:
        draw = np.random.default_rng([seed, epoch])
        order = draw.permutation(self.size).tolist()
        pools = (order[at : at + _POOL * size] for at in range(0, self.size, _POOL * size))
        order = [row for pool in pools for row in sorted(pool, key=lambda row: len(self.texts[row]))]
        return [order[at : at + size] for at in draw.permutation(np.arange(0, self.size, size))]


def _split(examples: Sequence[Example]) -> tuple[list[list[int]], Tensor]:
    rows = [one.branches[0].ids.tolist() for one in examples]
    return [row[:-1] for row in rows], torch.tensor([row[-1] for row in rows])
