"""SFT, DPO, a GRPO step and sampling on a randomly initialised 1B Llama, beside TRL and `generate`.

    python benchmarks/gpu.py [sft dpo grpo sample] [--tiny]

It needs a CUDA GPU and no network. Rows have a 60-token shared opening, and lengths like GSM8K's. TRL gets Liger's
kernels and padding-free batches where their packages are installed, and each line names what it had. A side's first
steps, which compile, are not timed. `--tiny` tries the script itself, on any device.
"""

import argparse
import gc
import tempfile
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, TrainerCallback

import tiltyard
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log, read_record
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.models.hardware import choose_hardware

NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
LARGE, TINY = (2048, 8192, 16, 32, 8, 128_256), (32, 32, 1, 2, 1, 1000)
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ eos_token if m.role == 'assistant' else 'w1' }} {% endfor %}"
# Rows in a step, the steps, and how many of them warm up.
SIZES = {"sft": (32, 16, 4), "dpo": (16, 16, 4), "grpo": (8, 3, 1)}
GROUP, NEW_TOKENS = 8, 128
CUDA = torch.cuda.is_available()


def save_model(folder, sizes, hardware):
    config = LlamaConfig(
        **dict(zip(NAMES, sizes, strict=True)), tie_word_embeddings=True, eos_token_id=0, bos_token_id=None
    )
    with hardware.device:
        AutoModelForCausalLM.from_config(config, dtype=hardware.dtype).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({"</s>": 0} | {f"w{at}": at for at in range(1, config.vocab_size)}, "w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    own = {"eos_token": "</s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **own).save_pretrained(folder)


def make_rows(work):
    draw, (batch, steps, _) = np.random.default_rng(0), SIZES[work]

    def said(role, least, most, opening=()):
        words = [*opening, *draw.integers(99, 999, draw.integers(least, most))]
        return [{"role": role, "content": " ".join(f"w{word}" for word in words)}]

    sides = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[work]
    return [
        {"prompt": said("user", 30, 120, range(3, 63))} | {side: said("assistant", 50, 220) for side in sides}
        for _ in range(batch * steps)
    ]


def apart(completions, **_):
    """A reward that never ties, so that Tiltyard skips no backward pass."""
    return [at / 100 for at in range(len(completions))]


def ours(work, model, out):
    (batch, steps, warm), rows = SIZES[work], make_rows(work)
    if work == "grpo":
        trainer = {"output_dir": out, "per_device_train_batch_size": batch * GROUP, "gradient_accumulation_steps": 1}
        config = {
            "model": {"name": model, "use_lora_adapters": True, "lora_alpha": 32},
            "trainer": trainer | {"max_steps": steps, "report_to": "none", "bf16": CUDA},
            "data": {"provider": rows, "holdout": 0},
            "generation": {"num_generations": GROUP, "max_completion_length": NEW_TOKENS},
            "rewards": {"functions": [apart]},
        }
        tiltyard.grpo(config)
    else:
        getattr(tiltyard, work)(model, rows, out, batch_size=batch, epochs=1, lr=1e-5, holdout=0, shuffle=False)
    reference = read_record(out / "run.json").get("reference_seconds", 0) * (steps - warm) / steps
    return reference + sum(row["seconds"] for row in read_log(out / "metrics.jsonl")[warm:]), "Tiltyard"


def theirs(work, model, out):
    import trl
    from datasets import Dataset

    (batch, steps, warm), marks = SIZES[work], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            CUDA and torch.cuda.synchronize()
            marks.append(time.perf_counter())

    liger, flash = (CUDA and bool(find_spec(name)) for name in ("liger_kernel", "flash_attn"))
    loading = {"dtype": choose_hardware().dtype, "attn_implementation": "flash_attention_2" if flash else "sdpa"}
    loading["use_kernels"] = False  # They come from the Hub, and this runs offline.
    torch.backends.cuda.enable_cudnn_sdp(work != "grpo")  # torch's default, except where it slows `generate`.
    options = {"report_to": "none", "save_strategy": "no", "max_steps": steps, "bf16": CUDA, "use_cpu": not CUDA}
    options |= {"gradient_checkpointing": False, "use_liger_kernel": liger, "model_init_kwargs": loading}
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    common = {"train_dataset": Dataset.from_list(make_rows(work)), "peft_config": lora, "callbacks": [Clock()]}
    if work == "grpo":
        options |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "temperature": 0.9, "top_p": 0.95}
        options |= {"per_device_train_batch_size": batch * GROUP // 2, "gradient_accumulation_steps": 2}
        trl.GRPOTrainer(model, apart, args=trl.GRPOConfig(out, **options), **common).train()
    else:
        trainer, config = (trl.SFTTrainer, trl.SFTConfig) if work == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        options |= {"per_device_train_batch_size": batch, "padding_free": flash}
        trainer(model, args=config(out, **options), **common).train()
    had = ["TRL", *["with Liger"] * liger, "padding-free" if flash and work != "grpo" else "padded"]
    return marks[-1] - marks[warm - 1], ", ".join(had)


def prompts():
    return [[*range(3, 63), *range(100 + row, 130 + row)] for row in range(8) for _ in range(GROUP)]


def our_sampling(_, model, __):
    policy = open_contestant(model, "model", AnswerSettings()).model
    requests = [Request(ids, seed, Sampling(NEW_TOKENS, [], 0.9, top_p=0.95)) for seed, ids in enumerate(prompts())]
    return second_time(lambda: list(complete(Sampler(policy), requests))), "Tiltyard"


def their_sampling(_, model, __):
    hardware = choose_hardware()  # It leaves cuDNN's attention out, which helps `generate` too.
    network = AutoModelForCausalLM.from_pretrained(model, dtype=hardware.dtype, use_kernels=False).to(hardware.device)
    ids = torch.tensor(prompts(), device=hardware.device)
    options = {"do_sample": True, "temperature": 0.9, "top_p": 0.95, "top_k": 0, "min_new_tokens": NEW_TOKENS}
    return second_time(
        lambda: network.generate(input_ids=ids, max_new_tokens=NEW_TOKENS, **options).tolist()
    ), "generate"


def second_time(work):
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=["sample", "sft", "dpo", "grpo"])
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not (CUDA or options.tiny):
        parser.exit(0, "No CUDA GPU, so nothing was measured.\n")
    hardware = choose_hardware()
    print(torch.cuda.get_device_name() if CUDA else hardware.device, hardware.precision)
    with tempfile.TemporaryDirectory() as scratch:
        save_model(model := f"{scratch}/model", TINY if options.tiny else LARGE, hardware)
        for work in options.works:
            sides = [our_sampling, their_sampling] if work == "sample" else [ours, *[theirs] * bool(find_spec("trl"))]
            for side in sides:
                gc.collect()
                CUDA and torch.cuda.reset_peak_memory_stats()
                with redirect_stdout(StringIO()):
                    seconds, name = side(work, model, Path(scratch, work, side.__name__))
                peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if CUDA else ""
                print(f"{work}: {name}: {seconds:.2f} s{peak}", flush=True)


if __name__ == "__main__":
    main()
