"""Run Tiltyard and its peers in turn on the same rows, and print time, peak memory and ratios.

    python benchmarks/run.py [sft system dpo grpo sample1 sample sample64] [--repeats N] [--data GSM8K.jsonl]

The side `tiltyard` has the default precision. Each side runs in a process of its own, with the same allocator
settings. Leave the machine idle meanwhile.
To search TRL's settings, add them to a side: --steps 2 --sides trl-tuned trl-tuned:per_device_train_batch_size=2
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

TRAINERS = ["tiltyard", "trl-tuned", "tiltyard-fp32", "tiltyard-int8", "tiltyard-bf16", "trl-tuned-bf16", "trl-default"]
SAMPLERS = ["tiltyard", "generate", "tiltyard-int8", "tiltyard-bf16", "generate-bf16"]
# These need llama-batched-bench on the PATH, so they run only when named.
EXTRAS = ["llama.cpp-F16", "llama.cpp-Q8_0"]
WORKS = dict.fromkeys(["sft", "system", "dpo", "grpo"], TRAINERS) | dict.fromkeys(
    ["sample1", "sample", "sample64"], SAMPLERS
)
WORKS |= dict.fromkeys(["episodes", "images"], TRAINERS)
WEIGHTS, ROWS = 134_479_872, {"sample1": 1, "sample": 16, "sample64": 64}
# The thresholds that Tiltyard sets for itself. They speed TRL up too, so it gets them.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
DATA = "GSM8K's training rows; for episodes, examples/lookup's warm start; for images, examples/images' train.jsonl"


def ceilings(size=1536):
    """The operations a second of one large product in each arithmetic, and the bytes a second that can be read."""
    import torch

    from tiltyard.engine.kernels.int8 import Int8Matrix, int8_is_fast, quantise
    from tiltyard.engine.kernels.packed import pack, packed_product
    from tiltyard.engine.kernels.products import prepacked_linear, product

    def best(amount, *ways):
        return amount / min(min(repeat(way, number=1, repeat=15)) for way in ways)

    x, memory, operations = torch.randn(size, size), torch.ones(2**27), 2 * size**3
    int16 = best(operations, partial(packed_product, x, pack(x, "int16")))
    return {
        "fp32": best(operations, partial(prepacked_linear(x, None), x), partial(product, x, x)),
        "int16": int16,
        "int8": best(operations, partial(Int8Matrix(x), quantise(x))) if int8_is_fast() else int16,
        "memory": best(memory.nbytes, memory.sum),
    }


def share_of_limit(work, side, operations_a_second, rate, tops):
    """How much of a Tiltyard side's time its products or, if that is more, reading its weights would take at best."""
    if not work.startswith("sample"):
        kind = side.removeprefix("tiltyard-") if side.endswith(("fp32", "int8")) else "int16"
        return f"{operations_a_second / tops[kind]:.0%} of {kind}"
    kind, weight_bytes = {"tiltyard": ("fp32", 4), "tiltyard-bf16": ("int16", 2), "tiltyard-int8": ("int16", 1)}[side]
    reading = WEIGHTS * weight_bytes * rate / ROWS[work] / tops["memory"]
    multiplying = operations_a_second / tops[kind]
    return f"{reading:.0%} of memory" if reading > multiplying else f"{multiplying:.0%} of {kind}"


def measure(work, side, options):
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(__file__).with_name("workloads.py")
        command = [sys.executable, script, work, side, options.data, scratch, str(options.steps), str(options.tokens)]
        began = time.perf_counter()
        done = subprocess.run(command, env=ALLOCATOR | dict(os.environ), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed on {work}:\n{done.stderr[-3000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        result["rest"] = time.perf_counter() - began - result["seconds"]
    print(work, side, result, file=sys.stderr, flush=True)
    return result


def lead(rounds, side, peer):
    ratios = sorted(one[side]["rate"] / one[peer]["rate"] for one in rounds)
    return f"{median(ratios):.2f}x {peer} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=["sft", "dpo", "grpo", "sample"], help=", ".join(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sides", nargs="+", help="run only these")
    parser.add_argument("--data", default="openai/gsm8k:main", help=DATA)
    parser.add_argument("--steps", type=int, default=0, help="train only this many steps")
    parser.add_argument("--tokens", type=int, default=256, help="sample this many tokens a row")
    options = parser.parse_args()
    tops = ceilings()
    print(
        "Ceilings, in 10^9 operations or bytes a second:",
        ", ".join(f"{name} {top / 1e9:.0f}" for name, top in tops.items()),
    )
    print(
        "| work | side | seconds | units a second | start-up, s | peak GB | of the limit | speed-up, with its range |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for work in options.works:
        known = WORKS[work] + (EXTRAS if work.startswith("sample") else [])
        sides = [side for side in options.sides or WORKS[work] if side.partition(":")[0] in known]
        peers = [side for side in sides if not side.startswith("tiltyard")]
        rounds = [{side: measure(work, side, options) for side in sides} for _ in range(options.repeats)]
        for side in sides:
            seconds, rate, rest, peak = (
                median(one[side][key] for one in rounds) for key in ("seconds", "rate", "rest", "peak")
            )
            name = side.partition(":")[0]
            share = ""
            if name.startswith("tiltyard") and "tiltyard" in sides:
                share = share_of_limit(work, name, rounds[0]["tiltyard"]["unit"] * rate, rate, tops)
            leads = "; ".join(lead(rounds, side, peer) for peer in peers if name.startswith("tiltyard"))
            figures = f"{seconds:.1f} | {rate:.3g} | {rest:.0f} | {peak:.2f} | {share} | {leads}"
            print(f"| {work} | {side} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
