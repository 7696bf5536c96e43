"""Supervised training of an encoder. Its head starts from the linear solution, and is calibrated before it is saved."""

from dataclasses import replace
from functools import partial

import torch

from tiltyard.core.migrations.runs import weighs_rare_labels
from tiltyard.methods.defaults import has_begun, with_defaults
from tiltyard.methods.encoder_objective import EncoderObjective, training_hardware
from tiltyard.methods.finetune import build_job, write_lineage
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.supervised.linear_start import LinearStart, start_from_linear_solution
from tiltyard.models.encoder import Encoder
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE, Calibration
from tiltyard.training.job import Job
from tiltyard.training.run import Run


class SupervisedEncoder(EncoderObjective):
    """An encoder's objective, with the linear solution that its head began from. A head that was kept has none."""

    linear_start: LinearStart | None = None


def encoder_job(kind: str, data: Prepared) -> Job:
    """Return the job that trains an encoder on prepared answers."""
    data = with_defaults(data, kind)
    job = build_job(kind, data, partial(encoder_objective, data), partial(_save, data))
    facts = {"weighs_rare_labels": weighs_rare_labels(data.settings.out, has_begun(data.settings))}
    repeats = [replace(repeat, facts=repeat.facts | facts) for repeat in job.repeats]
    return replace(job, facts=job.facts | facts, repeats=repeats)


def encoder_objective(data: Prepared, seed: int) -> SupervisedEncoder:
    """Load the encoder with the head of the data's target, and return that head's loss."""
    assert data.head
    settings = data.settings
    hardware = training_hardware(settings)
    torch.manual_seed(seed)
    encoder = Encoder(data.start, hardware, settings.trust_remote_code, data.head.outputs, data.head.problem_type)
    encoder.reading_pairs(data.renderer.tokenizer)
    # The embeddings are half of a small encoder's weights, and a step would move only a few of their rows.
    encoder.network.get_input_embeddings().requires_grad_(False)
    objective = SupervisedEncoder(encoder, data.head, data.train, data.curve, settings.micro_batch_tokens)

    if weighs_rare_labels(settings.out, has_begun(settings)):
        objective.head = data.head.for_training(objective.truths)
    if settings.frozen:
        encoder.requires_grad_(False).head.requires_grad_(True)
    if encoder.has_new_head or settings.frozen:
        objective.linear_start = start_from_linear_solution(objective, data)
    else:
        # A head that is kept gives a score in the data's own unit, and training needs it standardised.
        encoder.rescale_head(1 / data.head.unit, -data.head.origin / data.head.unit)
    return objective


def _save(data: Prepared, run: Run, objective: SupervisedEncoder) -> None:
    assert data.head
    calibration = _calibration(data, objective)
    run.update(temperature=calibration.temperature)
    write_lineage(data.start, data.train.rows, run)

    bias = objective.module.head.bias
    bias.data += bias.new_tensor(calibration.offsets or 0)
    objective.module.save(data.renderer.tokenizer, calibration.temperature, run.path, data.head.unit, data.head.origin)


def _calibration(data: Prepared, objective: SupervisedEncoder) -> Calibration:
    """Return the calibration that suits rows which the model has not seen: out-of-fold ones if it is frozen."""
    assert data.head
    if not data.target.has_confidence:
        return Calibration()
    if data.settings.frozen and objective.linear_start:
        logits, truths = objective.linear_start.fit.out_of_fold()
    elif len(data.calibration) >= FEWEST_TO_CALIBRATE:
        logits, truths = objective.logits_and_truths(data.calibration)
    else:
        return Calibration()
    return data.head.calibration(logits, truths) if len(truths) else Calibration()
