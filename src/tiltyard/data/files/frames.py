"""Rows that are already values: lists of dicts, DataFrames, data sets, Parquet, and tables stored by column."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, is_conversation, too_deep
from tiltyard.data.files.splits import choose_split
from tiltyard.data.read_report import ReadReport, listed

_ARROW = ("datasets", "pyarrow", "polars")
# Room for the longest text in UTF-8, and the largest image beside it.
_MAX_ROW_BYTES = 8 * MAX_ROW_CHARS


def read_values(
    source: Any, name: str, known: Collection[str], split: str | None, dropped: ReadReport
) -> Iterator[Record]:
    if parts := splits_of(source):
        (chosen, *more) = choose_split(parts, split, name, dropped, all_splits=True)
        source = source[chosen] if not more else chain.from_iterable(source[part] for part in (chosen, *more))
    arrow = _library(source) in _ARROW
    if _library(source) == "pandas" and hasattr(source, "columns"):
        if not source.columns.is_unique:
            raise TiltyardError(f"{name}: two columns are called {source.columns[source.columns.duplicated()][0]!r}.")
        if column_key(source.index.name) in known and source.index.name not in source.columns:
            source = source.reset_index()
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif hasattr(source, "to_pylist") or hasattr(source, "to_dicts"):
        source = source.to_pylist() if hasattr(source, "to_pylist") else source.to_dicts()
    elif isinstance(source, Mapping):
        source = rows_of_columns(_plain(dict(source)), known, name)
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise TiltyardError("Data must be a path, a Hub id, a list of dicts, a DataFrame or a data set.")
    return numbered(source, name, arrow)


def read_parquet(stream: Any, name: str) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    return numbered(_parquet_rows(ParquetFile(stream), name), name, arrow=True)


def _parquet_rows(file: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows. The footer gives each column's unpacked size, so enormous rows are refused unread."""
    done = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        columns = [group.column(at) for at in range(group.num_columns)]
        size = sum(column.total_uncompressed_size for column in columns)
        values = max((column.num_values for column in columns), default=0)
        if group.num_rows and (size > _MAX_ROW_BYTES * group.num_rows or values > MAX_ROW_CHARS * group.num_rows):
            rows = f"row {done + 1}" if group.num_rows == 1 else f"one of rows {done + 1} to {done + group.num_rows}"
            raise TiltyardError(f"{name}, {rows}: {TOO_LONG}")
        # A value that is stored once may fill every row, so a group that inflates is unpacked a few rows at a time.
        inflates = size > 16 * sum(column.total_compressed_size for column in columns)
        batch_size = min(max(MAX_ROW_CHARS // max(size, 1), 1), 256) if inflates else 256
        for batch in file.iter_batches(batch_size=batch_size, row_groups=[index], use_threads=False):
            _require_row_sizes(batch, name, done)
            done += batch.num_rows
            yield from batch.to_pylist()


def read_arrow(name: str) -> Iterator[Record]:
    from datasets import Dataset

    dataset = Dataset.from_file(name)
    done = 0
    for batch in dataset.data.to_batches():
        _require_row_sizes(batch, name, done)
        done += batch.num_rows
    return numbered(dataset, name, arrow=True)


def _require_row_sizes(batch: Any, name: str, done: int) -> None:
    """Refuse an enormous row before it is copied into Python's objects. `done` rows come before the batch."""
    if batch.nbytes <= _MAX_ROW_BYTES:
        return
    if batch.num_rows == 1:
        raise TiltyardError(f"{name}, row {done + 1}: {TOO_LONG}")
    if half := batch.num_rows // 2:
        _require_row_sizes(batch.slice(0, half), name, done)
        _require_row_sizes(batch.slice(half), name, done + half)


def numbered(rows: Iterable[Any], name: str, arrow: bool = False) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            yield Record(where, {}, "a row must be a dict.")
        elif fault := too_deep(dict(row)):
            yield Record(where, {}, fault)
        else:
            # pandas gives Arrow's lists as arrays.
            arrays = any(getattr(cell, "dtype", None) == "object" for cell in row.values())
            yield Record(where, _plain(dict(row)), arrow=arrow or arrays)


def splits_of(source: Any) -> list[str]:
    """The names in a DatasetDict, or none for any other source."""
    return list(map(str, source)) if isinstance(source, Mapping) and _library(source) == "datasets" else []


def rows_of_columns(table: dict[Any, Any], known: Collection[str], where: str) -> list[Any] | None:
    """The rows of a table in one of pandas' orientations, or None if `table` is itself a row."""
    parts = list(table.values())
    if isinstance(names := table.get("columns"), list) and table.keys() - {"index"} == {"columns", "data"}:
        rows = table["data"] if isinstance(table["data"], list) else [table["data"]]
        if not all(isinstance(row, list) and len(row) == len(set(map(str, names))) for row in rows):
            raise TiltyardError(f"{where}: each list in data must have a value for each of {listed(names)}.")
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    mine = [part for name, part in table.items() if column_key(name) in known]
    if any(map(is_conversation, mine)) or not all(parts):
        return None
    if all(isinstance(part, dict) for part in parts):
        if not mine:
            return parts if any(column_key(name) in known for part in parts[:1] for name in part) else None
        index = dict.fromkeys(chain.from_iterable(parts))
        if all(str(key).isdigit() for key in index) or all(len(part) == len(index) > 1 for part in parts):
            return [{name: part.get(key) for name, part in table.items()} for key in index]
    elif all(isinstance(part, list) for part in parts) and any(not isinstance(part[0], dict) for part in mine):
        if len(set(map(len, parts))) > 1:
            sizes = listed(f"{name} has {len(part):,}" for name, part in table.items())
            raise TiltyardError(f"{where}: the columns differ in length ({sizes}). Give each a value for every row.")
        return [dict(zip(table, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _plain(value: Any) -> Any:
    """Arrays become lists, and pandas' missing values None."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if hasattr(value, "tolist") and getattr(value, "ndim", None):
        return _plain(value.tolist())
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
