"""Supervised fine-tuning: a language model learns to write the answers, and an encoder to give them with a head."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from tiltyard.data.cache.row_cache import LazyMap
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.finetune import language_job
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.readability import require_readable
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.encoder_job import encoder_job
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.methods.supervised.tagger_job import tagger_job
from tiltyard.training.job import Job, TrainResult, fit


def sft(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on the answers in `data`, then duel `model` on held-out rows. Options are `tiltyard sft`'s flags."""
    return fit(sft_job(FinetuneSettings.parse({"model": model, "data": data, "out": out, **options})))


def sft_job(settings: FinetuneSettings) -> Job:
    """Return the job of `sft`, with its data read and checked."""
    data = prepare(settings, encode_answer_row, may_freeze=True)
    require_readable(data.start, data.train.rows, settings)
    return supervised_job("sft", data)


def supervised_job(kind: str, data: Prepared) -> Job:
    """Return the job that trains on prepared answers. This is the one branch between encoder and language model."""
    if not data.head:
        return language_job(kind, data, language_modelling)
    return tagger_job(kind, data) if data.head.per_token else encoder_job(kind, data)


def language_modelling(model: LanguageModel, data: Prepared) -> LanguageModelling:
    """Return next-token prediction on the answers."""
    curve = [example.branches for example in data.curve]
    return LanguageModelling(model, LazyMap(attrgetter("branches"), data.train), curve)
