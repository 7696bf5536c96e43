"""The warm start's teacher. It knows the repairs of $SHOWN: it reads the program, undoes the fault, and submits."""

import json
import os
from pathlib import Path

TASKS = {task["prompt"]: task for task in map(json.loads, Path(os.environ["SHOWN"]).read_text().splitlines())}


def solve(messages):
    commands = ["cat -n program.py", TASKS[messages[1]["content"]]["fix"]]
    return f"```bash\n{[*commands, 'echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT'][len(messages) // 2 - 1]}\n```"
