"""An answer that is any number of labels from a fixed set, written as a JSON list."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tiltyard.data.answers.labels import listed_labels
from tiltyard.data.answers.schema import Schema
from tiltyard.data.rows.row import Row
from tiltyard.targets.calibration import fit_temperature, smoothing
from tiltyard.targets.label import LabelSet, strict_object
from tiltyard.targets.operating_point import OperatingPoint
from tiltyard.targets.target import AnswerHead, Prediction

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class MultiLabel(LabelSet):
    """None, one or several of the labels. A normalised answer lists each once, in the order of `labels`."""

    multi_label: bool = field(default=True, init=False)
    """Marks the saved record, so that `saved_target` can tell it from a `Label`'s."""

    metric = "micro-f1"
    violation = "was no list of labels"

    @property
    def json_schema(self) -> Schema:
        return {"type": "array", "items": {"type": "string", "enum": list(self.labels)}}

    def describe(self) -> str:
        return f"any number of {len(self.labels):,} tags each"

    def normalise(self, answer: str, row: Row) -> str:
        listed = listed_labels(answer)
        if listed is None:
            raise ValueError(f'the answer {answer[:60]!r} is no list. Write it as ["a", "b"], or as [] for no label')
        found = {self.find_label(text) for text in listed}
        return _as_answer([label for label in self.labels if label in found])

    def value(self, answer: str, row: Row) -> Any:
        """Return the list of labels, or the text itself if it is no such list."""
        with suppress(ValueError):
            return json.loads(self.normalise(answer, row))
        return answer

    def response_format(self) -> dict[str, Any]:
        return strict_object("labels", self.json_schema)

    def from_response(self, text: str) -> str:
        # A server that ignores the schema gives the list bare.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return _as_answer(json.loads(text)["labels"])
        return text

    def head(self) -> MultiLabelHead:
        return MultiLabelHead(self.labels)

    def as_settings(self) -> dict[str, Any]:
        return super().as_settings() | {"task": "multi-label"}


class MultiLabelHead(AnswerHead):
    """One logit for each label, each under a sigmoid of its own. A label is given if its logit is above 0."""

    problem_type = "multi_label_classification"

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.outputs = labels

    def encode(self, rows: Sequence[Row]) -> Tensor:
        import torch

        numbers = {label: number for number, label in enumerate(self.outputs)}
        truths = torch.zeros(len(rows), len(self.outputs))
        for index, row in enumerate(rows):
            truths[index, [numbers[label] for label in json.loads(row.answer)]] = 1
        return truths

    def loss(self, logits: Tensor, truths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import binary_cross_entropy_with_logits

        losses = binary_cross_entropy_with_logits(logits, truths, reduction="none").sum(-1)
        all_right = ((logits > 0) == truths.bool()).all(-1)
        return losses, {"accuracy": all_right}

    def decode(self, logits: Tensor, row: Row, alternatives: int = 1) -> Prediction:
        given = (logits > 0).tolist()
        answer = _as_answer([label for label, is_given in zip(self.outputs, given, strict=True) if is_given])
        # The whole list is right if every label's own decision is.
        logprob = logits.abs().sigmoid().log().sum().item()
        return Prediction(answer, math.exp(logprob), [(answer, logprob)])

    def offsets(self, logits: Tensor, truths: Tensor, point: OperatingPoint | None) -> tuple[float, ...]:
        from tiltyard.targets.tag_thresholds import threshold_offsets  # It brings torch.

        offsets = threshold_offsets(logits, truths).tolist()
        if point:
            column = self.outputs.index(point.label)
            offsets[column] = point.offset(logits[:, column], truths[:, column].bool())
        return tuple(offsets)

    def calibrate(self, logits: Tensor, truths: Tensor) -> float:
        smoothed = truths.lerp(1 - truths, smoothing(truths.numel()))
        return fit_temperature(lambda temperature: self.loss(logits / temperature, smoothed)[0].mean().item())


def _as_answer(labels: Any) -> str:
    return json.dumps(labels, ensure_ascii=False)
