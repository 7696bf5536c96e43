"""The teachers and rewards of examples/sql and examples/repair."""

import json
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import tiltyard
from tiltyard.core.storage import read_log

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_sql_teacher_corrects_a_failing_draft_and_solves_tasks_with_none(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "zoo.sqlite")) as connection:
        connection.executescript("CREATE TABLE pet (name); CREATE TABLE vet (name); INSERT INTO pet VALUES ('Rex');")
    answers = {"Name the pets.": "SELECT name FROM pet", "Count the pets.": "SELECT count(*) FROM pet"}
    tasks = [
        {"prompt": f"{question}\npet, vet", "answer": answer, "database": str(tmp_path / "zoo.sqlite")}
        for question, answer in answers.items()
    ]
    for variable, rows in (("SHOWN", tasks), ("DRAFTS", [{"prediction": "SELECT age FROM pet"}])):
        (tmp_path / variable).write_text("".join(json.dumps(row) + "\n" for row in rows))
        monkeypatch.setenv(variable, str(tmp_path / variable))
    (tmp_path / "king.py").write_text("def guess(messages):\n    return 'SELECT name FROM vet'\n")

    playing = {"environment": "tiltyard:Database", "metric": "sql"}
    result = tiltyard.duel(
        f"{EXAMPLES}/sql/solver.py:solve", f"{tmp_path}/king.py:guess", tasks, tmp_path / "duel", **playing
    )
    assert (result.challenger, result.king) == (1, 0)
    episodes = sorted(read_log(tmp_path / "duel/challenger.jsonl"), key=lambda episode: episode["id"])
    assert [episode["details"]["parts"] for episode in episodes] == [
        {"turns": 4, "calls": 3, "failed calls": 1},
        {"turns": 3, "calls": 2, "failed calls": 0},
    ]


@pytest.mark.parametrize(
    ("tries", "expected"),
    [
        ([], 0),
        ([("a", 1), ("a", 1), ("a", 1)], 0.25),
        ([("a", 1), ("b", 1), ("c", 1)], 0.75),
        ([("a", 1), ("b", 0)], 1),
    ],
)
def test_a_repair_earns_more_for_each_new_try_and_loses_nothing_by_passing_early(tries, expected):
    turns = [("grep -n . program.py", 0), *((f"sed {line} >new.py", status) for line, status in tries)]
    messages = []
    for command, status in turns:
        messages += [{"content": command}, {"content": f"<returncode>{status}</returncode>"}]
    new_tries = runpy.run_path(EXAMPLES / "repair/rewards.py")["new_tries"]
    assert new_tries([[*messages, {"content": "submit"}]]) == [expected]
