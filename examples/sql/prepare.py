"""Turn Spider into tasks: python prepare.py SPIDER_FOLDER OUT_FOLDER.

Questions with one query are paraphrases, so they stay in one file. `unseen` holds a fifth of the questions
about databases that no other file has, `played` holds a quarter of `shown`, and `brief` holds all of it as short chats.
"""

import hashlib
import json
import re
import sqlite3
import sys
from collections import defaultdict
from contextlib import closing
from itertools import cycle
from pathlib import Path


def brief(row):
    """An episode without its tool calls: the model picks tables from a list, and is told their columns."""
    read = {name.lower() for name in re.findall(r"(?i)\b(?:from|join)\s+(\w+)", row["answer"])}
    with closing(sqlite3.connect(f"file:{row['database']}?mode=ro", uri=True)) as database:

        def names(query, *values):
            return [name for (name,) in database.execute(query, values)]

        tables = names("SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
        picked = [name for name in tables if name.lower() in read]
        columns = "\n".join(", ".join(names("SELECT name FROM pragma_table_info(?)", name)) for name in picked)
    turns = f"{row['prompt']}\n{', '.join(tables)}", ", ".join(picked), columns, row["answer"]
    return {"messages": [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]}


source, out = map(Path, sys.argv[1:])
files = defaultdict(list)
for split in ("train", "dev"):
    for row in map(json.loads, (source / f"{split}.jsonl").read_text().splitlines()):
        query = " ".join(row["query"].split()).rstrip("; ")
        lot = int(hashlib.sha256(f"{row['db_id']} {query.lower().replace(' ', '')}".encode()).hexdigest(), 16) % 100
        name = "unseen" if split == "dev" else "test" if lot < 12 else "shown" if lot < 65 else "tasks"
        database = (source / "database" / f"{row['db_id']}.sqlite").resolve()
        files[name].append({"prompt": row["question"], "answer": query, "database": str(database)})
files["unseen"], files["played"] = files["unseen"][::5], files["shown"][::4]
files["brief"] = list(map(brief, files["shown"]))
out.mkdir(parents=True, exist_ok=True)
for name, rows in files.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
