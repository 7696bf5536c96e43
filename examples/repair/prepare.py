"""Put one fault into each of MBPP's solutions: python prepare.py MBPP_FOLDER QUIXBUGS_FOLDER OUT_FOLDER.

The sandbox shows that each solution passes its tests and that the fault fails them. The files share no program.
"""

import ast
import json
import random
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import tiltyard

SWAPS = {" + ": " - ", " * ": " + ", " == ": " != ", " < ": " > ", " <= ": " < ", " >= ": " > ", " and ": " or "}
SWAPS |= {" // ": " % ", " += ": " -= ", "True": "False", "max(": "min(", " = 0": " = 1"}
SWAPS |= {after: before for before, after in SWAPS.items() if after not in SWAPS}
mbpp, quixbugs, out = map(Path, sys.argv[1:])


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


def faulty(row, count):
    """Up to `count` tasks with one fault each. `right` and `fix` are for the solver, and no model sees them."""
    right = ast.unparse(ast.parse(row["code"])) + "\n"
    places = [(found.start(), old) for old in SWAPS for found in re.finditer(re.escape(old), right)]
    task = {"prompt": f"program.py has one fault. {row['text']}\n{row['test_list'][0]}", "id": row["task_id"]}
    task |= {"right": right, "tests": [row["test_setup_code"], *row["test_list"]]}
    for at, old in random.Random(row["task_id"]).sample(places, min(count, len(places))):
        nth, wrong = right.count(SWAPS[old], 0, at) + 1, SWAPS[old].replace("*", r"\*")
        fix = f"sed -zi 's|{wrong}|{old}|{nth}' program.py"
        yield task | {"program": right[:at] + SWAPS[old] + right[at + len(old) :], "fix": fix}


def of_quixbugs(row):
    wrap = "list" if "yield" in row["correct"] else ""
    tests = [f"assert {wrap}({row['name']}(*{given!r})) == {wanted!r}" for given, wanted in row["tests"]]
    # Its own text ends with a comment that describes it and may hold the repair.
    program, _, about = row["buggy"].partition('"""')
    task = {"prompt": f"program.py has one fault. {about.strip().splitlines()[0]}\n{tests[0]}", "id": row["name"]}
    return task | {"program": program.strip() + "\n", "right": row["correct"], "tests": tests}


def sound(tasks):
    with tempfile.TemporaryDirectory() as folder:
        tiltyard.duel("column:right", "column:program", tasks, folder, metric="tests")
        right, wrong = (lines_of(Path(folder, f"{side}.jsonl")) for side in ("challenger", "king"))
    return [task for task, ours, theirs in zip(tasks, right, wrong, strict=True) if ours["score"] > theirs["score"]]


files = defaultdict(list, quixbugs=sound(list(map(of_quixbugs, lines_of(quixbugs / "quixbugs.jsonl")))))
distinct = {ast.unparse(ast.parse(row["code"])): row for row in lines_of(mbpp / "mbpp.jsonl")}
for program, row in distinct.items():
    name = "test" if row["task_id"] % 4 == 0 else "tasks" if row["task_id"] % 4 == 1 else "shown"
    files[name] += faulty(row, 0 if len(program) >= 600 else {"tasks": 3, "shown": 2, "test": 1}[name])
# The teacher's own episodes check the tasks that it shows.
files |= {name: sound(files[name]) for name in ("test", "tasks")}
out.mkdir(parents=True, exist_ok=True)
for name, tasks in files.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    print(f"{name}: {len(tasks)} tasks")
