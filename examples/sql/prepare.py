"""Turn Spider into tasks: python prepare.py SPIDER_FOLDER OUT_FOLDER.

| file | holds |
|---|---|
| brief | the questions from which the model learns SQL, as short chats with no tool calls |
| played | the questions that the teacher plays: those of `drafts`, and then half of those of `brief` |
| drafts | short chats that are not in `brief`, so that the model's own answers to them have real mistakes |
| tasks | GRPO's questions |
| validation, test | new questions about the databases of training. Designs are chosen on the first |
| unseen_validation, unseen | the same two, about databases that training never sees |

A prompt is a question and the names of its database's tables.
Questions with one query are paraphrases, so they are never on both sides of training and testing.
"""

import hashlib
import json
import re
import sys
from collections import defaultdict
from functools import cache
from itertools import cycle
from pathlib import Path

from queries import normal_form, run, tables_read


@cache
def schema_of(database):
    """Return the names of each table's columns."""
    tables = run(database, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
    columns = "SELECT name FROM pragma_table_info(?)"
    return {table: [name for (name,) in run(database, columns, table)] for (table,) in tables}


def as_task(row, database):
    """Return a row of Spider as a task. Its query is in normal form, unless that would change its result."""
    query = " ".join(row["query"].split()).rstrip("; ")
    schema = schema_of(database)
    normal = normal_form(query, schema)
    if run(database, normal) == run(database, query):
        query = normal
    return {"prompt": f"{row['question']}\n{', '.join(schema)}", "answer": query, "database": str(database)}


def as_chat(task):
    """Return an episode without its tool calls: the model picks tables from a list, and is told their columns."""
    schema = schema_of(Path(task["database"]))
    picked = tables_read(task["answer"], schema)
    columns = "\n".join(", ".join(schema[table]) for table in picked)
    turns = task["prompt"], ", ".join(picked), columns, task["answer"]
    return {"messages": [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]}


def lot_of(text):
    """Return a number from 0 to 99 that depends on the text alone."""
    return int(hashlib.sha256(text.encode()).hexdigest(), 16) % 100


def query_key(row):
    """Return a text that is the same for a question and its paraphrases."""
    return row["db_id"] + " " + re.sub(r"\s", "", row["query"]).rstrip(";").lower()


def file_of_train_row(row):
    lot = lot_of(query_key(row))
    if lot < 5:
        return "validation"
    if 12 <= lot < 29:
        return "tasks"
    return "test" if 29 <= lot < 41 else "brief"


def file_of_dev_row(row, validation_keys):
    if lot_of(row["db_id"]) < 35:
        return "unseen_validation" if query_key(row) in validation_keys else "unseen"
    return "played" if lot_of(query_key(row)) < 50 else "brief"


def main(source, out):
    train, dev = (
        [*map(json.loads, (source / f"{split}.jsonl").read_text().splitlines())] for split in ("train", "dev")
    )
    validation_keys = {query_key(row) for row in dev[::5]}
    names = [file_of_train_row(row) for row in train] + [file_of_dev_row(row, validation_keys) for row in dev]
    files = defaultdict(list)
    for name, row in zip(names, train + dev, strict=True):
        files[name].append(as_task(row, (source / "database" / f"{row['db_id']}.sqlite").resolve()))
    # Spider has a question that it answers with two different queries.
    trained_prompts = {task["prompt"] for name in ("brief", "played", "tasks") for task in files[name]}
    for name in ("validation", "test"):
        files[name] = [task for task in files[name] if task["prompt"] not in trained_prompts]
    files["drafts"] = [as_chat(task) for task in files["played"]]
    files["played"] += files["brief"][::2]
    files["brief"] = [as_chat(task) for task in files["brief"]]

    out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}: {len(rows)} questions")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
