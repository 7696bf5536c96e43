"""Next-token prediction on the trained tokens, which is the loss of pretraining and of supervised fine-tuning."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.model import LanguageModel
from tiltyard.training.objective import LanguageObjective, Step, Tally


class LanguageModelling(LanguageObjective):
    """The negative log-likelihood, as a mean over a step's trained tokens.

    A row is a list of branches. `rows` may be any sequence, such as a view of a file.
    """

    def __init__(
        self, model: LanguageModel, rows: Sequence[Sequence[Branch]], held_out: Sequence[Sequence[Branch]] = ()
    ) -> None:
        super().__init__(model, len(rows))
        self.rows = rows
        self.held_out = held_out

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Cut the rows' branches into micro-batches."""
        return step_of_branches(self.model, [branch for row in rows for branch in self.rows[row]])

    def loss(self, batch: list[Branch]) -> tuple[Tensor, Tally]:
        """Return the negative log-likelihood, summed over the batch's trained tokens."""
        logprobs = torch.cat(list(self.model(batch).logprobs))  # [trained token]
        return -logprobs.sum(), {}

    def evaluate(self) -> dict[str, float]:
        """Return the mean loss of a held-out token."""
        losses = self.held_out_losses()
        tokens = sum(branch.count for row in self.held_out for branch in row)
        return {"eval_loss": sum(losses) / tokens} if tokens else {}

    def held_out_losses(self) -> list[float]:
        """Return the summed negative log-likelihood of each held-out row."""
        rows = list(self.held_out)
        scored = self.model.score_together([[branch] for row in rows for branch in row])
        branch_losses = (-logprobs.sum().item() for (logprobs,) in scored)
        return [sum(islice(branch_losses, len(row))) for row in rows]


def step_of_branches(model: LanguageModel, branches: Sequence[Branch]) -> Step:
    """Return the step of a loss that is a mean over trained tokens. Any branch may go in any micro-batch."""
    cuts = model.cut([[branch] for branch in branches])
    batches = [[branches[index] for index in cut] for cut in cuts]
    return Step(batches, count=sum(branch.count for branch in branches), tokens=sum(map(len, branches)))
