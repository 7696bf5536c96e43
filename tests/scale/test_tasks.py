"""What every training command shares, on the commands that have objectives or rows of their own."""

import json
import os
import socket
import subprocess
import sys
from random import Random

import pytest
import tiny
import trajectories
from scale import commands

from tiltyard import agent

chess = pytest.importorskip("chess")
NAMES = ("board", "template", "agent-sft", "agent-dpo")


def random_game(seed):
    board, random = chess.Board(), Random(seed)
    for _ in range(10 + seed):
        board.push(random.choice(list(board.legal_moves)))
    return board.move_stack


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    from tiltyard.chess.data.notation import spell

    root = tmp_path_factory.mktemp("tasks")
    (root / "games.txt").write_text("".join(f"{spell(random_game(seed))}\n" for seed in range(9)))
    corpus = json.dumps(trajectories.trajectory(1)).replace("\\n", "\n")
    model = tiny.save_model(root / "model", tokenizer=tiny.make_tokenizer(tiny.CHATML, corpus=corpus))
    space = {"workspace": root, "profile": "open"}
    agent.import_traces(trajectories.write_trajectories(root / "traces", 8), **space)
    agent.pack(max_examples=8, **space)
    agent.dpo_pack(**space)
    steps = ["--max-steps", 3, "--batch-size", 3, "--warmup", 0, "--lr", 1e-3, "--precision", "fp32", "--cpu"]
    games = ["chess", "train", "--data", root / "games.txt", "--holdout", 2, "--width", 32, "--layers", 1, *steps]
    traces = ["--model", model, "--workspace", root, "--profile", "open"]
    words = {
        "board": [*games, "--out"],
        "template": [*games, "--preset", "template", "--out"],
        "agent-sft": ["agent", "sft", *traces, *steps, "--holdout", 0, "--out-dir"],
        "agent-dpo": ["agent", "dpo", *traces, *steps, "--holdout", 0, "--out-dir"],
        "agent-rl": ["agent", "rl", *traces, "--max-steps", 3, "--max-new-tokens", 2, "--holdout", 0, "--out-dir"],
        "pretrain": [
            "pretrain",
            "--data",
            root / "games.txt",
            "--params",
            "100k",
            "--cache-dir",
            root,
            *steps,
            "--out",
        ],
    }
    return lambda name, out: [*map(str, words[name]), str(out)]


@pytest.fixture(scope="module")
def runs(command, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    assert commands.run_all([command(name, root / "one" / name) for name in NAMES]) == 0

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = ["--main_process_ip=127.0.0.1", f"--main_process_port={free.getsockname()[1]}"]
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *meeting]
    on_two = json.dumps([command(name, root / "two" / name) for name in NAMES])
    words = [sys.executable, *accelerate, commands.__file__, on_two]
    done = subprocess.run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("Trained 3 steps")) == (0, len(NAMES)), done.stderr[-5000:]
    return root


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_under_accelerate_give_the_weights_of_one(name, runs):
    one, two = runs / "one" / name, runs / "two" / name
    for figure in ("loss", "grad_norm"):
        assert tiny.column(two, figure) == pytest.approx(tiny.column(one, figure), rel=1e-3)
    ours, theirs = tiny.weights(two), tiny.weights(one)
    assert max((ours[key] - theirs[key]).abs().mean() for key in theirs) < 5e-5


@pytest.mark.parametrize("name", [*NAMES, "agent-rl", "pretrain"])
def test_a_dry_run_counts_the_steps_and_writes_nothing(name, command, cli, tmp_path):
    code, out, err = cli(*command(name, tmp_path / "run"), "--dry-run", "--json")
    assert code == 0, err
    assert json.loads(out)["steps"] == 3 and not any(tmp_path.iterdir())
