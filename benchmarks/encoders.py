"""Time an encoder's whole commands, imports included, each beside transformers' own way.

    python benchmarks/encoders.py TRAIN.jsonl TEST.jsonl [--texts 10000] [--rounds 3] [--minutes 1]

The files have a `text` and a `label` in each row, as those of `job_data.py` have. Each side runs in a process of
its own, and the sides take turns. `Trainer` trains in batches of 32 and saves its model, both with every weight
trained and with `sft`'s layers frozen. It groups rows by length, and takes bf16 where the processor has it. The
pipeline answers with the model that `Trainer` saved, at the batch size that was the fastest on a sample. `sft` sets up
to 300 rows aside, which calibrate its confidence, and also fits its head's linear start, looks for wrong labels and
writes a report. Last, `auto` races for `--minutes`, and its winner answers TEST.jsonl.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAINER = """
import json, sys, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
name, data, out, frozen_layers = sys.argv[1:]
rows = [json.loads(line) for line in open(data)]
labels = sorted({row["label"] for row in rows})
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels)))
if int(frozen_layers):
    model.bert.embeddings.requires_grad_(False)
    model.bert.encoder.layer[: int(frozen_layers)].requires_grad_(False)
ids = tokenizer([row["text"] for row in rows], truncation=True)["input_ids"]
examples = [{"input_ids": text, "label": labels.index(row["label"])} for text, row in zip(ids, rows)]
arguments = TrainingArguments(
    out, per_device_train_batch_size=32, num_train_epochs=1, learning_rate=1e-4, use_cpu=True, save_strategy="no",
    train_sampling_strategy="group_by_length", bf16=torch.cpu._is_avx512_bf16_supported(), report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
trainer.train()
trainer.save_model()
"""
PIPELINE = """
import json, sys, time, torch
from transformers import pipeline
folder, data, out, batch_size = sys.argv[1:]
texts = [json.loads(line)["text"] for line in open(data)]
dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
classify = pipeline("text-classification", folder, device="cpu", dtype=dtype)
if batch_size == "search":
    def seconds(size):
        began = time.perf_counter()
        classify(texts[:192], batch_size=size)
        return time.perf_counter() - began
    seconds(16)
    print(min((1, 4, 8, 16, 32, 64), key=seconds))
else:
    answers = classify(texts, batch_size=int(batch_size), truncation=True)
    open(out, "w").writelines(json.dumps(answer) + "\\n" for answer in answers)
"""
FEATURES = """
import json, sys, time
from tiltyard.contestants.frozen_encoder import FrozenEncoder
from tiltyard.data.rows.row import as_prompt
from tiltyard.models.locate import locate
encoder = FrozenEncoder(locate(sys.argv[1]))
rows = [as_prompt([{"role": "user", "content": json.loads(line)["text"]}]) for line in open(sys.argv[2])]
began = time.perf_counter()
encoder.features(rows)
print(time.perf_counter() - began)
"""


def python(*arguments):
    """Return what a Python command printed."""
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds_of(arguments):
    began = time.perf_counter()
    python(*arguments)
    return time.perf_counter() - began


def compare(work, ours, peers, rounds):
    times = [[seconds_of(command) for command in (ours, *peers.values())] for _ in range(rounds)]
    our_times, *peer_times = zip(*times, strict=True)
    for name, their_times in zip(peers, peer_times, strict=True):
        ratios = sorted(theirs / own for own, theirs in zip(our_times, their_times, strict=True))
        speed_up = f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        figures = f"{median(their_times):.1f} s | {median(our_times):.1f} s | {speed_up}"
        print(f"| {work}, against {name} | {figures} |", flush=True)


def write_rows(path, rows, count):
    path.write_text("".join(json.dumps(row) + "\n" for row in islice(cycle(rows), count)))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.train.read_text().splitlines()]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = options.train
        texts = write_rows(folder / "texts.jsonl", [{"text": row["text"]} for row in rows], options.texts)

        # This comes first, since it also downloads the model and compiles the kernels.
        features_seconds = float(python("-c", FEATURES, MODEL, texts))
        print("| work | the peer's | Tiltyard's | speed-up |\n|---|--:|--:|--:|")
        print(f"| frozen features of {options.texts:,} texts, once loaded | | {features_seconds:.1f} s | |", flush=True)

        sft = ["-m", "tiltyard", "sft", "--model", MODEL, "--data", train, "--out", folder / "ours", "--overwrite"]
        sft += ["--epochs", 1, "--batch-size", 32, "--no-frozen", "--holdout", 0, "--cpu"]
        trainer = ["-c", TRAINER, MODEL, train, folder / "peer"]
        trainers = {"`Trainer`": [*trainer, 0], "`Trainer` with the same layers frozen": [*trainer, 2]}
        compare(f"an epoch of {len(rows):,} rows", sft, trainers, options.rounds)

        pipeline = ["-c", PIPELINE, folder / "peer", texts, folder / "peer.jsonl"]
        batch_size = int(python(*pipeline, "search"))
        predict = ["-m", "tiltyard", "predict", "--model", folder / "ours", "--data", texts, "--cpu"]
        predict += ["--out", folder / "ours.jsonl", "--overwrite"]
        peer = {f"the pipeline in batches of {batch_size}": [*pipeline, batch_size]}
        compare(f"`predict` of {options.texts:,} texts", predict, peer, options.rounds)

        auto = ["-m", "tiltyard", "auto", "--data", train, "--eval-data", options.test, "--out", folder / "auto"]
        auto += ["--minutes", options.minutes, "--overwrite", "--cpu", "--json"]
        for _ in range(options.rounds):
            began = time.perf_counter()
            result = json.loads(python(*auto))
            seconds = time.perf_counter() - began
            print(f"| `auto` to {result['score']:.2%}, with {result['model']} | | {seconds:.1f} s | |", flush=True)


if __name__ == "__main__":
    main()
