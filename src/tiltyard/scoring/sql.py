"""The `sql` metric, and the tools with which a model explores a database. A query can only read."""

import re
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Row
from tiltyard.generation.contestant import Answer
from tiltyard.scoring.reading import code_in
from tiltyard.scoring.sql_query import Rows, connect
from tiltyard.scoring.subprocesses import CallFailed, call_with_limits

_SECONDS = 5
_SHOWN_ROWS = 5
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_INNERMOST = re.compile(r"\([^()]*\)")


class Database:
    """An environment for a row's `database`, which is a SQLite file. The last answer is the query to score."""

    _task_columns = ("database",)

    def reset(self, _row: Row) -> None:
        self._file = _database_of(_row)

    def tables(self) -> str:
        """List the tables."""
        found, _ = _select(self._file, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
        return ", ".join(name for (name,) in found)

    def describe(self, table: str) -> str:
        """List a table's columns.

        Args:
            table: Its name.
        """
        with closing(connect(self._file)) as connection:
            if not (found := connection.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()):
                raise ValueError(f"There is no table {table}.")
        return ", ".join(name for (name,) in found)

    def query(self, sql: str) -> str:
        """Run a query, and see its first rows.

        Args:
            sql: A SELECT statement.
        """
        rows, count = _select(self._file, sql, max_rows=_SHOWN_ROWS)
        lines = [" | ".join(map(str, row)) for row in rows]
        if not 0 < count <= _SHOWN_ROWS:
            lines.append(f"({count:,} rows)")
        return "\n".join(lines)


def has_result(row: Row) -> bool:
    """Any query that finds nothing would equal a reference that finds nothing, so such a row is of no use."""
    found = _expected(_database_of(row), code_in(row.answer)) if row.answer else []
    return any(cell is not None for one in found for cell in one)


def same_result(answer: Answer, row: Row) -> float:
    """The order of rows counts only where the reference asks for one."""
    file = _database_of(row)
    reference = code_in(row.answer)
    theirs = _expected(file, reference)
    try:
        rows, count = _select(file, code_in(answer.whole), max_rows=len(theirs))
    except CallFailed:
        return 0.0
    if count != len(theirs):
        return 0.0
    ours = _rounded(rows)
    outer, nested = _QUOTED.sub("", reference), 1
    while nested:
        outer, nested = _INNERMOST.subn("", outer)
    return float(ours == theirs if re.search(r"(?i)\border\s+by\b", outer) else Counter(ours) == Counter(theirs))


def _database_of(row: Row) -> Path:
    if not (name := row.cell("database")) or not (file := row.path(name)).is_file():
        raise TiltyardError(f"{row.where}: its `database` column must name a SQLite file, and {name!r} is no file.")
    return file


def _expected(file: Path, query: str) -> Rows:
    return _remembered(file.resolve(), file.stat().st_mtime_ns, query)


@lru_cache(maxsize=256)
def _remembered(file: Path, changed: int, query: str) -> Rows:
    try:
        rows, _ = _select(file, query)
    except CallFailed:
        return []
    return _rounded(rows)


def _select(file: Path, query: str, max_rows: int | None = None) -> tuple[Rows, int]:
    """Return a query's first rows and the count of all, from a child process that limits its time and memory."""
    function = "tiltyard.scoring.sql_query:select"
    rows, count = call_with_limits(function, str(file.resolve()), query, max_rows, seconds=_SECONDS)
    return rows, count


def _rounded(rows: Rows) -> Rows:
    """A sum of floats depends on the order of its terms."""
    return [tuple(float(f"{cell:.12g}") if isinstance(cell, float) else cell for cell in one) for one in rows]
