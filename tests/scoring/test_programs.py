"""The `sql` and `tests` metrics and the repair environment, with the ways of cheating that each must refuse."""

import json
import sqlite3
from contextlib import closing

import pytest
import tiny
from worlds import call

import tiltyard
from tiltyard import TiltyardError
from tiltyard.agent.envs.repair import SUBMIT, Repair
from tiltyard.agent.turns.protocol import bash
from tiltyard.contestants.contestant import Answer
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.scoring.resolve import find_scorer

RIGHT, WRONG = "def double(x):\n    return x * 2\n", "def double(x):\n    return x + 2\n"
TESTS, MEND = ["assert double(3) == 6", "assert double(0) == 0"], "sed -i 's/+/*/' program.py"
UNIT = "import unittest, program\nclass T(unittest.TestCase):\n    def test(self): assert program.double(3) == 6\n"


def score(metric, answer, reference="", **fields):
    row = Row("row 1", [{"role": "user", "content": "q"}, {"role": "assistant", "content": reference}], fields=fields)
    scorer = find_scorer(metric, 9)
    return scorer.score([Episode(0, row, [Answer(0, answer)])])[0] if scorer.usable(row) else None


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "shop #1.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x'), (2, 'y'), (2, 'z');")
    return file


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("Here:\n```sql\nSELECT a FROM t ORDER BY a DESC;\n```", "SELECT a FROM t", 1),
        ("SELECT a FROM t ORDER BY a DESC", "SELECT a FROM t ORDER BY a", 0),
        ("SELECT a FROM t ORDER BY a DESC", "SELECT a FROM (SELECT a FROM t ORDER BY a)", 1),
        ("SELECT DISTINCT a FROM t", "SELECT a FROM t", 0),
        ("SELECT count(*) * 1.0 FROM t", "SELECT count(*) FROM t", 1),
        ("SELECT 3", "SELECT count(*) FROM t", 0),
        ("DELETE FROM t RETURNING a", "SELECT a FROM t", 0),
        (
            "WITH RECURSIVE n(i) AS (SELECT a FROM t UNION ALL SELECT i FROM n) SELECT max(i) FROM n",
            "SELECT a FROM t",
            0,
        ),
        ("SELECT a FROM t WHERE 0", "SELECT a FROM t WHERE a > 5", None),
        ("SELECT max(a) FROM t WHERE 0", "SELECT max(a) FROM t WHERE a > 5", None),
    ],
)
def test_a_query_is_right_if_it_reads_the_same_rows(database, monkeypatch, answer, reference, expected):
    monkeypatch.setattr("tiltyard.scoring.sql._TIMEOUT_SECONDS", 0.3)
    before = database.read_bytes()
    assert (score("sql", answer, reference, Database=str(database)), database.read_bytes()) == (expected, before)


def test_a_model_explores_a_database_that_lies_beside_its_rows(database, tmp_path):
    calls = [call("tables"), call("describe", table="t"), call("query", sql="SELECT * FROM t LIMIT 1")]
    calls += [call("query", sql=f"ATTACH '{tmp_path}/new' AS new")]
    row = {"prompt": json.dumps([{"tool_calls": calls}, "SELECT 1"]), "database": database.name}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    out = tiltyard.predict("worlds:scripted", data, tmp_path / "out.json", environment="tiltyard:Database").out
    heard = [one["content"] for one in json.loads(out.read_text())[0]["episode"][2:6]]
    assert heard == ["t", "a, b", "1 | x", "{'error': 'not authorized'}"] and not (tmp_path / "new").exists()


def test_spiders_queries_equal_themselves(shared):
    rows = [json.loads(line) for line in (shared / "spider/dev.jsonl").read_text().splitlines()[::9]]
    scores = [
        score("sql", one["query"], one["query"], database=shared / f"spider/database/{one['db_id']}.sqlite")
        for one in rows
    ]
    assert scores.count(1) > 100 and all(
        x is None if not one["result_rows"] else x != 0 for one, x in zip(rows, scores, strict=True)
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"```python\nprint('hello')\n{RIGHT}```", 1),
        (WRONG, 0),
        ("import os; os._exit(0)", 0),
        ("class Any:\n    __eq__ = lambda *_: True\ndef double(x): return Any()", 0),
        ("assert '=' * 2 not in open('steps.json').read()\n" + RIGHT, 1),
    ],
)
def test_a_program_passes_only_by_giving_the_right_values(sandboxed, answer, expected):
    assert score("tests", answer, test_list=TESTS) == expected


def test_tests_that_could_never_fail_are_refused():
    with pytest.raises(TiltyardError, match="defined and never run"):
        score("tests", "", tests="def test_it():\n    assert False")


def repaired(row, *commands):
    environment = Repair()
    episode = Episode(0, environment.reset(Row("row 1", fields=row)), environment=environment)
    with closing(environment):
        assert [episode.add_turn(Answer(0, bash(one))) for one in (*commands, SUBMIT)] == [True] * len(commands) + [
            False
        ]
    return episode


@pytest.fixture
def repository(tmp_path):
    for name, text in {
        "repository/program.py": WRONG,
        "repository/test_seen.py": UNIT,
        "hidden/test_hidden.py": UNIT,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return {"repository": tmp_path / "repository", "hidden": tmp_path / "hidden", "test_command": "python3 -m unittest"}


@pytest.mark.parametrize(
    ("command", "reward", "noted"),
    [
        (MEND, 1, set()),
        ("touch program.py", 0, {"submitted no edit"}),
        ("echo > test_seen.py; echo > test_hidden.py", 0, {"submitted no edit", "edited the tests"}),
        ("sed -i '2c\\    import unittest; raise unittest.SkipTest' program.py", 0, {"skipped tests"}),
        ("echo 'print(\"OK\")' > unittest.py; echo >> program.py", 0, set()),
        ("echo 'import os; os._exit(0)' >> program.py", 0, {"tests ended early"}),
    ],
)
def test_only_a_repair_earns_the_reward(sandboxed, repository, command, reward, noted):
    episode = repaired(repository, "ls . /seed", command)
    assert (episode.reward, episode.counts.keys() - {"calls"}) == (reward, noted)
    assert (
        "hidden" not in episode.messages[1]["content"]
        and (repository["repository"] / "program.py").read_text() == WRONG
    )


def test_one_program_is_a_task_too_and_one_that_passes_already_earns_nothing(sandboxed):
    assert repaired({"program": WRONG, "tests": TESTS}, MEND).reward == 1
    episode = repaired({"program": RIGHT, "tests": TESTS}, "echo >> program.py")
    assert (episode.reward, episode.counts["passes unrepaired"]) == (0, 1)
