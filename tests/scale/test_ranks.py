"""Real processes, joined by gloo on this machine."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from scale import jobs

from tiltyard.cli.main import main
from tiltyard.core.storage import read_log, read_record

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
JOBS = [
    *(f"{job}-llama-{mode}" for job in ("sft", "full", "dpo", "own", "grpo", "grpo_kl") for mode in ("ddp", "fsdp")),
    *("sft-hybrid-fsdp", "grpo-hybrid-fsdp", "full-experts-fsdp", "pretrain-llama-ddp", "episodes-llama-ddp"),
    "pretrain-llama-fsdp",
]


def start(*words):
    command = [*TORCHRUN, *map(str, words)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def two_ranks(*words):
    return start("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *words)


def ended(process):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.terminate()
    return process.returncode, out, err


def assert_same(one, other, atol=2e-5):
    for name in ("loss", "grad_norm", "eval_loss"):
        assert tiny.column(one, name) == pytest.approx(tiny.column(other, name), rel=1e-3, abs=1e-6)
    ours, theirs = tiny.weights(one), tiny.weights(other)
    assert ours.keys() == theirs.keys()
    # Adam turns a gradient that is all rounding into a full step, so single numbers may stray.
    assert max((ours[name] - theirs[name]).abs().mean() for name in ours) < atol


def cut_back(run, to):
    shutil.copytree(run, to)
    shutil.rmtree(to / "checkpoints/step-00000004")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for architecture in ("llama", "hybrid", "experts"):
        tiny.save_model(root / architecture, architecture)
    (root / "grown").symlink_to(root / "llama")
    jobs.run(root, "full-grown-one")
    cut_back(root / "full-grown-one", root / "full-grown-fsdp")
    code, _, err = ended(two_ranks(jobs.__file__, root, *JOBS, "full-grown-fsdp", "mixed-llama-fsdp"))
    assert code == 0, err[-5000:]
    return root


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_give_the_weights_and_the_duel_of_one(root, name):
    """Batches are uneven, and in GRPO one rank's groups all tie."""
    single = f"{name.rpartition('-')[0]}-one"
    jobs.run(root, single)
    assert_same(root / name, root / single)
    split = name.endswith("fsdp")
    assert tiny.column(root / name, "dtensors")[0] == split
    assert tiny.column(root / name, "held")[0] == pytest.approx(0.5 if split else 1, abs=0.01)
    for side in ("challenger", "king"):
        ours, theirs = (
            {row["id"]: row["score"] for row in read_log(root / run / f"duel/{side}.jsonl")} for run in (name, single)
        )
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_bf16_weights_and_an_fp32_adapter_are_split_together(root):
    jobs.run(root, "mixed-llama-one")
    ours, theirs = (tiny.column(root / f"mixed-llama-{mode}", "loss") for mode in ("fsdp", "one"))
    assert ours == pytest.approx(theirs, rel=2e-2)


def test_a_checkpoint_resumes_at_another_world_size(root):
    assert tiny.column(root / "full-grown-fsdp", "dtensors") == [1, 1]
    assert_same(root / "full-grown-fsdp", root / "full-grown-one")
    assert len(read_record(root / "full-llama-fsdp/checkpoints/step-00000002/state.json")["shards"]) == 2
    cut_back(root / "full-llama-fsdp", root / "shrunk")
    jobs.full(root / "llama", root / "shrunk", False)
    assert tiny.column(root / "shrunk", "dtensors") == [1, 1]
    assert_same(root / "shrunk", root / "full-llama-fsdp")


def test_a_killed_rank_ends_the_job_and_two_nodes_take_it_up(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums())
    words = ["sft", "--model", llama, "--data", data, "--max-steps", 120, "--save-steps", 5, "--holdout", 0, "--out"]
    job = two_ranks("-m", "--", "tiltyard", *words, tmp_path / "run")
    while job.poll() is None and not any(tmp_path.glob("run/checkpoints/step-*")):
        time.sleep(0.01)
    next(one for one in psutil.Process(job.pid).children() if one.environ()["RANK"] == "1").send_signal(signal.SIGKILL)
    assert ended(job)[0] != 0 and not (tmp_path / "run/adapter_config.json").exists()

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    nodes = [start(*meeting, f"--node-rank={at}", "-m", "--", "tiltyard", *words, tmp_path / "run") for at in (0, 1)]
    (first, out, err), second = map(ended, nodes)
    assert (first, err.count("Resuming after step"), out.count("Trained 120 steps")) == (0, 1, 1)
    assert (second[0], second[1], "Training on" in second[2]) == (0, "", False)
    assert main([*map(str, words), str(tmp_path / "one")]) == 0
    assert tiny.column(tmp_path / "run", "step") == list(range(1, 121))
    assert_same(tmp_path / "run", tmp_path / "one")


def test_an_error_on_a_further_rank_is_seen(llama, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef score(answer, reference):\n    return 1 / (1 - int(os.environ['RANK']))\n"
    )
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(4))
    words = ["--challenger", llama, "--king", llama, "--data", data, "--out", tmp_path / "duel", "--max-new-tokens", 2]
    code, _, err = ended(two_ranks("-m", "--", "tiltyard", "duel", *words, "--metric", f"{tmp_path}/own.py:score"))
    assert code != 0 and "rows.jsonl, line 2: the metric" in err


@pytest.mark.parametrize(
    ("variable", "flags", "relaunched"),
    [
        ("UNUSED", [], True),
        ("LOCAL_RANK", [], False),
        ("ALBEDO_NO_ACCELERATE", [], False),
        ("UNUSED", ["--cpu"], False),
    ],
)
def test_several_gpus_relaunch_the_command(monkeypatch, cli, variable, flags, relaunched):
    launched, words = [], ["sft", "--model", "m", "--data", "absent.jsonl", "--out", "o", *flags]
    monkeypatch.setenv(variable, "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("torch.distributed.run.run", lambda given: launched.append(given.nproc_per_node))
    cli(*words)
    assert launched == ["4"] * relaunched


def test_a_relaunched_recipe_keeps_its_exit_code(llama, tmp_path):
    data = str(tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(8)))
    duel = {"data": data, "king": str(llama), "metric": "loss"}
    recipe = {"out": str(tmp_path), "model": str(llama), "stages": [{"duel": duel}]}
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    script = "import torch; torch.cuda.device_count = lambda: 2; import tiltyard.__main__"
    done = subprocess.run([sys.executable, "-c", script, "run", path], env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("inconclusive"), "Traceback" in done.stderr) == (2, 1, False), (
        done.stderr
    )
