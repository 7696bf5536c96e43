"""Kill training at random moments, and check that it still ends with the weights of an unbroken run.

    python benchmarks/soak.py [--kills 100] [--seed 0]

It trains tiny models with sft, dpo and grpo in turn, saving every step. Every other kill is aimed at a save.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import forks
import tiny

import tiltyard
from tiltyard.core.safe_files import PARTIAL
from tiltyard.core.storage import read_log
from tiltyard.report import charts

KINDS = ("sft", "dpo", "grpo")


def train(kind, model, out, steps):
    charts.curves = lambda *_, **__: ""  # Drawing would take longer than the training.
    if kind == "grpo":
        changes = [f"trainer.max_steps={steps}", "trainer.save_steps=1", "grpo.beta=0.1", "grpo.num_iterations=2"]
        tiltyard.grpo(tiny.grpo_config(model, out), [*changes, "data.max_samples=7"])
    else:
        rows = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums(20)]
        getattr(tiltyard, kind)(model, rows, out, max_steps=steps, save_steps=1, holdout=0, cpu=True)


def soak(root, kills, seed):
    """(kills that landed, those that left a save half done, runs that differ from the unbroken one)."""
    draw = random.Random(seed)
    model, landed, mid_save, differing = tiny.save_model(root / "model"), 0, 0, []

    def started(kind, out, steps):
        return forks.start(train, kind, model, out, steps, log=root / "training")

    for number, kind in enumerate(KINDS):
        whole, broken, wanted = root / f"{kind}-whole", root / f"{kind}-broken", len(range(number, kills, len(KINDS)))
        steps = 6 * wanted + 6
        for attempt in range(wanted):
            log = broken / "metrics.jsonl"
            before, process = log.exists() and log.stat().st_mtime_ns, started(kind, broken, steps)
            while process.is_alive() and not (log.exists() and log.stat().st_mtime_ns != before):
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.06))
            while attempt % 2 and process.is_alive() and not saving(broken):
                time.sleep(0.0002)
            time.sleep(draw.uniform(0, 0.003))
            process.kill()
            process.join()
            landed, mid_save = landed + (process.exitcode < 0), mid_save + saving(broken)
        for out in (broken, whole):
            started(kind, out, steps).join()
        weights, logs = ([read(out) for out in (broken, whole)] for read in (saved_bytes, losses))
        differing += [kind] * (weights[0] != weights[1] or logs[0] != logs[1])
    return landed, mid_save, differing


def saving(out):
    return any(out.glob(f"checkpoints/{PARTIAL}*"))


def saved_bytes(out):
    return (out / "adapter_model.safetensors").read_bytes()


def losses(out):
    return [(row["step"], row["loss"]) for row in read_log(out / "metrics.jsonl")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        landed, mid_save, differing = soak(Path(scratch), options.kills, options.seed)
    print(f"{landed} kills; {mid_save} left a save half done. Runs that differ: {', '.join(differing) or 'none'}.")
    sys.exit(bool(differing))
