"""Train an encoder under any `Head`: labels for `sft` and `distill`, and a score for `reward`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.contestants.encoder import BATCH_TOKENS, batches_by_length, in_batches
from tiltyard.core.migrations.runs import uses_lean_encoder
from tiltyard.core.storage import read_record
from tiltyard.data.rendering.examples import Example
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.methods.defaults import has_begun
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import Hardware, bf16_is_fast, choose_hardware
from tiltyard.targets.target import Head
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.optimizers import RANDOM_HEAD_FACTOR, with_quick_head
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Rows are sorted by length within this many batches, which saves most padding and keeps the batches mixed.
_BATCHES_IN_A_POOL = 16
_SMALLEST_MICRO_BATCH_TOKENS = 64


def training_hardware(settings: Any) -> Hardware:
    """Return the hardware on which a run with these settings trains an encoder.

    On a CPU, `--precision auto` means bf16 if the processor has it. A run that has begun keeps its own.
    """
    hardware = choose_hardware(settings.cpu, settings.precision)
    if settings.precision != "auto" or hardware.device.type != "cpu" or not bf16_is_fast(cpu=True):
        return hardware
    if has_begun(settings) and read_record(settings.out / "run.json").get("precision") == "fp32":
        return hardware
    return choose_hardware(cpu=True, precision="bf16")


class EncoderObjective(Objective):
    """The head's loss on an encoder's logits.

    A row is one text or, for a reward model, the two texts of a preference pair. A pair's logits are concatenated, so
    that the head sees one row of logits for each row of data.
    """

    module: Encoder
    head_lr_factor: float = RANDOM_HEAD_FACTOR

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        train: Sequence[Example],
        eval_examples: Sequence[Example],
        micro_batch_tokens: int | None = None,
        sort_by_length: bool = True,
    ) -> None:
        """`evaluate` measures `eval_examples`. `sort_by_length` groups rows of similar length, if they get padded."""
        self.module = with_fast_path(encoder, training=True).train()
        self.hardware = encoder.hardware
        self.head = head
        self.eval_examples = eval_examples
        self.size = len(train)
        self.texts, self.truths = self._encode(train)
        self.micro_batch_tokens = micro_batch_tokens or BATCH_TOKENS
        self.sort_by_length = sort_by_length
        self._batches_of = lru_cache(maxsize=1)(self._sorted_batches)

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Keep the loop's settings, from which the sorted batches are made, and the path of a resumed run."""
        self.loop = settings
        run.update(lean_encoder=uses_lean_encoder(run.record))
        if not run.record["lean_encoder"]:
            self.module.fast_path = None

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Split a step into micro-batches of similar length. With sorting, it picks its own rows and ignores `rows`."""
        if self.sort_by_length and self.loop.shuffle and not self.module.fast_path:
            steps_per_epoch = math.ceil(self.size / self.loop.batch_size)
            epoch, step_in_epoch = divmod(number, steps_per_epoch)
            rows = self._batches_of(epoch, self.loop.seed, self.loop.batch_size)[step_in_epoch]
        lengths = [self._padded_length(row) for row in rows]
        micro_batches = [
            [rows[index] for index in batch] for batch in batches_by_length(lengths, self.micro_batch_tokens)
        ]
        return Step(micro_batches, count=len(rows), tokens=sum(lengths))

    def loss(self, batch: list[int]) -> tuple[Tensor, Tally]:
        texts = [text for row in batch for text in self.texts[row]]
        logits = self.module(texts).view(len(batch), -1)  # [row, output]
        losses, figures = self.head.loss(logits, self.truths[batch].to(self.hardware.device))
        return losses.sum(), {name: (values.sum().item(), len(batch)) for name, values in figures.items()}

    def shrink(self) -> str | None:
        self.micro_batch_tokens //= 2
        if self.micro_batch_tokens < _SMALLEST_MICRO_BATCH_TOKENS:
            return None
        return f"micro-batches of {self.micro_batch_tokens:,} tokens"

    def evaluate(self) -> dict[str, float]:
        if not self.eval_examples:
            return {}
        losses, figures = self.head.loss(*self.logits_and_truths(self.eval_examples))
        return {f"eval_{name}": values.float().mean().item() for name, values in ({"loss": losses} | figures).items()}

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return with_quick_head(self.module, self.module.head, settings, self.head_lr_factor)

    def logits_and_truths(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return the examples' logits and their encoded answers, on the CPU and without dropout or gradients."""
        texts, truths = self._encode(examples)
        logits = in_batches(self.module.eval(), [text for row in texts for text in row])
        self.module.train()
        return logits.view(len(texts), -1), truths

    def features_and_truths(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return the same with the inputs of the last layer, shaped [row, width], in place of the logits."""
        texts, truths = self._encode(examples)
        features = in_batches(self.module.eval().head_inputs, [text for row in texts for text in row])
        self.module.train()
        return features, truths

    def _encode(self, examples: Sequence[Example]) -> tuple[list[list[list[int]]], Tensor]:
        """Return each row's texts as token ids, and the truths that the head learns."""
        texts = []
        rows = []
        for example in examples:
            texts.append([branch.ids.tolist() for branch in example.branches])
            rows.append(example.row)
        return texts, self.head.encode(rows)

    def _padded_length(self, row: int) -> int:
        return len(self.texts[row]) * max(map(len, self.texts[row]))

    def _sorted_batches(self, epoch: int, seed: int, batch_size: int) -> list[list[int]]:
        """Return an epoch's steps: shuffled, sorted by length within each pool, cut up, and shuffled again."""
        generator = np.random.default_rng([seed, epoch])
        shuffled = generator.permutation(self.size).tolist()
        pool_size = _BATCHES_IN_A_POOL * batch_size
        order: list[int] = []
        for start in range(0, self.size, pool_size):
            order += sorted(shuffled[start : start + pool_size], key=self._padded_length)
        starts = generator.permutation(np.arange(0, self.size, batch_size))
        return [order[start : start + batch_size] for start in starts]
