"""The head of a reward model: one score for a text, learned from pairs in which the first text is the better.

It belongs to no `Target`, since a reward model ranks answers and gives none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tiltyard.data.rows.row import Row
from tiltyard.targets.target import Head

if TYPE_CHECKING:
    from torch import Tensor


class PairScoreHead(Head):
    """One output, under the Bradley-Terry loss. A row is a pair, and its logits are the scores of its two sides."""

    problem_type = "regression"

    def __init__(self, centring: float, name: str = "reward") -> None:
        """`centring` weighs a penalty that keeps the mean score near 0, which the pairs alone leave free."""
        self.centring = centring
        self.outputs = (name,)

    def encode(self, rows: Sequence[Row]) -> Tensor:
        """Return zeros. The order of a pair's sides is all that there is to learn."""
        import torch

        return torch.zeros(len(rows))

    def loss(self, logits: Tensor, truths: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import logsigmoid

        margins = logits[:, 0] - logits[:, 1]
        losses = -logsigmoid(margins) + self.centring * logits.sum(1) ** 2
        return losses, {"margin": margins, "accuracy": margins > 0}
