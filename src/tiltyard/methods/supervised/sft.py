"""Supervised fine-tuning: a language model learns to write the answers, and an encoder to give them with a head."""

from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from tiltyard.data.cache.row_cache import LazyMap
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.defaults import with_defaults
from tiltyard.methods.encoder_objective import EncoderObjective, training_hardware
from tiltyard.methods.finetune import build_job, language_job, write_lineage
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.readability import require_readable
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.models.encoder import Encoder, head_labels
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run


def sft(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on the answers in `data`, then duel `model` on held-out rows. Options are `tiltyard sft`'s flags."""
    return fit(sft_job(FinetuneSettings.parse({"model": model, "data": data, "out": out, **options})))


def sft_job(settings: FinetuneSettings) -> Job:
    """Return the job of `sft`, with its data read and checked."""
    data = prepare(settings, encode_answer_row)
    require_readable(data.start, data.train.rows, settings)
    return supervised_job("sft", data)


def supervised_job(kind: str, data: Prepared) -> Job:
    """Return the job that trains on prepared answers. This is the one branch between encoder and language model."""
    if not data.head:
        return language_job(kind, data, language_modelling)
    data = with_defaults(data, kind)
    return build_job(kind, data, partial(encoder_objective, data), partial(_save_encoder, data))


def language_modelling(model: LanguageModel, data: Prepared) -> LanguageModelling:
    """Return next-token prediction on the answers."""
    curve = [example.branches for example in data.curve]
    return LanguageModelling(model, LazyMap(attrgetter("branches"), data.train), curve)


def encoder_objective(data: Prepared, seed: int) -> EncoderObjective:
    """Load the encoder with the head of the data's target, and return that head's loss."""
    assert data.head
    settings = data.settings
    hardware = training_hardware(settings)
    torch.manual_seed(seed)
    encoder = Encoder(data.start, hardware, settings.trust_remote_code, data.head.outputs, data.head.problem_type)
    encoder.reading_pairs(data.renderer.tokenizer)
    if head_labels(data.start, settings.trust_remote_code) == data.head.outputs:
        # A head that is kept gives a score in the data's own unit, and training needs it standardised.
        encoder.rescale_head(1 / data.head.unit, -data.head.origin / data.head.unit)
    # The embeddings are half of a small encoder's weights, and a step would move only a few of their rows.
    encoder.network.get_input_embeddings().requires_grad_(False)
    return EncoderObjective(encoder, data.head, data.train, data.curve, settings.micro_batch_tokens)


def _save_encoder(data: Prepared, run: Run, objective: EncoderObjective) -> None:
    assert data.head
    temperature = 1.0
    if len(data.calibration) >= FEWEST_TO_CALIBRATE:
        temperature = data.head.calibrate(*objective.logits_and_truths(data.calibration))
    run.update(temperature=temperature)
    write_lineage(data.start, data.train.rows, run)
    objective.module.save(data.renderer.tokenizer, temperature, run.path, data.head.unit, data.head.origin)
