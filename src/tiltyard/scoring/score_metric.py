"""The metric `mae`: the mean absolute error of a score, in the score's own unit.

An error has no upper bound, but a duel's test must know how much an item that it never saw could lose. It takes that to
be the width of the scale, which the references fix before either side answers.
"""

from collections.abc import Sequence
from dataclasses import replace

from tiltyard.contestants.contestant import Answer
from tiltyard.data.rows.row import Row
from tiltyard.scoring.scorer import Scorer, by_last_answer
from tiltyard.targets.score import Score
from tiltyard.targets.target import Target

MAE = "mae"


def mae_scorer(scale: Score | None = None) -> Scorer:
    """Return the scorer of the absolute error. `scale` reads the numbers, and has their range if that is known."""
    reader = scale or Score()

    def absolute_error(answer: Answer, row: Row) -> float | None:
        given = reader.read(answer.full_text)
        truth = reader.read(row.answer)
        return None if given is None or truth is None else abs(given - truth)

    return Scorer(
        MAE,
        identity=MAE,
        score=by_last_answer(absolute_error),
        usable=lambda row: bool(row.prompt) and reader.read(row.answer) is not None,
        lower_is_better=True,
        scale=reader,
    )


def scale_of(rows: Sequence[Row], target: Target) -> Score:
    """Return the target whose scale covers the rows' references, and any range that `target` was trained on."""
    scale = Score.of([row.answer for row in rows if row.has_answer])
    if isinstance(target, Score) and target.low is not None and target.high is not None:
        low = target.low if scale.low is None else min(target.low, scale.low)
        high = target.high if scale.high is None else max(target.high, scale.high)
        scale = replace(scale, low=low, high=high)
    return scale
