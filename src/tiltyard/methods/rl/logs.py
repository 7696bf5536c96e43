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

_FIGURES = ("reward", "tied", "turns", "failed_calls", "length", "truncated", "entropy", "kl", "loss")


class SanityLog:
    """Samples of the first draw, and of the first after every `save_steps`, are printed and kept."""

    def __init__(self, trainer: TrainerSection, keep_all: bool) -> None:
        self.trainer, self.keep_all = trainer, keep_all
        self.last: int | None = None

    def __call__(self, path: Path, step: int, drawn: Iterable[tuple[Episode, dict[str, float], float]]) -> None:
        every = self.trainer.save_steps or math.inf
        if self.last is None:  # Later lines belong to work that was lost.
            write_log(path, (line for line in read_log(path) if line["step"] <= step))
        due = (step if self.last is None else self.last) // every < step // every or step % every == 0
        self.last = step
        lines = [self._line(step, *one) for one in drawn]
        shown = [self._cut(line) for line in lines[: self.trainer.sanity_log_examples * due]]
        append_log(path, *(lines if self.keep_all else shown))
        for line in shown:
            rewards = ", ".join(f"{name} {value:.3g}" for name, value in line["rewards"].items() if value is not None)
            say(f"Sample at step {step + 1}: {rewards}; advantage {line['advantage']:+.2f}")
            say("\n".join(f"  {name}: {line[name]!r}" for name in ("prompt", "completion", "reference")))

    def _line(self, step: int, episode: Episode, terms: dict[str, float], advantage: float) -> dict[str, Any]:
        row, whole = episode.row, len(episode.messages) != 1
        said = transcript(episode.messages) if whole else episode.answers[0].text
        texts = {"prompt": message_text(row.prompt[-1]), "completion": said, "reference": row.answer}
        rewards = {name: None if math.isnan(value) else value for name, value in terms.items()}
        return {"step": step + 1, **texts, "rewards": rewards, "advantage": advantage}

    def _cut(self, line: dict[str, Any]) -> dict[str, Any]:
        limit = self.trainer.sanity_log_max_chars
        return {name: value[:limit] if isinstance(value, str) else value for name, value in line.items()}


def say_figures(row: dict[str, Any]) -> None:
    say("  ".join([f"step {row['step']}", *(f"{name} {row[name]:.3g}" for name in _FIGURES if name in row)]))
