"""An answer that is a number on any scale, such as a rating, a price, a similarity or a reward.

One head gives every such number. It learns either from true scores or, as a reward model does, from pairs of answers of
which the first is the better.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, Self

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.schema import Schema
from tiltyard.data.answers.scores import (
    has_decimal_commas,
    read_score,
    read_scores,
    score_in_answer,
    spell_score,
    unambiguous,
)
from tiltyard.data.rows.row import Row
from tiltyard.targets.label import strict_object
from tiltyard.targets.target import AnswerHead, Head, Prediction, Target

if TYPE_CHECKING:
    from torch import Tensor

SCORE_OUTPUT = "score"
"""What a saved model calls its output, if it learnt from true scores."""
REWARD_OUTPUT = "reward"
"""What it calls its output, if it learnt from preferences."""

# The loss is quadratic up to an error of this many standard deviations and linear beyond, so outliers do not rule it.
_HUBER_DELTA = 1.0
# A score may lie outside the range by this share of its width.
_NEAR_THE_RANGE = 0.2
# A number in fp32 has about this many significant digits.
_LOGIT_DIGITS = 7


@dataclass(frozen=True)
class Score(Target):
    """One number."""

    low: float | None = None
    high: float | None = None
    """The least and the greatest score in the data, if they are known."""
    mean: float = 0.0
    deviation: float = 1.0
    """A head learns scores less their mean and divided by their standard deviation, so that any scale trains alike.

    A saved encoder has both folded into its last layer, so its target has 0 and 1.
    """
    decimal_comma: bool = False
    """Whether the data writes 1,5 for one and a half."""
    output: str = SCORE_OUTPUT
    """The name of a head's one output."""

    metric = "mae"
    classifies = True
    has_confidence = False
    violation = "was no number"

    @classmethod
    def of(cls, answers: Sequence[str]) -> Self:
        """Return the target for the scores in these answers. With no answers, the scale is unknown."""
        scores = [score for score in read_scores(answers) if score is not None]
        if 2 * len(scores) < len(answers):  # They are a model's words, such as "Score: 4/5".
            scores = [score for score in map(score_in_answer, answers) if score is not None]
        if answers and not scores:
            raise TiltyardError(
                f"No answer is a number (first: {answers[0][:60]!r}). Name the scores with --answer-column."
            )
        if len(set(scores)) < 2:
            return cls()
        return cls(min(scores), max(scores), fmean(scores), pstdev(scores), has_decimal_commas(answers))

    @property
    def json_schema(self) -> Schema:
        limits = {} if self.low is None else {"minimum": self.low, "maximum": self.high}
        return {"type": "number", **limits}

    @property
    def _range_words(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f" from {spell_score(self.low)} to {spell_score(self.high)}"

    def describe(self) -> str:
        return f"scores{self._range_words}"

    def instruction(self) -> str:
        return f"Answer with one number{self._range_words}, and nothing else."

    def read(self, answer: str) -> float | None:
        """Return the score that an answer gives, or None.

        A number such as 1,250 is read as the data's are, unless only the other reading is in range.
        """
        usual = read_score(answer, self.decimal_comma)
        if usual is None:
            return score_in_answer(answer)
        other = read_score(answer, not self.decimal_comma)
        return other if self._is_in_range(other) and not self._is_in_range(usual) else usual

    def read_reference(self, reference: str) -> float | None:
        """Return the score in a reference, or None. A number among words must be in range, unlike "see ticket 4711"."""
        score = self.read(reference)
        is_bare = read_score(reference) is not None
        return score if is_bare or self.low is None or self._is_in_range(score) else None

    def is_far_off(self, score: float | None) -> bool:
        """Return whether a number lies so far outside the range that it may be no score, as -1 for a failure is not."""
        if score is None or self.low is None or self.high is None:
            return False
        reach = _NEAR_THE_RANGE * (self.high - self.low)
        return not self.low - reach <= score <= self.high + reach

    def normalise(self, answer: str, row: Row) -> str:
        score = self.read_reference(answer)
        if score is None:
            raise ValueError(f"the answer {answer[:60]!r} is no number. Correct it, or leave the cell empty")
        return unambiguous(spell_score(score)) if self.decimal_comma else spell_score(score)

    def value(self, answer: str, row: Row) -> Any:
        score = score_in_answer(answer)
        return answer if score is None else score

    def response_format(self) -> dict[str, Any]:
        return strict_object("score", {"type": "number"})  # Some providers refuse `minimum` and `maximum`.

    def from_response(self, text: str) -> str:
        score = score_in_answer(text) if text.lstrip().startswith("{") else None
        return text if score is None else spell_score(score)

    def head(self) -> ScoreHead:
        return ScoreHead(self)

    def as_settings(self) -> dict[str, Any]:
        return {"task": "score"}

    def _is_in_range(self, score: float | None) -> bool:
        return score is not None and self.low is not None and self.high is not None and self.low <= score <= self.high


class ScoreHead(AnswerHead):
    """One output, which is the standardised score, under Huber's loss."""

    problem_type = "regression"

    def __init__(self, target: Score) -> None:
        self.target = target
        self.outputs = (target.output,)
        self.unit = target.deviation
        self.origin = target.mean

    def encode(self, rows: Sequence[Row]) -> Tensor:
        import torch

        return torch.tensor([(float(row.answer) - self.origin) / self.unit for row in rows])

    def loss(self, logits: Tensor, truths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import huber_loss

        scores = logits[:, 0]
        losses = huber_loss(scores, truths, reduction="none", delta=_HUBER_DELTA)
        return losses, {"mae": self.unit * (scores - truths).abs()}

    def decode(self, logits: Tensor, row: Row, alternatives: int = 1) -> Prediction:
        score = self.origin + self.unit * float(logits[0])
        return Prediction(unambiguous(spell_score(score, _LOGIT_DIGITS)), confidence=None)

    def calibrate(self, logits: Tensor, truths: Tensor) -> float:
        return 1.0


class PreferenceHead(Head):
    """One output under the Bradley-Terry loss. A row is two answers, and its logits are their scores."""

    problem_type = "regression"

    def __init__(self, centring: float, name: str = REWARD_OUTPUT) -> None:
        """`centring` weighs a penalty that keeps the mean score near 0, which the pairs alone leave free."""
        self.centring = centring
        self.outputs = (name,)

    def encode(self, rows: Sequence[Row]) -> Tensor:
        """Return zeros. The order of a pair's sides is all that there is to learn."""
        import torch

        return torch.zeros(len(rows))

    def loss(self, logits: Tensor, truths: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import logsigmoid

        margins = logits[:, 0] - logits[:, 1]
        losses = -logsigmoid(margins) + self.centring * logits.sum(1) ** 2
        return losses, {"margin": margins, "accuracy": margins > 0}
