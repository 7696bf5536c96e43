"""The settings of `distill`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tiltyard.arena.settings import Price
from tiltyard.core.settings import Settings
from tiltyard.methods.settings import FinetuneSettings

LOGGED_TEACHER = "column:response"


class _TeacherSettings(Settings):
    """Who the teacher is, how it is asked, and what the student learns from it."""

    teacher: str | Path = LOGGED_TEACHER
    """Who answers the prompts: a model, an endpoint as URL#MODEL, logged answers as column:NAME, or file.py:name.
    The default is the model whose answers are in --data, if that is a request log."""
    teacher_system: str | None = None
    """The teacher's own system prompt, which the student never sees: a text, or @FILE."""
    teacher_shots: int = Field(0, ge=0)
    """Worked examples from --shots-data before each of the teacher's prompts."""
    teacher_price: Price = None
    """What a million of the teacher's tokens cost, as IN,OUT."""
    max_calls: int | None = Field(None, ge=1)
    """Ask the teacher for at most this many answers, and leave out the prompts beyond them."""
    loss: Literal["answers", "forward-kl", "reverse-kl"] = "answers"
    """Learn the teacher's answers, or a local teacher's probabilities: on given answers, or on the student's own."""
    dry_run: bool = False
    """Count the teacher's calls, tokens and cost, and make none."""


class DistillSettings(FinetuneSettings, _TeacherSettings):
    """The settings of `distill`."""

    metric: str = "f1"
    """Scores the student, and chooses among --samples. Default: the one that suits the answers.
    Free text gets a verdict only by a metric that you name."""
    samples: int = Field(1, ge=1)
    """Ask this often for each training prompt that has a reference, and keep the best answer."""
    min_score: float = 1
    """With an environment, learn only from the teacher's episodes that score at least this."""
