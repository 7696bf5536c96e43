"""Measure pretraining. Each command prints one JSON object a line; docs/pretrain.md has the results."""

import gzip
import json
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from cyclopts import App

import tiltyard
from tiltyard.core.storage import read_log, read_record

app = App(help=__doc__)


def _run(data: Any, scratch: str, **options: Any) -> dict[str, Any]:
    out, began = Path(scratch) / "run", time.process_time()
    result = tiltyard.pretrain(data, out, cache_dir=Path(scratch) / "cache", overwrite=True, cpu=True, **options)
    return {
        "parameters": result.parameters,
        "steps": result.steps,
        "bits_per_byte": result.bits_per_byte,
        "training_seconds": sum(row["seconds"] for row in read_log(out / "metrics.jsonl")),
        "cpu_seconds": time.process_time() - began,
        "samples": result.samples,
    }


def _trainer_seconds(texts: list[str], scratch: str) -> float:
    """Trainer on rows of 256 code points: batch 1, 4 accumulated, checkpointed layers, a vocabulary of 32,000."""
    import torch
    from transformers import LlamaForCausalLM, Trainer, TrainingArguments

    from tiltyard.models.scratch import llama

    config = llama()
    config.vocab_size, config.tie_word_embeddings = 32_000, False
    padded = [torch.tensor([min(ord(letter), 30_000) for letter in text.ljust(256, "\0")]) for text in texts]
    arguments = TrainingArguments(
        scratch,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        gradient_checkpointing=True,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in padded]
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train().metrics["train_runtime"]


@app.command
def speed(gsm8k: Path, rows: int = 64) -> None:
    """Bytes of text a second at the default width and depth, in training steps alone, against Trainer."""
    records = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    texts = [f"{record['question']}\n{record['answer']}" for record in records]
    with tempfile.TemporaryDirectory() as scratch:
        cut = [text[:256] for text in texts[:rows]]
        seconds = _trainer_seconds(cut, scratch)
        peer = len("".join(cut).encode()) / seconds
        print(json.dumps({"trainer": "transformers", "seconds": seconds, "bytes_per_second": peer}))
        # The tokenizer comes from the whole file, as in a real run. The steps then take the same rows, uncut.
        _run(gsm8k, scratch, params="500k", vocab_size=4096, max_steps=1, holdout=0)
        tokenizer = (Path(scratch) / "run").rename(Path(scratch) / "tokenizer")
        for precision in ("fp32", "bf16"):
            data = [{"text": text} for text in texts[:rows]]
            seconds = _run(data, scratch, tokenizer=tokenizer, holdout=0, precision=precision)["training_seconds"]
            ours = len("".join(texts[:rows]).encode()) / seconds
            print(
                json.dumps({"precision": precision, "seconds": seconds, "bytes_per_second": ours, "ratio": ours / peer})
            )


def _parts(corpus: Path) -> tuple[list[str], list[str], list[str]]:
    """The documents of the first nine tenths less their end, of that end, and of the last tenth.

    A text file is one document, cut by characters, which is how Tiny Shakespeare is usually scored. In a JSON Lines
    file a document is a row's strings, and at most 300 are scored.
    """
    if corpus.suffix == ".txt":
        text = corpus.read_text()
        cut = len(text) * 9 // 10
        return [text[: cut - 60_000]], [text[cut - 60_000 : cut]], [text[cut:]]
    content = gzip.decompress(corpus.read_bytes()) if corpus.suffix == ".gz" else corpus.read_bytes()
    records = [json.loads(line).values() for line in content.splitlines()]
    texts = ["\n".join(value for value in record if isinstance(value, str) and value) for record in records]
    cut = len(texts) * 9 // 10
    validation = min(150, cut // 10)
    return texts[: cut - validation], texts[cut - validation : cut], texts[cut : cut + 300]


def _bits_per_byte(folder: Path, documents: list[str], length: int) -> float:
    """By the stock model, on windows that overlap by one token."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    nats = 0.0
    for text in documents:
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]])
        for at in range(0, ids.shape[1] - 1, length - 1):
            window = ids[:, at : at + length]
            with torch.no_grad():
                nats += model(window, labels=window).loss.item() * (window.shape[1] - 1)
    return nats / math.log(2) / len("".join(documents).encode())


@app.command
def quality(corpus: Path, *trials: str, whole: bool = False, keep: Path | None = None) -> None:
    """Train with each trial's options, a JSON object such as '{"minutes": 5}', and score the corpus's last tenth.

    Choose among trials by `validation`, which is the end of the first nine tenths. `whole` trains on that too, and
    `keep` is a folder to work in. Time is this process's CPU time, so that other work on the machine does not count.
    """
    train, validation, test = _parts(corpus)
    if whole:
        train += validation
    for trial in trials:
        with tempfile.TemporaryDirectory() as temporary, mock.patch("time.perf_counter", time.process_time):
            scratch = Path(keep or temporary)
            data: Any = [{"text": text} for text in train]
            if corpus.suffix == ".txt":
                data = scratch / "train.txt"
                data.write_text("".join(train))
            found = _run(data, str(scratch), **json.loads(trial))
            settings = read_record(scratch / "run" / "run.json")["settings"]
            found |= {name: settings[name] for name in ("vocab_size", "batch_size", "lr", "weight_decay")}
            for name, documents in {"validation": [] if whole else validation, "last_tenth": test}.items():
                if documents:
                    found[name] = _bits_per_byte(scratch / "run", documents, settings["max_seq_len"])
            print(json.dumps({"trial": trial} | found), flush=True)


def _peak(corpus: Path, scratch: str) -> dict[str, Any]:
    found = _run(corpus, scratch, params="1M", max_steps=5, eval_steps=0, holdout=20)
    return {"cpu_seconds": found["cpu_seconds"], "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


@app.command
def memory(text: Path, megabytes: tuple[int, ...] = (100, 1000)) -> None:
    """Peak resident memory (Linux) of a whole run, tokenising included, on corpora of the text's lines, shuffled."""
    import random

    lines = text.read_text().splitlines(keepends=True)
    for size in megabytes:
        with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as fresh:
            corpus, draw = Path(scratch) / "corpus.txt", random.Random(0)
            with corpus.open("w") as file:
                while file.tell() < size * 10**6:
                    file.write("".join(draw.choices(lines, k=10_000)))
            print(json.dumps({"corpus_mb": size} | fresh.apply(_peak, (corpus, scratch))), flush=True)


if __name__ == "__main__":
    app()
