"""The `sql` metric, and the tools with which a model explores a database.

An answer is right if its query gives the same result as the reference's. Queries run in `sql_query.py`, in a child
process, and can only read.
"""

import re
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from tiltyard.contestants.contestant import Answer
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.scoring.reading import extract_code
from tiltyard.scoring.sql_query import ResultRows, connect
from tiltyard.scoring.subprocesses import SubprocessFailed, call_with_limits

_TIMEOUT_SECONDS = 5
_SHOWN_ROWS = 5
_SIGNIFICANT_DIGITS = 12
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_INNERMOST_BRACKETS = re.compile(r"\([^()]*\)")
_ORDER_BY = re.compile(r"\border\s+by\b", re.IGNORECASE)


# The docstrings of this class's tools are sent to the model.
class Database:
    """An environment for a row's `database`, which is a SQLite file. The last answer is the query to score."""

    _task_columns = ("database",)

    def reset(self, _row: Row) -> None:
        self._file = _database_file(_row)

    def tables(self) -> str:
        """List the tables."""
        rows, _ = _select(self._file, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
        return ", ".join(name for (name,) in rows)

    def describe(self, table: str) -> str:
        """List a table's columns.

        Args:
            table: Its name.
        """
        with closing(connect(self._file)) as connection:
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
        if not columns:
            raise ValueError(f"There is no table {table}.")
        return ", ".join(name for (name,) in columns)

    def query(self, sql: str) -> str:
        """Run a query, and see its first rows.

        Args:
            sql: A SELECT statement.
        """
        rows, count = _select(self._file, sql, max_rows=_SHOWN_ROWS)
        lines = [" | ".join(map(str, row)) for row in rows]
        if count == 0 or count > _SHOWN_ROWS:
            lines.append(f"({count:,} rows)")
        return "\n".join(lines)


def has_result(row: Row) -> bool:
    """Return whether the row's reference query finds any value.

    Any query that finds nothing would equal a reference that finds nothing, so such a row is of no use.
    """
    if not row.answer:
        return False
    expected = _expected_result(_database_file(row), extract_code(row.answer))
    return any(cell is not None for result_row in expected for cell in result_row)


def same_result(answer: Answer, row: Row) -> float:
    """Return 1 if the answer's query gives the reference's rows. Their order counts if the reference asks for one."""
    file = _database_file(row)
    reference = extract_code(row.answer)
    expected = _expected_result(file, reference)
    try:
        result, count = _select(file, extract_code(answer.full_text), max_rows=len(expected))
    except SubprocessFailed:
        return 0.0
    if count != len(expected):
        return 0.0
    result = _round_floats(result)
    if _orders_its_result(reference):
        return float(result == expected)
    return float(Counter(result) == Counter(expected))


def _orders_its_result(query: str) -> bool:
    """Return whether a query has an ORDER BY outside all quotes and brackets."""
    outer_query = _QUOTED.sub("", query)
    while _INNERMOST_BRACKETS.search(outer_query):
        outer_query = _INNERMOST_BRACKETS.sub("", outer_query)
    return bool(_ORDER_BY.search(outer_query))


def _database_file(row: Row) -> Path:
    name = row.cell("database")
    if not name or not row.path(name).is_file():
        raise TiltyardError(f"{row.where}: its `database` column must name a SQLite file, and {name!r} is no file.")
    return row.path(name)


def _expected_result(file: Path, query: str) -> ResultRows:
    """Return the rows that a reference query gives, or none if it fails."""
    return _cached_result(file.resolve(), file.stat().st_mtime_ns, query)


@lru_cache(maxsize=256)
def _cached_result(file: Path, modified_ns: int, query: str) -> ResultRows:
    """Run a reference query. `modified_ns` is only in the cache's key, so that a changed database is read again."""
    try:
        rows, _ = _select(file, query)
    except SubprocessFailed:
        return []
    return _round_floats(rows)


def _select(file: Path, query: str, max_rows: int | None = None) -> tuple[ResultRows, int]:
    """Return a query's first rows and the count of all, from a child process that limits its time and memory."""
    function = "tiltyard.scoring.sql_query:select"
    rows, count = call_with_limits(function, str(file.resolve()), query, max_rows, seconds=_TIMEOUT_SECONDS)
    return rows, count


def _round_floats(rows: ResultRows) -> ResultRows:
    """Return the rows with their floats rounded, since a sum of floats depends on the order of its terms."""
    return [tuple(map(_round_cell, row)) for row in rows]


def _round_cell(cell: Any) -> Any:
    return float(f"{cell:.{_SIGNIFICANT_DIGITS}g}") if isinstance(cell, float) else cell
