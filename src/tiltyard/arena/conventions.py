"""Find a king whose answers follow another convention than the references, so that right answers are scored as wrong.

Each public function but `marks_a_gap` returns a fault with its remedy, or None.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from tiltyard.arena.evidence import Evidence
from tiltyard.core.console import counted
from tiltyard.data.answers.labels import label_key
from tiltyard.data.rows.column_contents import MISSING_VALUES
from tiltyard.scoring.set_metrics import count_matches

# How a script logs a call that failed, as in `ERROR`, `[timeout]` or `openai.RateLimitError: 429`.
_FAILED_CALL = re.compile(r"\W{0,2}(?:[\w.]{0,60}(?:error|exception)|time[d ]{0,2}out)\s?(?:[^\w\s]|\d|code\b|$)")
# A convention shows itself in at least this many answers.
_FEWEST_ANSWERS = 3


def marks_a_gap(answer: str) -> bool:
    """Return whether an answer is a usual way to write an empty cell, or to log a call that failed."""
    text = answer.strip().casefold()
    return text in MISSING_VALUES or bool(_FAILED_CALL.match(text))


def king_with_other_numbers(evidence: Evidence) -> str | None:
    """A king may number the labels from 1 and not from 0, or in another order. It is compared again, renumbered."""
    labels = evidence.task.labels
    if not (labels and evidence.task.king_is_in_use and evidence.favours_challenger):
        return None
    scored = [pair.item.id for pair in evidence.pairs if pair.king is not None]
    given = {item_id: label_key(evidence.king_outcomes[item_id].output) for item_id in scored}
    numbers = {item_id: key for item_id, key in given.items() if key.removeprefix("-").isdigit()}
    meanings = _meanings([(number, labels[item_id]) for item_id, number in numbers.items()])

    renumbered = []
    gains = Counter[str]()
    for pair in evidence.pairs:
        number = numbers.get(pair.item.id)
        if number in meanings and pair.king is not None:
            truth = labels[pair.item.id]
            score = float(meanings[number] == truth)
            gains[number] += score > pair.king
            pair = replace(pair, king=score, king_counts=count_matches([meanings[number]], [truth]))
        renumbered.append(pair)
    if not gains.total() or not evidence.go_is_lost_on(renumbered):
        return None
    number, count = gains.most_common(1)[0]
    return (
        f"The king had no fair attempt: it seems to number the labels in another way. It gives {number} on "
        f"{counted(count, 'item')} labelled {meanings[number][:60]!r}. Have it use the references' labels."
    )


def _meanings(numbers_and_labels: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Match the king's numbers with the true labels, one to one, so that the most answers are right.

    A number is left out unless it comes with its label more often than with all others together.
    """
    counts = Counter(numbers_and_labels)
    totals = Counter(number for number, _ in numbers_and_labels)
    numbers = sorted(totals)
    labels = sorted({label for _, label in counts})
    table = np.zeros((len(numbers), len(labels)))
    row_of = {number: row for row, number in enumerate(numbers)}
    column_of = {label: column for column, label in enumerate(labels)}
    for (number, label), count in counts.items():
        table[row_of[number], column_of[label]] = count
    return {
        numbers[row]: labels[column]
        for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True)
        if table[row, column] >= _FEWEST_ANSWERS and 2 * table[row, column] > totals[numbers[row]]
    }


def king_with_other_offsets(evidence: Evidence) -> str | None:
    """A king may count characters from 1, or give a span's last character as its end. Its spans then all miss."""
    if not evidence.task.king_is_in_use:
        return None
    exact = 0
    off_by_one = 0
    for pair in evidence.pairs:
        details = evidence.king_outcomes[pair.item.id].details
        true_places = {(start, end) for start, end, _ in details.get("true_spans", ())}
        for start, end, *_ in details.get("spans") or ():
            if (start, end) in true_places:
                exact += 1
            elif any((start + left, end + right) in true_places for left in (-1, 0, 1) for right in (-1, 0, 1)):
                off_by_one += 1
    if off_by_one < _FEWEST_ANSWERS or off_by_one <= exact:
        return None
    return (
        f"The king had no fair attempt: {off_by_one:,} of its spans miss a true one by a single character. "
        "Have it count from 0, and give the end as the place after the span's last character."
    )
