"""One trial of a search. The model is loaded once, and each trial starts from its first weights."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from tiltyard.core.console import progress
from tiltyard.engine.load import open_trainable
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.sft import encoder_objective, language_modelling
from tiltyard.training.learner import Diverged, Learner
from tiltyard.training.objective import LanguageObjective, Objective

# Looks at the validation rows in a trial. They fall at the same shares of every trial, so that trials compare.
_LOOKS = 4
# Steps after which a trial's duration can be foreseen.
_TIMED = 5


@dataclass
class Trial:
    settings: dict[str, Any]
    losses: list[float] = field(default_factory=list)
    """On the validation rows, after each quarter of the steps."""
    ending: Literal["finished", "pruned", "diverged", "out of time"] = "finished"
    seconds: float = 0.0

    def describe(self) -> str:
        loss = f", validation loss {self.losses[-1]:.4f}" if self.losses else ""
        return f"{', '.join(f'{key} {value:g}' for key, value in self.settings.items())}: {self.ending}{loss}."


class Trials:
    def __init__(self, data: Prepared) -> None:
        """`data.curve` holds the validation rows."""
        self.data = data
        self.settings = data.settings
        self._objective: Objective | None = None
        self._first: dict[str, Tensor] = {}

    def run(self, chosen: dict[str, Any], seconds: float, hopeless: Callable[[float, int], bool]) -> Trial:
        """`hopeless` hears each validation loss, with the number of its look."""
        trial, deadline = Trial(chosen), time.perf_counter() + seconds
        learner = self._learner(self.settings.model_copy(update=chosen), "lora_r" in chosen)
        steps, began = learner.order.steps, time.perf_counter()
        with progress("trial", steps) as advance:
            for look in range(_LOOKS):
                while learner.done < math.ceil(steps * (look + 1) / _LOOKS):
                    now = time.perf_counter()
                    if now + (learner.done >= _TIMED) * (now - began) * (steps / max(learner.done, 1) - 1) > deadline:
                        return Trial(chosen, trial.losses, "out of time")
                    try:
                        learner.step()
                    except Diverged:
                        return Trial(chosen, trial.losses, "diverged")
                    advance()
                if not math.isfinite(loss := learner.evaluate()["eval_loss"]):
                    return Trial(chosen, trial.losses, "diverged")
                trial.losses.append(loss)
                if hopeless(loss, look) and learner.done < steps:
                    return Trial(chosen, trial.losses, "pruned")
        return trial

    def _learner(self, settings: FinetuneSettings, new_adapter: bool) -> Learner:
        data, before = self.data, self._objective
        if before and not new_adapter:
            learner = Learner(before, settings)
            learner.load_weights(self._first)
        else:
            largest = data.train.longest
            used = before.model if isinstance(before, LanguageObjective) else None
            self._objective = (
                encoder_objective(data, settings.seed)
                if data.head
                else language_modelling(
                    open_trainable(data.start, data.renderer, settings, settings.seed, largest, used, True), data
                )
            )
            learner = Learner(self._objective, settings)
            self._first = {} if new_adapter else {name: part.clone() for name, part in learner.weights().items()}
        if isinstance(learner.objective, EncoderObjective):
            learner.objective.loop = settings
        return learner
