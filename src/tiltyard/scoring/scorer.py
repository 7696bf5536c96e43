"""A scorer gives each episode a number.

A metric and a reward are the same thing here, so either can decide a duel or be trained on. The exception is a
likelihood, such as `loss`: it reads a model's probabilities and no episode, so it serves only in duels. `resolve.py`
makes a `Scorer` from the name that a user gives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiltyard.contestants.contestant import Answer
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.blank_answers import has_blank_answer, refuse_mostly_blank
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.scoring.label_reader import LabelReader
from tiltyard.scoring.set_metrics import Counts, SetMetric
from tiltyard.targets.score import Score

Scores = Sequence[float | None]
ScoreEpisodes = Callable[[Sequence[Episode]], Scores]


class PartialSum(float):
    """The score of a metric that adds up several terms, where the terms named in `missing` gave None."""

    missing: list[str]


@dataclass(frozen=True)
class Scorer:
    """A function that scores episodes, with what a duel or a training run must know about it."""

    name: str
    identity: str
    """What stands for the scorer in hashes. It changes when a user's function or its options do."""
    score: ScoreEpisodes | None
    """Returns a score for each episode, or None if it finds no answer there or does not apply to the row.

    For a likelihood, which samples no episodes, this field itself is None.
    """
    usable: Callable[[Row], bool] = lambda row: bool(row.prompt)
    """Whether a row has what the scorer needs, such as a reference."""
    needs_local_model: bool = False
    """Whether it reads tokens or probabilities, which only a local language model gives."""
    lower_is_better: bool = False
    """Only a duel reads this. Training always raises a score."""
    bounds: tuple[float, float] | None = None
    """The lowest and highest score that it can give, where those are known."""
    code: str = ""
    """A hash of the user's modules that it imports. It is kept out of `identity`, from which stored names are made."""
    subscores: Callable[[str, Row], dict[str, float]] | None = None
    """Returns an answer's subscores, by name, which a duel averages beside its score."""
    reward_models: tuple[str, ...] = ()
    """A hash of each reward model that it calls. A model that is trained against this scorer records them."""
    label_reader: LabelReader | None = None
    """Tells which label an answer gives, if answers are scored as labels."""
    count: Callable[[str, Row], Counts | None] | None = None
    """Returns the counts of an answer that gives several things, such as tags, or None if it cannot be read.

    A single label needs none, since its counts follow from what `label_reader` reads.
    """
    details: Callable[[str, Row], dict[str, Any]] | None = None
    """Returns what an outcome stores of an answer for the report, such as where its spans lie."""
    set_metric: SetMetric | None = None
    """If set, a duel is decided by this function of all the items' counts, and not by the mean of their scores."""
    scale: Score | None = None
    """Reads the number in an answer and has the range of the references, if answers are scores."""

    @property
    def span(self) -> float | None:
        """The width of the scale, if answers are scores. No answer on the scale has a larger error."""
        if self.scale is None:
            return None
        return 0.0 if self.scale.low is None or self.scale.high is None else self.scale.high - self.scale.low


def usable_rows(rows: list[Row], scorer: Scorer, dropped: ReadReport) -> list[Row]:
    """Return the rows that the scorer can use, and count the others in `dropped`.

    Fails if none is left, or if most are dropped for a blank reference.
    """
    usable = []
    blank = []
    for row in rows:
        if scorer.usable(row):
            usable.append(row)
        else:
            dropped.add(f"with no reference for {scorer.name}", row.where)
            if has_blank_answer(row) or row.text is not None:  # A text whose label is left out is read as plain text.
                blank.append(row)
    if not usable:
        raise TiltyardError(
            f"No row has a reference that the {scorer.name} metric can use (first: {rows[0].where}). "
            "Choose another --metric, or name the answers with --answer-column."
        )
    # Some scorers read other columns, such as tests, and then a blank answer is not why a row was dropped.
    if blank and all(row.has_answer for row in usable):
        refuse_mostly_blank(len(blank), len(rows), blank[0].where)
    return usable


def by_last_answer(score_answer: Callable[[Answer, Row], Any], if_unreadable: float | None = None) -> ScoreEpisodes:
    """Return a function that scores each episode alone, by calling `score_answer` on its last answer and its row.

    Where that gives None, the score is `if_unreadable`.
    """

    def score_episodes(episodes: Sequence[Episode]) -> Scores:
        scores = [score_answer(episode.answers[-1], episode.row) for episode in episodes]
        return [if_unreadable if score is None else score for score in scores]

    return score_episodes
