"""What a GRPO run shows of itself: a line of figures now and then, and samples of what the model wrote."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.storage import append_log, read_log, write_log
from tiltyard.data.rows.row import message_text, transcript
from tiltyard.environments.episodes import Episode
from tiltyard.methods.rl.config import TrainerSection

_PRINTED_FIGURES = (
    *("reward", "tied", "still_tied", "turns", "failed_calls"),
    *("length", "truncated", "entropy", "kl", "loss"),
)


class SanityLog:
    """Prints and stores a few completions of the first draw, and of the first after every `save_steps`.

    With `store_all`, the file gets every completion of every draw, uncut.
    """

    def __init__(self, trainer: TrainerSection, store_all: bool) -> None:
        self.trainer = trainer
        self.store_all = store_all
        self._previous_step: int | None = None

    def __call__(self, path: Path, step: int, draw: Iterable[tuple[Episode, dict[str, float], float]]) -> None:
        """Log the draw of a step, counted from 0. Each episode comes with its reward terms and its advantage."""
        if self._previous_step is None:  # In a resumed run, later lines belong to work that was lost.
            write_log(path, (line for line in read_log(path) if line["step"] <= step))
        count = self.trainer.sanity_log_examples if self._is_due(step) else 0
        self._previous_step = step

        lines = [_log_line(step, episode, terms, advantage) for episode, terms, advantage in draw]
        shown = [self._shortened(line) for line in lines[:count]]
        append_log(path, *(lines if self.store_all else shown))
        for line in shown:
            rewards = ", ".join(f"{name} {value:.3g}" for name, value in line["rewards"].items() if value is not None)
            say(f"Sample at step {step + 1}: {rewards}; advantage {line['advantage']:+.2f}")
            say("\n".join(f"  {name}: {line[name]!r}" for name in ("prompt", "completion", "reference")))

    def _is_due(self, step: int) -> bool:
        """Return whether `step` is a multiple of `save_steps`, or one has passed since the previous draw."""
        interval = self.trainer.save_steps or math.inf
        if step % interval == 0:
            return True
        return self._previous_step is not None and self._previous_step // interval < step // interval

    def _shortened(self, line: dict[str, Any]) -> dict[str, Any]:
        limit = self.trainer.sanity_log_max_chars
        return {name: value[:limit] if isinstance(value, str) else value for name, value in line.items()}


def say_figures(metrics: dict[str, Any]) -> None:
    """Print the main figures of one line of metrics.jsonl."""
    figures = [f"{name} {metrics[name]:.3g}" for name in _PRINTED_FIGURES if name in metrics]
    say("  ".join([f"step {metrics['step']}", *figures]))


def _log_line(step: int, episode: Episode, terms: dict[str, float], advantage: float) -> dict[str, Any]:
    single_answer = len(episode.messages) == 1
    return {
        "step": step + 1,
        "prompt": message_text(episode.row.prompt[-1]),
        "completion": episode.answers[0].text if single_answer else transcript(episode.messages),
        "reference": episode.row.answer,
        "rewards": {name: None if math.isnan(value) else value for name, value in terms.items()},
        "advantage": advantage,
    }
