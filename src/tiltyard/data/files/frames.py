"""Read rows that need no parsing of text: lists of dicts, DataFrames, data sets, Parquet and Arrow.

pandas and polars are recognised by the module that a value's type comes from, so neither is imported.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.class_names import with_class_names
from tiltyard.data.files.records import (
    MAX_ROW_CHARS,
    TOO_LONG,
    Record,
    column_key,
    from_spacy,
    is_conversation,
    too_deep,
)
from tiltyard.data.files.splits import choose_split
from tiltyard.data.read_report import ReadReport, listed

_ARROW_LIBRARIES = ("datasets", "pyarrow", "polars")
# Room for the longest text in UTF-8, and the largest image beside it.
_MAX_ROW_BYTES = 8 * MAX_ROW_CHARS
_PARQUET_BATCH_ROWS = 256
_HIGH_COMPRESSION_RATIO = 16


def read_in_memory(
    source: Any, name: str, known_columns: Collection[str], split: str | None, dropped: ReadReport
) -> Iterator[Record]:
    """Return the records of a Python object: an iterable of dicts, a dict of columns, a DataFrame or a data set."""
    if split_names := splits_of(source):
        chosen = choose_split(split_names, split, name, dropped, all_splits=True)
        splits = [source[split_name] for split_name in chosen]
        if len(splits) == 1:
            source = splits[0]
        else:
            source = chain.from_iterable(with_class_names(dataset, dataset) for dataset in splits)

    if _library_of(source) == "pandas" and hasattr(source, "columns"):
        rows = _pandas_rows(source, name, known_columns)
    elif hasattr(source, "to_pylist"):  # An Arrow table.
        rows = source.to_pylist()
    elif hasattr(source, "to_dicts"):  # A polars DataFrame.
        rows = source.to_dicts()
    elif isinstance(source, Mapping):
        rows = rows_of_columns(_to_python(dict(source)), known_columns, name)
    else:
        rows = source
    if isinstance(rows, bytes) or not isinstance(rows, Iterable):
        raise TiltyardError("Data must be a path, a Hub id, a list of dicts, a DataFrame or a data set.")
    if _library_of(source) in _ARROW_LIBRARIES:
        return numbered_records(with_class_names(rows, source), name, arrow=True)
    return numbered_records(rows, name)


def splits_of(source: Any) -> list[str]:
    """Return the names of the splits in a DatasetDict, or none for any other source."""
    if isinstance(source, Mapping) and _library_of(source) == "datasets":
        return [str(name) for name in source]
    return []


def _pandas_rows(frame: Any, name: str, known_columns: Collection[str]) -> Any:
    """Return a DataFrame's rows as dicts, with None for each missing value. An index with a known name is a column."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise TiltyardError(f"{name}: two columns are called {repeated!r}.")
    if column_key(frame.index.name) in known_columns and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def numbered_records(rows: Iterable[Any], name: str, arrow: bool = False) -> Iterator[Record]:
    """Yield a record for each dict, located by its row number. `arrow` says that the rows were stored by Arrow."""
    for number, row in enumerate(rows, start=1):
        where = f"{name}, row {number}"
        row = from_spacy(row)
        if not isinstance(row, Mapping):
            yield Record(where, {}, fault="a row must be a dict.")
        elif fault := too_deep(dict(row)):
            yield Record(where, {}, fault=fault)
        else:
            # pandas gives Arrow's lists as arrays of objects.
            has_arrow_lists = any(getattr(cell, "dtype", None) == "object" for cell in row.values())
            yield Record(where, _to_python(dict(row)), arrow=arrow or has_arrow_lists)


def read_parquet(stream: Any, name: str) -> Iterator[Record]:
    """Return the records of an open Parquet file."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream)
    return numbered_records(with_class_names(_parquet_rows(file, name), file.schema_arrow), name, arrow=True)


def _parquet_rows(file: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows as dicts. The footer gives each column's size, so enormous rows are refused unread."""
    rows_read = 0
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        columns = [group.column(index) for index in range(group.num_columns)]
        group_bytes = sum(column.total_uncompressed_size for column in columns)
        compressed_bytes = sum(column.total_compressed_size for column in columns)
        most_values = max((column.num_values for column in columns), default=0)

        is_too_large = group_bytes > _MAX_ROW_BYTES * group.num_rows or most_values > MAX_ROW_CHARS * group.num_rows
        if group.num_rows and is_too_large:
            first = rows_read + 1
            last = rows_read + group.num_rows
            which_row = f"row {first}" if first == last else f"one of rows {first} to {last}"
            raise TiltyardError(f"{name}, {which_row}: {TOO_LONG}")

        batch_size = _PARQUET_BATCH_ROWS
        if group_bytes > _HIGH_COMPRESSION_RATIO * compressed_bytes:
            # A value that is stored once may fill every row, so such a group is read a few rows at a time.
            batch_size = min(max(MAX_ROW_CHARS // max(group_bytes, 1), 1), _PARQUET_BATCH_ROWS)
        for batch in file.iter_batches(batch_size=batch_size, row_groups=[group_index], use_threads=False):
            _require_row_sizes(batch, name, rows_read)
            rows_read += batch.num_rows
            yield from batch.to_pylist()


def read_arrow(name: str) -> Iterator[Record]:
    """Return the records of an Arrow file, such as `Dataset.save_to_disk` writes."""
    from datasets import Dataset

    dataset = Dataset.from_file(name)
    rows_checked = 0
    for batch in dataset.data.to_batches():
        _require_row_sizes(batch, name, rows_checked)
        rows_checked += batch.num_rows
    return numbered_records(with_class_names(dataset, dataset), name, arrow=True)


def _require_row_sizes(batch: Any, name: str, rows_before: int) -> None:
    """Refuse an enormous row before it is copied into Python's objects. It is found by halving the batch."""
    if batch.nbytes <= _MAX_ROW_BYTES:
        return
    if batch.num_rows == 1:
        raise TiltyardError(f"{name}, row {rows_before + 1}: {TOO_LONG}")
    if half := batch.num_rows // 2:
        _require_row_sizes(batch.slice(0, half), name, rows_before)
        _require_row_sizes(batch.slice(half), name, rows_before + half)


def rows_of_columns(table: dict[Any, Any], known_columns: Collection[str], where: str) -> list[Any] | None:
    """Return the rows of a table that is stored as one dict, or None if the dict is itself a row.

    These are the shapes, with the names that pandas has for them:

        split     {"columns": ["prompt", ...], "data": [["Hi", ...], ...]}
        index     {"0": {"prompt": "Hi", ...}, ...}
        columns   {"prompt": {"0": "Hi", ...}, ...}
        list      {"prompt": ["Hi", ...], ...}
    """
    if isinstance(table.get("columns"), list) and table.keys() - {"index"} == {"columns", "data"}:
        return _rows_of_split_shape(table, where)

    values = list(table.values())
    known_values = [value for name, value in table.items() if column_key(name) in known_columns]
    if any(map(is_conversation, known_values)) or not all(values):
        return None

    if all(isinstance(value, dict) for value in values):
        if known_values or (values and all(str(key).isdigit() for key in values[0])):
            return _rows_of_columns_shape(table)
        has_known_column = values and any(column_key(name) in known_columns for name in values[0])
        share_columns = len(values) > 1 and values[0].keys() == values[1].keys()
        return values if has_known_column or share_columns else None

    are_lists = all(isinstance(value, list) for value in values)
    # Under other names, it takes a column of sentences to tell a table from one row's tokens and tags.
    of_texts = [value for value in values if are_lists and isinstance(value[0], str) and " " in value[0]]
    if are_lists and any(not isinstance(value[0], dict) for value in known_values or of_texts):
        return _rows_of_list_shape(table, where)
    return None


def _rows_of_split_shape(table: dict[Any, Any], where: str) -> list[Any]:
    names = [str(name) for name in table["columns"]]
    rows = table["data"] if isinstance(table["data"], list) else [table["data"]]
    if not all(isinstance(row, list) and len(row) == len(set(names)) for row in rows):
        raise TiltyardError(f"{where}: each list in data must have a value for each of {listed(names)}.")
    return [dict(zip(names, row, strict=False)) for row in rows]


def _rows_of_columns_shape(table: dict[Any, Any]) -> list[Any] | None:
    """Return the rows, or None if the inner keys do not look like an index: numbers, or the same in every column."""
    index = dict.fromkeys(chain.from_iterable(table.values()))
    is_numbered = all(str(key).isdigit() for key in index)
    is_shared = all(len(column) == len(index) > 1 for column in table.values())
    if not (is_numbered or is_shared):
        return None
    return [{name: column.get(key) for name, column in table.items()} for key in index]


def _rows_of_list_shape(table: dict[Any, Any], where: str) -> list[Any]:
    if len({len(column) for column in table.values()}) > 1:
        sizes = listed(f"{name} has {len(column):,}" for name, column in table.items())
        raise TiltyardError(f"{where}: the columns differ in length ({sizes}). Give each a value for every row.")
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def _to_python(value: Any) -> Any:
    """Return a value with lists in place of its arrays, and None in place of pandas' missing values."""
    if isinstance(value, dict):
        return {key: _to_python(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_python(item) for item in value]
    if hasattr(value, "tolist") and getattr(value, "ndim", None):
        return _to_python(value.tolist())
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
