"""The calls behind fixtures/stored-baec5b2, which the tests repeat there. They use public names alone."""

from pathlib import Path

from chess_engine import engine_at
from released.jobs import ADAPTER, SMALLEST, STEADY, grpo_sections
from robot import stores

import tiltyard
from tiltyard import chess, robot

ASKED = {"max_new_tokens": 24, "cpu": True}
# The release stored these free-form values as they were typed, or as HIDDEN where it knew the name.
SHOP = {"api_key": "decoy-in-a-stored-run", "bonus": 0.5}
PLAYED = {"environment": "plugins.py:Shop", "environment_kwargs": SHOP, "max_turns": 1}


def _encoder(out, steps):
    return tiltyard.sft("bert", "tickets.jsonl", out, max_steps=steps, holdout=9, **STEADY)


def _labels(out, steps):
    return tiltyard.sft("model", "tickets.jsonl", out, labels="auto", max_steps=steps, holdout=9, **ADAPTER, **STEADY)


def _schema(out, steps):
    options = {"schema": "schema.json", "holdout": 4, "max_new_tokens": 24}
    return tiltyard.sft("model", "orders.jsonl", out, max_steps=steps, **options, **ADAPTER, **STEADY)


def _kto(out, steps):
    return tiltyard.kto("model", "marked.jsonl", out, max_steps=steps, holdout=4, **ADAPTER, **STEADY)


def _reward(out, steps):
    return tiltyard.reward("model", "pairs.jsonl", out, max_steps=steps, holdout=8, **ADAPTER, **STEADY)


def _sft_with_environment(out, steps):
    options = {"holdout": 4, "max_new_tokens": 3}
    return tiltyard.sft("model", "rows.jsonl", out, max_steps=steps, **options, **PLAYED, **ADAPTER, **STEADY)


def _grpo_with_environment(out, steps):
    environment = {"class_path": "plugins.py:Shop", "kwargs": SHOP, "max_turns": 1}
    sections = grpo_sections(steps) | {"environment": environment}
    return tiltyard.grpo(sections, ["model.name=model", f"trainer.output_dir={out}"])


def _chess_with_teacher(out, steps):
    shape = {"width": 32, "layers": 1, "heads": 1, "mlp": 8}
    teaching = {"teacher": engine_at(Path("engine").resolve()), "cache_dir": "cache", "positions": 40}
    try:
        return chess.train("games.txt", out, max_steps=steps, holdout=2, **shape, **teaching, **STEADY)
    finally:
        Path("engine").unlink()  # It holds the path of this Python.


def _lerobot(out, steps):
    return robot.train(**stores.options("arm", out, train_iters=steps, holdout=2, **SMALLEST))


TRAINING = {
    "encoder": _encoder,
    "labels": _labels,
    "schema": _schema,
    "kto": _kto,
    "reward": _reward,
    "sft-environment": _sft_with_environment,
    "grpo-environment": _grpo_with_environment,
    "chess-teacher": _chess_with_teacher,
    "lerobot": _lerobot,
}
# The rows that each trained model is asked about.
QUESTIONS = {"encoder": "tickets.jsonl", "labels": "tickets.jsonl", "schema": "orders.jsonl"}


def distill(url, out, steps):
    options = {"labels": "auto", "holdout": 6, "max_steps": steps}
    return tiltyard.distill(f"{url}#paid", "model", "tickets.jsonl", out, **options, **ADAPTER, **STEADY)


def tune(out, minutes):
    return tiltyard.tune("model", "rows.jsonl", out, minutes=minutes, max_steps=4, holdout=4, **ADAPTER, cpu=True)


def predict(name, out):
    return tiltyard.predict(name, QUESTIONS[name], out, limit=4, **ASKED)


def duel_with_environment():
    return tiltyard.duel("kto", "model", "rows.jsonl", "duel", limit=4, max_new_tokens=3, cpu=True, **PLAYED)


def duel_by_reward():
    options = {"metric": "reward:reward", "limit": 4, "max_new_tokens": 3, "cpu": True}
    return tiltyard.duel("kto", "model", "rows.jsonl", "duel-by-reward", **options)


def recipe(stages=2):
    environment = {"class_path": "plugins.py:Shop", "kwargs": SHOP, "max_turns": 1}
    grpo = {"grpo": grpo_sections(1) | {"environment": environment}}
    duel = {"duel": {"king": "model", "data": "rows.jsonl", "limit": 4, "max_new_tokens": 3, "cpu": True, **PLAYED}}
    return tiltyard.run({"out": "recipe", "model": "model", "stages": [grpo, duel][:stages]})


def act(folder):
    observation = robot.Observation([], [[0.1, 0.2, 0.0], [0.2, 0.4, 0.0]], "wave")
    return robot.Policy.load(folder, cpu=True).act(observation, seed=0).tolist()
