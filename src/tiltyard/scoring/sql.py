"""The `sql` metric, and the tools with which a model explores a database. A query can only read."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Row
from tiltyard.generation.contestant import Answer
from tiltyard.scoring.reading import code_in

_SECONDS, _CELL_BYTES, _RESULT_CHARS, _SHOWN_ROWS = 5, 10**6, 10**7, 5
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_QUOTED, _INNERMOST = re.compile(r"'[^']*'|\"[^\"]*\""), re.compile(r"\([^()]*\)")
Rows = list[tuple[Any, ...]]


class Database:
    """An environment for a row's `database`, which is a SQLite file. The last answer is the query to score."""

    _task_columns = ("database",)

    def reset(self, _row: Row) -> None:
        self._file = _database_of(_row)

    def tables(self) -> str:
        """List the tables."""
        found = _select(self._file, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
        return ", ".join(name for (name,) in found)

    def describe(self, table: str) -> str:
        """List a table's columns.

        Args:
            table: Its name.
        """
        with closing(_connect(self._file)) as connection:
            if not (found := connection.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()):
                raise ValueError(f"There is no table {table}.")
        return ", ".join(name for (name,) in found)

    def query(self, sql: str) -> str:
        """Run a query, and see its first rows.

        Args:
            sql: A SELECT statement.
        """
        found = _select(self._file, sql)
        more = [f"({len(found):,} rows)"] * (not 0 < len(found) <= _SHOWN_ROWS)
        return "\n".join([*(" | ".join(map(str, one)) for one in found[:_SHOWN_ROWS]), *more])


def has_result(row: Row) -> bool:
    """Any query that finds nothing would equal a reference that finds nothing, so such a row is of no use."""
    found = _expected(_database_of(row), code_in(row.answer)) if row.answer else []
    return any(cell is not None for one in found for cell in one)


def same_result(answer: Answer, row: Row) -> float:
    """The order of rows counts only where the reference asks for one."""
    file, reference = _database_of(row), code_in(row.answer)
    try:
        ours, theirs = _rounded(_select(file, code_in(answer.whole))), _expected(file, reference)
    except (sqlite3.Error, ValueError):
        return 0.0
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
        return _rounded(_select(file, query))
    except (sqlite3.Error, ValueError):
        return []


def _connect(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)
    connection.text_factory = lambda text: text.decode(errors="replace")
    return connection


def _select(file: Path, query: str) -> Rows:
    deadline, actions, found, size = time.monotonic() + _SECONDS, set[int](), [], 0

    def allow(action: int, *_: Any) -> int:
        actions.add(action)
        return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY

    with closing(_connect(file)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _CELL_BYTES)
        connection.set_authorizer(allow)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        for one in connection.execute(query):
            if (size := size + len(str(one))) > _RESULT_CHARS:
                raise ValueError("The result is too large.")
            found.append(one)
    if sqlite3.SQLITE_READ not in actions:  # It may only repeat what another query found.
        raise ValueError("The query reads no table.")
    return found


def _rounded(rows: Rows) -> Rows:
    """A sum of floats depends on the order of its terms."""
    return [tuple(float(f"{cell:.12g}") if isinstance(cell, float) else cell for cell in one) for one in rows]
