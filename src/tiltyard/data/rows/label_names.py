"""Keep labels' names where one file has them and another has only their numbers."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.labels import whole_value
from tiltyard.data.files.class_names import names_by_number
from tiltyard.data.files.records import Record
from tiltyard.data.rows.column_contents import Column, columns_of
from tiltyard.data.rows.row import Row

_ROWS_FOR_NAMES = 100_000


def with_names_from(rows: list[Row], named_rows: Sequence[Row]) -> list[Row]:
    """Return `rows` with names for their numbered labels, if `named_rows` have each label's number beside its name."""
    if not _are_numbered(rows) or not any(row.turns for row in islice(named_rows, 1)):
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
        first = next(row for row in rows if row.turns)
        raise TiltyardError(
            f"{first.where}: the labels here are numbers, such as {first.answer}, and the model's are names, such as "
            f"{next(iter(labels))!r}. Add a column of names, or train on the numbers with --answer-column."
        )


def _are_numbered(rows: Sequence[Row]) -> bool:
    answers = (row.answer for row in rows if row.turns)
    return any(row.turns for row in rows) and all(answer.strip().isdigit() for answer in answers)
