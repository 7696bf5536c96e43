"""Dry runs. A training command takes a few real steps in a temporary folder, and estimates the whole run from them."""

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

# A dry run stops at whichever of these it reaches first.
_MAX_STEPS = 4
_MAX_SECONDS = 60


@dataclass
class Estimate:
    """The size, memory and duration of a training run, as a dry run predicts them."""

    rows: int
    steps: int
    timed_steps: int
    """The number of steps that the duration is estimated from."""
    tokens: int
    """The tokens in the whole run, going by the steps that were taken."""
    saved_by_trees: float | None
    """The share of tokens not computed, because rows share them. None where there are no tokens."""
    memory_bytes: int
    """The peak so far: the GPU's if there is one, else the process's."""
    seconds: float
    """The duration of training alone, without held-out evaluation or the duel."""

    def lines(self) -> list[str]:
        """Return the estimate in sentences, as the command line prints it."""
        tokens = f", about {self.tokens:,} tokens" if self.tokens else ""
        lines = [f"{self.rows:,} rows in {self.steps:,} steps{tokens}."]
        if self.saved_by_trees is not None:
            lines.append(f"Trees save {self.saved_by_trees:.0%} of the tokens.")
        lines.append(f"Peak memory: {self.memory_bytes / 1e9:.1f} GB.")
        lines.append(
            f"Expected duration: {timedelta(seconds=round(self.seconds))}, going by {self.timed_steps} timed steps. "
            "Held-out evaluation and the duel come on top."
        )
        return lines


class Estimated(Exception):
    """Ends a dry run. It carries the `Estimate` out of whichever function started the job, up to `dry_run`."""


def dry_run(train: Callable[..., Any], /, *arguments: Any, **options: Any) -> Estimate:
    """Time a few steps of a call such as `dry_run(tiltyard.sft, model, data, out)`. `out` is not touched."""
    token = DRY_RUN.set(True)
    try:
        train(*arguments, **options)
    except Estimated as estimated:
        return estimated.args[0]
    finally:
        DRY_RUN.reset(token)
    raise TiltyardError("A dry run needs something that trains.")


def estimate(learner: Learner, run: Run) -> Estimate:
    """Take a few steps, and extrapolate from them to the whole run."""
    objective = learner.objective
    order = learner.order
    trial_steps = min(order.steps, _MAX_STEPS)
    objective.start(run, learner.settings.changed(max_steps=trial_steps, eval_steps=0))

    log: list[dict[str, Any]] = []
    with progress("train", trial_steps) as advance:
        while learner.done < trial_steps:
            # Every rank goes by rank 0's clock, so that all stop at the same step.
            elapsed = ranks.gather(sum(metrics["seconds"] for metrics in log))[0]
            if elapsed >= _MAX_SECONDS:
                break
            log.append(learner.step())
            advance()

    timed = log[1:] or log  # The first step also warms up.
    training_seconds = order.steps * fmean(metrics["seconds"] for metrics in timed)
    # A reference model's log-probabilities are computed beforehand, for one pass over the rows at most.
    reference_scale = min(order.steps, order.steps_per_epoch) / min(trial_steps, order.steps_per_epoch)
    reference_seconds = reference_scale * run.record.get("reference_seconds", 0)

    # Only a language model counts these.
    tokens_given = getattr(objective.module, "tokens_given", 0)
    tokens_computed = getattr(objective.module, "tokens_computed", 0)
    on_gpu = objective.hardware.device.type == "cuda"
    return Estimate(
        rows=objective.size,
        steps=order.steps,
        timed_steps=len(timed),
        tokens=round(order.steps * fmean(metrics.get("tokens", 0) for metrics in log)),
        saved_by_trees=1 - tokens_computed / tokens_given if tokens_given else None,
        memory_bytes=torch.cuda.max_memory_allocated() if on_gpu else peak_memory(),
        seconds=training_seconds + reference_seconds,
    )


def peak_memory() -> int:
    """Return the most memory that this process has held, in bytes."""
    if sys.platform == "win32":  # psutil knows the peak on Windows alone, which has no `resource`.
        return psutil.Process().memory_info().peak_wset
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
