"""The warm start's teacher. It knows the repairs of $SHOWN: it reads the program, undoes the fault, and submits."""

import json
import os
from pathlib import Path

FIXES = {task["program"]: task["fix"] for task in map(json.loads, Path(os.environ["SHOWN"]).read_text().splitlines())}


def solve(messages):
    if len(messages) == 4:
        command = FIXES[max((program for program in FIXES if program.strip() in messages[-1]["content"]), key=len)]
    else:
        command = "cat program.py" if len(messages) == 2 else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    return f"```bash\n{command}\n```"
