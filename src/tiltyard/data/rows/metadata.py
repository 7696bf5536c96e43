"""Read the columns that say where a row came from, such as its customer or its date, which no model is shown."""

from collections.abc import Sequence
from typing import Any

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.row import Row

# Logs keep such values one level down. Any other object, such as a JSON answer, is not looked into.
_NESTING_COLUMNS = ("metadata", "meta", "info", "extra", "attributes", "properties", "request")
_SAMPLE_ROWS = 200
# Ids and dates are shorter than this.
_LONGEST_VALUE = 120
# Labels are as short, and each has at least this many rows on average.
_ROWS_PER_LABEL = 3


def is_off(requested: str | None) -> bool:
    """Return whether a flag that names a column says `none`."""
    return column_key(requested or "") == "none"


def metadata_of(row: Row) -> dict[str, Any]:
    """Return a row's plain cells by their column's name. One inside an object is named like `metadata.user`."""
    cells = {}
    for name, cell in row.fields.items():
        if isinstance(cell, dict) and column_key(name) in _NESTING_COLUMNS:
            cells.update({f"{name}.{inner_name}": inner for inner_name, inner in cell.items()})
        else:
            cells[str(name)] = cell
    return {name: cell for name, cell in cells.items() if not isinstance(cell, dict | list | bytes)}


def column_texts(rows: Sequence[Row], column: str) -> list[str]:
    """Return each row's cell in a column as text, which is empty where the row has none."""
    key = column_key(column)
    texts = []
    for row in rows:
        cell = next((cell for name, cell in metadata_of(row).items() if column_key(name) == key), None)
        texts.append(cell_text(cell))
    return texts


def cell_text(cell: Any) -> str:
    """Return a cell as text, which is empty if it has no value."""
    if isinstance(cell, float) and cell.is_integer():  # One missing value makes pandas write 17 as 17.0.
        cell = int(cell)
    return as_text(cell).strip()


def require_column(rows: Sequence[Row], column: str, flag: str) -> list[str]:
    """Return the `column_texts` of a column that the user named with `flag`. Some row must have a value there."""
    texts = column_texts(rows, column)
    if not any(texts):
        raise TiltyardError(f"{flag}: no row has a value in {column!r}. {suggest(column, metadata_of(rows[0]))}")
    return texts


def metadata_samples(rows: Sequence[Row], logged_columns: Sequence[str]) -> dict[str, list[str]]:
    """Return some filled cells of each column of short values that is no prompt, answer or contestant's answer."""
    samples: dict[str, list[str]] = {}
    times_in_messages: dict[str, int] = {}
    for index in range(0, len(rows), max(1, len(rows) // _SAMPLE_ROWS)):
        row = rows[index]
        messages = {row.text, *(message["content"].strip() for message in row.messages if message["role"] == "user")}
        for name, cell in metadata_of(row).items():
            if text := as_text(cell).strip():
                samples.setdefault(name, []).append(text)
                is_in_row = text in messages or text == row.answer.strip() or column_key(name) == row.answer_column
                times_in_messages[name] = times_in_messages.get(name, 0) + is_in_row
    logged = set(map(column_key, logged_columns))
    return {
        name: texts
        for name, texts in samples.items()
        if column_key(name) not in logged
        and times_in_messages[name] < 0.9 * len(texts)
        and max(map(len, texts)) <= _LONGEST_VALUE
    }


def look_like_labels(answers: Sequence[str]) -> bool:
    """Return whether there are several different answers, which are short and come back."""
    distinct = set(answers)
    return 1 < len(distinct) <= len(answers) / _ROWS_PER_LABEL and max(map(len, distinct)) <= _LONGEST_VALUE
