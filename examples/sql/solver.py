"""The warm start's teacher. It knows the queries of $SHOWN, and looks at the tables that each one reads."""

import json
import os
import re
from pathlib import Path

ROWS = map(json.loads, Path(os.environ["SHOWN"]).read_text().splitlines())
QUERIES = {row["prompt"]: row["answer"] for row in ROWS}


def solve(messages):
    query = QUERIES[next(one["content"] for one in messages if one["role"] == "user")]
    heard = [one["content"] for one in messages if one["role"] == "tool"]
    if not heard:
        return {"tool_calls": [{"function": {"name": "tables", "arguments": {}}}]}
    read = {name.lower() for name in re.findall(r"(?i)\b(?:from|join)\s+(\w+)", query)}
    tables = [name for name in heard[0].split(", ") if name.lower() in read]
    if len(heard) > 1 or not tables:
        return query
    return {"tool_calls": [{"function": {"name": "describe", "arguments": {"table": name}}} for name in tables]}
