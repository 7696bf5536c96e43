"""Time `tiltyard sft` at its defaults beside tuned TRL, as whole commands, and give each result's held-out loss.

    python benchmarks/whole_sft.py ROWS.jsonl [--rows 48] [--rounds 3]

TRL gets the rate, the epochs, the batch size and the schedule that `sft` chose, and micro-batches of 1. Each round has
its own seed, and `sft --precision fp32` runs in each too. The loss is per answer token on 64 other rows, in fp32.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np
from run import ALLOCATOR
from workloads import MODEL, said

from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_record
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.supervised.objective import LanguageModelling

HELD_OUT, MOST_CHARACTERS = 64, 1200
TRL = """
import gc, json, sys
gc.set_threshold(200_000, 20, 20)
import torch, trl
from datasets import Dataset
from peft import LoraConfig
model, data, out, seed, settings = *sys.argv[1:5], json.loads(sys.argv[5])
bf16 = torch.cpu._is_avx512_bf16_supported()
config = trl.SFTConfig(
    out, seed=int(seed), use_cpu=True, report_to="none", save_strategy="no", bf16=bf16, gradient_checkpointing=False,
    model_init_kwargs={"dtype": torch.bfloat16 if bf16 else torch.float32}, per_device_train_batch_size=1,
    gradient_accumulation_steps=settings["batch_size"], num_train_epochs=settings["epochs"],
    learning_rate=settings["lr"], lr_scheduler_type="cosine", warmup_steps=1,
)
rows = Dataset.from_list([json.loads(line) for line in open(data)])
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = trl.SFTTrainer(model, args=config, train_dataset=rows, peft_config=lora)
trainer.train()
trainer.save_model()
"""


def seconds_of(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=ALLOCATOR | os.environ, check=True, capture_output=True)
    return time.perf_counter() - began


def loss_of(folder, rows):
    model = open_contestant(folder, "model", AnswerSettings(cpu=True, precision="fp32")).model
    return LanguageModelling(model, [], [model.renderer.branches(row) for row in rows]).evaluate()["eval_loss"]


def one_round(data, held_out, folder, seed):
    """Return each side's seconds and held-out loss."""
    sft = ["-m", "tiltyard", "sft", "--model", MODEL, "--data", data, "--holdout", 0, "--seed", seed, "--cpu"]
    seconds = {
        "tiltyard": seconds_of(*sft, "--out", folder / "tiltyard"),
        "tiltyard-fp32": seconds_of(*sft, "--out", folder / "tiltyard-fp32", "--precision", "fp32"),
    }
    settings = json.dumps(read_record(folder / "tiltyard/run.json")["settings"])
    seconds["trl-tuned"] = seconds_of("-c", TRL, MODEL, data, folder / "trl-tuned", seed, settings)
    results = {side: (seconds[side], loss_of(folder / side, held_out)) for side in seconds}
    print(results, file=sys.stderr, flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = read_rows(options.data, ReadSettings(), ReadReport(quiet=True))
    rows = [row for row in rows if sum(len(message["content"]) for message in row.messages) < MOST_CHARACTERS]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))[: HELD_OUT + options.rows]]
    held_out, trained = rows[:HELD_OUT], rows[HELD_OUT:]

    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "rows.jsonl")
        lines = [json.dumps({"prompt": row.prompt, "completion": said(row.answer)}) + "\n" for row in trained]
        data.write_text("".join(lines))
        rounds = [one_round(data, held_out, Path(name, str(seed)), seed) for seed in range(options.rounds)]

    print("| side | seconds | speed-up over TRL | held-out loss |\n|---|--:|--:|--:|")
    print(f"| untrained | | | {loss_of(MODEL, held_out):.4f} |")
    for side in rounds[0]:
        seconds, losses = zip(*(results[side] for results in rounds), strict=True)
        leads = sorted(results["trl-tuned"][0] / results[side][0] for results in rounds)
        lead = f"{median(leads):.2f}x ({leads[0]:.2f} to {leads[-1]:.2f})"
        loss = f"{fmean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})"
        print(f"| {side} | {median(seconds):.1f} | {lead} | {loss} |")


if __name__ == "__main__":
    main()
