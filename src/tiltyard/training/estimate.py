"""A dry run: a training command goes as far as a few real steps, in a folder that is thrown away."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any

import psutil
import torch

from tiltyard.core import ranks
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.safe_files import DRY_RUN
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

_STEPS, _SECONDS = 4, 60


@dataclass
class Estimate:
    rows: int
    steps: int
    timed_steps: int
    tokens: int
    """In the whole run, going by the timed steps."""
    saved_by_trees: float | None
    """The share of tokens not computed, because rows share them. None where there are no tokens."""
    memory_bytes: int
    """The peak so far: the GPU's if there is one, else the process's."""
    seconds: float
    """Of training alone, without held-out evaluation or the duel."""

    def lines(self) -> list[str]:
        tokens = f", about {self.tokens:,} tokens" if self.tokens else ""
        saved = [] if self.saved_by_trees is None else [f"Trees save {self.saved_by_trees:.0%} of the tokens."]
        return [
            f"{self.rows:,} rows in {self.steps:,} steps{tokens}.",
            *saved,
            f"Peak memory: {self.memory_bytes / 1e9:.1f} GB.",
            f"Expected duration: {timedelta(seconds=round(self.seconds))}, going by {self.timed_steps} timed steps. "
            "Held-out evaluation and the duel come on top.",
        ]


class Estimated(Exception):
    """Carries the estimate out of whichever function started the job."""


def dry_run(train: Callable[..., Any], /, *arguments: Any, **options: Any) -> Estimate:
    """Time a few steps of a call such as `dry_run(tiltyard.sft, model, data, out)`. `out` is not touched."""
    before = DRY_RUN.set(True)
    try:
        train(*arguments, **options)
    except Estimated as done:
        return done.args[0]
    finally:
        DRY_RUN.reset(before)
    raise TiltyardError("A dry run needs something that trains.")


def estimate(learner: Learner, run: Run) -> Estimate:
    objective, order, few, log = learner.objective, learner.order, min(learner.order.steps, _STEPS), list[Any]()
    objective.start(run, learner.settings.model_copy(update={"max_steps": few, "eval_steps": 0}))
    with progress("train", few) as advance:
        while learner.done < few and ranks.gather(sum(row["seconds"] for row in log))[0] < _SECONDS:
            log.append(learner.step())
            advance()
    # A reference is computed for one pass over the rows at most.
    share = min(order.steps, order.steps_per_epoch) / min(few, order.steps_per_epoch)
    given, computed = (getattr(objective.module, name, 0) for name in ("tokens_given", "tokens_computed"))
    timed = log[1:] or log  # The first step also warms up.
    return Estimate(
        rows=objective.size,
        steps=order.steps,
        timed_steps=len(timed),
        tokens=round(order.steps * fmean(row.get("tokens", 0) for row in log)),
        saved_by_trees=1 - computed / given if given else None,
        memory_bytes=torch.cuda.max_memory_allocated() if objective.hardware.device.type == "cuda" else peak_memory(),
        seconds=order.steps * fmean(row["seconds"] for row in timed) + share * run.record.get("reference_seconds", 0),
    )


def peak_memory() -> int:
    """Of this process, in bytes. psutil knows the peak on Windows alone, which has no `resource`."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
