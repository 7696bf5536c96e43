"""Train a student on a teacher's whole distribution over the next token, by the KL divergence between the two.

The forward KL is taken on given answers. The reverse KL is taken on answers that the student samples itself. Logits
exist for a few positions at a time, as in every other loss.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks
from tiltyard.core.hashing import seed_of
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.supervised.objective import step_of_branches
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

_LOGITS_PER_CHUNK = 2**23


def divergence(student: LanguageModel, teacher: LanguageModel, branches: Sequence[Branch], reverse: bool) -> Tensor:
    """Return KL(teacher ‖ student) or its `reverse`, summed over the trained tokens."""
    # One of the two may have padded its vocabulary.
    vocab_size = min(student.config.vocab_size, teacher.config.vocab_size)

    def chunk_kl(student_states: Tensor, teacher_states: Tensor) -> Tensor:
        """Return the summed divergence at some positions. Each model's hidden states are shaped [position, width]."""
        with student.hardware.autocast():
            with torch.no_grad():
                teacher_logprobs = teacher.logits(teacher_states)[:, :vocab_size].float().log_softmax(-1)
            student_logprobs = student.logits(student_states)[:, :vocab_size].float().log_softmax(-1)
        if reverse:
            return _kl(student_logprobs, teacher_logprobs)
        return _kl(teacher_logprobs, student_logprobs)

    positions_per_chunk = max(1, _LOGITS_PER_CHUNK // vocab_size)
    with torch.no_grad():
        teacher_chunks = teacher.states(branches).split(positions_per_chunk)
    student_chunks = student.states(branches).split(positions_per_chunk)
    # With `checkpoint`, a chunk's logits are computed again in the backward pass, and not kept until then.
    sums = [
        checkpoint(chunk_kl, student_states, teacher_states, use_reentrant=False)
        for student_states, teacher_states in zip(student_chunks, teacher_chunks, strict=True)
    ]
    return torch.stack(sums).sum()


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p ‖ q), summed over positions. Both are shaped [position, vocabulary]."""
    return (log_p.exp() * (log_p - log_q)).sum()


class Divergence(LanguageObjective):
    """The forward KL on the rows' answers or, given `sampling`, the reverse KL on the student's own answers."""

    def __init__(
        self,
        student: LanguageModel,
        teacher: LanguageModel,
        train: Sequence[Example],
        held_out: Sequence[Example],
        sampling: AnswerSettings | None = None,
    ) -> None:
        super().__init__(student, len(train))
        self.teacher = teacher
        self.examples = train
        self.held_out = held_out
        self.sampling = sampling

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Keep the run's seed, for the student's samples."""
        super().start(run, settings)
        self.seed = settings.seed

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Cut the answers into micro-batches, after sampling them if they are to be the student's."""
        if self.sampling:
            branches = ranks.spread(partial(self._sample_answers, number), rows)
        else:
            branches = [branch for row in rows for branch in self.examples[row].branches]
        return step_of_branches(self.model, branches)

    def loss(self, batch: list[Branch]) -> tuple[Tensor, Tally]:
        """Return the divergence, summed over the batch's trained tokens."""
        return divergence(self.model, self.teacher, batch, reverse=bool(self.sampling)), {}

    def evaluate(self) -> dict[str, float]:
        """Return the mean divergence at a token of the held-out answers."""
        branches = [branch for example in self.held_out for branch in example.branches]
        if not branches:
            return {}

        def measure(batches: Sequence[list[Branch]]) -> list[float]:
            return [self.loss(batch)[0].item() for batch in batches]

        step = step_of_branches(self.model, branches)
        return {"eval_loss": sum(ranks.spread(measure, step.batches)) / step.count}

    def _sample_answers(self, step: int, rows: Sequence[int]) -> list[Any]:
        """Return a branch for each row: its prompt, and an answer by the student as it is now."""
        assert self.sampling
        seeds = [seed_of(self.seed, step, row) for row in rows]
        answers = LocalModel(self.model, self.sampling).answer([self.examples[row].row for row in rows], seeds)
        return [answer.branch for answer in sorted(answers, key=lambda answer: answer.index)]
