"""List the training rows whose label is likeliest to be wrong.

A model comes to agree with the rows that it trains on, wrong ones included. So each row is judged by the linear head
that was fitted without its fold. Among few labels a frozen encoder is often weak, and n-grams are cheap to fit, so
those judge too.
"""

from pathlib import Path

import torch
from torch import Tensor

from tiltyard.core.filenames import DOUBTED_LABELS
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.rendering.character_renderer import CharacterRenderer
from tiltyard.data.rendering.encoder_renderer import prompt_texts
from tiltyard.methods.ngram_fit import fit_ngrams
from tiltyard.methods.supervised.linear_start import LinearStart
from tiltyard.models.ngrams import count_ngrams
from tiltyard.targets.target import AnswerHead

_MAX_LISTED = 200
_MAX_LABELS_FOR_NGRAMS = 10
_FEWEST_ROWS_FOR_NGRAMS = 200


def write_doubted_labels(start: LinearStart, head: AnswerHead, folder: Path) -> None:
    """Write the rows to which the out-of-fold head gives another answer, with the most doubted first."""
    logits, truths = start.fit.out_of_fold()
    listed = []
    if len(logits) == len(start.examples):  # Otherwise all the rows are in one fold, and none could be tested.
        if truths.ndim == 1 and len(head.outputs) <= _MAX_LABELS_FOR_NGRAMS and len(truths) >= _FEWEST_ROWS_FOR_NGRAMS:
            both = (logits, _ngram_logits(start, head, truths))
            logits = torch.stack([each / head.calibrate(each, truths) for each in both]).mean(0)
        doubts = _doubts(logits, truths)
        for position in doubts.argsort(descending=True, stable=True)[:_MAX_LISTED].tolist():
            if doubts[position] <= 0:
                break
            row = start.examples[position].row
            suggested = head.decode(logits[position], row).answer
            text = "\n".join(prompt_texts(row.prompt))
            listed.append({"where": row.where, "text": text, "label": row.answer, "suggested": suggested})
    write_text(folder / DOUBTED_LABELS, json_lines(listed))


def _ngram_logits(start: LinearStart, head: AnswerHead, truths: Tensor) -> Tensor:
    """Return each row's logits from an n-gram model that was fitted without the row's fold."""
    renderer = CharacterRenderer()
    counts = count_ngrams([renderer.prompt(row.prompt, where=row.where) for row in start.examples.rows])
    folds = start.fit.folds[: len(truths)].numpy()
    logits = torch.zeros(len(truths), len(head.outputs))
    for fold in start.fit.tested_folds:
        is_tested = folds == fold
        layer = fit_ngrams(head, counts[~is_tested], truths.numpy()[~is_tested])
        logits[is_tested] = torch.from_numpy(layer.logits(counts[is_tested])).float()
    return logits


def _doubts(logits: Tensor, truths: Tensor) -> Tensor:
    """Return the log-odds against each row's label or, among several labels, against its least likely decision."""
    if truths.ndim == 1:
        return logits.amax(1) - logits.gather(1, truths[:, None])[:, 0]
    return logits.where(truths == 0, -logits).amax(1)
