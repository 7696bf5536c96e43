"""Read the `ClassLabel` columns of Hugging Face data sets as names.

Such a column stores numbers, and keeps their names in its schema. Each file numbers its own classes, so only the names
can be compared between files. A negative number means that the row has no label.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tiltyard.data.files.records import column_key


class ClassName(str):
    """A cell of a `ClassLabel` column. It keeps all the column's names, to read an answer that is a class's number."""

    names: Sequence[str]


def with_class_names(rows: Iterable[Any], table: Any) -> Iterator[Any]:
    """Yield the rows with names in their `ClassLabel` columns. `table` is their data set, Arrow table or schema."""
    names_by_column = {column: names for column, feature in _features(table).items() if (names := _names(feature))}
    for row in rows:
        if names_by_column and isinstance(row, Mapping):
            yield {column: _named(cell, names_by_column.get(column, ())) for column, cell in row.items()}
        else:
            yield row


def names_by_number(fields: Mapping[Any, Any], answer: str) -> dict[str, str]:
    """Return each class's name by its number, as text, if a row's answer came from a `ClassLabel` column.

    A number that is itself the name of a class is left out.
    """
    for cell in fields.values():
        first = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(first, ClassName) and answer in (cell, json.dumps(cell, ensure_ascii=False)):
            taken = set(first.names)
            return {str(number): name for number, name in enumerate(first.names) if str(number) not in taken}
    return {}


def with_logged_names(fields: dict[Any, Any], answer: str, logged_columns: Collection[str]) -> dict[Any, Any]:
    """Return a row's fields with names for the class numbers that a contestant logged beside a `ClassLabel` answer."""
    names = names_by_number(fields, answer) if logged_columns else {}
    if not names:
        return fields

    def named(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(named, cell))
        return names.get(str(cell).removesuffix(".0"), cell)

    logged = set(map(column_key, logged_columns))
    return {column: named(cell) if column_key(column) in logged else cell for column, cell in fields.items()}


def _features(table: Any) -> dict[str, Any]:
    """Return the description of each column, in the JSON form in which `datasets` stores it with an Arrow schema."""
    features: Any = getattr(table, "features", None)
    if hasattr(features, "arrow_schema"):
        table = features.arrow_schema
    schema = getattr(table, "schema", table)
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _names(feature: Any) -> Sequence[str]:
    """Return the names of a `ClassLabel` feature, or of a list of them. Any other feature has none."""
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return tuple(map(str, names))
        case {"feature": item} | [item]:
            return _names(item)
    return ()


def _named(cell: Any, names: Sequence[str]) -> Any:
    if not names:
        return cell
    if hasattr(cell, "tolist"):  # The data set is formatted as NumPy's or torch's.
        cell = cell.tolist()
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if not isinstance(cell, int) or cell >= len(names):
        return cell
    if cell < 0:
        return None
    name = ClassName(names[cell])
    name.names = names
    return name
