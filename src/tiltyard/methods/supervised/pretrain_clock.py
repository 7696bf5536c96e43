"""The clock of `pretrain --minutes`: it times models before the run, and corrects the number of steps during it."""

import math
import time
from statistics import median
from typing import Any

import numpy as np

from tiltyard.core import ranks
from tiltyard.core.console import say, silenced
from tiltyard.core.storage import read_log
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.methods.supervised.pretrain_model import new_model, with_optimizer
from tiltyard.methods.supervised.pretrain_objective import short_run_optimizers
from tiltyard.methods.supervised.pretrain_plan import most_steps
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models.hardware import Hardware
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

_TIMED_STEPS = 3
_MAX_TIMED_ROWS = 128
# Scoring a token takes this share of the time of training on one.
_SCORING_COST = 0.35
# The time to save the model, sample from it and draw the report.
_CLOSING_SECONDS = 4
# The steps are corrected this many times, but not in the last part of the run.
_CORRECTIONS = 20
_LAST_CORRECTION = 0.92
# A step counts for at most this many typical ones, so that a suspended process does not lose its time.
_LONGEST_STEP = 3
# The share of the time that goes between the steps, to logs, checkpoints and the average of the weights.
_OVERHEAD = 0.02


def tokens_per_second(config: Any, settings: PretrainSettings, hardware: Hardware) -> float:
    """Return how fast a model of this config trains, from a few steps on random tokens."""
    assert settings.max_seq_len is not None
    row_tokens = settings.max_seq_len
    settings = with_optimizer(settings, config, hardware)
    with silenced():
        model = new_model(config, settings, hardware)
    shape = (min(settings.batch_size, _MAX_TIMED_ROWS), row_tokens)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
    rows = [[Branch.of(prompt=[], answer=row)] for row in ids]
    learner = Learner(_Trial(model, rows, settings), settings.changed(max_steps=_TIMED_STEPS))
    seconds = min(learner.step()["seconds"] for _ in range(_TIMED_STEPS))  # The first step also warms up.
    return float(ids.size / max(ranks.gather(seconds)))


class _Trial(LanguageModelling):
    """The steps of a real run, on other rows."""

    def __init__(self, model: LanguageModel, rows: list[list[Branch]], settings: PretrainSettings) -> None:
        super().__init__(model, rows)
        self._with_muon = settings.optimizer == "muon"

    def optimizers(self, settings: Any) -> Any:
        return short_run_optimizers(self.model, settings, self._with_muon)


def training_seconds(settings: PretrainSettings, began: float, scored_tokens: float, speed: float) -> float:
    """Return the time that is left for steps, in a run that began at the `time.perf_counter()` of `began`.

    `scored_tokens` are those of all its evaluations, and `speed` is in trained tokens a second.
    """
    assert settings.minutes is not None
    whole = 60 * settings.minutes
    spent = max(ranks.gather(time.perf_counter() - began))
    left = whole - spent - _SCORING_COST * scored_tokens / speed - _CLOSING_SECONDS
    if left < whole / 2:
        say(f"Note: reading and scoring the text take most of --minutes. Training still gets {whole / 2:,.0f} seconds.")
    return max(left, whole / 2)


def keep_to_time(seconds: float, run: Run, learner: Learner, _metrics: dict[str, Any]) -> None:
    """After some of the steps, set their number so that all of them take `seconds`, counting those before a resume."""
    steps = learner.order.steps
    if learner.done % math.ceil(steps / _CORRECTIONS) or learner.done > _LAST_CORRECTION * steps:
        return
    durations = ranks.on_main(lambda: [row["seconds"] for row in read_log(run.metrics)])
    learner.shorten(min(affordable_steps(durations, seconds), most_steps(learner.order.steps_per_epoch)))


def affordable_steps(durations: list[float], seconds: float) -> int:
    """Return how many steps in all fit into `seconds`, given the durations of those so far. One more always does."""
    longest = _LONGEST_STEP * median(durations)
    counted = np.minimum(durations, longest)
    seconds_left = (1 - _OVERHEAD) * seconds - counted.sum()
    recent = counted[len(counted) // 2 :].mean()
    return len(durations) + max(1, int(seconds_left / recent))
