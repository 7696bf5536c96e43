"""Time the preparing of rows for `sft` beside the tokenizer's own batch call, and measure its memory.

    python benchmarks/preparing.py GSM8K.jsonl [ROWS]

The rows are GSM8K's, each with a number of its own, so that no two are alike. Each side is a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(side, path):
    from transformers import AutoTokenizer

    from tiltyard.data.rendering.examples import encode_answer_row
    from tiltyard.methods.finetune import write_lineage
    from tiltyard.methods.prepare import prepare
    from tiltyard.methods.settings import FinetuneSettings
    from tiltyard.training.estimate import peak_memory
    from tiltyard.training.run import Run

    tokenizer, before = AutoTokenizer.from_pretrained(MODEL), peak_memory()
    if side == "tokenizer":
        turns = [map(json.loads(line).get, ("question", "answer")) for line in Path(path).read_text().splitlines()]
        chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in turns]
        texts, began = tokenizer.apply_chat_template(chats, tokenize=False), time.perf_counter()
        tokenizer(texts, add_special_tokens=False)
        seconds = time.perf_counter() - began
    else:
        out, began = Path(path).with_name("run"), time.perf_counter()
        data = prepare(FinetuneSettings.parse({"model": MODEL, "data": path, "out": out}), encode_answer_row)
        seconds = time.perf_counter() - began
        if side == "resumed":  # The one pass over every row that a run still makes, as it saves the model.
            write_lineage(data.start, data.train.rows, Run(out, {}))
    print(f"{side}: {seconds:.1f} s, {(peak_memory() - before) / 1e9:.2f} GB above the imports", flush=True)


def main(source, count="60000"):
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch) / "rows.jsonl").open("w") as file:
            for at, row in enumerate(islice(cycle(rows), int(count))):
                print(json.dumps(row | {"question": f"Problem {at}. {row['question']}"}), file=file)
        # The tokenizer's call holds all its results at once, which a larger count would not fit.
        for side in ["tokenizer"] * (int(count) <= 200_000) + ["first", "resumed"]:
            own = os.environ | {"HF_ASSETS_CACHE": scratch}
            subprocess.run([sys.executable, __file__, "--side", side, path], env=own, check=True)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1] == "--side" else main(*sys.argv[1:])
