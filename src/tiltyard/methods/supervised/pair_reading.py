"""Whether an encoder reads the two texts of a pair together, as a cross-encoder, or apart, as a bi-encoder.

A cross-encoder can learn more, and is a stock model. But it starts from nothing, while a model that was trained for
similarity may answer well by its cosine alone. Where it does, the job is one of *similarity*, and a run must not end
below that cosine. So few rows train a bi-encoder, and any run ends by comparing its model with the frozen bi-encoder.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from tiltyard.contestants.encoder import in_batches
from tiltyard.core.storage import read_record
from tiltyard.data.rendering.encoder_renderer import are_pairs
from tiltyard.data.rows.row import Row
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.methods.defaults import has_begun
from tiltyard.methods.prepare import Prepared
from tiltyard.models.bi_encoder import BiEncoder, is_bi_encoder
from tiltyard.models.encoder import head_labels
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import ModelRef

# The untrained cosine is measured on this many training rows.
_ROWS_FOR_COSINE = 200
# Training for similarity spreads unrelated texts apart. Other encoders give them a mean cosine above this.
_MOST_UNRELATED_COSINE = 0.45
# These families were trained for it too, but keep all their cosines high.
_SIMILARITY_FAMILIES = re.compile(r"\b(e5|bge|gte)-|embed", re.IGNORECASE)
# A job is one of similarity if the cosine's correlation with the answers is this high, and is not luck.
_LEAST_CORRELATION = 0.4
_STANDARD_ERRORS_OF_LUCK = 3
# A cross-encoder starts from nothing, so it gets only jobs with this many training rows. The number was not searched.
_ROWS_FOR_CROSS_ENCODER = 2000
# A trained model is kept if its loss is below the frozen bi-encoder's by this many standard errors.
_STANDARD_ERRORS_TO_KEEP = 0.5


@dataclass(frozen=True)
class PairReading:
    """How a run reads its pairs. It is stored in run.json, so that the run resumes with the same model."""

    apart: bool
    """Whether the model that is trained is a bi-encoder."""
    is_similarity: bool
    """Whether the starting model's cosine predicts the answers."""


def choose_pair_reading(data: Prepared) -> PairReading | None:
    """Return how this run's encoder reads its rows, or None if they are not pairs."""
    settings = data.settings
    if has_begun(settings):
        stored = read_record(settings.out / "run.json").get("pair_reading")
        return PairReading(**stored) if stored else None
    sample = np.random.default_rng(settings.seed).permutation(len(data.train))[:_ROWS_FOR_COSINE]
    rows = list(data.train.select(np.sort(sample)).rows)
    if not are_pairs(rows):
        return None
    if head_labels(data.start, settings.trust_remote_code):  # It goes on as it was trained.
        return PairReading(apart=is_bi_encoder(data.start), is_similarity=False)
    if settings.frozen:
        return PairReading(apart=True, is_similarity=False)
    is_similarity = _cosine_predicts(data, rows)
    return PairReading(is_similarity and len(data.train) < _ROWS_FOR_CROSS_ENCODER, is_similarity)


def is_clearly_lower(losses: Tensor, other_losses: Tensor) -> bool:
    """Return whether one model's losses are below another's on the same rows, by more than a little luck."""
    gains = other_losses - losses
    return bool(gains.mean() > _STANDARD_ERRORS_TO_KEEP * gains.std() / math.sqrt(len(gains)))


def _is_for_similarity(model: ModelRef, first: Tensor, second: Tensor) -> bool:
    """Return whether a model was trained for similarity, by its files, its name or its embeddings of some texts."""
    is_from_sentence_transformers = (model.folder / "modules.json").exists()
    if is_from_sentence_transformers or _SIMILARITY_FAMILIES.search(model.name.rpartition("/")[2]):
        return True
    return bool((normalize(first) @ normalize(second).T).mean() <= _MOST_UNRELATED_COSINE)


def _cosine_predicts(data: Prepared, rows: Sequence[Row]) -> bool:
    """Return whether the model was trained for similarity, and its cosine correlates with the score or a label."""
    assert data.head
    settings = data.settings
    hardware = choose_hardware(settings.cpu, settings.precision)
    encoder = BiEncoder(data.start, hardware, settings.trust_remote_code, data.head.outputs)
    with_fast_path(encoder)
    pairs = [data.renderer.prompt(row.prompt, where=row.where) for row in rows]
    first, second = in_batches(encoder.embeddings, pairs).unbind(1)
    if not _is_for_similarity(data.start, first, second):
        return False

    truths = data.head.encode(rows)
    if not truths.is_floating_point():  # They are the labels' numbers.
        truths = one_hot(truths)
    columns = torch.column_stack([cosine_similarity(first, second), truths])
    correlations = torch.corrcoef(columns.T)[0, 1:].nan_to_num()
    least = max(_LEAST_CORRELATION, _STANDARD_ERRORS_OF_LUCK / math.sqrt(len(rows)))
    return bool(correlations.abs().max() >= least)
