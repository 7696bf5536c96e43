"""The candidates that are saved as n-gram models: n-grams alone, n-grams with an encoder, and a constant answer."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import silenced
from tiltyard.core.filenames import ENCODER_PART
from tiltyard.core.storage import write_record
from tiltyard.data.rendering.encoder_renderer import are_pairs
from tiltyard.methods.ngram_fit import fit_ngrams
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import NGRAM_MODEL_TYPE
from tiltyard.models.ngrams import Characters, NgramLayer, count_ngrams
from tiltyard.search.comparison import ROWS_TO_TELL
from tiltyard.search.model_files import copy_model
from tiltyard.search.validation import Predictions, Validation
from tiltyard.targets.calibration import Calibration
from tiltyard.targets.familiarity import UNFAMILIAR_SHARE, upper_bound
from tiltyard.targets.label import LabelSet
from tiltyard.targets.linear import constant_logits
from tiltyard.targets.target import AnswerHead

# The shares that the encoder may have in a combined model's logits. Few rows cannot choose, and take the middle one.
_ENCODER_SHARES = (0.3, 0.5, 0.7, 0.85)
_EVEN_SHARE = 0.5
# Two models in one are more to deploy, so they must take this share off the loss of the better part.
_LEAST_GAIN = 0.01
_FEWEST_FOR_A_BOUND = 4


def train_ngrams(validation: Validation, folder: Path, share_of_rows: float = 1.0) -> Predictions:
    """Cross-validate a linear model on n-grams, then fit it to every row, or to a random share of them, and save it."""
    head = _head(validation)
    row_count = len(validation.rows)
    drawn = np.random.default_rng(validation.data.settings.seed).permutation(row_count)
    sample = np.union1d(drawn[: math.ceil(share_of_rows * row_count)], validation.positions)
    # The rows outside the sample stand as empty texts, so that every row keeps its position.
    texts: list[Characters] = [[]] * row_count
    for position in sample:
        texts[position] = validation.examples[position].branches[0].ids
    counts = count_ngrams(texts)
    truths = head.encode(validation.rows)

    logits = torch.zeros(len(truths), len(head.outputs))
    known_shares = torch.zeros(len(truths))
    for fold in validation.folds:
        others = np.setdiff1d(sample, fold)
        layer = fit_ngrams(head, counts[others], truths[others].numpy())
        logits[fold] = torch.from_numpy(layer.logits(counts[fold]))
        known_shares[fold] = torch.from_numpy(layer.known_shares(counts[fold])).float()
    logits = logits[validation.positions]
    calibration = validation.calibrate(head, logits, truths[validation.positions])
    logits = calibration(logits)

    layer = _calibrated(fit_ngrams(head, counts[sample], truths[sample].numpy()), calibration)
    least_known_share = None
    if isinstance(validation.data.target, LabelSet) and len(logits) >= _FEWEST_FOR_A_BOUND:
        least_known_share = -upper_bound(-known_shares[validation.positions], UNFAMILIAR_SHARE)
        if (column := validation.untrained_none_column) is not None:
            # The none label's logit is a constant, which beats the best of the others on --none-share of these rows.
            best_logits = logits.index_fill(1, torch.tensor(column), -torch.inf).amax(dim=1)
            layer.bias[column] = -upper_bound(-best_logits, validation.data.settings.none_share)
    _save(validation, layer.scaled(head.unit, head.origin), folder, least_known_share=least_known_share)
    return validation.predictions(head, validation.positions, logits)


def combine(validation: Validation, ngrams_folder: Path, encoder_folder: Path, folder: Path) -> Predictions | None:
    """Save the best weighted mean of two candidates' logits. Returns None, and saves nothing, if that gains nothing."""
    head = _head(validation)
    parts = [Predictions.load(encoder_folder), Predictions.load(ngrams_folder)]
    positions = np.intersect1d(parts[0].positions, parts[1].positions).astype(np.int64)
    if parts[0].logits is None or parts[1].logits is None or not len(positions):
        return None
    of_encoder = parts[0].logits[np.searchsorted(parts[0].positions, positions)]
    of_ngrams = parts[1].logits[np.searchsorted(parts[1].positions, positions)]
    truths = head.encode([validation.rows[position] for position in positions])

    def mix(share: float) -> tuple[Tensor, Calibration]:
        logits = torch.lerp(of_ngrams, of_encoder, share)
        calibration = validation.calibrate(head, logits, truths)
        return calibration(logits), calibration

    def loss_at(share: float) -> float:
        logits, _ = mix(share)
        return head.loss(logits, truths)[0].mean().item()

    with silenced():  # An operating point may warn at each share that is tried.
        share = min(_ENCODER_SHARES if len(positions) >= ROWS_TO_TELL else (_EVEN_SHARE,), key=loss_at)
        if loss_at(share) > (1 - _LEAST_GAIN) * min(loss_at(0), loss_at(1)):
            return None
    logits, calibration = mix(share)
    # Only a score has a unit and an origin, and it is never calibrated. So the saved logits mix as training's do.
    layer = _calibrated(NgramLayer.load(ngrams_folder).scaled(1 - share), calibration)
    copy_model(encoder_folder, folder / ENCODER_PART)
    _save(validation, layer, folder, encoder_share=share / calibration.temperature)
    return validation.predictions(head, positions, logits)


def save_constant(validation: Validation, folder: Path) -> None:
    """Save the model that has no n-grams, and so gives every text the answer that suits the training rows best."""
    head = _head(validation)
    bias = constant_logits(head, head.encode(validation.rows)).numpy()
    weight = np.zeros((0, len(bias)), np.float32)
    layer = NgramLayer(buckets=np.zeros(0, np.int64), idf=np.zeros(0, np.float32), weight=weight, bias=bias)
    _save(validation, layer.scaled(head.unit, head.origin), folder)


def _head(validation: Validation) -> AnswerHead:
    assert validation.data.head
    return validation.data.head


def _calibrated(layer: NgramLayer, calibration: Calibration) -> NgramLayer:
    shifted = replace(layer, bias=layer.bias + np.array(calibration.offsets or 0))
    return shifted.scaled(1 / calibration.temperature)


def _save(
    validation: Validation,
    layer: NgramLayer,
    folder: Path,
    encoder_share: float = 0.0,
    least_known_share: float | None = None,
) -> None:
    head = _head(validation)
    layer.save(folder)
    Lineage(validation.prompt_keys | Lineage.read(folder / ENCODER_PART).prompts).write(folder)
    config = {
        "model_type": NGRAM_MODEL_TYPE,
        "problem_type": head.problem_type,
        "id2label": dict(enumerate(head.outputs)),
        "text_pairs": are_pairs(validation.rows),
        "encoder_share": encoder_share,
        "least_known_share": least_known_share,
        "none_label": validation.none_label,
    }
    write_record(folder / "config.json", config)
