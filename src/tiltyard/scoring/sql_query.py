"""Run one read-only SQLite query. `scoring/sql.py` calls this in a child process, so it imports little."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

ResultRows = list[tuple[Any, ...]]

_MAX_HEAP_BYTES = 256 * 2**20
_MAX_CELL_BYTES = 10**6
_MAX_RESULT_CHARS = 10**7
_READ_ONLY_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def connect(file: Path) -> sqlite3.Connection:
    """Open a database read-only. Text that is not valid UTF-8 is read with replacement characters."""
    connection = sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)
    connection.text_factory = lambda text: text.decode(errors="replace")
    return connection


def select(file: str, query: str, max_rows: int | None) -> tuple[ResultRows, int]:
    """Return the first `max_rows` rows of a query's result, and the number of rows in all of it."""
    actions = set()

    def authorize(action: int, *_: Any) -> int:
        actions.add(action)
        return sqlite3.SQLITE_OK if action in _READ_ONLY_ACTIONS else sqlite3.SQLITE_DENY

    rows = []
    count = 0
    result_chars = 0
    with closing(connect(Path(file))) as connection:
        # Sorts and temporary tables stay in memory, where they count against the heap, and never reach a disk.
        connection.execute("PRAGMA temp_store = MEMORY")
        # This limit holds for every connection of the process, so it must never be set in the user's own.
        connection.execute(f"PRAGMA hard_heap_limit = {_MAX_HEAP_BYTES}")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_CELL_BYTES)
        connection.set_authorizer(authorize)
        for row in connection.execute(query):
            result_chars += len(str(row))
            if result_chars > _MAX_RESULT_CHARS:
                raise ValueError("The result is too large.")
            count += 1
            if max_rows is None or count <= max_rows:
                rows.append(row)
    if sqlite3.SQLITE_READ not in actions:  # Such a query may only repeat what another one found.
        raise ValueError("The query reads no table.")
    return rows, count
