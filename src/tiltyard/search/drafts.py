"""Keep a language model in a race's folder while it trains, so that there is one to use from its first step on."""

import time

from tiltyard.core.console import say
from tiltyard.methods.finetune import save_trained
from tiltyard.methods.prepare import Prepared
from tiltyard.search.model_files import copy_model
from tiltyard.targets.choose import save_target
from tiltyard.training.learner import Learner
from tiltyard.training.objective import LanguageObjective
from tiltyard.training.run import Run

# Training goes on for this many times as long as saving a draft took, and for at least these seconds, before the next.
_TRAINING_PER_SAVING = 50
_LEAST_SECONDS = 20


class Drafts:
    """Saves a *draft*, which is the model after some of its steps, in the race's folder. Nothing has measured it."""

    def __init__(self, data: Prepared, race_run: Run) -> None:
        self._data = data
        self._race_run = race_run
        self._due = 0.0
        self._training: tuple[Run, Learner] | None = None

    def save_if_due(self, run: Run, learner: Learner) -> None:
        """Take note of a step, and save a draft after the first one and then now and again."""
        is_last = learner.done == learner.order.steps
        self._training = None if is_last else (run, learner)  # The job itself saves the last step's model.
        started = time.perf_counter()
        if not is_last and started >= self._due:
            self._save(run, learner)
            ended = time.perf_counter()
            self._due = ended + max(_LEAST_SECONDS, _TRAINING_PER_SAVING * (ended - started))

    def save_last(self) -> None:
        """Save the model after an interrupt, unless that came in the middle of a step."""
        if not self._training:
            return
        run, learner = self._training
        if run.record.get("step") == learner.done:
            self._save(run, learner)
            say(f"{self._race_run.path} holds the model as it was after step {learner.done:,}.")

    def _save(self, run: Run, learner: Learner) -> None:
        assert isinstance(learner.objective, LanguageObjective)
        save_target(self._data.target, run.path)
        save_trained(self._data.start, self._data.train.rows, run, learner.objective)
        self._race_run.update(step=1, holds_draft=True)  # A run that has a step is replaced only with --overwrite.
        copy_model(run.path, self._race_run.path)
