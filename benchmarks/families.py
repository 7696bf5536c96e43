"""Sampling and SFT for other families, beside `generate` and tuned TRL.

    python benchmarks/families.py GSM8K.jsonl [FAMILY ...] [--rounds N] [--prompts N] [--batches 50 200] [--only sample]

Each model has random weights, and the widths and vocabulary of its smallest release. To save time it has only a few
layers, in about the release's mix of kinds. The peer is credited with the best of its batch sizes.
"""

import argparse
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median

import torch
import workloads
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log
from tiltyard.engine.sampling.c_step import CStep
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.merged_lora import MergedProjector
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete

NAMES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
FULL, SLIDING = ["full_attention"], ["sliding_attention"]
GEMMA = {"head_dim": 256, "sliding_window": 512, "layer_types": 2 * SLIDING + FULL}
QWEN = {"head_dim": 256, "linear_num_value_heads": 16, "layer_types": 3 * ["linear_attention"] + FULL}
SHAPES = {
    "qwen3.5": ("qwen3_5_text", 4, (1024, 3584, 8, 2, 248_320), QWEN),
    "lfm2": ("lfm2", 3, (1024, 6656, 16, 8, 65_536), {"layer_types": 2 * ["conv"] + FULL}),
    "gemma3": ("gemma3_text", 3, (640, 2048, 4, 1, 262_144), GEMMA),
    "smollm3": ("smollm3", 4, (2048, 11_008, 16, 4, 128_256), {}),
    "phi": ("phi3", 2, (3072, 8192, 24, 8, 200_064), {"partial_rotary_factor": 0.75}),
}
SAMPLED, TRAINED = ("qwen3.5", "lfm2", "gemma3"), ("gemma3", "smollm3", "phi")
NEW_TOKENS, ROWS, OPERATIONS = 16, 8, []


def save(family, folder):
    (kind, layers, sizes, own), tokenizer = SHAPES[family], AutoTokenizer.from_pretrained(workloads.MODEL)
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    own = own | ids | dict(zip(NAMES, sizes, strict=True))
    config = AutoConfig.for_model(kind, num_hidden_layers=layers, tie_word_embeddings=True, **own)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompts_of(family, source, tokenizer, count):
    """GSM8K's questions. For Gemma each goes on into the next ones, to between 500 and 600 tokens."""
    asked = [tokenizer.encode(row["question"]) for row in read_log(Path(source))[: count + 30]]
    if family != "gemma3":
        return asked[:count]
    return [[token for ids in asked[at : at + 30] for token in ids][: 500 + 100 * at // count] for at in range(count)]


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def sampling(family, folder, source, count):
    ours = open_contestant(folder, "model", AnswerSettings(cpu=True)).model
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(folder), ours.renderer.tokenizer
    stock.generation_config.eos_token_id, prompts = None, sorted(prompts_of(family, source, tokenizer, count), key=len)
    requests = [Request(ids, 0, Sampling(NEW_TOKENS, [])) for ids in prompts]

    def generate(size):
        for start in range(0, count, size):
            batch = tokenizer.pad(
                {"input_ids": prompts[start : start + size]}, padding_side="left", return_tensors="pt"
            )
            stock.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)

    list(complete(Sampler(ours), [Request([1], 0, Sampling(3, []))]))  # This compiles the kernels.
    return partial(timed, lambda: list(complete(Sampler(ours), requests))), lambda size: timed(partial(generate, size))


def training(family, folder, source):
    def side(train, name, *changes):
        with tempfile.TemporaryDirectory() as out, redirect_stdout(StringIO()):
            return train("sft", folder, workloads.make_rows("sft", source)[:ROWS], name, Path(out), *changes)[0]

    def theirs(size):
        return side(workloads.theirs, "trl-tuned", {"per_device_train_batch_size": str(size)})

    return partial(side, workloads.ours, "tiltyard"), theirs


def count_products(operations):
    """Add to `operations` those of each product with a model's weights that the sampler makes, in Python or in C."""
    project, step = MergedProjector.__call__, CStep.logits

    def counted_project(projector, x, *layers):
        operations.append(2 * len(x) * sum(layer.weight.numel() for layer in layers))
        return project(projector, x, *layers)

    def counted_step(c_step, inputs, *rest):
        matrices = [weight for weight in c_step._model.parameters() if weight.ndim == 2]  # The head is tied.
        operations.append(2 * len(inputs.ids) * sum(weight.numel() for weight in matrices))
        return step(c_step, inputs, *rest)

    MergedProjector.__call__, CStep.logits = counted_project, counted_step


def compare(name, ours, theirs, sizes, rounds):
    tried = {size: theirs(size) for size in sizes}
    best = min(tried, key=tried.get)
    OPERATIONS.clear()
    pairs = [(theirs(best) if at else tried[best], ours()) for at in range(rounds)]
    leads, times = sorted(peer / own for peer, own in pairs), [median(side) for side in zip(*pairs, strict=True)]
    searched = ", ".join(f"{size}: {seconds:.1f} s" for size, seconds in tried.items())
    rate = f"{sum(OPERATIONS) / rounds / times[1] / 1e9:.0f}" if OPERATIONS else ""
    figures = f"{times[0]:.1f} | {times[1]:.1f} | {median(leads):.2f}x ({leads[0]:.2f} to {leads[-1]:.2f})"
    print(f"| {name} | {figures} | {searched} | {rate} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("families", nargs="*", default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--only", choices=["sample", "sft"])
    options = parser.parse_args()
    print("| work | the peer's seconds | Tiltyard's | speed-up, with its range | the peer by batch | GFLOP/s |")
    count_products(OPERATIONS)
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            save(family, folder)
            if family in SAMPLED and options.only != "sft":
                sides = sampling(family, folder, options.data, options.prompts)
                compare(f"sample {family}", *sides, options.batches, options.rounds)
            if family in TRAINED and options.only != "sample":
                compare(f"sft {family}", *training(family, folder, options.data), (1, 2), options.rounds)


if __name__ == "__main__":
    main()
