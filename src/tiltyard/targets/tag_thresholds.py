"""A threshold for each label of a model that gives several, chosen on rows that it was not trained on.

Searching each label's own best threshold would follow the noise of the few rows that have a rare label. So the labels'
probabilities are corrected first, with a prior that holds a rare label near the others. For correct probabilities, the
threshold with the best F1 is known: it is half of that F1 (Lipton, Elkan and Narayanaswamy, 2014).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

# Standard deviations of the priors: on the shift of all logits, and on each label's own shift beyond that.
_SHARED_SHIFT_SPREAD = 2.0
_OWN_SHIFT_SPREAD = 0.7
_THRESHOLD_ROUNDS = 3
_LOWEST_THRESHOLD = 0.1


def threshold_offsets(logits: Tensor, truths: Tensor) -> Tensor:
    """Return what to add to each label's logit so that its threshold is 0. The arguments are shaped [row, label]."""
    scale, shifts = _probability_correction(logits, truths)
    probabilities = (scale * logits + shifts).sigmoid()
    threshold = 0.5
    for _ in range(_THRESHOLD_ROUNDS):
        threshold = max(_micro_f1(probabilities > threshold, truths.bool()) / 2, _LOWEST_THRESHOLD)
    return (shifts - math.log(threshold / (1 - threshold))) / scale


@torch.enable_grad()
def _probability_correction(logits: Tensor, truths: Tensor) -> tuple[Tensor, Tensor]:
    """Return one scale, and a shift for each label, that make the logits' probabilities likeliest."""
    log_scale = torch.zeros((), requires_grad=True)
    shared = torch.zeros((), requires_grad=True)
    own = torch.zeros(logits.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, shared, own], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = binary_cross_entropy_with_logits(log_scale.exp() * logits + shared + own, truths, reduction="sum")
        prior = log_scale**2 + (shared / _SHARED_SHIFT_SPREAD) ** 2 + (own / _OWN_SHIFT_SPREAD).square().sum()
        total = total + prior / 2
        total.backward()
        return total

    optimizer.step(loss)
    return log_scale.detach().exp(), (shared + own).detach()


def _micro_f1(given: Tensor, truths: Tensor) -> float:
    return 2 * int((given & truths).sum()) / max(1, int(given.sum() + truths.sum()))
