"""Write rows about images: python prepare.py easy_vqa|bccd DATA_FOLDER OUT_FOLDER."""

import json
import sys
from pathlib import Path

name, source, out = sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3])


def shapes(split, images):
    for question, answer, number in json.loads((source / split / "questions.json").read_text()):
        if number < images:
            yield {"image": str(source / split / f"images/{number}.png"), "prompt": question, "answer": answer}


def cells(lines):
    for row in map(json.loads, lines):
        image, white = str(source / row["image"]), [one["box"] for one in row["objects"] if one["label"] == "WBC"]
        asked = {"Is there a platelet?": row["counts"]["Platelets"] > 0}
        if len(white) == 1:
            left, top, right, bottom = white[0]
            asked["Is the white blood cell in the left half?"] = left + right < 640
            asked["Is the white blood cell in the top half?"] = top + bottom < 480
        yield from ({"image": image, "prompt": key, "answer": "yes" if true else "no"} for key, true in asked.items())


if name == "bccd":
    lines = (source / "labels.jsonl").read_text().splitlines()
    files = {"train": cells(one for at, one in enumerate(lines) if at % 3), "test": cells(lines[::3])}
else:
    files = {"train": shapes("train", 300), "test": shapes("test", 60)}
out.mkdir(parents=True, exist_ok=True)
for split, rows in files.items():
    (out / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
