"""A model's query or formula is evaluated within limits on time, memory and disk."""

import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tiltyard import Database, TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.scoring.math_metric import math_matches
from tiltyard.scoring.subprocesses import MEMORY_MB, SubprocessFailed, call_with_limits

COUNTING = "WITH RECURSIVE n(i) AS (SELECT a FROM t UNION ALL SELECT i + 1 FROM n LIMIT {})"
LONG = "printf('%.*c', 900000 + a, 'a')"


@pytest.fixture
def database(tmp_path):
    file = tmp_path / "one.sqlite"
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1);")
    environment = Database()
    environment.reset(Row("row 1", fields={"database": str(file)}))
    return environment


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT instr({LONG}, printf('%.*c', 450000, 'a') || 'b') FROM t",
        f"SELECT {LONG} LIKE '%' || printf('%.*c', 40000, 'a') || 'b' FROM t",
        f"{COUNTING.format(-1)} SELECT max(i) FROM n",
    ],
)
def test_a_query_is_stopped_even_inside_one_function(database, monkeypatch, query):
    with monkeypatch.context() as patch, pytest.raises(SubprocessFailed, match=r"within 0\.2 seconds"):
        patch.setattr("tiltyard.scoring.sql._TIMEOUT_SECONDS", 0.2)
        database.query(query)
    assert database.query("SELECT a FROM t") == "1"


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT {', '.join(['zeroblob(999000 + a)'] * 300)} FROM t",
        # These two would succeed if they could spill their 400 MB to a disk.
        f"{COUNTING.format(800)} SELECT length(b) FROM (SELECT zeroblob(500000 + i) b FROM n ORDER BY -i LIMIT 9999)",
        f"{COUNTING.format(800)} SELECT count(DISTINCT zeroblob(500000 + i)) FROM n",
    ],
)
def test_a_query_gets_neither_much_memory_nor_a_disk(database, monkeypatch, query):
    monkeypatch.setattr("tiltyard.scoring.sql._TIMEOUT_SECONDS", 60)
    with pytest.raises(SubprocessFailed, match="too much memory"):
        database.query(query)
    assert database.query("SELECT a FROM t") == "1"


def test_threads_get_the_results_of_their_own_queries(database):
    with ThreadPoolExecutor(8) as pool:
        shown = list(pool.map(database.query, [f"{COUNTING.format(count)} SELECT i FROM n" for count in range(6, 60)]))
    assert shown == [f"1\n2\n3\n4\n5\n({count} rows)" for count in range(6, 60)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_call_cannot_allocate_more_than_the_limit():
    assert call_with_limits("builtins:bytes", 3, seconds=60) == bytes(3)
    with pytest.raises(SubprocessFailed, match="too much memory"):
        call_with_limits("builtins:bytes", (MEMORY_MB + 1) * 2**20, seconds=60)


def test_a_function_that_cannot_be_loaded_is_an_error_and_not_a_wrong_answer():
    with pytest.raises(TiltyardError, match="no_such_module"):
        call_with_limits("no_such_module:function", seconds=60)


def test_a_number_that_math_verify_cannot_interrupt_is_a_miss_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_matches, "\\boxed{1E999999999}", "\\sqrt{2}", 1).result(timeout=60) == 0
        assert pool.submit(math_matches, "\\boxed{\\sqrt{8}}", "2\\sqrt{2}").result(timeout=60) == 1
