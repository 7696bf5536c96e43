"""An answer that is one of a fixed set of labels."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from tiltyard.core.errors import suggest
from tiltyard.data.answers.labels import cased_in_list, label_key
from tiltyard.data.answers.schema import Schema
from tiltyard.data.rows.row import Row
from tiltyard.targets.calibration import Calibration, fit_temperature, smoothing
from tiltyard.targets.operating_point import OperatingPoint
from tiltyard.targets.target import AnswerHead, LinearLayer, Prediction, Target

if TYPE_CHECKING:
    from torch import Tensor

# A label's weight in the loss is its number of rows to this power. At -1 every label would count alike, which gives a
# rare label so readily that its F1 falls again.
_WEIGHT_POWER = -0.5
# Among more labels than this, the linear solution does count them all alike. That costs no accuracy there, and undoes
# a teacher's liking for some of them.
_MANY_LABELS = 10


@dataclass(frozen=True)
class LabelSet(Target):
    """The base of `Label` and `MultiLabel`: a fixed list of labels, and their lookup."""

    labels: tuple[str, ...]

    classifies = True

    @cached_property
    def _cased(self) -> set[str]:
        return cased_in_list(self.labels)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {self._key(label): label for label in self.labels}

    def _key(self, text: str) -> str:
        return label_key(text, self._cased)

    def find_label(self, text: str) -> str:
        """Return the label that `text` spells. Raises ValueError if there is none.

        Letter case counts only between labels that differ in nothing else.
        """
        key = self._key(text)
        if key not in self._by_key:
            nearest = suggest(text, self.labels)[:200].rstrip(".")
            raise ValueError(f"the answer {text[:60]!r} is not among the labels. {nearest}")
        return self._by_key[key]

    def restricted_to(self, requested: Target) -> Self:
        """Return this target with only the labels that `requested` has too, if that is of the same kind."""
        if not isinstance(requested, type(self)):
            return self
        return replace(self, labels=tuple(label for label in self.labels if requested._key(label) in requested._by_key))

    def as_settings(self) -> dict[str, Any]:
        return {"labels": list(self.labels)}


def strict_object(key: str, schema: Schema) -> dict[str, Any]:
    """Return a `response_format` for an object with one field. Providers cannot constrain a bare value."""
    wrapped = {"type": "object", "properties": {key: schema}, "required": [key], "additionalProperties": False}
    return {"name": "answer", "strict": True, "schema": wrapped}


@dataclass(frozen=True)
class Label(LabelSet):
    """Exactly one of the labels."""

    temperature: float = 1.0
    """Divides a language model's log-probabilities of the labels. An encoder has its own folded into its head."""
    offsets: tuple[tuple[str, float], ...] = ()
    """Labels, each with what is added to its log-probability before that. --recall and --precision-of set one."""

    metric = "label"
    violation = "was no label"

    @property
    def choices(self) -> tuple[str, ...]:
        return self.labels

    def describe(self) -> str:
        return f"{len(self.labels):,} labels"

    def normalise(self, answer: str, row: Row) -> str:
        return self.find_label(answer)

    def response_format(self) -> dict[str, Any]:
        return strict_object("label", {"type": "string", "enum": list(self.labels)})

    def from_response(self, text: str) -> str:
        # A server that ignores the schema gives the label bare.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return str(json.loads(text)["label"])
        return text

    def head(self) -> LabelHead:
        return LabelHead(self.labels)

    def calibrated_like(self, saved: Target) -> Label:
        saved = saved if isinstance(saved, Label) else Label(self.labels)
        return replace(self, temperature=saved.temperature, offsets=saved.offsets)

    @cached_property
    def calibration(self) -> Calibration:
        """Turns a language model's log-probabilities of the labels into its logits."""
        offsets = dict(self.offsets)
        return Calibration(self.temperature, tuple(offsets.get(label, 0.0) for label in self.labels))

    def record(self) -> dict[str, Any]:
        """Return the fields, without `offsets` if there are none, so that stored hashes still match."""
        return {name: value for name, value in super().record().items() if name != "offsets" or value}


class LabelHead(AnswerHead):
    """One logit for each label, under a softmax."""

    problem_type = "single_label_classification"

    def __init__(self, labels: tuple[str, ...], weights: Tensor | None = None) -> None:
        """`weights` has each label's weight in the loss."""
        self.outputs = labels
        self.weights = weights

    def for_training(self, truths: Tensor) -> Self:
        """Return a head that weighs rare labels more. The rows' mean weight is 1."""
        return self._weighted(truths, _WEIGHT_POWER)

    def linear_solution(self, features: Tensor, truths: Tensor, penalty: float) -> LinearLayer:
        is_balanced = self.weights is not None and len(self.outputs) > _MANY_LABELS
        head = self._weighted(truths, power=-1.0) if is_balanced else self
        return AnswerHead.linear_solution(head, features, truths, penalty)

    def _weighted(self, truths: Tensor, power: float) -> Self:
        weights = truths.bincount(minlength=len(self.outputs)).clamp(min=1) ** power
        return type(self)(self.outputs, weights / weights[truths].mean())

    def encode(self, rows: Sequence[Row]) -> Tensor:
        import torch

        numbers = {label: number for number, label in enumerate(self.outputs)}
        return torch.tensor([numbers[row.answer] for row in rows], dtype=torch.long)

    def loss(self, logits: Tensor, truths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import cross_entropy

        weights = None if self.weights is None else self.weights.to(logits)
        return cross_entropy(logits, truths, weights, reduction="none"), {"accuracy": logits.argmax(-1) == truths}

    def decode(self, logits: Tensor, row: Row, alternatives: int = 1) -> Prediction:
        # A stable sort, so that the first of equal labels wins, as under argmax.
        logprobs, numbers = logits.log_softmax(-1).sort(descending=True, stable=True)
        names = [self.outputs[number] for number in numbers[:alternatives].tolist()]
        ranked = list(zip(names, logprobs[:alternatives].tolist(), strict=True))
        answer, logprob = ranked[0]
        return Prediction(answer, math.exp(logprob), ranked)

    def offsets(self, logits: Tensor, truths: Tensor, point: OperatingPoint | None) -> tuple[float, ...]:
        if point is None:
            return ()
        column = self.outputs.index(point.label)
        others = logits.clone()
        others[:, column] = -math.inf
        offset = point.offset(logits[:, column] - others.amax(1), truths == column)
        return tuple(offset if label == point.label else 0.0 for label in self.outputs)

    def calibrate(self, logits: Tensor, truths: Tensor) -> float:
        # The mistakes that `smoothing` assumes are given to each row's second likeliest label.
        runners_up = logits.topk(2).indices[:, 1:]

        def loss_at(temperature: float) -> float:
            logprobs = (logits.double() / temperature).log_softmax(-1)
            of_truths = logprobs.gather(1, truths[:, None])
            of_runners_up = logprobs.gather(1, runners_up)
            return -of_truths.lerp(of_runners_up, smoothing(len(truths))).mean().item()

        return fit_temperature(loss_at)
