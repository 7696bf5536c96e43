"""Refuse a record in which two columns could be the answer, and say different things.

A log often has the true `answer` beside the `response` that some model gave. Taken for the reference, that response
would prove the model right.
"""

import re
from collections.abc import Iterable

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.labels import label_key
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.messages import as_text, is_blank

# A text that is longer than an answer by this much may be its worked solution. `not spam` is not one of `spam`.
_MIN_REASONING_CHARS = 10
# A longer text is no final answer, and is not searched for.
_MAX_FINAL_ANSWER_CHARS = 1000
_FINAL_ANSWER_COLUMNS = ("answer", "target")
_SHOWN_CHARS = 40


def require_agreement(cells: Cells, column: str, rivals: Iterable[str]) -> None:
    """Raise if a filled column among `rivals` disagrees with `column`, from which the answer is about to be taken.

    The error is no `BadRow`, since skipping these rows would keep just those on which a logged model was right.
    """
    for rival in rivals:
        if rival == column or is_blank(cells.values.get(rival)):
            continue
        answer = as_text(cells.values[column]).strip()
        other = as_text(cells.values[rival]).strip()
        is_solution = column == "solution" and rival in _FINAL_ANSWER_COLUMNS
        if not _agree(answer, other, is_solution):
            raise TiltyardError(
                f"{cells.record.where}: the columns {column} and {rival} could both be the answer, and they disagree "
                f"({answer[:_SHOWN_CHARS]!r} and {other[:_SHOWN_CHARS]!r}). Name the true one with --answer-column."
            )


def _agree(first: str, second: str, is_solution: bool) -> bool:
    """Return whether two answers are the same, or one is a worked solution that holds the other.

    A column called `solution` is a worked one by its name, as in MATH, and may spell its final answer otherwise.
    """
    if label_key(first) == label_key(second):
        return True
    shorter, longer = sorted((first, second), key=len)
    has_reasoning = len(longer) - len(shorter) >= _MIN_REASONING_CHARS
    if is_solution:
        return has_reasoning or _holds(longer, shorter)
    return has_reasoning and _holds(longer, shorter)


def _holds(text: str, answer: str) -> bool:
    """Return whether a text has an answer in it, and not only as a part of a word or a number."""
    if len(answer) > _MAX_FINAL_ANSWER_CHARS:
        return answer in text
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(answer.casefold())}(?![a-z0-9])", text.casefold()))
