"""Move a fine-tuned encoder's weights part of the way back to where they started (WiSE-FT: Wortsman and others, 2022).

Fine-tuning goes on to learn its rows by heart, wrong labels included. The start, with its fitted head, already answers
well, and a point between the two often answers better than either. The calibration rows choose that point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tiltyard.data.rendering.examples import Example
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.targets.target import AnswerHead

# The shares of fine-tuning's change that may be kept. They are tried in this order, for as long as the loss falls.
_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)


def trainable_weights(objective: EncoderObjective) -> list[Tensor]:
    """Return a copy, on the CPU, of the weights that train."""
    return [weight.detach().to("cpu", copy=True) for weight in objective.module.parameters() if weight.requires_grad]


def interpolate(objective: EncoderObjective, start: list[Tensor], head: AnswerHead, unseen: Sequence[Example]) -> float:
    """Keep the share of the change since `start` that gives the least calibrated loss on `unseen`, and return it."""
    weights = [weight for weight in objective.module.parameters() if weight.requires_grad]
    end = trainable_weights(objective)

    @torch.no_grad()
    def move_to(share: float) -> None:
        for weight, first, last in zip(weights, start, end, strict=True):
            weight.copy_(last.lerp(first, 1 - share))

    best_share = _SHARES[0]
    best_loss = torch.inf
    for share in _SHARES:
        move_to(share)
        logits, truths = objective.logits_and_truths(unseen)
        losses, _ = head.loss(logits / head.calibrate(logits, truths), truths)
        if not losses.mean() < best_loss:
            break
        best_share = share
        best_loss = losses.mean().item()
    move_to(best_share)
    return best_share
