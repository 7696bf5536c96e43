"""Real processes, joined by gloo on this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
import torch
from forks import on_two_ranks
from scale import jobs

from tiltyard.cli.main import main
from tiltyard.core.storage import read_log, read_record

pytestmark = pytest.mark.usefixtures("no_charts")

JOBS = [
    *(f"{job}-llama-{mode}" for job in ("sft", "full", "dpo", "own", "grpo", "grpo_kl") for mode in ("ddp", "fsdp")),
    *("sft-hybrid-fsdp", "grpo-hybrid-fsdp", "full-experts-fsdp", "pretrain-llama-ddp", "episodes-llama-ddp"),
    "pretrain-llama-fsdp",
]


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
    for code, _, err in on_two_ranks(jobs.run_all, root, [*JOBS, "full-grown-fsdp", "mixed-llama-fsdp"], logs=root):
        assert code == 0, err[-5000:]
    return root


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_give_the_weights_and_the_duel_of_one(root, name):
    """Batches are uneven, and in GRPO one rank's groups all tie."""
    single = f"{name.rpartition('-')[0]}-one"
    if not (root / single).exists():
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
    words = ["sft", "--model", llama, "--data", data, "--max-steps", 15, "--save-steps", 5, "--holdout", 0, "--out"]
    command = [*map(str, words), str(tmp_path / "run")]
    survivor, killed = on_two_ranks(jobs.main_until_rank_1_is_killed, command, 7, logs=tmp_path)
    assert (survivor[0], killed[0]) == (1, -signal.SIGKILL) and not (tmp_path / "run/adapter_config.json").exists()

    (first, out, err), second = on_two_ranks(main, command, logs=tmp_path, nodes=2)
    assert (first, err.count("Resuming after step"), out.count("Trained 15 steps")) == (0, 1, 1)
    assert (second[0], second[1], "Training on" in second[2]) == (0, "", False)
    assert main([*map(str, words), str(tmp_path / "one")]) == 0
    assert tiny.column(tmp_path / "run", "step") == list(range(1, 16))
    assert_same(tmp_path / "run", tmp_path / "one")


def test_an_error_on_a_further_rank_is_seen(llama, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef score(answer, reference):\n    return 1 / (1 - int(os.environ['RANK']))\n"
    )
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(4))
    words = ["--challenger", llama, "--king", llama, "--data", data, "--out", tmp_path / "duel", "--max-new-tokens", 2]
    words = ["duel", *map(str, words), "--metric", f"{tmp_path}/own.py:score"]
    (code, _, err), _ = on_two_ranks(main, words, logs=tmp_path)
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
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script, "run", path], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("inconclusive"), "Traceback" in done.stderr) == (2, 1, False), (
        done.stderr
    )
