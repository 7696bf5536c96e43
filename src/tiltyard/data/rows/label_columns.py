"""Find the column that holds the labels, tags or scores, or the several columns that each mark one tag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from tiltyard.data.files.records import column_key
from tiltyard.data.rows import column_names
from tiltyard.data.rows.column_contents import Column, find_column
from tiltyard.data.rows.text_columns import TextColumns
from tiltyard.data.settings import ReadSettings

# Unless the command needs answers, fewer columns of 0 and 1 than this may as well be notes on a plain text.
_INDICATORS_TO_ASSUME_TAGS = 3
# A column such as `response` with this many different sentences gives way to a column of labels, if labels are wanted.
_DISTINCT_TEXTS_TO_DOUBT_LABELS = 100


class _Evidence(IntEnum):
    """How surely a column's name says that it is the answer, from the weakest up."""

    NONE = auto()
    WEAK = auto()
    """As `type` and `stars` do."""
    QUESTION = auto()
    """As `is_spam` does."""
    INDICATORS = auto()
    """The names say nothing, but there is a column of 0 and 1 for each."""
    SCORE = auto()
    TAGS = auto()
    LABEL = auto()
    USUAL = auto()
    """The name is one of the usual ones, such as `label`."""


@dataclass
class AnswerColumns:
    """The columns that the answers come from."""

    chosen: list[Column] = field(default_factory=list)
    """One column, or an indicator column for each tag. It is empty if no column is the answer."""
    others: list[Column] = field(default_factory=list)
    """Those that could have been the answer too."""
    conflicting: list[Column] = field(default_factory=list)
    """Those whose names are as likely as the chosen one's, and whose answers are of the same kind but differ."""


def choose_answers(
    columns: Sequence[Column],
    texts: TextColumns,
    logged: Sequence[Column],
    labels: Sequence[Column],
    settings: ReadSettings,
) -> AnswerColumns:
    """Return the answers' columns: the one that the user named, one of a usual name, or else by their contents.

    `logged` has the columns of contestants' answers, and `labels` has one column of the labels if they are known.
    """
    if settings.answer_column:
        requested = find_column(columns, [column_key(settings.answer_column)])
        return AnswerColumns([requested] if requested else [])
    task = getattr(settings, "task", None)
    written = find_column([column for column in columns if column.counts], column_names.ANSWER)
    is_free_text = written and written.is_prose and len(written.counts) >= _DISTINCT_TEXTS_TO_DOUBT_LABELS
    if written and not (settings.wants_labels and is_free_text):
        return AnswerColumns([written])

    has_usual_text = texts.first.key in (*column_names.PROMPT, "text") and not texts.second
    by_contents = settings.wants_labels or not has_usual_text
    if task in ("text", "json", "tool-calls") and texts.first.key == "text":
        columns = [column for column in columns if column.key in column_names.LABEL]
    sorts_rows = column_key(getattr(settings, "by", None))
    columns = [column for column in columns if column.key != sorts_rows or column.key in column_names.LABEL]
    by_name = find_answers(columns, texts.first.key, False, task)
    if by_name.chosen or settings.may_lack_answers:
        return by_name
    if written:
        return AnswerColumns([written])
    # A column that shares no answer with a contestant or with a list of labels is no reference for them.
    known = [*logged, *labels]
    if known and task not in ("multi-label", "score"):
        columns = [column for column in columns if _may_share_answers(column, known)]
    if len(logged) > 1:  # Beside two sides' answers, a column whose name says nothing may well hold a third side's.
        columns = [column for column in columns if column.is_indicator or _evidence(column, columns) > _Evidence.NONE]
    return find_answers(columns, texts.first.key, by_contents or bool(known), task)


def _may_share_answers(column: Column, known: Sequence[Column]) -> bool:
    names = {column.key}  # It may be the column of one tag.
    return any(not other.keys.isdisjoint(column.keys | names) for other in known)


def find_answers(columns: Sequence[Column], text_key: str, by_contents: bool, task: str | None) -> AnswerColumns:
    """Return the answers' columns, among those that hold no text to read.

    With `by_contents`, a column may be chosen whose name says little or nothing.
    """
    evidence = {column: _evidence(column, columns) for column in columns if _may_be_answer(column, task)}
    if text_key != "text" and not by_contents:  # Beside a prompt, a category only sorts the rows.
        evidence = {column: strength for column, strength in evidence.items() if column.key != "category"}
    if task == "multi-label":
        evidence |= {column: _Evidence.USUAL for column in evidence if _holds_tags(column)}
    best = max(evidence.values(), default=_Evidence.NONE)

    indicators = [column for column in columns if column.is_indicator and not _is_ruled_out_by_name(column)]
    is_one_question = len(indicators) == 2 and list(evidence.values()).count(_Evidence.QUESTION) == 1
    has_enough_indicators = (
        len(indicators) >= (2 if by_contents else _INDICATORS_TO_ASSUME_TAGS) and not is_one_question
    )
    # A tag may be called anything, such as `sentiment` or `class`.
    best_of_rest = max((evidence[column] for column in evidence if column not in indicators), default=_Evidence.NONE)
    has_label = any(column.key == "label" for column in evidence)
    if has_enough_indicators and task != "score" and not has_label:
        is_sure = len(indicators) >= _INDICATORS_TO_ASSUME_TAGS
        if (best_of_rest if is_sure else best) < _Evidence.INDICATORS or (
            task == "multi-label" and best < _Evidence.USUAL
        ):
            return AnswerColumns(indicators, [column for column in evidence if column not in indicators])

    if not evidence or (best < _Evidence.INDICATORS and not by_contents):
        return AnswerColumns()
    tied = [column for column, strength in evidence.items() if strength == best]
    # Where no name decides, the answer is most often the last column.
    chosen = find_column(tied, column_names.LABEL) or tied[-1 if best == _Evidence.NONE else 0]
    conflicting = [column for column in tied if _disagree(column, chosen)]
    others = [column for column in evidence if column is not chosen]
    return AnswerColumns([chosen], others, [] if chosen.key in column_names.LABEL[:3] else conflicting)


def _may_be_answer(column: Column, task: str | None) -> bool:
    if column.is_nested or _is_ruled_out_by_name(column):
        return False
    if task == "score":
        return column.is_numbers and (column.could_be_answers or column_names.is_score_name(column.name))
    if column_names.is_score_name(column.name):
        return column.is_numbers
    if column.key in column_names.LABEL or column_names.is_tags_name(column.name):
        return True
    if task == "multi-label" and column.is_strings and not column.is_prose:
        return True
    return column.could_be_answers or (column_names.is_label_name(column.name) and not column.is_prose)


def _is_ruled_out_by_name(column: Column) -> bool:
    """Return whether a name says that a system wrote the column, or that it is an id, a date or the like."""
    is_number_of_label = column_names.is_label_name(column.name) or column_names.may_be_label_name(column.name)
    is_metadata = column_names.is_metadata_name(column.name) and not is_number_of_label
    return is_metadata or column_names.is_logged_answer_name(column.name) or column.key in column_names.SYSTEM


def _evidence(column: Column, columns: Sequence[Column]) -> _Evidence:
    name = column.name
    usual = [other for other in columns if other.key in column_names.LABEL]
    if column.key in column_names.LABEL[:3] or usual == [column]:
        return _Evidence.USUAL
    if column_names.is_score_name(name):
        return _Evidence.SCORE
    if column_names.is_yes_no_name(name):
        return _Evidence.QUESTION
    if column_names.is_label_name(name):
        return _Evidence.LABEL
    if column_names.is_tags_name(name) or column.key in column_names.LABEL:
        return _Evidence.TAGS
    return _Evidence.WEAK if column_names.may_be_label_name(name) else _Evidence.NONE


def _holds_tags(column: Column) -> bool:
    return column.is_lists or column_names.is_tags_name(column.name) or column.key == "labels"


def _disagree(first: Column, second: Column) -> bool:
    """Return whether two columns give answers of one kind, and not the same ones."""
    are_scores = all(column.is_numbers and not column.is_whole_numbers for column in (first, second))
    shares_labels = 2 * len(first.keys & second.keys) > min(len(first.keys), len(second.keys))
    return (are_scores or shares_labels) and first.texts != second.texts
