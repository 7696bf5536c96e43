"""Finish a trained encoder's head: its thresholds, its confidence, and its answer to a text that fits no label.

All are chosen on *unseen* rows. Those of a frozen encoder are its training rows, each under the head that was fitted
without its fold. Those of a fine-tuned one are the calibration set.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.data.rendering.encoder_renderer import are_pairs
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.methods.head_options import operating_point
from tiltyard.methods.prepare import Prepared
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE, Calibration
from tiltyard.targets.familiarity import UNFAMILIAR_SHARE, Familiarity, upper_bound
from tiltyard.targets.label import Label, LabelSet
from tiltyard.targets.linear import LinearFit
from tiltyard.targets.none_label import with_none_output
from tiltyard.targets.target import LinearLayer

# A fine-tuned encoder reads this many training rows again to learn their distribution, or this many for each label.
_FAMILIARITY_ROWS = 1000
_FAMILIARITY_ROWS_PER_LABEL = 20
# Of long texts it reads only about this many tokens, as long as each label still has its rows.
_FAMILIARITY_TOKENS = 100_000
_FEWEST_OUT_OF_FOLD = 4


@dataclass
class FinishedHead:
    """The last layer to save, with the calibration that is folded into it."""

    layer: LinearLayer
    calibration: Calibration
    familiarity: Familiarity | None = None


def finished_head(data: Prepared, objective: EncoderObjective, frozen_fit: LinearFit | None) -> FinishedHead:
    """Return the head of a trained encoder as it should be saved. `frozen_fit` is given if nothing else was trained."""
    assert data.head
    trained = objective.module.head
    layer = LinearLayer(trained.weight.detach().cpu(), trained.bias.detach().cpu())
    if not data.target.has_confidence:
        return FinishedHead(layer, Calibration())

    if frozen_fit and len(frozen_fit.tested_features) >= _FEWEST_OUT_OF_FOLD:
        features = frozen_fit.tested_features
        logits, truths = frozen_fit.out_of_fold()
    elif not frozen_fit and len(data.calibration) >= FEWEST_TO_CALIBRATE:
        features, truths = objective.features_and_truths(data.calibration)
        logits = layer(features)
    else:
        return FinishedHead(layer, Calibration())

    calibration = data.head.calibration(logits, truths, operating_point(data.target, data.settings))
    layer = LinearLayer(layer.weight / calibration.temperature, calibration(layer.bias))
    if not isinstance(data.target, LabelSet):
        return FinishedHead(layer, calibration)

    none_label = data.target.find_label(data.settings.none_label) if data.settings.none_label else None
    if none_label and not (objective.truths == data.head.outputs.index(none_label)).any():
        share = data.settings.none_share
        layer = with_none_output(layer, data.head.outputs.index(none_label), features, calibration(logits), share)
        say(f"A text that fits no label gets {none_label!r}, as do about {share:.0%} of texts like the training rows.")
    if are_pairs([data.train[0].row]):
        return FinishedHead(layer, calibration)
    familiarity = _frozen_familiarity(frozen_fit) if frozen_fit else _trained_familiarity(data, objective, features)
    return FinishedHead(layer, calibration, replace(familiarity, none_label=none_label))


def _frozen_familiarity(fit: LinearFit) -> Familiarity:
    """Return the distribution of every row, with a threshold from each fold's distances to the other folds."""
    classes = _classes(fit.truths)
    distances = []
    for fold in fit.tested_folds:
        is_tested = fit.folds == fold
        others = Familiarity.fit(fit.features[~is_tested], classes[~is_tested])
        distances.append(others.distances(fit.features[is_tested]))
    threshold = upper_bound(torch.cat(distances), UNFAMILIAR_SHARE)
    return replace(Familiarity.fit(fit.features, classes), threshold=threshold)


def familiarity_rows(data: Prepared) -> int:
    """Return how many of its training rows a fine-tuned encoder reads again, to learn their distribution."""
    label_count = len(data.target.labels) if isinstance(data.target, Label) else 1
    size = min(len(data.train), max(_FAMILIARITY_ROWS, _FAMILIARITY_ROWS_PER_LABEL * label_count))
    affordable = _FAMILIARITY_TOKENS * len(data.train) // data.train.trained_tokens
    return min(size, max(affordable, _FAMILIARITY_ROWS_PER_LABEL * label_count))


def _trained_familiarity(data: Prepared, objective: EncoderObjective, unseen_features: Tensor) -> Familiarity:
    """Return the distribution of some training rows, with a threshold from the distances of unseen ones."""
    sample = data.train.select(np.linspace(0, len(data.train) - 1, familiarity_rows(data)).astype(np.int64))
    features, truths = objective.features_and_truths(sample)
    familiarity = Familiarity.fit(features, _classes(truths))
    return replace(familiarity, threshold=upper_bound(familiarity.distances(unseen_features), UNFAMILIAR_SHARE))


def _classes(truths: Tensor) -> Tensor:
    """Return each row's class number. Rows with several labels are all of one class."""
    return truths if truths.ndim == 1 else torch.zeros(len(truths), dtype=torch.long)
