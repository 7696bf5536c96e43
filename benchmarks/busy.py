"""Time a command alone and beside one busy process, with Tiltyard's limit on spinning threads and with OpenMP's own.

python benchmarks/busy.py sft --model M --data ROWS.jsonl --out RUN --max-steps 20 --holdout 0 --overwrite
"""

import os
import subprocess
import sys
import time

WAYS = {"Tiltyard's": {}, "OpenMP's": {"GOMP_SPINCOUNT": "300000"}}


def seconds(arguments, variables):
    began = time.perf_counter()
    command = [sys.executable, "-m", "tiltyard", *arguments]
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - began


def main(arguments):
    print("| limit on spinning | alone | beside a busy process |\n|---|--:|--:|")
    for name, variables in WAYS.items():
        alone = seconds(arguments, variables)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = seconds(arguments, variables)
            finally:
                busy.kill()
        print(f"| {name} | {alone:.1f} s | {beside:.1f} s, {beside / alone:.2f}x |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
