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


def faulty(row):
    """It is None if no swap applies. `right` and `fix` are for the solver, and no model sees it."""
    right = ast.unparse(ast.parse(row["code"])) + "\n"
    places = [(found.start(), old) for old in SWAPS for found in re.finditer(re.escape(old), right)]
    if not places or len(right) > 600:
        return None
    at, old = random.Random(row["task_id"]).choice(places)
    task = {"prompt": f"program.py has one fault. {row['text']}\n{row['test_list'][0]}", "id": row["task_id"]}
    task |= {"program": right[:at] + SWAPS[old] + right[at + len(old) :], "right": right}
    number, before = right.count("\n", 0, at) + 1, right[:at].rpartition("\n")[2]
    nth, wrong = before.count(SWAPS[old]) + 1, SWAPS[old].replace("*", r"\*")
    task["fix"] = f"sed -i '{number}s|{wrong}|{old}|{nth if nth > 1 else ''}' program.py"
    return task | {"tests": [row["test_setup_code"], *row["test_list"]]}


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
distinct = {task["right"]: task for task in filter(None, map(faulty, lines_of(mbpp / "mbpp.jsonl")))}
for task in sound(list(distinct.values())):
    files["test" if task["id"] % 4 == 0 else "tasks" if task["id"] % 4 == 1 else "shown"].append(task)
out.mkdir(parents=True, exist_ok=True)
for name, tasks in files.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    print(f"{name}: {len(tasks)} tasks")
