"""Turn SNIPS into prompts with JSON answers, and write their schema: python prepare.py SNIPS_FOLDER OUT_FOLDER."""

import gzip
import json
import sys
from collections import defaultdict
from pathlib import Path

source, out = map(Path, sys.argv[1:])
files = {
    "train": gzip.decompress((source / "train.jsonl.gz").read_bytes()),
    "test": (source / "validate.jsonl").read_bytes(),
}
splits = {name: list(map(json.loads, content.splitlines())) for name, content in files.items()}

slots_of = defaultdict(set)
for row in splits["train"]:
    slots_of[row["intent"]].update(row["slots"])


def of_intent(intent, names):
    # Keys under `properties` must come in the schema's order. A pattern lets them come in the sentence's.
    named = {f"^({'|'.join(sorted(names))})$": {"type": "string"}}
    slots = {"type": "object", "patternProperties": named, "additionalProperties": False}
    record = {"intent": {"const": intent}, "slots": slots}
    return {"type": "object", "properties": record, "required": [*record], "additionalProperties": False}


def answer(row):
    slots = sorted(row["slots"].items(), key=lambda slot: row["text"].find(slot[1]))
    return {"intent": row["intent"], "slots": dict(slots)}


out.mkdir(parents=True, exist_ok=True)
(out / "schema.json").write_text(
    json.dumps({"anyOf": [of_intent(*pair) for pair in sorted(slots_of.items())]}, indent=1)
)
menu = "\n".join(f"{intent}: {', '.join(sorted(slots))}" for intent, slots in sorted(slots_of.items()))
(out / "prompt.txt").write_text(
    "Give the request's intent and slots as JSON. Copy each slot's value from the request, and leave out the slots "
    f"that it does not mention. The intents, each with its slots:\n{menu}\n"
)
for name, rows in splits.items():
    lines = [{"prompt": row["text"], "answer": answer(row), "intent": row["intent"]} for row in rows]
    (out / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
