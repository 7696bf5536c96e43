"""Kahneman-Tversky optimisation (KTO): learning from answers that were each marked good or bad, with no pairs.

An answer's log-ratio is how much likelier it has become than under the starting model. The loss pushes a good answer's
log-ratio above a baseline, and a bad one's below it. The baseline is an estimate of the KL divergence between the two
models: the mean log-ratio of answers that are put after the wrong prompts.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rendering.examples import Example, encode_marked
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.feedback import is_good
from tiltyard.engine.load import training_limit
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.finetune import language_job
from tiltyard.methods.preference.settings import KtoSettings
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.row_loss import RowLoss
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.objective import Step
from tiltyard.training.order import Order


def kto(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on good and bad answers, then duel `model` on held-out ones. Options are `tiltyard kto`'s flags."""
    return fit(kto_job(KtoSettings.parse({"model": model, "data": data, "out": out, **options})))


def kto_job(settings: KtoSettings) -> Job:
    """Return the job of `kto`, with its data read and checked."""
    data = prepare(settings, encode_marked)
    marks = [is_good(example.row) for example in data.train]
    good = sum(map(bool, marks))
    bad = len(marks) - good
    if not (good and bad):
        raise TiltyardError(f"Every answer is marked {'good' if good else 'bad'}. KTO needs some of each kind.")

    # By default the two kinds weigh the same in all, and a row weighs 1 on average.
    good_weight = settings.good_weight or len(marks) / (2 * good)
    bad_weight = settings.bad_weight or len(marks) / (2 * bad)
    say(f"{good:,} answers are good and weigh {good_weight:.3g} each; {bad:,} are bad and weigh {bad_weight:.3g}.")

    def build_objective(model: LanguageModel, data: Prepared) -> Kto:
        return Kto(model, data, settings.beta, good_weight, bad_weight)

    job = language_job("kto", data, build_objective, pairs=True)
    job.hashes = job.hashes | {"feedback": digest(marks)}
    return job


class Kto(RowLoss):
    """The KTO loss. Each example gets a second side, its prompt with another row's answer, to estimate the KL."""

    def __init__(
        self, model: LanguageModel, data: Prepared, beta: float, good_weight: float, bad_weight: float
    ) -> None:
        settings = data.settings
        limit = training_limit(data.start, settings.max_seq_len, settings.trust_remote_code)

        # A row borrows the answer of the row before it in its step of the first epoch.
        order = Order(len(data.train), settings)
        previous = {}
        for step in range(order.steps_per_epoch):
            rows = order.rows(step)
            for position, row in enumerate(rows):
                previous[row] = rows[position - 1]
        train = [_with_mismatch(example, data.train[previous[row]], limit) for row, example in enumerate(data.train)]
        curve = [_with_mismatch(example, data.curve[row - 1], limit) for row, example in enumerate(data.curve)]

        super().__init__(self._losses, model, train, curve)
        self.beta = beta
        self.good_weight = good_weight
        self.bad_weight = bad_weight
        self.kl = 0.0

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Estimate the KL on the whole step, without gradients, so that micro-batches cannot change it."""
        scored = self.model.score_together([self.examples[row].sides[1] for row in rows])
        log_ratios = torch.stack([logprobs.sum() for (logprobs,) in scored]) - self.reference[list(rows), 1]
        self.kl = log_ratios.mean().clamp(min=0).item()
        return super().step(number, rows)

    def trained_branches(self, example: Example) -> list[Branch]:
        """Return the side that holds the row's own answer."""
        return example.sides[0]

    def _losses(
        self, model: LanguageModel, examples: Sequence[Example], reference: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each row's loss and figures, shaped [row]. `reference` is shaped [row, side]."""
        scores = model([example.sides[0][0] for example in examples])
        log_ratios = torch.stack([logprobs.sum() for logprobs in scores.logprobs]) - reference[:, 0]
        good = torch.tensor([bool(is_good(example.row)) for example in examples], device=log_ratios.device)
        margins = self.beta * torch.where(good, log_ratios - self.kl, self.kl - log_ratios)
        weights = log_ratios.new_tensor([self.bad_weight, self.good_weight])[good.long()]
        figures = {"margin": margins, "accuracy": margins > 0, "kl": torch.full_like(log_ratios, self.kl)}
        return weights * torch.sigmoid(-margins), figures


def _with_mismatch(example: Example, other: Example, limit: int) -> Example:
    """Return the example with a second side: its prompt, and as much of the `other` answer as fits the limit."""
    branch = example.branches[0]
    prompt = branch.ids[: np.argmax(branch.trained)]
    other_branch = other.branches[0]
    other_answer = other_branch.ids[other_branch.trained]
    mismatched = Branch.of(prompt, other_answer[: limit - len(prompt)])
    return Example(example.row, [[branch], [mismatched]])
