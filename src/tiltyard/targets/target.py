"""The contract for a kind of answer. A `Target` says what an answer is, and a `Head` how an encoder learns it.

A target is the *kind* of answer, such as "one of these 77 labels". It is not a row's right answer, which is called the
reference. Answers are always text, whatever their kind, so scorers, columns and functions need know nothing of targets.
What differs between kinds is an attribute or a method here, and docs/architecture.md lists the steps to add one.

No module of this package imports torch as it loads, so a head imports it inside its methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.schema import Schema
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Row, as_prompt
from tiltyard.targets.calibration import Calibration
from tiltyard.targets.operating_point import OperatingPoint

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Target:
    """What an answer is. It is immutable, and is saved with a trained model.

    This base class is free text: any answer will do. A subclass's fields are what is saved, and its class is not. So
    each kind needs a field by which `saved_target` and stored hashes can tell it from the others.
    """

    metric: ClassVar[str | None] = None
    """The name of the metric that scores these answers by default. None leaves the choice to the command."""
    classifies: ClassVar[bool] = False
    """Whether an answer is a judgement of one text, such as a label or a score. `chat` then keeps no history."""
    has_confidence: ClassVar[bool] = True
    """For a kind that `classifies`, whether an answer has a probability, which is calibrated and `predict` writes."""
    streams: ClassVar[bool] = True
    """Whether `serve` may send an answer as it is written. Otherwise it waits, and sends what `served` returns."""
    checks_calls: ClassVar[bool] = False
    """Whether decoding is constrained so that each tool call fits one of its row's tools."""
    violation: ClassVar[str] = ""
    """What a message says of an answer that `normalise` refuses, after "the answer", such as "was no label".

    A kind that overrides `normalise` must set it: while it is empty, training rows are neither checked nor normalised.
    """

    @property
    def is_free_text(self) -> bool:
        """Whether nothing at all is asked of an answer."""
        return type(self) is Target

    @property
    def choices(self) -> tuple[str, ...]:
        """Every possible answer, if there are few enough that a language model can score each. Otherwise empty."""
        return ()

    @property
    def json_schema(self) -> Schema | None:
        """The schema that a language model's decoding follows, if the answer is JSON."""
        return None

    def describe(self) -> str | None:
        """Return a few words for the first line of training, such as "77 labels"."""
        return None

    def instruction(self) -> str:
        """Return the words that ask a prompted model for such an answer, if its labels or its schema do not say it."""
        return ""

    def normalise(self, answer: str, row: Row) -> str:
        """Return an answer as a model is trained to write it. Raises ValueError, with a remedy, if it is invalid.

        `row` has the prompt that was answered. Most kinds ignore it, but a span is valid only in its own text.
        """
        return answer

    def value(self, answer: str, row: Row) -> Any:
        """Return an answer as the JSON value that `predict` writes. It must not raise: the answer may be any text."""
        return answer

    def served(self, answer: str, row: Row) -> str:
        """Return an answer as `serve` sends it. Only spans differ: a model quotes them, and a client gets offsets."""
        return answer

    def subscores(self, answer: str) -> dict[str, float]:
        """Return what a duel reports of an answer's form, beside its score."""
        return {}

    def response_format(self) -> dict[str, Any] | None:
        """Return the `json_schema` of a request's `response_format`, which asks an endpoint for such an answer."""
        return None

    def from_response(self, text: str) -> str:
        """Return the answer in what an endpoint sent under `response_format`."""
        return text

    def head(self) -> AnswerHead | None:
        """Return the head with which an encoder gives these answers, or None if an encoder cannot."""
        return None

    def restricted_to(self, requested: Target) -> Target:
        """Return this target without the answers that `requested` rules out, such as labels that it does not list."""
        return self

    def calibrated_like(self, saved: Target) -> Target:
        """Return this target with the temperature of `saved`, the target that a language model was saved with."""
        return self

    def as_settings(self) -> dict[str, Any]:
        """Return the settings that ask for this target, which a student takes from its teacher."""
        return {}

    def record(self) -> dict[str, Any]:
        """Return what is saved with a language model, which is this target's fields.

        Every kind's record starts with the same four keys, because stored hashes are made of their values.
        """
        return {"labels": (), "schema": None, "calls": False, "temperature": 1.0} | asdict(self)

    @property
    def identity(self) -> list[Any]:
        """The values that stored hashes include. A schema is hashed as text, since the order of its keys counts."""
        if self.is_free_text:
            return []
        record = self.record()
        record["schema"] = repr(record["schema"])
        return list(record.values())

    def normalised_rows(self, rows: Iterable[Row], dropped: ReadReport | None = None) -> Iterator[Row]:
        """Yield rows to train on, each with its answers normalised.

        A row whose answer is refused is an error or, if `dropped` is given, is counted there and left out.
        """
        for row in rows:
            try:
                yield self._normalised_row(row)
            except ValueError as error:
                if dropped is None:
                    raise TiltyardError(f"{row.where}: {error}. (--skip-bad-rows leaves such rows out.)") from error
                dropped.add("with an answer that --labels or --schema rules out", row.where)

    def _normalised_row(self, row: Row) -> Row:
        if row.text is not None and not self.is_free_text:
            raise ValueError("it has a text and no answer. Name the answers with --answer-column")
        if not self.violation:
            return row
        messages = list(row.messages)
        for turn in row.answer_indices:
            answer = self.normalise(messages[turn]["content"], as_prompt(messages[:turn]))
            messages[turn] = messages[turn] | {"content": answer}
            # Constrained decoding leaves no room for reasoning.
            messages[turn].pop("reasoning_content", None)
        return replace(row, messages=messages)


FREE_TEXT = Target()


@dataclass
class Prediction:
    """An answer that was read from logits."""

    answer: str
    confidence: float | None
    """The probability that the whole answer is right. A score has none."""
    alternatives: list[tuple[str, float]] = field(default_factory=list)
    """The likeliest answers with their log-probabilities, starting with this one. A score has none."""


class LinearLayer(NamedTuple):
    """The weights of a head, shaped [output, width], and its biases."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits, from [row, width] to [row, output]."""
        return features @ self.weight.T + self.bias


class Head(ABC):
    """The last layer of a model that writes no text: what its outputs mean, and the loss that trains them."""

    outputs: tuple[str, ...]
    """The name of each logit. A saved model has them as `id2label`."""
    problem_type: ClassVar[str]
    """transformers' name for the kind of loss, by which its pipeline reads the logits."""
    per_token: ClassVar[bool] = False
    """Whether each token has logits of its own, as in tagging. Otherwise a whole row has one set.

    Where a shape below starts with `row`, such a head has `token`: the tokens of every row, one row after another.
    """

    unit: float = 1.0
    origin: float = 0.0
    """A saved model gives `origin + unit * logit`. So a head can learn a quantity at a scale that suits training."""

    def with_tokenizer(self, tokenizer: Any) -> Self:
        """Return this head for the encoder that has `tokenizer`. Only a head that tags tokens needs their offsets."""
        return self

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> Tensor:
        """Return the rows' normalised answers as the `truths` that `loss` takes, such as each one's class number."""

    @abstractmethod
    def loss(self, logits: Tensor, truths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each row's loss, and each row's metrics to log, by name, such as "accuracy".

        `logits` is shaped [row, output], and every tensor that is returned is shaped [row].
        """

    def for_training(self, truths: Tensor) -> Self:
        """Return this head with the loss that suits these training rows, such as one that weighs a rare label more."""
        return self

    def linear_solution(self, features: Tensor, truths: Tensor, penalty: float) -> LinearLayer:
        """Return the layer with the least loss on fixed features, shaped [row, width], under an L2 `penalty`.

        This works for any smooth loss. `linear.LinearFit` calls it, and chooses the penalty.
        """
        from tiltyard.targets.linear import minimise_loss  # It brings torch.

        return minimise_loss(self, features, truths, penalty)


class AnswerHead(Head):
    """A head whose logits can be read as an answer. A target's head is one, and a reward model's is not."""

    @abstractmethod
    def decode(self, logits: Tensor, row: Row, alternatives: int = 1) -> Prediction:
        """Return the answer for one row's logits, with at most that many `alternatives`.

        `logits` is shaped [output], or [token, output] for a head that is `per_token`.
        """

    @abstractmethod
    def calibrate(self, logits: Tensor, truths: Tensor) -> float:
        """Return the temperature at which confidence matches accuracy on these rows, which must not be trained on.

        An encoder's last layer is divided by it before it is saved, so outputs that are not logits need 1.
        """

    def offsets(self, logits: Tensor, truths: Tensor, point: OperatingPoint | None) -> tuple[float, ...]:
        """Return what to add to each output so that its threshold suits these rows and meets `point`, or nothing."""
        return ()

    def calibration(self, logits: Tensor, truths: Tensor, point: OperatingPoint | None = None) -> Calibration:
        """Return the offsets and the temperature that suit these rows, which must not have been trained on."""
        thresholds = Calibration(offsets=self.offsets(logits, truths, point))
        return replace(thresholds, temperature=self.calibrate(thresholds(logits), truths))
