"""Contestants that choose a label by its logit, and so can give its probability.

`LabelPicker` is the part that encoders and language models share. `LabelScoringModel` gets a logit for each label from
a language model, by scoring the label's tokens as a continuation of the prompt.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.language_model import LocalModel
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row
from tiltyard.engine.probe import NotFinite
from tiltyard.engine.tree import common_prefix, micro_batches
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE
from tiltyard.targets.label import Label
from tiltyard.targets.operating_point import OperatingPoint
from tiltyard.targets.target import AnswerHead, Target

# Rows are answered this many at a time, so that an interrupted command loses little work.
_ROWS_PER_CHUNK = 256
# A label is not scored further if its first token is this much less likely than the best label.
_NEGLIGIBLE_LOG_RATIO = math.log(0.005)
# Labels with so few tokens in all cost less to score outright than a second pass over the prompt would.
_FEW_TOKENS = 48
# Without gradients a batch may be this many times larger. Each batch computes a shared system prompt again.
_INFERENCE_BATCH_FACTOR = 8


class LabelPicker(Contestant):
    """A contestant that reads its answer from logits through its target's head, and generates no text.

    A subclass implements `row_logits`. Nothing here is particular to labels: any `AnswerHead` will do.
    """

    @staticmethod
    def head_of(target: Target) -> AnswerHead:
        """Return the head of a target that is known to have one."""
        head = target.head()
        assert head, f"{target} has no head"
        return head

    @cached_property
    def head(self) -> AnswerHead:
        """Turns this contestant's logits into answers."""
        return self.head_of(self.target)

    @abstractmethod
    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        """Return for each row (its calibrated logits, its prompt's length in tokens), or None if that is too long."""

    def marked_logits(self, rows: Sequence[Row]) -> tuple[list[tuple[Tensor, int] | None], list[bool]]:
        """Return `row_logits`, and whether each row is unlike the training rows. Only a trained encoder can tell."""
        return self.row_logits(rows), [False] * len(rows)

    def answer_token_count(self, answer: str) -> int:
        """Return the number of output tokens to report for an answer. An encoder has none."""
        return 0

    def truncates(self, row: Row) -> bool:
        """Return whether it reads only a part of this row's prompt."""
        return False

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = rows[start : start + _ROWS_PER_CHUNK]
            all_scored, unfamiliar = self.marked_logits(chunk)
            for index, scored in enumerate(all_scored, start):
                if scored is None:
                    yield Answer(index, text=None)
                    continue
                logits, tokens_read = scored
                prediction = self.head.decode(logits, rows[index])
                tokens = (tokens_read, self.answer_token_count(prediction.answer))
                truncated = self.truncates(rows[index])
                yield Answer(
                    index,
                    prediction.answer,
                    confidence=prediction.confidence,
                    tokens=tokens,
                    truncated=truncated,
                    unfamiliar=unfamiliar[index - start],
                )


class _LabelTokens(NamedTuple):
    """The tokens of every label as an answer, up to and including the stop token."""

    prefix: list[int]
    """What all of them start with. It is read as part of the prompt."""
    suffixes: list[list[int]]
    """The rest of each label."""


class LabelScoringModel(LabelPicker, LocalModel):
    """A language model whose logit for a label is the log-probability of the label's tokens and the stop token."""

    target: Label

    @cached_property
    def _label_tokens(self) -> _LabelTokens:
        labels = [np.array(self.renderer.answer_ids({"content": label})) for label in self.target.labels]
        shared = min(common_prefix(labels[0], label) for label in labels[1:])
        shared = min(shared, min(map(len, labels)) - 1)  # Each keeps a token, even if all are tokenized alike.
        return _LabelTokens(labels[0][:shared].tolist(), [label[shared:].tolist() for label in labels])

    def answer_token_count(self, answer: str) -> int:
        prefix, suffixes = self._label_tokens
        return len(prefix) + len(suffixes[self.target.labels.index(answer)])

    def calibrated(self, rows: Sequence[Row], point: OperatingPoint | None = None) -> Label:
        """Return the target with the calibration that suits these rows, which must not have been trained on."""
        logits = []
        scored_rows = []
        for row, scored in zip(rows, self.row_logits(rows), strict=True):
            if scored:
                logits.append(scored[0])
                scored_rows.append(row)
        if len(logits) < FEWEST_TO_CALIBRATE:
            return self.target
        # The logits are already divided by the present temperature, so the two multiply.
        correction = self.head.calibration(torch.stack(logits), self.head.encode(scored_rows), point)
        offsets = zip(self.target.labels, correction.offsets, strict=False)
        return replace(
            self.target,
            temperature=self.target.temperature * correction.temperature,
            offsets=tuple((label, offset * self.target.temperature) for label, offset in offsets if offset),
        )

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        prefix, suffixes = self._label_tokens
        prompts = [self.renderer.prompt(row.prompt, row.tools, row.where) + prefix for row in rows]
        max_prompt_length = self.limit - max(map(len, suffixes))
        fitting = [index for index, prompt in enumerate(prompts) if len(prompt) <= max_prompt_length]

        scores: list[tuple[Tensor, int] | None] = [None] * len(rows)
        with self.model.lockstep():
            if fitting:
                all_logits = self._label_logits([prompts[index] for index in fitting])
                for index, logits in zip(fitting, all_logits, strict=True):
                    scores[index] = (self.target.calibration(logits), len(prompts[index]) - len(prefix))
        return scores

    def _label_logits(self, prompts: list[list[int]]) -> Tensor:
        """Return the log-probability of each label after each prompt, shaped [prompt, label].

        No label is likelier than its first token, so most need never be scored in full. The likeliest label's value is
        still exact. Labels that start with a negligible token are estimated: they share its probability equally.
        """
        labels = self._label_tokens.suffixes
        if sum(map(len, labels)) <= _FEW_TOKENS:
            return torch.stack(self._continuation_logprobs(prompts, [labels] * len(prompts)))

        # Score each distinct first token. That gives every label an upper bound, and an estimate.
        labels_per_token = Counter(label[0] for label in labels)
        first_tokens = list(labels_per_token)
        continuations = [[token] for token in first_tokens]
        first_logprobs = torch.stack(self._continuation_logprobs(prompts, [continuations] * len(prompts)))
        upper_bounds = first_logprobs[:, [first_tokens.index(label[0]) for label in labels]]
        logits = upper_bounds - torch.tensor([labels_per_token[label[0]] for label in labels]).log()

        # Score in full the labels whose bound is near the best. The best may then fall, which brings in more of them.
        margin = _NEGLIGIBLE_LOG_RATIO * max(1, self.target.temperature)
        margin -= sum(abs(offset) for _, offset in self.target.offsets)
        is_exact = torch.zeros_like(upper_bounds, dtype=torch.bool)
        best = upper_bounds.amax(dim=1, keepdim=True)
        while True:
            to_score = ~is_exact & (upper_bounds >= best + margin)
            if not to_score.any():
                return logits
            unsettled = _true_indices(to_score.any(dim=1))
            candidates = [[labels[column] for column in _true_indices(to_score[row])] for row in unsettled]
            logits[to_score] = torch.cat(self._continuation_logprobs([prompts[row] for row in unsettled], candidates))
            is_exact |= to_score
            best = logits.where(is_exact, -torch.inf).amax(dim=1, keepdim=True)

    @torch.no_grad()
    def _continuation_logprobs(self, prompts: list[list[int]], continuations: list[list[list[int]]]) -> list[Tensor]:
        """Return a tensor for each prompt, with the log-probability of each of that prompt's continuations.

        A prompt's continuations are branches of one prefix tree, so the prompt is computed once for all of them.
        """
        branches = [
            [Branch.of(prompt, continuation) for continuation in of_prompt]
            for prompt, of_prompt in zip(prompts, continuations, strict=True)
        ]
        logprobs: dict[int, Tensor] = {}
        for batch in micro_batches(branches, _INFERENCE_BATCH_FACTOR * self.model.memory.tokens):
            batch_branches = [branch for index in batch for branch in branches[index]]
            totals = (token_logprobs.sum() for token_logprobs in self.model(batch_branches).logprobs)
            for index in batch:
                logprobs[index] = torch.stack(list(islice(totals, len(branches[index])))).cpu()
        return [require_finite(logprobs[index], self.name) for index in range(len(prompts))]


def _true_indices(mask: Tensor) -> list[int]:
    """Return where a mask of one dimension is true."""
    return mask.nonzero()[:, 0].tolist()


def require_finite(logits: Tensor, name: str) -> Tensor:
    """Return the logits of the model `name`, or raise if any is NaN or infinite."""
    if not logits.isfinite().all():
        raise NotFinite(f"{name} gives NaN or infinity. Fetch or train it again.")
    return logits
