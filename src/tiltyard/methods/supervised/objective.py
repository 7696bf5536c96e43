"""Next-token prediction on the trained tokens: pretraining and supervised fine-tuning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.model import LanguageModel
from tiltyard.training.objective import LanguageObjective, Step, Tally


class LanguageModelling(LanguageObjective):
    """A row is a list of branches. `rows` may be any sequence, such as a view of a file."""

    def __init__(
        self, model: LanguageModel, rows: Sequence[Sequence[Branch]], held_out: Sequence[Sequence[Branch]] = ()
    ) -> None:
        super().__init__(model, len(rows))
        self.rows, self.held_out = rows, held_out

    def step(self, number: int, rows: Sequence[int]) -> Step:
        branches = [branch for row in rows for branch in self.rows[row]]
        cuts = self.model.cut([[branch] for branch in branches])
        batches = [[branches[index] for index in cut] for cut in cuts]
        return Step(batches, sum(branch.count for branch in branches), sum(map(len, branches)))

    def loss(self, batch: list[Branch]) -> tuple[Tensor, Tally]:
        return -torch.cat(list(self.model(batch).logprobs)).sum(), {}

    def evaluate(self) -> dict[str, float]:
        units = [[branch] for row in self.held_out for branch in row]
        total = sum(logprobs[0].sum().item() for logprobs in self.model.score_together(units))
        return {"eval_loss": -total / sum(unit[0].count for unit in units)} if units else {}
