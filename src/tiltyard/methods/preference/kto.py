"""KTO: learning from answers that were each marked good or bad, with no pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rendering.examples import Example, fit_marked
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
    data = prepare(settings, fit_marked)
    good = sum(bool(is_good(one.row)) for one in data.train)
    if not (good and (bad := len(data.train) - good)):
        raise TiltyardError(f"Every answer is marked {'good' if good else 'bad'}. KTO needs some of each kind.")
    # By default the two kinds weigh the same in all, and a row weighs 1 on average.
    weights = settings.bad_weight or (good + bad) / (2 * bad), settings.good_weight or (good + bad) / (2 * good)
    say(f"{good:,} answers are good and weigh {weights[1]:.3g} each; {bad:,} are bad and weigh {weights[0]:.3g}.")
    job = language_job("kto", data, lambda model, data: Kto(model, data, settings.beta, weights), pairs=True)
    job.hashes = job.hashes | {"feedback": digest([is_good(one.row) for one in data.train])}
    return job


class Kto(RowLoss):
    """A row's second side is its prompt with another row's answer. How far those have risen estimates the KL."""

    def __init__(self, model: LanguageModel, data: Prepared, beta: float, weights: tuple[float, float]) -> None:
        own = data.settings
        limit, order = training_limit(data.start, own.max_seq_len, own.trust_remote_code), Order(len(data.train), own)
        steps = (order.rows(step) for step in range(order.steps_per_epoch))
        before = {row: rows[at - 1] for rows in steps for at, row in enumerate(rows)}
        train = [_mismatched(one, data.train[before[at]], limit) for at, one in enumerate(data.train)]
        curve = [_mismatched(one, data.curve[at - 1], limit) for at, one in enumerate(data.curve)]
        super().__init__(self._losses, model, train, curve)
        self.beta, self.weights, self.kl = beta, weights, 0.0

    def step(self, number: int, rows: Sequence[int]) -> Step:
        others = self.model.score_together([self.rows[at].sides[1] for at in rows])
        risen = torch.stack([one[0].sum() for one in others]) - self.reference[list(rows), 1]
        self.kl = risen.mean().clamp(min=0).item()
        return super().step(number, rows)

    def learnt(self, row: Example) -> list[Branch]:
        return row.sides[0]

    def _losses(self, model: LanguageModel, rows: Sequence[Example], reference: Tensor) -> tuple[Tensor, Any]:
        gains = torch.stack([one.sum() for one in model([row.sides[0][0] for row in rows]).logprobs]) - reference[:, 0]
        good = torch.tensor([bool(is_good(one.row)) for one in rows], device=gains.device)
        leads = self.beta * torch.where(good, gains - self.kl, self.kl - gains)
        figures = {"margin": leads, "accuracy": leads > 0, "kl": torch.full_like(gains, self.kl)}
        return gains.new_tensor(self.weights)[good.long()] * torch.sigmoid(-leads), figures


def _mismatched(one: Example, other: Example, limit: int) -> Example:
    own, theirs = one.branches[0], other.branches[0]
    prompt = own.ids[: np.argmax(own.trained)]
    return Example(one.row, [[own], [Branch.of(prompt, theirs.ids[theirs.trained][: limit - len(prompt)])]])
