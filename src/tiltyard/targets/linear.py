"""The linear solution of a head: the last layer that minimises its loss on the features of a frozen encoder.

For labels, this is logistic regression. An L2 penalty keeps the weights small, and cross-validation chooses how strong
it is. `folds` below gives each row's fold as a number from 0. A row of fold -1 is always fitted, and never tested.
"""

from functools import cache, cached_property

import torch
from torch import Tensor

from tiltyard.targets.target import AnswerHead, Head, LinearLayer

FEWEST_FOLDS = 5
# The penalties that may be chosen. They are for features of length 1, and a loss that is summed over the rows.
_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
_FIRST_PENALTY = 0.03
# A head has learnt something if it takes this share off the loss of giving every row the same logits.
_LEAST_GAIN = 0.02
# The penalty is chosen on as many folds as it takes to test this many rows.
_ROWS_TO_CHOOSE_ON = 1000
_ROWS_TO_CHOOSE_ROUGHLY = 100
# This only keeps the bias of a label finite when no row has that label.
_BIAS_PENALTY = 0.01
_MAX_ITERATIONS = 30


class LinearFit:
    """A head's linear solution on some rows. Each part is computed when it is first read.

    `features` is shaped [row, width], `truths` is what the head's `encode` gave, and `folds` is shaped [row]. A `rough`
    fit chooses its penalty on fewer rows, which is enough for a head that goes on to be trained.
    """

    def __init__(self, head: Head, features: Tensor, truths: Tensor, folds: Tensor, rough: bool = False) -> None:
        self.head = head
        self.features = features
        self.truths = truths
        self.folds = folds
        self._rough = rough
        self._logits_of_fold = cache(self._fit_without_fold)
        # A fold can be tested if it leaves other rows to fit.
        self.tested_folds = [fold for fold in folds.unique().tolist() if fold >= 0 and (folds != fold).any()]
        self._first_folds: list[int] = []
        rows_to_choose_on = _ROWS_TO_CHOOSE_ROUGHLY if rough else _ROWS_TO_CHOOSE_ON
        for fold in self.tested_folds:
            if self._is_in(self._first_folds).sum() < rows_to_choose_on:
                self._first_folds.append(fold)

    @property
    def tested_features(self) -> Tensor:
        """The features of the rows that `out_of_fold` gives."""
        return self.features[self._is_in(self.tested_folds)]

    @cached_property
    def layer(self) -> LinearLayer:
        """The layer that is fitted to every row."""
        return self.head.for_training(self.truths).linear_solution(self.features, self.truths, self.penalty)

    @cached_property
    def penalty(self) -> float:
        """The penalty with the least out-of-fold loss. The search goes on to a neighbour while that is better.

        A strong penalty leaves a head too unsure, which calibration mends. So a head that is the model is judged by its
        loss after that.
        """

        @cache
        def loss_at(index: int) -> float:
            logits, truths = self._out_of_fold(self._first_folds, _PENALTIES[index])
            if isinstance(self.head, AnswerHead) and len(truths) and not (self._rough or self.head.per_token):
                logits = logits / self.head.calibrate(logits, truths)
            losses, _ = self.head.loss(logits, truths)
            return losses.sum().item()

        best = _PENALTIES.index(_FIRST_PENALTY)
        for direction in (1, -1):
            while 0 <= best + direction < len(_PENALTIES) and loss_at(best + direction) < loss_at(best):
                best += direction
        # Where the features say nothing, calibration makes all penalties alike, and only luck would choose among them.
        truths = self.truths[self._is_in(self._first_folds)]
        if len(truths) and not self._rough and loss_at(best) > (1 - _LEAST_GAIN) * self._loss_of_constant(truths):
            return max(_PENALTIES)
        return _PENALTIES[best]

    def _loss_of_constant(self, truths: Tensor) -> float:
        losses, _ = self.head.loss(constant_logits(self.head, truths).expand(len(truths), -1), truths)
        return losses.sum().item()

    def out_of_fold(self, every_fold: bool = True) -> tuple[Tensor, Tensor]:
        """Return the tested rows' logits, each from a layer that was fitted without its fold, and their truths.

        The rows keep their order. Without `every_fold` they are those that chose the penalty, which cost nothing more.
        """
        return self._out_of_fold(self.tested_folds if every_fold else self._first_folds, self.penalty)

    def _out_of_fold(self, folds: list[int], penalty: float) -> tuple[Tensor, Tensor]:
        logits = torch.zeros(len(self.features), len(self.head.outputs))
        for fold in folds:
            logits[self.folds == fold] = self._logits_of_fold(fold, penalty)
        return logits[self._is_in(folds)], self.truths[self._is_in(folds)]

    def _is_in(self, folds: list[int]) -> Tensor:
        return torch.isin(self.folds, torch.tensor(folds, dtype=torch.long))

    def _fit_without_fold(self, fold: int, penalty: float) -> Tensor:
        is_fitted = self.folds != fold
        truths = self.truths[is_fitted]
        layer = self.head.for_training(truths).linear_solution(self.features[is_fitted], truths, penalty)
        return layer(self.features[~is_fitted])


def constant_logits(head: Head, truths: Tensor) -> Tensor:
    """Return the logits with the least loss if every row gets the same ones. Nothing that learns should do worse."""
    return minimise_loss(head, torch.zeros(len(truths), 1), truths, penalty=1.0).bias


def fold_count(rows: int) -> int:
    """Return the number of folds for this many rows. Few rows get more, so that each fit has nearly all of them."""
    return 2 * FEWEST_FOLDS if rows < _ROWS_TO_CHOOSE_ON else FEWEST_FOLDS


@torch.enable_grad()
def minimise_loss(head: Head, features: Tensor, truths: Tensor, penalty: float) -> LinearLayer:
    """Return the layer with the least sum of the head's losses and the penalty, by L-BFGS."""
    # Centre the features and give them a mean squared length of 1, so that a penalty means the same for any encoder.
    mean = features.mean(0)
    length = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    centred = (features - mean) / length

    # L-BFGS needs far fewer steps if the loss curves alike in every direction. So it works along the features'
    # principal axes, each divided by the root of an estimate of the curvature there. The minimum is the same.
    outputs = len(head.outputs)
    loss_curvature = 0.25 / outputs
    variances, axes = torch.linalg.eigh((centred.T @ centred).double())
    weight_units = (axes * (loss_curvature * variances.clamp(min=0) + penalty).rsqrt()).float()
    weight_unit_lengths = weight_units.norm(dim=0)
    bias_unit = (loss_curvature * len(features)) ** -0.5
    inputs = centred @ weight_units

    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_ITERATIONS, history_size=10, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        losses, _ = head.loss(torch.addmm(bias * bias_unit, inputs, weight.T), truths)
        total = losses.sum() + penalty / 2 * (weight * weight_unit_lengths).square().sum()
        total = total + _BIAS_PENALTY / 2 * (bias * bias_unit).square().sum()
        total.backward()
        return total

    optimizer.step(penalised_loss)
    solved_weight = weight.detach() @ weight_units.T / length
    return LinearLayer(solved_weight, bias.detach() * bias_unit - solved_weight @ mean)
