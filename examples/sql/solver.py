"""The warm start's teacher, which knows the queries of $SHOWN and the student's own drafts of them, in $DRAFTS.

It describes the tables that a query reads, and runs the query before it answers with it. Where the student's draft
fails or finds nothing, the teacher runs that first and then corrects it. Such a turn has a weight of 0, so the student
learns the correction and not the mistake.
"""

import json
import os
from pathlib import Path

from queries import tables_read

from tiltyard.scoring.subprocesses import SubprocessFailed, call_with_limits


def lines_of(variable):
    return map(json.loads, Path(os.environ[variable]).read_text().splitlines())


def finds_rows(database, draft):
    """Return whether a draft runs and finds anything. A model wrote it, so it runs as the `query` tool's do."""
    try:
        _, count = call_with_limits("tiltyard.scoring.sql_query:select", database, draft, 0, seconds=5)
    except SubprocessFailed:
        return False
    return count > 0


def tries_of(task, draft):
    """Return the queries to run, of which the last is right."""
    is_visibly_wrong = draft != task["answer"] and not finds_rows(task["database"], draft)
    return [draft, task["answer"]] if is_visibly_wrong else [task["answer"]]


TASKS = list(lines_of("SHOWN"))
TRIES = {task["prompt"]: [task["answer"]] for task in TASKS}
# Only the first tasks have drafts.
for task, draft in zip(TASKS, lines_of("DRAFTS"), strict=False):
    TRIES[task["prompt"]] = tries_of(task, draft["prediction"])


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def solve(messages):
    prompt = next(message["content"] for message in messages if message["role"] == "user")
    tries = TRIES[prompt]
    turn = sum(message["role"] == "assistant" for message in messages)
    if turn == 0:
        # It first lists the tables, as in a brief chat. A student that chose them call by call often named one twice.
        tables = tables_read(tries[-1], prompt.splitlines()[-1].split(", "))
        return {"content": ", ".join(tables), "tool_calls": [call("describe", table=name) for name in tables]}
    tried = turn - 1
    if tried == len(tries):
        return tries[-1]
    is_right = tried == len(tries) - 1
    return {"tool_calls": [call("query", sql=tries[tried])], "weight": int(is_right)}
