"""Time a command alone and beside one busy process, in turns. A fair share of two cores would take 1.5x to 2x as long.

    python benchmarks/busy.py ROUNDS sft --model M --data ROWS.jsonl --out RUN --max-steps 4 --holdout 0 --overwrite

To compare with OpenMP's own limit on spinning threads, set GOMP_SPINCOUNT=300000.
"""

import subprocess
import sys
import time
from statistics import median


def seconds(arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tiltyard", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def beside_a_busy_process(arguments):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return seconds(arguments)
        finally:
            busy.kill()


def main(rounds, *arguments):
    times = [(seconds(arguments), beside_a_busy_process(arguments)) for _ in range(int(rounds))]
    alone, beside = map(median, zip(*times, strict=True))
    ratios = sorted(slow / quick for quick, slow in times)
    print("| alone | beside a busy process | ratio |\n|--:|--:|--:|")
    print(f"| {alone:.1f} s | {beside:.1f} s | {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) |")


if __name__ == "__main__":
    main(*sys.argv[1:])
