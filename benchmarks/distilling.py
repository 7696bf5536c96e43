"""On-policy distillation against SFT on the teacher's answers, given the same time.

    python benchmarks/distilling.py ALPACA_JSON OUT [--prompts 200]

Both students start as SmolLM2-135M, learn from SmolLM2-360M, and see prompts alone. The time that SFT takes, with the
teacher's answering, sets the on-policy run's steps. They are then scored by F1 against references that neither saw.
"""

import json
import random
import time
from pathlib import Path

from cyclopts import run

import tiltyard

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
ASKED = {"max_new_tokens": 48}


def main(data: Path, out: Path, *, prompts: int = 200, items: int = 150) -> None:
    rows = json.loads(data.read_text())
    random.Random(0).shuffle(rows)
    unanswered = [{"instruction": row["instruction"], "input": row["input"]} for row in rows[items:]]

    def timed(name, some, **options):
        began = time.perf_counter()
        steps = tiltyard.distill(
            TEACHER, STUDENT, some, out / name, holdout=0, overwrite=True, **ASKED, **options
        ).steps
        print(f"{name}: {steps} steps in {(took := time.perf_counter() - began):.0f} s", flush=True)
        return took

    if (out / "sft").exists():
        raise SystemExit(f"{out} holds the teacher's answers, which would then cost no time. Name a new folder.")
    budget = timed("sft", unanswered[:prompts])
    one, four = (timed("trial", unanswered, loss="reverse-kl", max_steps=steps) for steps in (1, 4))
    timed("on-policy", unanswered, loss="reverse-kl", max_steps=1 + round((budget - one) / ((four - one) / 3)))
    for name, sides in {"students": (out / "on-policy", out / "sft"), "starts": (TEACHER, STUDENT)}.items():
        result = tiltyard.duel(*sides, rows[:items], out / name, metric="f1", strict_length=True, **ASKED)
        print(*sides, result.summary, flush=True)


if __name__ == "__main__":
    run(main)
