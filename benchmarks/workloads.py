"""One side of one benchmark, started by run.py. Each returns its seconds, and its rows or generated tokens.

All sides get SmolLM2-135M-Instruct, a rank-16 adapter on every linear layer, and the same rows in the same steps.
`images` gets SmolVLM-256M-Instruct, and `episodes` the look-up's warm start.
"""

import gc
import json
import math
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import yaml

import tiltyard
from tiltyard.core.plugins import load_plugin
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rows.layouts import ReadReport, stream_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.training.estimate import peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Rows, and rows in a step.
SIZES = {"sft": (48, 8), "system": (24, 8), "dpo": (16, 4), "grpo": (4, 4), "sample": (2, 0), "sample64": (8, 0)}
SIZES |= {"sample1": (1, 0), "episodes": (4, 4), "images": (48, 16)}
VIEWER, OFFICE = "HuggingFaceTB/SmolVLM-256M-Instruct", f"{Path(__file__).parents[1]}/examples/lookup/office.py:Office"
BODY, HEAD = 106_168_320, 28_311_552  # Weights in the model's matrices.
GROUP, NEW_TOKENS = 8, 256
SAMPLED, NOTES, COUNTS = ("grpo", "episodes"), {}, []


def said(text):
    return [{"role": "assistant", "content": text}]


def make_rows(work, source):
    if work == "episodes":
        return [{"prompt": [{"role": "user", "content": ""}], "seed": seed} for seed in range(7001, 7005)]
    if work == "images":
        return [
            {
                "image": row["image"],
                "prompt": [{"role": "user", "content": row["prompt"]}],
                "completion": said(row["answer"]),
            }
            for row in read_log(Path(source))[: SIZES[work][0]]
        ]
    pairs = [(row.prompt, row.answer) for row in islice(stream_rows(source, ReadSettings(), ReadReport()), 100)]

    if work == "system":  # Worked examples, then a question and its number.
        system = {
            "role": "system",
            "content": "\n\n".join(f"{ask[0]['content']}\n{text}" for ask, text in pairs[60:62]),
        }
        rows = [{"prompt": [system, *ask], "completion": said(text.split("#### ")[-1])} for ask, text in pairs]
    elif work == "dpo":
        wrong = [text for _, text in pairs[50:]]
        rows = [
            {"prompt": ask, "chosen": said(text), "rejected": said(wrong[at])}
            for at, (ask, text) in enumerate(pairs[:50])
        ]
    else:
        rows = [{"prompt": ask} | ({"completion": said(text)} if work == "sft" else {}) for ask, text in pairs]
    return rows[: SIZES[work][0]]


def variety(completions, **_):
    """A reward that hardly ever ties, so that Tiltyard skips no backward pass."""
    return [len(set(turns[0]["content"])) + len(turns[0]["content"]) / 1000 for turns in completions]


def apart(completions, **_):
    """The same for episodes, which are often equal."""
    return [at / 100 for at in range(len(completions))]


def precision_of(side):
    return next((name for name in ("fp32", "bf16") if side.endswith(name)), "auto")


def ours(work, model, rows, side, out):
    precision, int8 = precision_of(side), side.endswith("int8")
    if work in SAMPLED:
        trainer = {"output_dir": out, "gradient_accumulation_steps": len(rows) * GROUP, "report_to": "none"}
        config = {
            "model": {"name": model, "use_lora_adapters": True, "lora_alpha": 32},
            "trainer": trainer | {"bf16": precision != "fp32", "int8": int8, "cpu": True},
            "data": {"provider": rows, "holdout": 0},
            "generation": {"num_generations": GROUP, "max_completion_length": NEW_TOKENS},
            "rewards": {"functions": [variety]},
        }
        if work == "episodes":
            config |= {"environment": {"class_path": OFFICE, "max_turns": 5}, "rewards": {"functions": [apart]}}
        tiltyard.grpo(config)
    else:
        train = tiltyard.dpo if work == "dpo" else tiltyard.sft
        options = {"batch_size": SIZES[work][1], "epochs": 1, "holdout": 0, "shuffle": False, "cpu": True}
        options |= {"image_options": {"do_image_splitting": False}} if work == "images" else {}
        train(model, rows, out, precision=precision, int8=int8, **options)
    log = read_log(out / "metrics.jsonl")
    seconds = sum(row["seconds"] for row in log) + read_record(out / "run.json").get("reference_seconds", 0)
    return seconds, log[0]["length"] * len(rows) * GROUP if work in SAMPLED else len(rows)


def theirs(work, model, rows, side, out, changes):
    import trl
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoProcessor, AutoTokenizer, TrainerCallback

    batch = SIZES[work][1] * (GROUP if work in SAMPLED else 1)
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "num_train_epochs": 1, "logging_steps": 1}
    micro = min(batch, 8) if side == "trl-default" else 1
    options["per_device_train_batch_size"] = micro
    if side != "trl-default":
        dtype = torch.bfloat16 if side.endswith("bf16") else torch.float32
        options |= {
            "bf16": side.endswith("bf16"),
            "gradient_checkpointing": False,
            "model_init_kwargs": {"dtype": dtype},
        }
    options |= {key: yaml.safe_load(value) for key, value in changes.items()}
    options.setdefault("gradient_accumulation_steps", batch // options["per_device_train_batch_size"])
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    common = {"train_dataset": Dataset.from_list(rows), "peft_config": lora}
    if work == "episodes":  # The model writes its calls as Qwen does.
        common["processing_class"] = AutoTokenizer.from_pretrained(model, padding_side="left")
        common["processing_class"].response_template = trl.chat_template_utils.qwen3_template
        common["environment_factory"], options["max_tool_calling_iterations"] = load_plugin(OFFICE), 4
    elif work == "images":  # As in Tiltyard, the tower stays frozen.
        common["processing_class"] = AutoProcessor.from_pretrained(model, backend="pil", do_image_splitting=False)
        common["train_dataset"] = common["train_dataset"].cast_column("image", Image())
        lora.target_modules, options["max_length"] = r".*text_model.*_proj", None
    if work in SAMPLED:
        options |= {
            "num_generations": GROUP,
            "max_completion_length": NEW_TOKENS,
            "temperature": 0.9,
            "top_p": 0.95,
        }
        trainer = trl.GRPOTrainer(
            model, variety if work == "grpo" else apart, args=trl.GRPOConfig(out, **options), **common
        )
    elif work == "dpo":
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(out, **options), **common)
    else:
        trainer = trl.SFTTrainer(model, args=trl.SFTConfig(out, **options), **common)
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(round(time.perf_counter() - began, 1))

    trainer.add_callback(Clock())
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    NOTES["step_ends"] = ends  # These tell compiling, which is paid once, from the steps after it.
    return seconds, trainer.state.log_history[0]["completions/mean_length"] * batch if work in SAMPLED else len(rows)


def sampling(rows, side):
    """Neither side stops early, so both write the same number of tokens."""
    from tiltyard.contestants.resolve import open_contestant
    from tiltyard.contestants.settings import AnswerSettings
    from tiltyard.engine.sampling.distribution import Sampling
    from tiltyard.engine.sampling.request import Request
    from tiltyard.engine.sampling.sampler import Sampler, complete

    bf16, chats = side.endswith("bf16"), [row["prompt"] for row in rows for _ in range(GROUP if rows[1:] else 1)]
    if side.startswith("tiltyard"):
        settings = AnswerSettings(cpu=True, precision=precision_of(side), int8=side.endswith("int8"))
        model = open_contestant(MODEL, "model", settings).model
        sampling = Sampling(NEW_TOKENS, [], 0.9, top_p=0.95)
        requests = [Request(model.renderer.prompt(chat), seed, sampling) for seed, chat in enumerate(chats)]
        sampler = Sampler(model)
        list(complete(sampler, [Request([1], 0, Sampling(3, []))]))  # This packs the weights. llama.cpp warms up too.
        COUNTS.clear()
        began = time.perf_counter()
        count = sum(len(tokens) for _, tokens in complete(sampler, requests))
    else:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if bf16 else torch.float32)
        model.generation_config.eos_token_id = None
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        options = {"do_sample": True, "temperature": 0.9, "top_p": 0.95, "top_k": 0, "max_new_tokens": NEW_TOKENS}
        began = time.perf_counter()
        count = model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :].numel()
    return time.perf_counter() - began, count


def llama_cpp(rows, side, out, changes):
    """llama.cpp's own benchmark, on a GGUF export. It draws no tokens, and all its rows share one prompt."""
    from transformers import AutoTokenizer

    chats, kind = [row["prompt"] for row in rows], side.removeprefix("llama.cpp-")
    prompts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompt, count = sum(map(len, prompts)) // len(prompts), len(rows) * (GROUP if rows[1:] else 1)
    tiltyard.export(MODEL, out, gguf_type=kind)
    sizes = {"-npp": prompt, "-ntg": NEW_TOKENS, "-npl": count, "-c": count * 512, "-t": torch.get_num_threads()}
    command = ["llama-batched-bench", "-m", out / f"model-{kind}.gguf", "-pps", "--output-format", "jsonl"]
    command += [str(word) for pair in (sizes | changes).items() for word in pair if word != ""]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    NOTES["peak"] = math.nan  # This process's is the export's, and a child's starts from that.
    return json.loads(next(line for line in lines if line.startswith("{")))["t"], count * NEW_TOKENS


def count_products(counts):
    """Operations in products with the model's own weights. Attention and the adapter are left out."""
    from tiltyard.engine.model import LanguageModel
    from tiltyard.engine.sampling.c_step import CStep

    hidden = LanguageModel.hidden

    def counting(policy, tokens, positions, attend, keep, *rest):
        passes = 2 if torch.is_grad_enabled() else 1
        counts.append(2 * passes * (BODY * len(tokens) + HEAD * len(keep)))
        return hidden(policy, tokens, positions, attend, keep, *rest)

    def counting_step(c_step, step, *rest):
        counts.append(2 * (BODY + HEAD) * len(step.ids))
        return in_c(c_step, step, *rest)

    in_c = CStep.logits
    LanguageModel.hidden = counting
    CStep.logits = counting_step


def main(work, side, source, scratch, steps):
    gc.set_threshold(200_000, 20, 20)  # As Tiltyard's command line does. It speeds the peers up too.
    side, _, text = side.partition(":")
    changes = dict(pair.split("=") for pair in text.split(",") if pair)
    rows, out = make_rows(work, source)[: int(steps) * SIZES[work][1] or None], Path(scratch) / "run"
    model = VIEWER if work == "images" else MODEL
    if work == "episodes":
        model = str(tiltyard.export(source, Path(scratch) / "warm", drift=False).out)
    if side == "tiltyard":
        count_products(COUNTS)
    if side.startswith("llama.cpp"):
        seconds, units = llama_cpp(rows, side, out, changes)
    elif work.startswith("sample"):
        seconds, units = sampling(rows, side)
    elif side.startswith("tiltyard"):
        seconds, units = ours(work, model, rows, side, out)
    else:
        seconds, units = theirs(work, model, rows, side, out, changes)
    peak = peak_memory() / 1e9
    figures = {"seconds": seconds, "rate": units / seconds, "peak": peak, "unit": sum(COUNTS) / units}
    print("\n" + json.dumps(figures | NOTES))


if __name__ == "__main__":
    NEW_TOKENS = int(sys.argv.pop())
    main(*sys.argv[1:])
