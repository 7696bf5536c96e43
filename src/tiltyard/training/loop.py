"""The training loop: optimiser steps, with evaluation, logging and checkpoints between them.

Ctrl-C and SIGTERM wait for the end of a step, where the run can be saved, so repeating the command loses no work.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tiltyard.core import ranks
from tiltyard.core.console import progress, say
from tiltyard.core.errors import Interrupted, TiltyardError
from tiltyard.report.page import write_report
from tiltyard.training.checkpoints import resume, save_checkpoint
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run
from tiltyard.training.tracking import tracking

# How often the report is redrawn during training.
_REPORT_SECONDS = 120
_DEFAULT_EVALUATIONS = 4

# A callback that is given the run, the learner and a step's metrics, before any checkpoint of that step.
OnStep = Callable[[Run, Learner, dict[str, Any]], None]


def train(learner: Learner, run: Run, on_step: OnStep | None = None) -> None:
    """Train from the run's newest checkpoint to its last step. The module ends with the weights to keep."""
    resume(learner, run.checkpoints)
    settings = learner.settings
    hardware = learner.objective.hardware
    steps = learner.order.steps
    eval_steps = math.ceil(steps / _DEFAULT_EVALUATIONS) if settings.eval_steps is None else settings.eval_steps

    _check_resumed_step(run, learner.done, steps)
    run.update(steps=steps, step=learner.done, device=hardware.device.type, precision=hardware.precision)
    if eval_steps and learner.done == 0:
        run.update(before=learner.evaluate())

    last_report_time = time.monotonic()
    services = settings.report_to if ranks.is_main() else []
    with (
        tracking(run, learner.done, services) as log,
        progress("train", steps, learner.done) as advance,
        _deferred_signals() as signals,
    ):
        while learner.done < steps:
            metrics = learner.step()
            done = learner.done
            is_last = done == steps

            if eval_steps and (is_last or done % eval_steps == 0):
                metrics |= learner.evaluate()
            log(metrics)
            advance(note=_progress_note(metrics))
            if on_step:
                on_step(run, learner, metrics)
            if learner.order.steps != steps:  # `on_step` has shortened the run.
                steps = learner.order.steps
                run.update(steps=steps)
                advance(0, total=steps)

            # If any rank has received a signal, all of them save and stop at this step.
            stop_signal = max(ranks.gather(max(signals, default=0)))
            if stop_signal or is_last or (settings.save_steps and done % settings.save_steps == 0):
                save_checkpoint(learner, run.checkpoints, settings.keep_checkpoints)
                run.update(step=done)
            if stop_signal:
                flags = ", without --overwrite," if run.overwrote else ""
                say(f"Saved step {done} of {steps}. Repeat the command{flags} to go on.")
                raise Interrupted(stop_signal)

            if ranks.is_main() and time.monotonic() - last_report_time > _REPORT_SECONDS:
                write_report(run.path)
                last_report_time = time.monotonic()

    if signals:  # The signal came during the last save.
        raise Interrupted(signals[0])
    if learner.best_weights:
        learner.load_weights(learner.best_weights)
        say(f"Keeping step {learner.best_step}, whose held-out loss of {learner.best_loss:.4f} was the lowest.")
        run.update(best_step=learner.best_step)
    learner.objective.module.zero_grad()


def _check_resumed_step(run: Run, done: int, steps: int) -> None:
    """Say where training resumes, or raise if it cannot go on from the `done` steps that its checkpoint holds."""
    if run.record.get("step") and not done:
        raise TiltyardError(
            f"{run.path} has trained {run.record['step']} steps, but its checkpoints are gone. "
            "Use another --out, or pass --overwrite to start again."
        )
    if done > steps:
        raise TiltyardError(
            f"{run.path} has already trained {done} steps, more than the {steps} asked for. "
            "Use another --out, or pass --overwrite."
        )
    if not done:
        return
    say(f"Resuming after step {done} of {steps}." if done < steps else f"All {steps} steps are already done.")
    planned = run.record.get("steps", steps)
    if planned != steps:
        say(f"The schedule now spans {steps} steps instead of {planned}, so the learning rate changes from here on.")


def _progress_note(metrics: dict[str, Any]) -> str:
    """Return the few metrics that stand beside the progress bar."""
    parts = [f"{name} {metrics[name]:.4f}" for name in ("loss", "reward", "eval_loss") if name in metrics]
    if "tokens" in metrics:
        parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
    return "  ".join(parts)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Yield a list that gains the number of the first SIGINT or SIGTERM. A second signal stops the run at once."""
    received: list[int] = []

    def handle(number: int, _frame: Any) -> None:
        if received:
            raise Interrupted(number)
        received.append(number)
        say("Stopping after this step. Interrupt again to stop without saving.")

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
