"""Start an encoder's new head from its linear solution on the frozen encoder's features.

A random head sends noise back through the pretrained layers until it has learnt something. A fitted one does not, and
fine-tuning begins with a model that already answers well.
"""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.rendering.encoder_renderer import are_pairs
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rows.row import Row
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.methods.prepare import Prepared
from tiltyard.targets.label import Label
from tiltyard.targets.linear import FEWEST_FOLDS, LinearFit, fold_count
from tiltyard.targets.target import LinearLayer

# A start needs no more rows than this, nor more logits in all than the second number.
_MAX_ROWS = 20_000
_MAX_LOGITS = 2**25
_DROPOUT = 0.1
_WORD = re.compile(r"[^\W\d]{2}")


@dataclass
class LinearStart:
    """The linear solution that a head began with."""

    examples: Examples
    """The training rows that it was fitted to, in the order of the fit's rows."""
    fit: LinearFit


def start_from_linear_solution(objective: EncoderObjective, data: Prepared) -> LinearStart:
    """Set the last layer of the objective's encoder to its linear solution on the training rows."""
    assert data.head
    examples = data.train
    most_rows = min(_MAX_ROWS, _MAX_LOGITS // len(data.head.outputs))
    chosen = np.arange(len(examples))
    if len(examples) > most_rows and not data.settings.frozen:
        chosen = np.linspace(0, len(examples) - 1, most_rows).astype(np.int64)
        examples = examples.select(chosen)

    folds = torch.zeros(len(examples), dtype=torch.long)
    count = fold_count(len(examples)) if data.settings.frozen else FEWEST_FOLDS
    for fold, positions in enumerate(examples.folds(count, data.settings.seed, data.split)):
        folds[positions] = fold
    if data.head.per_token:
        folds = folds.repeat_interleave(torch.tensor([len(example.branches[0].ids) for example in examples]))

    if data.start_features is None:
        features, truths = objective.features_and_truths(examples)
    else:
        features = data.start_features[chosen]
        truths = objective.truths[chosen]
    if data.settings.frozen and (names := _names_as_rows(data, truths)):
        name_features, name_truths = objective.features_and_truths(names)
        features = torch.cat([features, name_features])
        truths = torch.cat([truths, name_truths])
        folds = torch.cat([folds, torch.full([len(names)], -1)])

    fit = LinearFit(data.head, features, truths, folds, rough=not data.settings.frozen)
    # Every process must begin with the very same weights.
    is_as_fitted = data.settings.frozen or data.head.per_token
    layer = ranks.on_main(lambda: fit.layer if is_as_fitted else steady_under_dropout(fit.layer, features))
    objective.module.head.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    return LinearStart(examples, fit)


def steady_under_dropout(layer: LinearLayer, features: Tensor) -> LinearLayer:
    """Return the layer, scaled down around its mean logits until dropout moves a logit by about 1 at most.

    Some encoders give every text nearly the same features. The linear solution tells them apart with huge weights, by
    which dropout on the shared part would swamp the first steps.
    """
    variance = _DROPOUT / (1 - _DROPOUT) * (layer.weight.square() @ features.square().mean(0)).mean()
    scale = variance.rsqrt().clamp(max=1)
    return LinearLayer(scale * layer.weight, layer.bias + (1 - scale) * layer.weight @ features.mean(0))


def _names_as_rows(data: Prepared, truths: Tensor) -> list[Example]:
    """Return a row for each label that has its name for a text. Among few rows, that is worth one more of each."""
    if not isinstance(data.target, Label) or are_pairs([data.train[0].row]):
        return []
    labels = [data.target.labels[number] for number in truths.unique().tolist()]
    names = [re.sub(r"[_.-]+", " ", label).lower() for label in labels]
    # Codes such as A, 3 or LABEL_3 say nothing of their rows.
    if not all(map(_WORD.search, names)) or len({re.sub(r"\d", "", name) for name in names}) == 1:
        return []
    examples = []
    for label, name in zip(labels, names, strict=True):
        row = Row(messages=[{"role": "user", "content": name}, {"role": "assistant", "content": label}], start=1)
        examples.append(Example(row, [data.renderer.branches(row)]))
    return examples
