"""The validation rows of a race, and each candidate's answers to them.

A linear model is quick to fit again, so it is cross-validated and then fitted to every training row. A fine-tuned model
is trained once, as `sft` would train it, and is measured on the rows that `sft` keeps for calibration. Those are among
the validation rows, so any two candidates can be compared on rows that neither has seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from tiltyard.arena.outcomes import OutcomeScorer
from tiltyard.arena.task import Outcome
from tiltyard.core.storage import read_record, write_bytes, write_record
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.rows.dedup import trained_keys
from tiltyard.data.rows.groups import group_ids, trained_group_keys
from tiltyard.methods.head_options import operating_point
from tiltyard.methods.prepare import Prepared
from tiltyard.scoring.resolve import for_rows
from tiltyard.search.comparison import Measurement
from tiltyard.targets.calibration import Calibration
from tiltyard.targets.label import LabelSet
from tiltyard.targets.linear import fold_count
from tiltyard.targets.target import AnswerHead

Positions = NDArray[np.int64]

# Up to this many training rows are all validated. Of more, one fold is, with at most this many rows.
_MAX_VALIDATION_ROWS = 2000
_QUICK_CHARACTERS = 1_000_000
_IMPOSSIBLE_LOGIT = -1e4
_ANSWERS_FILE = "validation.json"
_LOGITS_FILE = "validation.safetensors"


@dataclass
class Predictions:
    """A candidate's answers to validation rows, each of which is known by its position among the training rows."""

    positions: list[int]
    answers: list[str]
    losses: list[float]
    logits: Tensor | None = None
    """As training gives them, shaped [row, output]. Only a model that can be combined with n-grams has them."""

    def save(self, folder: Path) -> None:
        """Write them into the candidate's folder."""
        if self.logits is not None:
            write_bytes(folder / _LOGITS_FILE, save({"logits": self.logits.contiguous()}))
        write_record(folder / _ANSWERS_FILE, self.record())

    def record(self) -> dict[str, Any]:
        """Return all but the logits, as JSON holds them."""
        return {"positions": self.positions, "answers": self.answers, "losses": self.losses}

    @staticmethod
    def are_in(folder: Path) -> bool:
        """Return whether `save` has written to this folder."""
        return (folder / _ANSWERS_FILE).exists()

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return what `save` wrote."""
        record = read_record(folder / _ANSWERS_FILE)
        logits = load_file(folder / _LOGITS_FILE)["logits"] if (folder / _LOGITS_FILE).exists() else None
        return cls(record["positions"], record["answers"], record["losses"], logits)


class Validation:
    """All the rows that a race may learn from, and which of them validate it."""

    def __init__(self, data: Prepared) -> None:
        self.data = data
        self.examples = Examples.of([*data.train, *data.calibration], data.train.include_system)
        self.rows = list(self.examples.rows)
        self.calibration = np.arange(len(data.train), len(self.rows))
        self.finds_spans = bool(data.head and data.head.per_token)
        self.folds = self._choose_folds() if data.head and not self.finds_spans else []
        """The positions of each fold. Its rows are answered by a model that is fitted to all the others."""
        self.positions = np.sort(np.concatenate([np.arange(0), *self.folds]))
        self.scorer = for_rows(data.scorer, self.rows, data.target)
        self._outcome_scorer = OutcomeScorer(self.scorer, self.rows, [data.target])

    @property
    def quick_share(self) -> float:
        """The share of the rows to which n-grams can be fitted within seconds. It is 1 unless they are very many."""
        share = _QUICK_CHARACTERS / self.examples.trained_tokens
        return share if share < 0.5 and len(self.folds) == 1 else 1.0

    @cached_property
    def prompt_keys(self) -> set[str]:
        """The keys by which a later duel can tell that a model was trained on one of these rows."""
        group = self.data.split.group
        return {key for row in self.rows for key in trained_keys(row) | trained_group_keys(row, group)}

    @cached_property
    def _groups(self) -> dict[int, str]:
        group = self.data.split.group
        ids = group_ids(self.rows, group) if group else []
        return {position: name for position, name in enumerate(ids) if name}

    @cached_property
    def none_label(self) -> str | None:
        """--none-label, as the target spells it."""
        target = self.data.target
        name = self.data.settings.none_label
        return target.find_label(name) if name and isinstance(target, LabelSet) else None

    @cached_property
    def untrained_none_column(self) -> int | None:
        """The output of --none-label if no row has that label. Validation cannot then show how well it is given."""
        if not (self.data.head and self.none_label) or any(row.answer == self.none_label for row in self.rows):
            return None
        return self.data.head.outputs.index(self.none_label)

    def calibrate(self, head: AnswerHead, logits: Tensor, truths: Tensor) -> Calibration:
        """Return the thresholds, the operating point and the temperature that suit these out-of-fold logits."""
        if not (self.data.target.has_confidence and len(truths)):
            return Calibration()
        return head.calibration(logits, truths, operating_point(self.data.target, self.data.settings))

    def _choose_folds(self) -> list[Positions]:
        row_count = len(self.rows)
        folds = self.examples.folds(fold_count(row_count), self.data.settings.seed, self.data.split)
        folds = [fold for fold in folds if 0 < len(fold) < row_count]
        if row_count <= _MAX_VALIDATION_ROWS or not folds:
            return folds
        if len(folds[0]) > _MAX_VALIDATION_ROWS:
            count = row_count // _MAX_VALIDATION_ROWS
            folds = self.examples.folds(count, self.data.settings.seed, self.data.split)
        return [np.union1d(folds[0], self.calibration)]

    def predictions(self, head: AnswerHead, positions: Positions, logits: Sequence[Tensor] | Tensor) -> Predictions:
        """Return the answers and the losses that these rows' calibrated logits give."""
        if not len(positions):
            return Predictions([], [], [])
        rows = [self.rows[position] for position in positions]
        if self.untrained_none_column is not None:  # Every model gives it to the same share of these rows.
            logits = torch.stack(list(logits)).index_fill(
                1, torch.tensor(self.untrained_none_column), _IMPOSSIBLE_LOGIT
            )
        answers = [head.decode(row_logits, row).answer for row_logits, row in zip(logits, rows, strict=True)]
        if head.per_token:  # Two tokenizers cut a text differently, so their losses cannot be compared.
            return Predictions(positions.tolist(), answers, losses=[])
        stacked = torch.stack(list(logits))
        row_losses, _ = head.loss(stacked, head.encode(rows))
        return Predictions(positions.tolist(), answers, row_losses.tolist(), stacked)

    def measure(self, predictions: Predictions, size: int) -> Measurement:
        """Return what the duel's own metric makes of a candidate's answers."""
        outcomes = {}
        for position, answer in zip(predictions.positions, predictions.answers, strict=False):  # There may be none.
            if self.scorer.usable(self.rows[position]):
                unscored = Outcome(str(position), score=None, output=answer)
                outcomes[position] = self._outcome_scorer.rescore(unscored, self.rows[position])
        if self.untrained_none_column is not None:
            size = max(size, 1)  # N-grams are poor at telling what fits no label, so being level here is not enough.
        losses = dict(zip(predictions.positions, predictions.losses, strict=True)) if predictions.losses else {}
        return Measurement(outcomes, losses, size, self._groups)

    def data_for(self, rendered: Prepared, keeps_calibration: bool) -> Prepared:
        """Return data with no holdout. `rendered` has every row of `self.rows` in `train`, in a model's own tokens."""
        examples = rendered.train
        if not keeps_calibration:
            return replace(rendered, calibration=[], curve=[], held_out=[])
        calibration = [examples[position] for position in self.calibration]
        train = examples.select(np.arange(len(self.data.train)))
        return replace(rendered, train=train, calibration=calibration, curve=calibration, held_out=[])
