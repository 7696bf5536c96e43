"""Tiny jobs for the pretend device. None names a device or a precision, so each takes the best that there is."""

import shutil
from functools import partial
from pathlib import Path

import tiny
import torch
from chess_engine import engine_at
from models.test_images import questions, save_viewer
from released.jobs import ADAPTER, SMALLEST, SPACE, grpo_sections
from robot import stores
from transformers import AutoConfig, AutoModel

import tiltyard
from tiltyard import agent, chess, robot
from tiltyard.core.storage import read_log

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEPS = 3
HALFWAY = 1
LOOP = {
    "max_steps": STEPS,
    "eval_steps": 0,
    "batch_size": 2,
    "holdout": 0,
    "lr": 3e-3,
    "schedule": "constant",
    "warmup": 0,
}
ADAPTED = LOOP | ADAPTER
ASKED = {"max_new_tokens": 3, "temperature": 0}
PLAYER = {"width": 32, "layers": 1, "heads": 1, "mlp": 8, "holdout": 2}


def write_inputs(folder):
    """Copy the released models and data into `folder`, and add the models that they lack."""
    shutil.copytree(FIXTURES / "stored-baec5b2", folder)
    for name in ("other", "chess", "robot", "sft", "space", "train.zarr"):
        shutil.copytree(FIXTURES / "stored-v1" / name, folder / name)
    for name in ("profile.yaml", "instructions.json"):
        shutil.copy(FIXTURES / "stored-v1" / name, folder)
    tiny.save_model(folder / "gpt2", "gpt2", n_layer=1)
    tiny.save_model(folder / "sliding", "sliding")
    tiny.save_model(folder / "hybrid", "hybrid")
    for kind in ("bert", "deberta"):
        save_encoder(folder / f"{kind}-start", kind)
    save_viewer("idefics3", folder / "viewer")
    (folder / "images").mkdir()
    questions(folder / "images", 2)
    engine_at(folder / "engine")
    return folder


def save_encoder(folder, kind):
    """Without dropout, whose draws differ between devices."""
    tokenizer = tiny.make_tokenizer(None)
    sizes = tiny.SMALL | {"num_hidden_layers": 1, "vocab_size": len(tokenizer), "max_position_embeddings": 64}
    config = AutoConfig.for_model(kind, **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def by_place(completions, **_):
    """A reward that differs within every group, whatever was sampled."""
    return [at % 2 for at in range(len(completions))]


def grpo(out):
    """Its first checkpoint is in the middle of a draw, and holds a reference that moves."""
    sections = grpo_sections(STEPS)
    sections["model"] = {"name": "model", "use_lora_adapters": False}
    sections["trainer"] |= {"output_dir": str(out), "cpu": False, "bf16": True}
    sections["trainer"] |= {"learning_rate": 3e-4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    sections["data"] |= {"holdout": 0}
    sections["generation"] = {"max_completion_length": 2, "num_generations": 4, "top_p": 0.3}
    sections["rewards"] = {"functions": ["pretend.jobs:by_place"]}
    sections["grpo"] |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    return tiltyard.grpo(sections)


def agent_stage(stage, out, **options):
    common = {"max_steps": STEPS, "holdout": 0, "max_seq_len": 1024, "lora_r": 2}
    return stage(model="model", out_dir=out, **common, **options, **SPACE)


def robot_train(data, out, **options):
    loop = {"train_iters": STEPS, "batch_size": 2, "cpu": False}
    return robot.train(**stores.options(data, out, **loop, **options, **SMALLEST))


TRAINING = {
    "sft": partial(tiltyard.sft, "model", "rows.jsonl", **ADAPTED | {"keep_best": True, "eval_steps": 1}),
    "sft, whole": partial(tiltyard.sft, "model", "rows.jsonl", full=True, gradient_checkpointing=True, **LOOP),
    "sft, tree path": partial(tiltyard.sft, "gpt2", "rows.jsonl", add_tokens="<new>", lora_r=2, **LOOP),
    "sft, labels": partial(tiltyard.sft, "model", "tickets.jsonl", labels="auto", **ADAPTED),
    "sft, schema": partial(tiltyard.sft, "model", "orders.jsonl", schema="schema.json", **ADAPTED),
    "sft, images": partial(tiltyard.sft, "viewer", "images/rows.jsonl", **ADAPTED),
    # Shuffled steps are sorted by length only where rows are padded, and a CPU pads none.
    "sft, encoder": partial(tiltyard.sft, "bert-start", "tickets.jsonl", shuffle=False, **LOOP),
    "dpo": partial(tiltyard.dpo, "model", "pairs.jsonl", **ADAPTED),
    "kto": partial(tiltyard.kto, "model", "marked.jsonl", **ADAPTED),
    "reward": partial(tiltyard.reward, "model", "pairs.jsonl", **ADAPTED),
    "reward, encoder": partial(tiltyard.reward, "bert-start", "pairs.jsonl", **LOOP),
    "distill": partial(tiltyard.distill, "other", "model", "rows.jsonl", loss="forward-kl", **ADAPTED),
    "distill, on policy": partial(
        tiltyard.distill, "other", "model", "rows.jsonl", loss="reverse-kl", max_new_tokens=2, **ADAPTED
    ),
    "grpo": grpo,
    "pretrain": partial(
        tiltyard.pretrain,
        "rows.jsonl",
        config="model",
        max_seq_len=16,
        optimizer="muon",
        cache_dir="corpora",
        **LOOP | {"holdout": 2},
    ),
    "chess train": partial(chess.train, "games.txt", **LOOP | PLAYER),
    "chess train, teacher": partial(
        chess.train,
        "games.txt",
        teacher="./engine",
        cache_dir="cache",
        positions=20,
        micro_batch_tokens=16,
        **LOOP | PLAYER,
    ),
    "robot train": partial(robot_train, "train.zarr", use_ema=True),
    "robot train, joints": partial(robot_train, "arm", holdout=2),
    "agent sft": partial(agent_stage, agent.sft, batch_size=1, lora_targets="q_proj"),
    "agent rl": partial(agent_stage, agent.rl, max_new_tokens=2, prompts=1, generations=2),
}
# After this many steps a run learns from its own games, which rounding may send another way.
COMPARABLE_STEPS = {"chess train, teacher": 1}


def predictions(model, data, out, **options):
    """Each row's answer and, where it has one, its confidence."""
    rows = read_log(tiltyard.predict(model, data, out / "answers.jsonl", limit=2, **ASKED | options).out)
    return [str(row["prediction"]) for row in rows] + [row["confidence"] for row in rows if "confidence" in row]


def scores(result):
    return [result.challenger, result.king]


def duel(challenger, data, out, **options):
    return scores(tiltyard.duel(challenger, "model", data, out, limit=3, **options))


def export(out):
    return [tiltyard.export("sft", out).drift.mean < 0.05]


def chat(out):
    talk = tiltyard.chat("model", max_new_tokens=2, temperature=0.9, top_p=0.5, top_k=2)
    return [talk.ask(message)[0].text for message in ("One?", "Two?")]


def act(out):
    return robot.Policy.load("robot").act(stores.observation(stores.arrays()), seed=0, steps=2).ravel().tolist()


def agent_duel(out):
    return scores(agent.duel(challenger="model", king="other", samples=1, turns=1, out=out, **ASKED, **SPACE))


def agent_chain(out):
    return [agent.chain(challenger="model", samples=1, turns=1, out=out, **ASKED, **SPACE).passed]


ANSWERING = {
    "predict": partial(predictions, "sft", "rows.jsonl"),
    "predict, labels": partial(predictions, "labels", "tickets.jsonl"),
    "predict, schema": partial(predictions, "schema", "orders.jsonl", max_new_tokens=24),
    "predict, images": partial(predictions, "viewer", "images/rows.jsonl"),
    "predict, encoder": partial(predictions, "encoder", "tickets.jsonl"),
    "chat": chat,
    "duel": partial(duel, "other", "rows.jsonl"),
    "duel, reward model": partial(duel, "kto", "rows.jsonl", metric="reward:reward", **ASKED),
    "export": export,
    "chess eval": lambda out: [str(chess.evaluate("chess", positions=2, games=0))],
    "chess duel": lambda out: scores(chess.duel("chess", "chess-teacher", out, pairs=1)),
    "robot act": act,
    "agent duel": agent_duel,
    "agent chain": agent_chain,
}
# A chess player computes in fp32 on every device.
ALWAYS_FP32 = ("chess eval", "chess duel")
