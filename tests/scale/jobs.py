"""Small training jobs, by name, and the functions that run them on each rank."""

import os
import signal

import tiny
import torch
from torch.distributed.tensor import DTensor

import tiltyard
from tiltyard.cli.main import main
from tiltyard.report import charts
from tiltyard.training.learner import Learner

STEADY = {"cpu": True, "schedule": "constant", "warmup": 0, "lr": 1e-3}


def sft(model, out, fsdp, steps=4, **options):
    """Thirteen rows in fours end the epoch on one row, which leaves a rank with nothing."""
    options = {
        "batch_size": 4,
        "holdout": 7,
        "micro_batch_tokens": 64,
        "save_steps": 2,
        "keep_checkpoints": 9,
    } | options
    tiltyard.sft(model, tiny.sums(20), out, max_steps=steps, fsdp=fsdp, **STEADY, **options)


def full(model, out, fsdp, steps=4):
    options = {"metric": "f1", "max_new_tokens": 5, "gradient_checkpointing": True, "keep_best": True}
    sft(model, out, fsdp, steps, full=True, **options)


def mixed(model, out, fsdp):
    sft(model, out, fsdp, precision="bf16")


def dpo(model, out, fsdp):
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums(12)]
    tiltyard.dpo(model, pairs, out, max_steps=3, batch_size=3, holdout=2, fsdp=fsdp, **STEADY)


def own(model, out, fsdp):
    """A user's loss, with a reference and a mean over tokens."""

    def loss(model, rows, reference, mean_length):
        totals = torch.stack([answer.sum() for (answer,) in tiltyard.logprobs(model, rows)])
        return (0.1 * (totals - reference[:, 0]) ** 2 - totals) / mean_length

    tiltyard.train(model, tiny.sums(12), out, loss=loss, max_steps=3, batch_size=3, holdout=2, fsdp=fsdp, **STEADY)


def every_other_group_ties(prompts, completion_ids):
    scores = tiny.low_tokens(completion_ids)
    return [score * (int(prompt.split()[2]) % 2) for prompt, score in zip(prompts, scores, strict=True)]


def grpo(model, out, fsdp, *changes):
    config = tiny.grpo_config(model, out) | {"rewards": {"functions": [every_other_group_ties]}}
    size = tiltyard.core.ranks.size()
    same = [f"trainer.gradient_accumulation_steps={8 // size}", f"trainer.fsdp={fsdp}", "trainer.learning_rate=1e-3"]
    tiltyard.grpo(config, [*same, "trainer.max_steps=3", *changes])


def grpo_kl(model, out, fsdp):
    grpo(model, out, fsdp, "grpo.beta=0.1", "grpo.num_iterations=2", "data.holdout=3")


def episodes(model, out, fsdp):
    changes = ["environment.class_path=worlds:Echo", "environment.max_turns=3", "rewards.functions=[]"]
    grpo(model, out, fsdp, *changes, "grpo.redraws=1", "data.holdout=3")


def pretrain(model, out, fsdp):
    rows = [{"text": f"{row['prompt']} {row['answer']}"} for row in tiny.sums(200)]
    options = {"config": model, "max_seq_len": 32, "optimizer": "adamw", "cache_dir": out.parent / "cache"}
    tiltyard.pretrain(rows, out, max_steps=3, batch_size=3, fsdp=fsdp, **STEADY, **options)


def run(root, name):
    """`name` is job-architecture-mode. The model is root/architecture, and the run goes to root/name."""
    job, architecture, mode = name.split("-")
    globals()[job](root / architecture, root / name, mode == "fsdp")


def note_sharding(update):
    def noted(learner, *rest):
        parts = [part for name, part in learner.objective.module.named_parameters() if ".layers." in name]
        share = sum((part.to_local() if isinstance(part, DTensor) else part).numel() for part in parts)
        figures = {"dtensors": sum(isinstance(part, DTensor) for part in parts) / len(parts)}
        return update(learner, *rest) | figures | {"held": share / sum(part.numel() for part in parts)}

    return noted


def run_all(root, names):
    """Run the jobs in turn, and log how much of the model this rank holds."""
    charts.curves = lambda *_, **__: ""  # Drawing would be most of the time.
    Learner._apply_gradient = note_sharding(Learner._apply_gradient)
    for name in names:
        run(root, name)


def main_until_rank_1_is_killed(words, after_steps):
    step = Learner.step

    def step_or_die(learner):
        if learner.done == after_steps and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return step(learner)

    Learner.step = step_or_die
    return main(words)
