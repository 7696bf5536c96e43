"""Read a second file's labels as the first file's were read, though it may be too small to show how.

That includes their names, where one file has those and another has only their numbers.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.labels import listed_labels, whole_value
from tiltyard.data.answers.scores import read_score
from tiltyard.data.files.class_names import names_by_number
from tiltyard.data.files.records import Record
from tiltyard.data.rows.column_contents import Column, columns_of
from tiltyard.data.rows.column_names import ANSWER
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings

ReadSettingsT = TypeVar("ReadSettingsT", bound=ReadSettings)

_ROWS_FOR_KIND = 10_000
_ROWS_FOR_NAMES = 100_000


def settings_to_match(settings: ReadSettingsT, rows: Sequence[Row]) -> ReadSettingsT:
    """Return the settings to read more rows with, which say whether these `rows` have tags or labels, and which."""
    answered = [row for row in islice(rows, _ROWS_FOR_KIND) if row.has_answer]
    if not answered or answered[0].answer_column in ("", "spans", *ANSWER) or getattr(settings, "task", None):
        return settings
    answers = list(dict.fromkeys(row.answer for row in answered))
    if all(listed_labels(answer) is not None for answer in answers):
        return settings.changed(task="multi-label")
    if all(read_score(answer) is not None for answer in answers):
        return settings
    return settings.changed(task="label", labels=answers)


def with_names_from(rows: list[Row], named_rows: Sequence[Row]) -> list[Row]:
    """Return `rows` with names for their numbered labels, if `named_rows` have each label's number beside its name."""
    if not _are_numbered(rows) or not any(row.has_answer for row in islice(named_rows, 1)):
        return rows
    sample = list(islice(named_rows, _ROWS_FOR_NAMES))
    answers = Column("answer", [row.answer for row in sample])
    columns = columns_of([Record(row.where, row.fields) for row in sample])
    names = names_by_number(sample[0].fields, sample[0].answer) or next(
        filter(None, map(answers.names_of, columns)), {}
    )

    def named(row: Row) -> Row:
        name = names.get(whole_value(row.answer) or "")
        return replace(row, messages=[*row.messages[:-1], row.messages[-1] | {"content": name}]) if name else row

    return list(map(named, rows))


def refuse_numbers_for_names(rows: Sequence[Row], labels: Collection[str]) -> None:
    """Raise if the rows number their labels, and a model that is to answer them knows its `labels` only by name."""
    if labels and _are_numbered(rows) and not any(map(whole_value, labels)):
        first = next(row for row in rows if row.has_answer)
        raise TiltyardError(
            f"{first.where}: the labels here are numbers, such as {first.answer}, and the model's are names, such as "
            f"{next(iter(labels))!r}. Add a column of names, or train on the numbers with --answer-column."
        )


def _are_numbered(rows: Sequence[Row]) -> bool:
    answers = (row.answer for row in rows if row.has_answer)
    return any(row.has_answer for row in rows) and all(answer.strip().isdigit() for answer in answers)
