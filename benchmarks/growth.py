"""Measure how CPU time and peak memory (Linux) grow with a row's length. docs/data.md has the results."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cyclopts import App
from transformers import AutoTokenizer, LlamaForCausalLM

from tiltyard.core.storage import read_log
from tiltyard.methods.supervised.sft import sft
from tiltyard.models.scratch import llama

app = App(help=__doc__)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _peak_mb() -> int:
    """Not getrusage, whose peak a new process inherits from its parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def _measured(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    began, imports = time.process_time(), _peak_mb()
    return work() | {"cpu_seconds": time.process_time() - began, "imports_mb": imports, "peak_mb": _peak_mb()}


def _in_a_new_process(work: Callable[[], dict[str, Any]]) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        print(json.dumps(fresh.apply(_measured, (work,))), flush=True)


def _step(model: Path, text: str) -> dict[str, Any]:
    options = {"full": True, "max_steps": 1, "holdout": 0, "max_seq_len": 2**15, "gradient_checkpointing": False}
    out = sft(model, [{"text": text}], model / "run", cpu=True, overwrite=True, **options).out
    return {"tokens": read_log(out / "metrics.jsonl")[0]["tokens"]}


@app.command
def length(text: Path, lengths: tuple[int, ...] = (1_600, 16_000), *, tokenizer: str = MODEL) -> None:
    """A one-step `sft --full` on one row. The model is narrow, so that a matrix of logits or scores would stand out."""
    loaded, config = AutoTokenizer.from_pretrained(tokenizer), llama(128)
    config.vocab_size, config.max_position_embeddings = len(loaded), 2**15
    ids = loaded.encode(text.read_text()[: 10 * max(lengths)], verbose=False)
    with tempfile.TemporaryDirectory() as scratch:
        LlamaForCausalLM(config).save_pretrained(scratch)
        loaded.save_pretrained(scratch)
        for size in lengths:
            _in_a_new_process(partial(_step, Path(scratch), loaded.decode(ids[: size - 1])))


if __name__ == "__main__":
    app()
