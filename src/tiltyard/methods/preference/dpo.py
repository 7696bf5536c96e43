"""Direct preference optimisation (DPO), and its relatives IPO and SimPO.

An answer's implicit reward is how much likelier it has become than under the starting model. The loss pushes the chosen
answer's reward above the rejected one's. A pair is one prefix tree, so its prompt is computed once.
"""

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
from tiltyard.methods.finetune import finetuning_job
from tiltyard.methods.preference.settings import DpoSettings, PreferenceSettings
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.research import logprobs
from tiltyard.methods.row_loss import RowLoss
from tiltyard.training.job import Job, TrainResult, fit

_DEFAULT_BETAS = {"sigmoid": 0.1, "ipo": 0.1, "simpo": 2.0}


def dpo(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on chosen and rejected answers, then duel `model` on held-out pairs. Options are `tiltyard dpo`'s flags."""
    return fit(dpo_job(DpoSettings.parse({"model": model, "data": data, "out": out, **options})))


def dpo_job(settings: DpoSettings) -> Job:
    """Return the job of `dpo`, with its data read and checked."""
    if settings.loss == "ipo" and settings.label_smoothing:
        raise TiltyardError("The ipo loss has no labels to smooth. Drop --label-smoothing, or use --loss sigmoid.")
    loss = partial(preference_loss, settings)
    if settings.loss == "simpo":
        loss = partial(loss, reference=0)  # SimPO has no reference, so none is computed.

    def build_objective(model: LanguageModel, data: Prepared) -> RowLoss:
        return RowLoss(loss, model, data.train, data.curve)

    return finetuning_job("dpo", settings, build_objective, pairs=True)


def preference_loss(
    settings: PreferenceSettings,
    model: LanguageModel,
    pairs: Sequence[Example],
    mean_length: float,
    reference: Tensor | float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each pair's loss and figures, shaped [pair].

    `reference` holds the starting model's summed log-probabilities, shaped [pair, side], with the chosen side first.
    `mean_length` is the step's mean number of tokens in a chosen answer.
    """
    beta = settings.beta or _DEFAULT_BETAS[settings.loss]
    sides = [side for pair in logprobs(model, pairs) for side in pair]
    summed_logprobs = torch.stack([side.sum() for side in sides]).view(-1, 2)  # [pair, side]
    log_ratios = summed_logprobs - reference
    if settings.loss != "sigmoid":
        lengths = summed_logprobs.new_tensor([len(side) for side in sides]).view(-1, 2)
        log_ratios = log_ratios / lengths
    gap = log_ratios[:, 0] - log_ratios[:, 1]

    if settings.loss == "ipo":
        losses = (gap - 1 / (2 * beta)) ** 2
    else:
        target_margin = settings.simpo_gamma if settings.loss == "simpo" else 0
        logits = beta * gap - target_margin
        smoothing = settings.label_smoothing
        losses = -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)
    figures = {
        "margin": beta * gap,
        "accuracy": gap > 0,
        "chosen_reward": beta * log_ratios[:, 0],
        "rejected_reward": beta * log_ratios[:, 1],
    }
    return losses - settings.sft_weight * summed_logprobs[:, 0] / mean_length, figures
