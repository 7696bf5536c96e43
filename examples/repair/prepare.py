"""Put one fault into MBPP's solutions: python prepare.py MBPP_FOLDER QUIXBUGS_FOLDER OUT_FOLDER.

| file | holds |
|---|---|
| shown | the tasks that the teacher plays |
| tasks | GRPO's tasks |
| validation | other programs with the kinds of fault of training, on which designs are chosen |
| test | the same, without the programs that MBPP also has under another name |
| new_kinds | the programs of `test`, with kinds of fault that no other file has |
| quixbugs | QuixBugs' programs, with their own faults |

A program ends with one of its three tests, which the agent can run. Its reward needs all three to pass.
"""

import ast
import json
import random
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from faults import HELD_OUT_KINDS, TRAINED_KINDS, changed_lines, with_line

import tiltyard

MAX_PROGRAM_CHARS = 420
# A fault in a while loop often never ends. The other characters would need quoting in the teacher's command.
UNSUITABLE = re.compile(r'\bwhile\b|["$`\\]|[^\x00-\x7f]')
# Every program can lose a `return`, which is the easiest fault to see. So it is a candidate in only this share of them.
MISSING_RETURN_SHARE = 0.3
# How many wrong lines the teacher tries before the right one, as drawn for each task.
WRONG_TRIES = (0, 0, 0, 0, 1, 1, 2)


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


def draw_changes(program, kinds, count, generator):
    """Return up to `count` of (kind, line number, new line), each of another kind."""
    changes = changed_lines(program, kinds)
    if generator.random() > MISSING_RETURN_SHARE:
        changes.pop("missing_return", None)
    drawn_kinds = generator.sample(sorted(changes), min(count, len(changes)))
    return [(kind, *generator.choice(changes[kind])) for kind in drawn_kinds]


def faulty(row, kinds, count):
    """Yield up to `count` tasks with one fault each. `right` and `tries` are for checking and for the teacher."""
    right = ast.unparse(ast.parse(row["code"]))
    shown_test = ast.unparse(ast.parse(row["test_list"][0]))
    if len(right + shown_test) > MAX_PROGRAM_CHARS or UNSUITABLE.search(right) or row["test_setup_code"]:
        return
    generator = random.Random(row["task_id"])
    for kind, number, line in draw_changes(right, kinds, count, generator):
        program = with_line(right, number, line)
        repair = (number, right.splitlines()[number - 1])
        guesses = [
            guess[1:] for guess in draw_changes(program, TRAINED_KINDS, generator.choice(WRONG_TRIES), generator)
        ]
        yield {
            "prompt": f"program.py has one fault. {row['text']}",
            "program": f"{program}\n{shown_test}\n",
            "tests": row["test_list"],
            "kind": kind,
            "right": right,
            "tries": [*(guess for guess in guesses if guess != repair), repair],
        }


def of_quixbugs(row):
    wrap = "list" if "yield" in row["correct"] else ""
    tests = [f"assert {wrap}({row['name']}(*{given!r})) == {wanted!r}" for given, wanted in row["tests"]]
    # Its own text ends with a comment that describes it and may hold the repair.
    program, _, about = row["buggy"].partition('"""')
    return {
        "prompt": f"program.py has one fault. {about.strip().splitlines()[0]}",
        "program": f"{program.strip()}\n{tests[0]}\n",
        "tests": tests,
        "right": row["correct"],
    }


def outline(code):
    """Return a program with its names numbered, which is the same for the copies that MBPP has under other names."""
    tree = ast.parse(code)
    numbers = {}
    for node in ast.walk(tree):
        for field in ("id", "arg", "name"):
            if name := getattr(node, field, None):
                setattr(node, field, f"_{numbers.setdefault(name, len(numbers))}")
    return ast.unparse(tree)


def sound(tasks):
    """Return the tasks whose right program passes its tests in the sandbox, and whose faulty one fails them."""
    with tempfile.TemporaryDirectory() as folder:
        tiltyard.duel("column:right", "column:program", tasks, folder, metric="tests")
        right, wrong = (lines_of(Path(folder, f"{side}.jsonl")) for side in ("challenger", "king"))
    return [task for task, ours, theirs in zip(tasks, right, wrong, strict=True) if ours["score"] > theirs["score"]]


def main(mbpp, quixbugs, out):
    files = defaultdict(list, quixbugs=list(map(of_quixbugs, lines_of(quixbugs / "quixbugs.jsonl"))))
    distinct = {ast.unparse(ast.parse(row["code"])): row for row in lines_of(mbpp / "mbpp.jsonl")}
    not_for_tests = {outline(row["code"]) for row in distinct.values() if row["task_id"] % 4 != 1}
    for row in distinct.values():
        if row["task_id"] % 4 == 1:
            if outline(row["code"]) in not_for_tests:
                continue
            files["test"] += faulty(row, TRAINED_KINDS, count=1)
            files["new_kinds"] += faulty(row, HELD_OUT_KINDS, count=1)
        elif row["task_id"] % 16 == 0:
            files["validation"] += faulty(row, TRAINED_KINDS, count=2)
        elif row["task_id"] % 4 == 0:
            files["tasks"] += faulty(row, TRAINED_KINDS, count=4)
        else:
            files["shown"] += faulty(row, TRAINED_KINDS, count=2)

    out.mkdir(parents=True, exist_ok=True)
    for name, tasks in files.items():
        # The teacher's own episodes check the tasks that it shows.
        checked = tasks if name == "shown" else sound(tasks)
        (out / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in checked))
        print(f"{name}: {len(checked)} tasks")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
