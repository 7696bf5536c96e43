"""Tell from the rows' answers which task they are of.

An answer is free text unless the evidence says otherwise, since a model that is held to labels can give no other
answer. The evidence is the name of the answers' column, and how often the same answers come back.
"""

from collections import Counter
from collections.abc import Iterable

from tiltyard.core.console import say
from tiltyard.data.answers.labels import MAX_LABELS, label_key, listed_labels, whole_value
from tiltyard.data.answers.scores import read_score, read_scores
from tiltyard.data.rows import column_names
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.references import are_spans
from tiltyard.targets.settings import TaskName

# The task is decided by this many rows at most.
_SAMPLE_ROWS = 50_000
# Under a name that says nothing, answers are labels if they are short, each has this many rows on average, and so few
# occur only once that a new row is unlikely to need a new one.
_MAX_LABEL_CHARS = 60
_ROWS_PER_LABEL = 10
_MAX_SHARE_SEEN_ONCE = 0.02
# Under a name such as `label`, they are labels unless nearly all of this many rows or more differ.
_ROWS_TO_DOUBT_NAME = 100
_MAX_SHARE_DISTINCT = 0.9
# More distinct numbers than this are a quantity, and no set of classes.
_MAX_FRACTIONAL_CLASSES = 5
_MAX_WHOLE_CLASSES = 20
# Whole numbers that count up from 0 or 1 to at most this may be a scale, such as stars.
_LONGEST_SCALE = 10


def infer_task(rows: Iterable[Row], for_encoder: bool = False) -> TaskName:
    """Return the task that the rows' answers show, and print a note if they could be read in two ways.

    An encoder writes no text, so `for_encoder` makes labels of what would be free text. JSON and tool calls count as
    text, since they are constrained only on request.
    """
    counts, column = _count_answers(rows, for_encoder)
    if not counts:
        return "label" if for_encoder else "text"

    if are_spans(counts, with_offsets=not for_encoder):
        return "spans"
    lists = [listed_labels(answer) for answer in counts]
    if None not in lists:
        tags: Counter[str] = Counter()
        for listed, count in zip(lists, counts.values(), strict=True):
            tags.update(dict.fromkeys(listed or (), count))
        return "multi-label" if for_encoder or _are_labels(tags, column) else "text"
    if all(map(_is_number, counts)):
        return _task_of_numbers(counts, column, for_encoder)
    return "label" if for_encoder or _are_labels(counts, column) else "text"


def _count_answers(rows: Iterable[Row], for_encoder: bool) -> tuple[Counter[str], str]:
    """Return how often each answer occurs, and their column. There are none if a row shows free text."""
    counts: Counter[str] = Counter()
    column = ""
    for number, row in enumerate(rows):
        if number == _SAMPLE_ROWS:
            break
        for turn in row.answer_indices:
            message = row.messages[turn]
            answer = message["content"].strip()
            column = column or row.answer_column
            is_long = len(answer) > _MAX_LABEL_CHARS and not answer.startswith("[") and not _is_named_for_labels(column)
            has_more_than_answer = row.tools or row.rejected or {"tool_calls", "reasoning_content"} & message.keys()
            if not for_encoder and (is_long or has_more_than_answer):
                return Counter(), column
            counts[answer] += 1
    return counts, column


def _is_named_for_labels(column: str) -> bool:
    return column_names.is_label_name(column) or column_names.is_tags_name(column) or column in column_names.LABEL


def _are_labels(counts: Counter[str], column: str) -> bool:
    """Return whether these answers, or these tags, come from a fixed set."""
    by_label: Counter[str] = Counter()
    for answer, count in counts.items():
        by_label[label_key(answer)] += count
    total = by_label.total()
    if not 2 <= len(by_label) <= MAX_LABELS or any(answer.startswith(("{", "[")) for answer in counts):
        return False
    if _is_named_for_labels(column):
        return total < _ROWS_TO_DOUBT_NAME or len(by_label) <= _MAX_SHARE_DISTINCT * total
    if all(map(_is_number, counts)):  # Sums and counts come back as often as labels do, but have no fixed set.
        return False
    seen_once = sum(count == 1 for count in by_label.values())
    return len(by_label) * _ROWS_PER_LABEL <= total and seen_once <= _MAX_SHARE_SEEN_ONCE * total


def _task_of_numbers(counts: Counter[str], column: str, for_encoder: bool) -> TaskName:
    """Return whether numbers are classes, scores, or the results of problems, which are text."""
    is_result = not column or column in column_names.ANSWER
    is_named = (
        _is_named_for_labels(column) or column_names.is_score_name(column) or column_names.may_be_label_name(column)
    )
    values = {score for score in read_scores(list(counts)) if score is not None}
    are_whole = all(whole_value(answer) for answer in counts)
    is_binary = values == {0, 1} and counts.total() >= 2 * _ROWS_PER_LABEL
    if not (for_encoder or is_binary or (is_named and not is_result) or not (is_result or are_whole)):
        return "text"

    # Codes such as 007, and sections such as 2.1 beside 2.10, are spelt as no quantity is.
    has_codes = any(answer.startswith("0") and answer[1:2].isdigit() for answer in counts)
    has_sections = len(values) < len({label_key(answer) for answer in counts}) and _is_named_for_labels(column)
    if values == {0, 1} or has_codes or (has_sections and len(values) <= _MAX_WHOLE_CLASSES):
        return "label"
    if column_names.is_score_name(column):
        is_score = True
    elif _is_named_for_labels(column):
        is_score = not are_whole and len(values) > _MAX_FRACTIONAL_CLASSES
    elif are_whole:
        numbers_classes = max(values) - min(values) < len(values) and min(values) in (0, 1)
        is_score = len(values) > _MAX_WHOLE_CLASSES and not numbers_classes
    else:
        is_score = True

    _note_other_reading(values, are_whole, is_score)
    return "score" if is_score else "label"


def _note_other_reading(values: set[float], are_whole: bool, is_score: bool) -> None:
    """Say how numbers were read, if they could as well be a scale as a set of classes."""
    is_scale = 2 < len(values) <= _LONGEST_SCALE + 1 or (max(values) - min(values) > 1 and len(values) == 2)
    if not (is_scale or is_score == are_whole):
        return
    numbers = f"the answers are {'whole ' * are_whole}numbers from {min(values):g} to {max(values):g}"
    if is_score:
        say(f"Note: {numbers}, and are read as scores. If they are classes, pass --task label.")
    else:
        say(f"Note: {numbers}, and are read as labels. If a near miss is better than a far one, pass --task score.")


def _is_number(answer: str) -> bool:
    return read_score(answer) is not None
