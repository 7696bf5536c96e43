"""Next-token prediction on the trained tokens, which is the loss of pretraining and of supervised fine-tuning."""

from collections.abc import Sequence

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
        branches = [branch for row in self.held_out for branch in row]
        scored = self.model.score_together([[branch] for branch in branches])
        if not branches:
            return {}
        log_likelihood = sum(logprobs.sum().item() for (logprobs,) in scored)
        return {"eval_loss": -log_likelihood / sum(branch.count for branch in branches)}


def step_of_branches(model: LanguageModel, branches: Sequence[Branch]) -> Step:
    """Return the step of a loss that is a mean over trained tokens. Any branch may go in any micro-batch."""
    cuts = model.cut([[branch] for branch in branches])
    batches = [[branches[index] for index in cut] for cut in cuts]
    return Step(batches, count=sum(branch.count for branch in branches), tokens=sum(map(len, branches)))
