"""The candidates that start from a pretrained model. Each is an ordinary run of `sft` in a folder of its own."""

import math
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from tiltyard.contestants.encoder import encoder_renderer
from tiltyard.contestants.label_scoring import LabelPicker
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.contestants.tagger import tagger_renderer
from tiltyard.core import safe_files
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.rendering.encoder_renderer import are_pairs
from tiltyard.data.rendering.examples import Example
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.supervised.encoder_job import SupervisedEncoder
from tiltyard.methods.supervised.finished_head import familiarity_rows
from tiltyard.methods.supervised.sft import supervised_job
from tiltyard.models.locate import ModelRef
from tiltyard.search.drafts import Drafts
from tiltyard.search.validation import Predictions, Validation
from tiltyard.targets.label import LabelSet
from tiltyard.training.job import Job, fit
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

# The speed of training is judged from the steps of at least this many seconds.
_SECONDS_TO_ESTIMATE = 5
# A run is planned to fill this share of its time, so that a slow patch does not shorten it again.
_PLANNED_SHARE = 0.97
# A run that was shortened after a slow start gets steps back until it is this far, where its rate has fallen by half.
_SHARE_TO_REPLAN = 0.5
# After training, the calibration rows choose the weights, calibrate them, and validate the saved model.
_READINGS_OF_CALIBRATION = 4
_TOKENS_OF_FROZEN_TAGGER = 12_000


def with_encoder(validation: Validation, model: ModelRef) -> Prepared:
    """Return the race's data for an encoder, with every row in `train` and in that encoder's tokens."""
    data = validation.data
    assert data.head
    renderer = (tagger_renderer if data.head.per_token else encoder_renderer)(model, data.settings)
    examples = [Example(row, [renderer.branches(row)]) for row in validation.rows]
    return replace(
        data,
        settings=data.settings.changed(model=model.name),
        start=model,
        renderer=renderer,
        train=Examples.of(examples, data.train.include_system),
        head=data.head.with_tokenizer(renderer.tokenizer),
        hashes=data.hashes | {"model": model.fingerprint},
    )


def train_frozen(validation: Validation, rendered: Prepared, folder: Path) -> tuple[Predictions, Tensor | None]:
    """Fit a head to a frozen encoder and save it.

    Returns its answers to the validation rows, which come from cross-validation, and the features of the training rows,
    from which fine-tuning can start. A pair's are None, since fine-tuning may read the two texts in another way.
    """
    data = validation.data_for(rendered, keeps_calibration=False)
    head = data.head
    assert head
    job = _job(data, folder, frozen=True)
    objective = job.objective()
    assert isinstance(objective, SupervisedEncoder) and objective.linear_start
    fit(replace(job, objective=lambda: objective))
    safe_files.remove(folder / "checkpoints")
    features = None if are_pairs(validation.rows) else objective.linear_start.fit.features[: len(validation.data.train)]
    if not validation.folds:
        return Predictions([], [], []), features

    logits, truths = objective.linear_start.fit.out_of_fold()
    calibration = validation.calibrate(head, logits, truths)
    return validation.predictions(head, validation.positions, calibration(logits[validation.positions])), features


def train_frozen_tagger(validation: Validation, rendered: Prepared, folder: Path) -> Predictions:
    """Fit a head for spans to a frozen encoder, and save it. If fine-tuning follows, it takes only seconds' worth."""
    data = validation.data_for(rendered, keeps_calibration=True)
    share = 1 if data.settings.frozen else min(1, _TOKENS_OF_FROZEN_TAGGER / data.train.trained_tokens)
    count = math.ceil(share * len(data.train))
    sample = data.train.select(np.linspace(0, len(data.train) - 1, count).astype(np.int64))
    fit(_job(replace(data, train=sample, calibration=[], curve=[]), folder, frozen=True))
    safe_files.remove(folder / "checkpoints")
    return answer_calibration_rows(validation, data, folder)


def fine_tune(data: Prepared, folder: Path, seconds: float, drafts_to: Run | None = None) -> float:
    """Train as `sft` does, but for at most about that many seconds. Returns the share of its steps that it took.

    A language model is also saved in the folder of `drafts_to` as it trains.
    """
    job = _job(data, folder, frozen=False)
    clock = _Clock(deadline=time.perf_counter() + seconds)
    drafts = Drafts(data, drafts_to) if drafts_to else None

    def on_step(run: Run, learner: Learner, metrics: dict[str, Any]) -> None:
        clock.check(run, learner, metrics)
        if drafts:
            drafts.save_if_due(run, learner)

    try:
        result = fit(replace(job, on_step=on_step))
    except KeyboardInterrupt:
        if drafts:
            drafts.save_last()
        raise
    safe_files.remove(folder / "checkpoints")
    return result.steps / (clock.whole_steps or result.steps)


def rows_to_finish(data: Prepared) -> int:
    """Return about how many rows an encoder reads after its last step, before it is a candidate."""
    marks_unfamiliar = isinstance(data.target, LabelSet)
    return _READINGS_OF_CALIBRATION * len(data.calibration) + (familiarity_rows(data) if marks_unfamiliar else 0)


def answer_calibration_rows(validation: Validation, data: Prepared, folder: Path) -> Predictions:
    """Return a saved encoder's answers to the calibration rows, which it was not trained on."""
    head = data.head
    if not (head and len(validation.calibration)):
        return Predictions([], [], [])
    contestant = open_contestant(folder, "model", data.settings.only(AnswerSettings))
    assert isinstance(contestant, LabelPicker)
    scored = contestant.row_logits([validation.rows[position] for position in validation.calibration])
    logits = [(saved - head.origin) / head.unit for saved, _ in filter(None, scored)]
    return validation.predictions(head, validation.calibration, logits)


def _job(data: Prepared, folder: Path, frozen: bool) -> Job:
    """Return `sft`'s job with no duel. It saves a checkpoint only at its end or an interrupt, and draws no curve."""
    settings = data.settings.changed(out=folder, frozen=frozen, king=None, overwrite=False, save_steps=0, eval_steps=0)
    job = supervised_job("sft", replace(data, settings=settings, held_out=[]))
    return replace(job, duel=lambda run: None)


class _Clock:
    """Watches a run's speed, and gives it as many of its steps as will end by the deadline."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.whole_steps = 0
        self._step_seconds: list[float] = []

    def check(self, run: Run, learner: Learner, metrics: dict[str, Any]) -> None:
        """Take note of a step, and shorten the run if the remaining ones do not fit."""
        self.whole_steps = self.whole_steps or learner.order.steps
        self._step_seconds.append(metrics["seconds"])
        if sum(self._step_seconds) < _SECONDS_TO_ESTIMATE:
            return
        # The first step warms up, and the first epoch also computes the frozen layers. So the latest steps tell best.
        latest = self._step_seconds[len(self._step_seconds) // 2 :]
        affordable = max(0.0, self.deadline - time.perf_counter()) / fmean(latest)
        steps = min(self.whole_steps, learner.done + 1 + int(_PLANNED_SHARE * affordable))
        planned = learner.order.steps
        will_be_late = planned - learner.done > affordable + 1
        may_grow_again = _PLANNED_SHARE * steps > planned and learner.done < _SHARE_TO_REPLAN * planned
        if will_be_late or may_grow_again:
            learner.shorten(steps)
