"""The warm start's teacher, which knows the tasks of $SHOWN.

It reads the program, tries a changed line on a copy, and keeps the copy only if its test passes. Its wrong tries have a
weight of 0, so the student learns what to do after a failed test, and not to fail it.
"""

import json
import os
from pathlib import Path

from tiltyard.agent.envs.repair import SUBMIT
from tiltyard.agent.turns.protocol import bash

READ = "grep -n . program.py"
TRY = 'sed "{}c\\{}" program.py >new.py && python3 new.py 2>/dev/null && cp new.py program.py'


def numbered(program):
    """Return what READ prints."""
    return "\n".join(f"{number}:{line}" for number, line in enumerate(program.splitlines(), 1) if line)


TASKS = map(json.loads, Path(os.environ["SHOWN"]).read_text().splitlines())
TRIES = {numbered(task["program"]): task["tries"] for task in TASKS}


def solve(messages):
    observations = [message["content"] for message in messages[2:] if message["role"] == "user"]
    if not observations:
        return bash(READ)
    listing, *results = observations
    tries = next(tries for program, tries in TRIES.items() if f"\n{program}\n" in listing)
    if len(results) == len(tries) or (results and results[-1].startswith("<returncode>0<")):
        return bash(SUBMIT)
    is_right = len(results) == len(tries) - 1
    return {"content": bash(TRY.format(*tries[len(results)])), "weight": int(is_right)}
