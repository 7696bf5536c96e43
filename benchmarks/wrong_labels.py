"""Flip a twentieth of a job's labels at random, and count how many at the top of the doubted list are flipped ones.

python benchmarks/wrong_labels.py DATA_FOLDER
"""

import random
import sys
import tempfile
from pathlib import Path

from job_data import READERS

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.methods.readability import MULTILINGUAL_ENCODER
from tiltyard.search.lineup import SMALL_ENCODER

ENCODERS = {"banking77": SMALL_ENCODER, "amcd": SMALL_ENCODER, "hint3": SMALL_ENCODER, "nusax": MULTILINGUAL_ENCODER}
MOST_ROWS = 2000
SHARE_FLIPPED = 0.05

print("| job | rows | flipped | among the first half as many | among as many |\n|---|--:|--:|--:|--:|")
for name, encoder in ENCODERS.items():
    draw = random.Random(0)
    rows = READERS[name](Path(sys.argv[1])).final[:MOST_ROWS]
    labels = {row["label"] for row in rows}
    flipped = draw.sample(rows, round(SHARE_FLIPPED * len(rows)))
    for row in flipped:
        row["label"] = draw.choice(sorted(labels - {row["label"]}))
    with tempfile.TemporaryDirectory() as folder:
        tiltyard.sft(encoder, rows, folder, frozen=True, holdout=0)
        doubted = read_log(Path(folder, "doubted.jsonl"))
    flipped_texts = {row["text"].strip() for row in flipped}
    hits = [row["text"].strip() in flipped_texts for row in doubted]
    shares = [f"{sum(hits[:count]) / count:.0%}" for count in (len(flipped) // 2, len(flipped))]
    print(f"| {name} | {len(rows):,} | {len(flipped)} | {' | '.join(shares)} |", flush=True)
