"""Train on a teacher's whole distribution. Logits exist a few positions at a time, as in every other loss."""

from collections.abc import Sequence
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
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

_LOGITS_PER_CHUNK = 2**23


def divergence(student: LanguageModel, teacher: LanguageModel, branches: Sequence[Branch], reverse: bool) -> Tensor:
    """KL(teacher ‖ student) or its `reverse`, summed over the trained tokens."""
    # One of the two may have padded its vocabulary.
    size = min(student.config.vocab_size, teacher.config.vocab_size)

    def chunk(ours: Tensor, theirs: Tensor) -> Tensor:
        with student.hardware.autocast():
            with torch.no_grad():
                wanted = teacher.logits(theirs)[:, :size].float().log_softmax(-1)
            given = student.logits(ours)[:, :size].float().log_softmax(-1)
        first, second = (given, wanted) if reverse else (wanted, given)
        return (first.exp() * (first - second)).sum()

    with torch.no_grad():
        theirs = teacher.states(branches)
    pairs = zip(
        *(part.split(max(1, _LOGITS_PER_CHUNK // size)) for part in (student.states(branches), theirs)), strict=True
    )
    return torch.stack([checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs]).sum()


class Divergence(LanguageObjective):
    """Forward on the rows' answers or, given `sampling`, reverse on what the student itself answers."""

    def __init__(
        self,
        model: LanguageModel,
        teacher: LanguageModel,
        rows: Sequence[Example],
        held_out: Sequence[Example],
        sampling: AnswerSettings | None = None,
    ) -> None:
        super().__init__(model, len(rows))
        self.teacher, self.rows, self.held_out, self.sampling = teacher, rows, held_out, sampling

    def start(self, run: Run, settings: LoopSettings) -> None:
        super().start(run, settings)
        self.seed = settings.seed

    def step(self, number: int, rows: Sequence[int]) -> Step:
        if self.sampling:
            branches = ranks.spread(lambda mine: self._sampled(number, mine), rows)
        else:
            branches = [branch for at in rows for branch in self.rows[at].branches]
        return Step(self._batches(branches), sum(branch.count for branch in branches), sum(map(len, branches)))

    def loss(self, batch: list[Branch]) -> tuple[Tensor, Tally]:
        return divergence(self.model, self.teacher, batch, reverse=bool(self.sampling)), {}

    def evaluate(self) -> dict[str, float]:
        branches = [branch for one in self.held_out for branch in one.branches]
        if not branches:
            return {}
        totals = ranks.spread(lambda mine: [self.loss(batch)[0].item() for batch in mine], self._batches(branches))
        return {"eval_loss": sum(totals) / sum(branch.count for branch in branches)}

    def _batches(self, branches: Sequence[Branch]) -> list[list[Branch]]:
        return [[branches[at] for at in cut] for cut in self.model.cut([[branch] for branch in branches])]

    def _sampled(self, step: int, rows: Sequence[int]) -> list[Any]:
        assert self.sampling
        seeds = [seed_of(self.seed, step, at) for at in rows]
        answers = LocalModel(self.model, self.sampling).answer([self.rows[at].row for at in rows], seeds)
        return [said.branch for said in sorted(answers, key=lambda said: said.index)]
