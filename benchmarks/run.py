"""Run Tiltyard and its peers in turn on the same rows, and print time, peak memory and ratios.

    python benchmarks/run.py [sft system dpo grpo sample sample64] [--repeats 3] [--data GSM8K.jsonl]

Each side runs in a process of its own, with the same allocator settings. Leave the machine idle meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TRAINERS = ["tiltyard", "trl-tuned", "tiltyard-int8", "tiltyard-bf16", "trl-tuned-bf16", "trl-default"]
SAMPLERS = ["tiltyard", "generate", "tiltyard-int8", "tiltyard-bf16", "generate-bf16"]
WORKS = dict.fromkeys(["sft", "system", "dpo", "grpo"], TRAINERS) | dict.fromkeys(["sample", "sample64"], SAMPLERS)
# The thresholds that Tiltyard sets for itself. They speed TRL up too, so it gets them.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def measure(work, side, data):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, Path(__file__).with_name("workloads.py"), work, side, data, scratch]
        began = time.perf_counter()
        done = subprocess.run(command, env=ALLOCATOR | dict(os.environ), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed on {work}:\n{done.stderr[-3000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        result["rest"] = time.perf_counter() - began - result["seconds"]
    print(work, side, result, file=sys.stderr, flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=["sft", "dpo", "grpo", "sample"], help=", ".join(WORKS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sides", nargs="+", help="run only these, the first being the one compared with")
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K's training rows: a file or a Hub id")
    options = parser.parse_args()
    print("| work | side | seconds | units a second | start-up and saving, s | peak GB | first side's speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for work in options.works:
        sides = [side for side in options.sides or WORKS[work] if side in WORKS[work]]
        rounds = [{side: measure(work, side, options.data) for side in sides} for _ in range(options.repeats)]
        for side in sides:
            seconds, rate, rest, peak = (
                median(one[side][key] for one in rounds) for key in ("seconds", "rate", "rest", "peak")
            )
            ratio = median(one[sides[0]]["rate"] / one[side]["rate"] for one in rounds)
            print(
                f"| {work} | {side} | {seconds:.1f} | {rate:.3g} | {rest:.0f} | {peak:.2f} | {ratio:.2f}x |", flush=True
            )


if __name__ == "__main__":
    main()
