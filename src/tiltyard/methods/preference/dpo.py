"""DPO and its relatives. A pair is one tree, so its prompt is computed once."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.examples import Example
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.finetune import finetuning
from tiltyard.methods.preference.settings import DpoSettings, PreferenceSettings
from tiltyard.methods.research import logprobs
from tiltyard.methods.row_loss import RowLoss
from tiltyard.training.job import Job, TrainResult, fit


def dpo(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on chosen and rejected answers, then duel `model` on held-out pairs. Options are `tiltyard dpo`'s flags."""
    return fit(dpo_job(DpoSettings.parse({"model": model, "data": data, "out": out, **options})))


def dpo_job(settings: DpoSettings) -> Job:
    if settings.loss == "ipo" and settings.label_smoothing:
        raise TiltyardError("The ipo loss has no labels to smooth. Drop --label-smoothing, or use --loss sigmoid.")
    loss = partial(preference_loss, settings)
    loss = partial(loss, reference=0) if settings.loss == "simpo" else loss
    return finetuning("dpo", settings, lambda model, data: RowLoss(loss, model, data.train, data.curve), pairs=True)


def preference_loss(
    own: PreferenceSettings, model: LanguageModel, pairs: Sequence[Example], mean_length: float, reference: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    beta = own.beta or (2.0 if own.loss == "simpo" else 0.1)
    sides = [side for pair in logprobs(model, pairs) for side in pair]
    totals = torch.stack([side.sum() for side in sides]).view(-1, 2)
    gains = totals - reference
    if own.loss != "sigmoid":
        gains = gains / totals.new_tensor([len(side) for side in sides]).view(-1, 2)
    lead = gains[:, 0] - gains[:, 1]
    if own.loss == "ipo":
        losses = (lead - 1 / (2 * beta)) ** 2
    else:
        logits = beta * lead - (own.simpo_gamma if own.loss == "simpo" else 0)
        losses = -(1 - own.label_smoothing) * logsigmoid(logits) - own.label_smoothing * logsigmoid(-logits)
    figures = {"margin": beta * lead, "accuracy": lead > 0}
    figures |= {"chosen_reward": beta * gains[:, 0], "rejected_reward": beta * gains[:, 1]}
    return losses - own.sft_weight * totals[:, 0] / mean_length, figures
