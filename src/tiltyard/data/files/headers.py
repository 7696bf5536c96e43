"""Tell a table's header from its title and from its rows, where none of its names is a known one."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from tiltyard.data.files.records import column_key

_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+")
# A name may be a survey's question, so it takes a cell of this many words to suggest a row.
_SENTENCE_WORDS = 4
# Among this many rows, a first row's label would have come back.
_ROWS_TO_EXPECT_REPEAT = 50


def first_row_after_title(rows: Sequence[list[str]]) -> int:
    """Return the index of the first row that is no title. A title fills one cell, above rows that fill several."""
    widths = [sum(1 for cell in cells if cell.strip()) for cells in rows]
    first_wide = next((index for index, width in enumerate(widths) if width > 1), 0)
    rest = widths[first_wide:]
    is_table = len(rest) > 1 and 2 * sum(width > 1 for width in rest) > len(rest)
    return first_wide if is_table else 0


def is_data_row(cells: list[str], below: Sequence[list[str]], known_names: Collection[str]) -> bool:
    """Return whether the first row of a table is data, and so the table has no header.

    The sign is that one of its cells is like those below it: a label that comes back, or a number above numbers.
    `known_names` are the known columns that its cells name.
    """
    cells = [cell.strip() for cell in cells]
    # Files that were joined end to end repeat their header.
    keys = list(map(_key, cells))
    below = [row for row in below if list(map(_key, row)) != keys]
    columns = [Counter(_filled(below, index)) for index in range(len(cells))]
    is_repetitive = [0 < 2 * len(column) <= column.total() for column in columns]
    recurs = [is_repetitive[index] and cell in columns[index] for index, cell in enumerate(cells)]

    # A label may be a known word, such as "question", but then it comes back.
    if any(key in known_names and not recurs[index] for index, key in enumerate(keys)):
        return False
    if cells == [str(number) for number in range(len(cells))]:  # pandas numbers columns that have no names.
        return False
    if any(recurs):
        return True
    for cell, column in zip(cells, columns, strict=True):
        if _NUMBER.fullmatch(cell) and column and all(map(_NUMBER.fullmatch, column)):
            return True
    has_labels = len(below) >= _ROWS_TO_EXPECT_REPEAT and any(is_repetitive)
    return not has_labels and any(len(cell.split(maxsplit=_SENTENCE_WORDS)) >= _SENTENCE_WORDS for cell in cells)


def _key(cell: str) -> str:
    return column_key(cell[:200])


def _filled(rows: Sequence[list[str]], index: int) -> list[str]:
    return [row[index].strip() for row in rows if index < len(row) and row[index].strip()]
