"""Supervised training of an encoder. Its head starts from the linear solution, and is calibrated before it is saved."""

from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import say
from tiltyard.core.filenames import DOUBTED_LABELS
from tiltyard.core.migrations.runs import weighs_rare_labels
from tiltyard.methods.defaults import has_begun, with_defaults
from tiltyard.methods.encoder_objective import EncoderObjective, training_hardware
from tiltyard.methods.finetune import build_job, write_lineage
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.supervised.doubted_labels import write_doubted_labels
from tiltyard.methods.supervised.finished_head import finished_head
from tiltyard.methods.supervised.interpolation import interpolate, trainable_weights
from tiltyard.methods.supervised.linear_start import LinearStart, start_from_linear_solution
from tiltyard.methods.supervised.pair_reading import PairReading, choose_pair_reading, is_clearly_lower
from tiltyard.models.bi_encoder import BiEncoder
from tiltyard.models.encoder import Encoder
from tiltyard.targets.label import LabelSet
from tiltyard.training.job import Job
from tiltyard.training.run import Run

_ROWS_TO_CHECK_SCALE = 200
# The learning rate of a head that starts fitted, as a multiple of the body's.
_FITTED_HEAD_FACTOR = 10


class SupervisedEncoder(EncoderObjective):
    """An encoder's objective, with the linear solution that its head began from. A head that was kept has none."""

    linear_start: LinearStart | None = None
    start_weights: list[Tensor] | None = None
    """The weights that train, as they were before the first step, if the run may end part of the way back to them."""


def encoder_job(kind: str, data: Prepared) -> Job:
    """Return the job that trains an encoder on prepared answers."""
    pairs = choose_pair_reading(data)
    if data.settings.frozen:
        say("Only the head is fitted, with cross-validation. --no-frozen trains the encoder too.")
    data = with_defaults(data, kind)
    job = build_job(kind, data, partial(encoder_objective, data, pairs=pairs), partial(_save, data, pairs))
    facts = {
        "weighs_rare_labels": weighs_rare_labels(data.settings.out, has_begun(data.settings)),
        "pair_reading": asdict(pairs) if pairs else None,
    }
    repeats = [replace(repeat, facts=repeat.facts | facts) for repeat in job.repeats]
    return replace(job, facts=job.facts | facts, repeats=repeats, writes=(*job.writes, DOUBTED_LABELS))


def encoder_objective(data: Prepared, seed: int, pairs: PairReading | None = None) -> SupervisedEncoder:
    """Load the encoder with the head of the data's target, and return that head's loss."""
    assert data.head
    settings = data.settings
    hardware = training_hardware(settings)
    torch.manual_seed(seed)
    encoder_class = BiEncoder if pairs and pairs.apart else Encoder
    encoder = encoder_class(data.start, hardware, settings.trust_remote_code, data.head.outputs, data.head.problem_type)
    encoder.reading_pairs(data.renderer.tokenizer)
    if pairs:
        encoder.network.config.text_pairs = True
    # The embeddings are half of a small encoder's weights, and a step would move only a few of their rows.
    encoder.network.get_input_embeddings().requires_grad_(False)
    if settings.frozen_layers:
        encoder.freeze_layers(settings.frozen_layers)
    objective = SupervisedEncoder(encoder, data.head, data.train, data.curve, settings.micro_batch_tokens)

    is_of_this_release = weighs_rare_labels(settings.out, has_begun(settings))
    if is_of_this_release:
        objective.head = data.head.for_training(objective.truths)
        objective.head_lr_factor = _FITTED_HEAD_FACTOR
    if settings.frozen:
        encoder.requires_grad_(False).head.requires_grad_(True)
    # A head that is kept gives a score in the data's own unit, and training needs it standardised.
    encoder.rescale_head(1 / data.head.unit, -data.head.origin / data.head.unit)
    if encoder.has_new_head or settings.frozen or _has_another_scale(objective, data):
        objective.linear_start = start_from_linear_solution(objective, data)
        if is_of_this_release and data.calibration and not settings.frozen:
            objective.start_weights = trainable_weights(objective)
    return objective


def _has_another_scale(objective: SupervisedEncoder, data: Prepared) -> bool:
    """Return whether a kept head's scores are further from the truth than the mean score is."""
    if objective.head.problem_type != "regression":
        return False
    step = max(1, len(data.train) // _ROWS_TO_CHECK_SCALE)
    logits, truths = objective.logits_and_truths(data.train.select(range(0, len(data.train), step)))
    return bool((logits[:, 0] - truths).abs().mean() > truths.abs().mean())


def _better_than_cosine(data: Prepared, run: Run, trained: SupervisedEncoder) -> SupervisedEncoder:
    """Return the trained model if it beats the frozen bi-encoder on the calibration rows, and otherwise that."""
    assert data.head
    frozen_data = replace(data, settings=data.settings.changed(frozen=True))
    frozen = encoder_objective(frozen_data, data.settings.seed, PairReading(apart=True, is_similarity=True))
    losses = []
    for objective in (trained, frozen):
        logits, truths = objective.logits_and_truths(data.calibration)
        losses.append(trained.head.loss(data.head.calibration(logits, truths)(logits), truths)[0])
    keeps_trained = is_clearly_lower(*losses)
    run.update(saved_frozen=not keeps_trained)
    if not keeps_trained:
        say("Fine-tuning did not improve on the model's own cosine, so the frozen model is saved with a linear head.")
    return trained if keeps_trained else frozen


def _save(data: Prepared, pairs: PairReading | None, run: Run, objective: SupervisedEncoder) -> None:
    assert data.head
    if objective.start_weights:
        share = interpolate(objective, objective.start_weights, data.head, data.calibration)
        run.update(share_of_change_kept=share)
        if share < 1:
            say(f"Keeping {share:.0%} of what fine-tuning changed, which does best on the calibration rows.")
    if pairs and pairs.is_similarity and data.calibration:
        objective = _better_than_cosine(data, run, objective)
    if isinstance(objective.module, BiEncoder):
        say("The model is a bi-encoder, so transformers loads it only with trust_remote_code=True.")
    frozen_fit = objective.linear_start.fit if objective.linear_start and data.settings.frozen else None
    head = finished_head(data, objective, frozen_fit)
    run.update(temperature=head.calibration.temperature)
    write_lineage(data.start, data.train.rows, run)
    # Whoever computed the features before has listed the doubted labels too.
    if (start := objective.linear_start) and isinstance(data.target, LabelSet) and data.start_features is None:
        ranks.on_main(partial(write_doubted_labels, start, data.head, run.path))

    objective.module.head.load_state_dict(head.layer._asdict())
    objective.module.save(data.renderer.tokenizer, 1.0, run.path, data.head.unit, data.head.origin)
    if familiarity := head.familiarity:
        ranks.on_main(lambda: familiarity.save(run.path))
