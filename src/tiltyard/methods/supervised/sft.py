"""Supervised fine-tuning."""

from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from tiltyard.data.examples import fit_row
from tiltyard.data.shelves import View
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.finetune import job_on, language_job
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.classify import Classification
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.training.job import Job, TrainResult, fit


def sft(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train on the answers in `data`, then duel `model` on held-out rows. Options are `tiltyard sft`'s flags."""
    return fit(sft_job(FinetuneSettings.parse({"model": model, "data": data, "out": out, **options})))


def sft_job(settings: FinetuneSettings) -> Job:
    return supervised_job("sft", settings, prepare(settings, fit_row))


def supervised_job(kind: str, settings: FinetuneSettings, data: Prepared) -> Job:
    if data.encoder:
        return job_on(kind, settings, data, partial(Classification, data, settings), lambda run, own: own.save(run))
    return language_job(kind, settings, data, language_modelling)


def language_modelling(model: LanguageModel, data: Prepared) -> LanguageModelling:
    return LanguageModelling(model, View(attrgetter("branches"), data.train), [one.branches for one in data.curve])
