"""Turn Spider into tasks: python prepare.py SPIDER_FOLDER OUT_FOLDER.

Questions with one query are paraphrases, so they stay in one file. `unseen` holds a fifth of the questions
about databases that no other file has, and `played` holds half of `shown`.
"""

import hashlib
import json
import sys
from collections import defaultdict
from pathlib import Path

source, out = map(Path, sys.argv[1:])
files = defaultdict(list)
for split in ("train", "dev"):
    for row in map(json.loads, (source / f"{split}.jsonl").read_text().splitlines()):
        query = " ".join(row["query"].split()).rstrip("; ")
        lot = int(hashlib.sha256(f"{row['db_id']} {query.lower().replace(' ', '')}".encode()).hexdigest(), 16) % 100
        name = "unseen" if split == "dev" else "test" if lot < 12 else "shown" if lot < 65 else "tasks"
        database = (source / "database" / f"{row['db_id']}.sqlite").resolve()
        files[name].append({"prompt": row["question"], "answer": query, "database": str(database)})
files["unseen"], files["played"] = files["unseen"][::5], files["shown"][::2]
out.mkdir(parents=True, exist_ok=True)
for name, rows in files.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
