"""List the training rows whose label is likeliest to be wrong.

A model comes to agree with the rows that it trains on, wrong ones included. So each row is judged by the linear head
that was fitted without its fold.
"""

from pathlib import Path

from torch import Tensor

from tiltyard.core.filenames import DOUBTED_LABELS
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.rendering.encoder_renderer import prompt_texts
from tiltyard.methods.supervised.linear_start import LinearStart
from tiltyard.targets.target import AnswerHead

_MAX_LISTED = 200


def write_doubted_labels(start: LinearStart, head: AnswerHead, folder: Path) -> None:
    """Write the rows to which the out-of-fold head gives another answer, with the most doubted first."""
    logits, truths = start.fit.out_of_fold()
    listed = []
    if len(logits) == len(start.examples):  # Otherwise all the rows are in one fold, and none could be tested.
        doubts = _doubts(logits, truths)
        for position in doubts.argsort(descending=True, stable=True)[:_MAX_LISTED].tolist():
            if doubts[position] <= 0:
                break
            row = start.examples[position].row
            suggested = head.decode(logits[position], row).answer
            text = "\n".join(prompt_texts(row.prompt))
            listed.append({"where": row.where, "text": text, "label": row.answer, "suggested": suggested})
    write_text(folder / DOUBTED_LABELS, json_lines(listed))


def _doubts(logits: Tensor, truths: Tensor) -> Tensor:
    """Return the log-odds against each row's label or, among several labels, against its least likely decision."""
    if truths.ndim == 1:
        return logits.amax(1) - logits.gather(1, truths[:, None])[:, 0]
    return logits.where(truths == 0, -logits).amax(1)
