"""The head with which an encoder finds spans: every token gets a BIO tag, and the best valid sequence of them wins."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tiltyard.data.rendering.tagger_renderer import tokens_of
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.locate import is_inside_word
from tiltyard.data.spans.reader import SpanReader
from tiltyard.data.spans.span import Span, as_answer, text_of, trimmed, without_overlaps
from tiltyard.data.spans.tags import Offsets, tags_of_spans, token_spans, types_of
from tiltyard.models.modeling_tagger import best_tags
from tiltyard.targets.calibration import fit_temperature, smoothing
from tiltyard.targets.tag_probabilities import TagProbabilities, log_softmax
from tiltyard.targets.target import AnswerHead, Prediction

if TYPE_CHECKING:
    from torch import Tensor

MARKER = -100
"""The truth of a token such as [CLS], which is no part of the text. torch's loss ignores this number."""
# Calibration stops taking rows at this many tokens, since it reads them a dozen times.
_MAX_CALIBRATION_TOKENS = 20_000


class SpanHead(AnswerHead):
    """One logit for each tag on each token, under a softmax."""

    problem_type = "single_label_classification"
    per_token = True
    tokenizer: Any

    def __init__(self, tags: tuple[str, ...], wanted: Collection[str] = ()) -> None:
        """With `wanted` types, answers leave out the spans of any other."""
        self.outputs = tags
        self._numbers = {tag: number for number, tag in enumerate(tags)}
        self._reader = SpanReader(types_of(tags))
        self._wanted = wanted or types_of(tags)

    def with_tokenizer(self, tokenizer: Any) -> Self:
        head = copy(self)
        head.tokenizer = tokenizer
        return head

    def true_spans(self, row: Row) -> list[Span]:
        """Return all the spans of a row whose answer is normalised."""
        located = self._reader.read(row.answer, text_of(row))
        assert located
        return located.spans

    def tagged(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        """Return a text's token ids, and the number of each one's tag. A token has one, so spans may not overlap."""
        tokens = tokens_of(text, self.tokenizer)
        truths = [MARKER] * len(tokens.ids)
        truths[tokens.inside] = [self._numbers[tag] for tag in tags_of_spans(without_overlaps(spans), tokens.offsets)]
        return tokens.ids, truths

    def encode(self, rows: Sequence[Row]) -> Tensor:
        import torch

        truths = [truth for row in rows for truth in self.tagged(text_of(row), self.true_spans(row))[1]]
        return torch.tensor(truths, dtype=torch.long)

    def loss(self, logits: Tensor, truths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, truths, ignore_index=MARKER, reduction="none"), {}

    def decode(self, logits: Tensor, row: Row, alternatives: int = 1) -> Prediction:
        text = text_of(row)
        tokens = tokens_of(text, self.tokenizer)
        found, logprob = self._find(logits[tokens.inside].double().numpy(), text, tokens.offsets)
        spans = []
        for span in found:
            start, end = trimmed(span.start, span.end, text)
            if start < end and span.label in self._wanted:
                spans.append(Span(start, end, span.label, round(span.confidence or 0, 4)))
        # The bytes of one character may be tokens of two spans.
        answer = as_answer(without_overlaps(spans), text)
        return Prediction(answer, math.exp(logprob), [(answer, logprob)])

    def _find(self, logits: np.ndarray, text: str, offsets: Offsets) -> tuple[list[Span], float]:
        """Return the spans that the logits of a text's own tokens give, and the log-probability of all of them."""
        path = best_tags(logits, self.outputs)
        probabilities = TagProbabilities(logits, self.outputs)
        spans = [
            Span(offsets[span.start][0], offsets[span.end - 1][1], span.label, probabilities.of_span(span))
            for span in self._token_spans(path)
        ]
        return spans, probabilities.log_of_sequence(path)

    def calibrate(self, logits: Tensor, truths: Tensor) -> float:
        """Return the temperature at which the confidence of a span matches how often it is right."""
        found = []
        for of_row, true in self._rows(logits[:_MAX_CALIBRATION_TOKENS], truths[:_MAX_CALIBRATION_TOKENS]):
            # No temperature changes which spans are found.
            found.append((of_row, self._token_spans(best_tags(of_row, self.outputs)), set(self._token_spans(true))))
        are_right = np.array([span in true for _, spans, true in found for span in spans], dtype=float)
        if not len(are_right):
            return 1.0
        are_right += smoothing(len(are_right)) * (1 - 2 * are_right)

        def loss_at(temperature: float) -> float:
            confidences: list[float] = []
            for of_row, spans, _ in found:
                confidences += map(TagProbabilities(of_row / temperature, self.outputs).of_span, spans)
            clipped = np.clip(confidences, 1e-9, 1 - 1e-9)
            return float(-np.mean(are_right * np.log(clipped) + (1 - are_right) * np.log1p(-clipped)))

        return fit_temperature(loss_at)

    def span_f1(self, logits: Tensor, truths: Tensor) -> float:
        """Return the F1 of the spans that the logits give, for the curve of a run."""
        hits = 0
        total = 0
        for of_row, true_path in self._rows(logits, truths):
            found = set(self._token_spans(best_tags(of_row, self.outputs)))
            true = set(self._token_spans(true_path))
            hits += len(found & true)
            total += len(found) + len(true)
        return 2 * hits / total if total else 1.0

    def _token_spans(self, path: Sequence[int]) -> list[Span]:
        return token_spans([self.outputs[number] for number in path])

    @staticmethod
    def _rows(logits: Tensor, truths: Tensor) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Yield each row's logits and truths. Markers lie between the rows."""
        for is_marker, run in groupby(enumerate(truths.tolist()), key=lambda token: token[1] == MARKER):
            if not is_marker:
                positions, true = map(list, zip(*run, strict=True))
                yield logits[positions].double().numpy(), true


class WordHead(SpanHead):
    """Reads the head of a tagger that another program trained, as that is meant to be read.

    Each word takes the likeliest tag of its first token, in whatever scheme the tags are.
    """

    def _find(self, logits: np.ndarray, text: str, offsets: Offsets) -> tuple[list[Span], float]:
        firsts = [index for index, (start, _) in enumerate(offsets) if not is_inside_word(text, start)]
        ends = [offsets[index - 1][1] for index in [*firsts[1:], len(offsets)] if firsts]
        logprobs = log_softmax(logits[firsts])
        best = logprobs.max(axis=1)
        spans = [
            Span(offsets[firsts[start]][0], ends[end - 1], label, math.exp(best[start:end].sum()))
            for start, end, label, _ in self._token_spans(logprobs.argmax(axis=1).tolist())
        ]
        return spans, float(best.sum())
