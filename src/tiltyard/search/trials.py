"""Run the trials of a search. A trial is one training with one choice of settings, which saves nothing.

The model is loaded once for all trials, and each starts from the same initial weights.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from tiltyard.core.console import progress
from tiltyard.engine.load import open_trainable
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.methods.supervised.sft import language_modelling, supervised_job
from tiltyard.search.validation import Predictions, Validation
from tiltyard.targets.linear import constant_logits
from tiltyard.targets.span_head import MARKER
from tiltyard.targets.target import AnswerHead
from tiltyard.training.learner import Diverged, Learner
from tiltyard.training.objective import LanguageObjective, Objective

# A trial is evaluated this many times, at equal shares of its steps, so that trials of any length can be compared.
_EVALUATIONS = 4
# After this many steps, a trial's speed is known well enough to give it up if it cannot finish in time.
_STEPS_TO_ESTIMATE = 5


@dataclass
class Trial:
    """The record of one trial."""

    settings: dict[str, Any]
    """The values that it tried."""
    losses: list[float] = field(default_factory=list)
    """On the validation rows, after each quarter of the steps."""
    ending: Literal["finished", "pruned", "diverged", "out of time"] = "finished"
    seconds: float = 0.0

    def describe(self) -> str:
        """Return a sentence with its settings, how it ended, and its last loss."""
        loss = f", validation loss {self.losses[-1]:.4f}" if self.losses else ""
        return f"{describe_settings(self.settings)}: {self.ending}{loss}."


def describe_settings(settings: dict[str, Any]) -> str:
    """Return searched settings in words, such as "lr 0.001, epochs 2"."""
    return ", ".join(f"{name} {value:g}" for name, value in settings.items())


class TrialRunner:
    """Runs one trial after another. They train on `data.train`, and `data.curve` holds the validation rows."""

    def __init__(self, data: Prepared) -> None:
        self.data = data
        self.settings = data.settings
        self.validation = Validation(replace(data, train=data.train.select(np.arange(0)), calibration=list(data.curve)))
        self._objective: Objective | None = None
        self._initial_weights: dict[str, Tensor] = {}

    def run(self, chosen: dict[str, Any], seconds: float, should_prune: Callable[[float, int], bool]) -> Trial:
        """Train with the `chosen` settings for at most that many seconds, and return how it went.

        `should_prune` is called with each validation loss and the index of that evaluation.
        """
        deadline = time.perf_counter() + seconds
        learner = self._new_learner(self.settings.changed(**chosen), new_adapter="lora_r" in chosen)
        steps = learner.order.steps
        started = time.perf_counter()
        losses: list[float] = []
        with progress("trial", steps) as advance:
            for evaluation in range(_EVALUATIONS):
                while learner.done < math.ceil(steps * (evaluation + 1) / _EVALUATIONS):
                    if _earliest_finish(started, learner.done, steps) > deadline:
                        return Trial(chosen, losses, "out of time")
                    try:
                        learner.step()
                    except Diverged:
                        return Trial(chosen, losses, "diverged")
                    advance()
                loss = learner.evaluate()["eval_loss"]
                if not math.isfinite(loss):
                    return Trial(chosen, losses, "diverged")
                losses.append(loss)
                if should_prune(loss, evaluation) and learner.done < steps:
                    return Trial(chosen, losses, "pruned")
        return Trial(chosen, losses, "finished")

    def predictions(self) -> Predictions:
        """Return the last trial's answers to the validation rows. A language model gives only its losses."""
        objective = self._objective
        positions = self.validation.calibration
        if isinstance(objective, LanguageModelling):
            losses = objective.held_out_losses()
            tokens_per_row = _trained_tokens(self.data) / len(losses)
            return Predictions(positions.tolist(), answers=[], losses=[loss / tokens_per_row for loss in losses])
        assert isinstance(objective, EncoderObjective) and isinstance(objective.head, AnswerHead)
        logits, truths = objective.logits_and_truths(self.data.curve)
        if objective.head.per_token:
            lengths = [len(example.branches[0]) for example in self.data.curve]
            return self.validation.predictions(objective.head, positions, logits.split(lengths))
        # The saved model will be calibrated, so a trial that is only too sure of itself is no worse for that.
        assert self.data.head
        calibration = self.validation.calibrate(self.data.head, logits, truths)
        return self.validation.predictions(self.data.head, positions, calibration(logits))

    def guessing_loss(self) -> float:
        """Return the validation loss that takes no learning.

        For an encoder that is the loss of one answer to every row. For a language model it is that of the untrained
        model or, if its answers are labels, of drawing one at random, whichever is less.
        """
        data = self.data
        rows = [example.row for example in data.curve]
        if data.head:
            head = data.head.with_tokenizer(data.renderer.tokenizer)
            train_truths = head.encode(data.train.rows)
            head = head.for_training(train_truths)  # A trial's loss weighs rare labels more, so this one does too.
            truths = head.encode(rows)
            if head.per_token:
                truths = truths[truths != MARKER]
            losses, _ = head.loss(constant_logits(head, train_truths).expand(len(truths), -1), truths)
            return losses.mean().item()
        untrained = self._new_learner(self.settings, new_adapter=not self._initial_weights).evaluate()["eval_loss"]
        if not data.target.choices:
            return untrained
        return min(untrained, math.log(len(data.target.choices)) * len(rows) / _trained_tokens(data))

    def _new_learner(self, settings: FinetuneSettings, new_adapter: bool) -> Learner:
        """Return a learner at the initial weights. Where the rank is searched, each trial needs a `new_adapter`."""
        if self._objective and not new_adapter:
            learner = Learner(self._objective, settings)
            learner.load_weights(self._initial_weights)
        else:
            self._objective = self._new_objective(settings)
            learner = Learner(self._objective, settings)
            if not new_adapter:
                self._initial_weights = {name: weight.clone() for name, weight in learner.weights().items()}
        if isinstance(learner.objective, EncoderObjective):
            learner.objective.loop = settings
        return learner

    def _new_objective(self, settings: FinetuneSettings) -> Objective:
        data = self.data
        if data.head:
            without_duel = replace(data, settings=data.settings.changed(king=None, seeds=1), held_out=[])
            return supervised_job("sft", without_duel).objective()
        # The last trial's model hands over its base weights, so that they are not loaded again.
        last_model = self._objective.model if isinstance(self._objective, LanguageObjective) else None
        model = open_trainable(
            data.start,
            data.renderer,
            settings,
            settings.seed,
            data.train.longest,
            last_model,
            ends_answers=True,
            may_round=True,
        )
        return language_modelling(model, data)


def _trained_tokens(data: Prepared) -> int:
    """Return the number of tokens in the validation rows' answers."""
    return sum(branch.count for example in data.curve for branch in example.branches)


def _earliest_finish(started: float, steps_done: int, steps: int) -> float:
    """Return the time at which a trial will end at its speed so far, or the present time if that is not yet known."""
    now = time.perf_counter()
    if steps_done < _STEPS_TO_ESTIMATE:
        return now
    return now + (now - started) * (steps / steps_done - 1)
