"""Contestants that answer with a label and its probability, and the language model that does so."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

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
from tiltyard.targets.target import AnswerHead, Target

# Answers are given this many at a time, so that a stop loses little.
_CHUNK = 256
# Labels behind a first token this much less likely than the best label are not read further.
_NEGLIGIBLE = math.log(0.005)
# Labels of so few tokens in all cost less to read than a second look at the prompt.
_FEW_TOKENS = 48


class LabelPicker(Contestant):
    """A contestant that reads its answer from logits through its target's head, and writes no text."""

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
    def scores(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        """Return each row's calibrated logits and the number of tokens read, or None if its prompt is too long."""

    def written(self, answer: str) -> int:
        """Return the number of tokens that an answer takes."""
        return 0

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for start in range(0, len(rows), _CHUNK):
            for index, scored in enumerate(self.scores(rows[start : start + _CHUNK]), start):
                if scored is None:
                    yield Answer(index, None)
                    continue
                logits, tokens_read = scored
                prediction = self.head.decode(logits)
                tokens = (tokens_read, self.written(prediction.answer))
                yield Answer(index, prediction.answer, confidence=prediction.confidence, tokens=tokens)


class LabelScoringModel(LabelPicker, LocalModel):
    """A label's logit is the log-probability of all its tokens and the terminator, as branches behind the prompt.

    No label is likelier than its first token, so most are never read: the choice is exact, and the labels behind a
    negligible token share its probability.
    """

    target: Label

    @cached_property
    def _labels(self) -> tuple[list[int], list[list[int]]]:
        """(the tokens that every label starts with, each label's rest)."""
        spelt = [np.array(self.renderer.answer_ids({"content": label})) for label in self.target.labels]
        shared = min(common_prefix(spelt[0], one) for one in spelt[1:])
        shared = min(shared, min(map(len, spelt)) - 1)  # A tokenizer may spell all of them alike.
        return spelt[0][:shared].tolist(), [one[shared:].tolist() for one in spelt]

    def written(self, answer: str) -> int:
        return len(self._labels[0]) + len(self._labels[1][self.target.labels.index(answer)])

    def calibrated(self, rows: Sequence[Row]) -> Label:
        """Return the target with the temperature that suits these rows, which must not have been trained on."""
        known = [(scored[0], row.answer) for scored, row in zip(self.scores(rows), rows, strict=True) if scored]
        if len(known) < FEWEST_TO_CALIBRATE:
            return self.target
        logits = torch.stack([logits for logits, _ in known])
        truths = self.head.encode([answer for _, answer in known])
        return replace(self.target, temperature=self.target.temperature * self.head.calibrate(logits, truths))

    def scores(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        lead, labels = self._labels
        prompts = [self.renderer.prompt(row.prompt, row.tools, row.where) + lead for row in rows]
        fitting = [at for at, prompt in enumerate(prompts) if len(prompt) + max(map(len, labels)) <= self.limit]
        with self.model.in_step():
            found = dict(zip(fitting, self._logits([prompts[at] for at in fitting]), strict=True)) if fitting else {}
        found = {at: logits / self.target.temperature for at, logits in found.items()}
        return [(found[at], len(prompts[at]) - len(lead)) if at in found else None for at in range(len(rows))]

    def _logits(self, prompts: list[list[int]]) -> Tensor:
        labels, groups = self._labels[1], defaultdict(list)
        if sum(map(len, labels)) <= _FEW_TOKENS:
            return torch.stack(self._read(prompts, [labels] * len(prompts)))
        for at, label in enumerate(labels):
            groups[label[0]].append(at)
        firsts = torch.stack(self._read(prompts, [[[token] for token in groups]] * len(prompts)))
        bounds = firsts[:, [list(groups).index(label[0]) for label in labels]]
        logits = bounds - torch.tensor([len(groups[label[0]]) for label in labels]).log()
        read, best = torch.zeros_like(bounds, dtype=torch.bool), bounds.amax(1, keepdim=True)
        while (wanted := ~read & (bounds >= best + _NEGLIGIBLE * max(1, self.target.temperature))).any():
            some = wanted.any(1).nonzero()[:, 0].tolist()
            endings = [[labels[at] for at in wanted[row].nonzero()[:, 0].tolist()] for row in some]
            logits[wanted] = torch.cat(self._read([prompts[row] for row in some], endings))
            read |= wanted
            best = logits.where(read, -torch.inf).amax(1, keepdim=True)
        return logits

    @torch.no_grad()
    def _read(self, prompts: list[list[int]], endings: list[list[list[int]]]) -> list[Tensor]:
        """The log-probability of each of a prompt's endings."""
        units = [[Branch.of(prompt, one) for one in own] for prompt, own in zip(prompts, endings, strict=True)]
        found: dict[int, Tensor] = {}
        # Without gradients a tree may be larger, and a long system prompt is then read seldom.
        for batch in micro_batches(units, 8 * self.model.memory.tokens):
            sums = (one.sum() for one in self.model([part for at in batch for part in units[at]]).logprobs)
            found |= {at: torch.stack(list(islice(sums, len(units[at])))).cpu() for at in batch}
        return [finite(found[at], self.name) for at in range(len(units))]


def finite(logits: Tensor, name: str) -> Tensor:
    if not logits.isfinite().all():
        raise NotFinite(f"{name} gives NaN or infinity. Fetch or train it again.")
    return logits
