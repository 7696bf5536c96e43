"""The calls behind fixtures/stored-v1, which the tests repeat there. They use public names alone."""

from robot import stores

import tiltyard
from tiltyard import agent, chess, robot

STEADY = {"schedule": "constant", "warmup": 0, "lr": 1e-2, "cpu": True, "precision": "fp32", "batch_size": 4}
ADAPTER = {"lora_r": 2, "lora_targets": "q_proj,v_proj"}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "max_new_tokens": 6, "seed": 3, "cpu": True}
SPACE = {"workspace": "space", "profile": "profile.yaml"}
SMALLEST = {"embedding_dim": 12, "num_attn_heads": 1}


def grpo_sections(steps):
    trainer = {"learning_rate": 1e-2, "warmup_steps": 0, "lr_scheduler_type": "constant", "max_steps": steps}
    return {
        "model": {"use_lora_adapters": True, **ADAPTER},
        "trainer": trainer | {"report_to": "none", "bf16": False, "cpu": True},
        "data": {"provider": "rows.jsonl", "holdout": 4},
        "generation": {"max_completion_length": 6},
        "rewards": {"functions": ["plugins.py:low_tokens"]},
        # An odd step then ends in the middle of a draw, so its checkpoint holds the completions.
        "grpo": {"beta": 0.1, "num_iterations": 2},
    }


def _grpo(out, steps):
    return tiltyard.grpo(grpo_sections(steps), ["model.name=model", f"trainer.output_dir={out}"])


def _pretrain(out, steps):
    options = {"config": "model", "max_seq_len": 16, "optimizer": "adamw", "cache_dir": "corpora", "holdout": 4}
    return tiltyard.pretrain("rows.jsonl", out, max_steps=steps, **options, **STEADY)


def _chess(out, steps):
    shape = {"width": 8, "layers": 1, "heads": 1, "mlp": 8, "preset": "template", "tokenizer": "spelled", "context": 32}
    return chess.train("games.txt", out, max_steps=steps, holdout=2, **shape, **STEADY)


def _agent_rl(out, steps):
    options = {"max_new_tokens": 4, "holdout": 0, "lora_r": 1, "precision": "fp32", "cpu": True, "max_seq_len": 1024}
    return agent.rl(model="model", out_dir=out, max_steps=steps, **options, **SPACE)


TRAINING = {
    "sft": lambda out, steps: tiltyard.sft("model", "rows.jsonl", out, max_steps=steps, holdout=8, **ADAPTER, **STEADY),
    "dpo": lambda out, steps: tiltyard.dpo(
        "model", "pairs.jsonl", out, max_steps=steps, holdout=8, sft_weight=0.5, **ADAPTER, **STEADY
    ),
    "grpo": _grpo,
    "pretrain": _pretrain,
    "chess": _chess,
    "robot": lambda out, steps: robot.train(**stores.options("train.zarr", out, train_iters=steps, **SMALLEST)),
    "agent-rl": _agent_rl,
}


def recipe(**duel):
    sft = {"data": "rows.jsonl", "holdout": 0, "max_steps": 6, **ADAPTER, **STEADY}
    stages = [{"sft": sft}, {"grpo": grpo_sections(1)}, {"duel": {"data": "rows.jsonl", "cpu": True, **duel}}]
    return tiltyard.run({"out": "recipe", "model": "model", "stages": stages})


def duel(out="duel"):
    return tiltyard.duel("other", "model", "rows.jsonl", out, metric="plugins.py:size", limit=6, samples=2, **SAMPLED)


def judge(url):
    return tiltyard.judge("duel", base_url=url, limit=4)


def predict(out="answers.jsonl"):
    return tiltyard.predict("model", "rows.jsonl", out, limit=6, **SAMPLED)


def chat():
    talk = tiltyard.chat("model", **SAMPLED)
    return [talk.ask(message)[0].text for message in ("One?", "Two?")]


def pack():
    return agent.pack(max_examples=4, **SPACE)


def agent_duel(out="agent-duel"):
    sides = {"challenger": "model", "king": "plugins.py:reads"}
    return agent.duel(samples=2, turns=2, max_new_tokens=6, temperature=0.9, cpu=True, out=out, **sides, **SPACE)


def agent_judge(url):
    return agent.judge(run="agent-duel", base_url=url, limit=1, reference="recorded", **SPACE)
