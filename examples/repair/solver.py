"""The warm start's teacher. It knows the repairs of $SHOWN: it reads the program, rewrites one line, and submits."""

import json
import os
from pathlib import Path

TASKS = {task["prompt"]: task for task in map(json.loads, Path(os.environ["SHOWN"]).read_text().splitlines())}


def solve(messages):
    task = TASKS[messages[1]["content"]]
    pairs = enumerate(zip(task["program"].splitlines(), task["right"].splitlines(), strict=True), 1)
    number, line = next((number, right) for number, (wrong, right) in pairs if wrong != right)
    quoted = line.replace("\\", "\\\\").replace("'", "'\\''")
    commands = ["cat -n program.py", f"sed -i '{number}c\\{quoted}' program.py"]
    return f"```bash\n{[*commands, 'echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT'][len(messages) // 2 - 1]}\n```"
