import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from forks import on_two_ranks
from robot import stores
from safetensors.torch import save_file

from tiltyard import robot
from tiltyard.cli.main import main
from tiltyard.core.errors import Interrupted, TiltyardError
from tiltyard.core.storage import read_record
from tiltyard.robot.policy.poses import format_poses
from tiltyard.robot.settings import TrainSettings
from tiltyard.robot.training.batches import BatchLoader
from tiltyard.robot.training.objective import ImitationObjective, tristage_schedule
from tiltyard.robot.training.sources import open_data
from tiltyard.training.muon import StackedMuon

ACCURACY = "val-losses/mean/traj_pos_acc_001"


def same(one, other):
    ours, theirs = tiny.weights(one), tiny.weights(other)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def test_a_stopped_run_resumes_to_the_unbroken_runs_bits(store, tmp_path, monkeypatch):
    options = {"train_iters": 7, "val_freq": 3, "use_ema": True, "lr_scheduler": "cosine", "eval_data_dir": store}
    options |= {"lv2_batch_size": 2, "chunk_size": 2, "keypose_only": False}
    stores.train(store, tmp_path / "whole", **options)
    after_step = ImitationObjective.after_step
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            ImitationObjective,
            "after_step",
            lambda own, done: (after_step(own, done), done == 4 and signal.raise_signal(signal.SIGINT)),
        )
        stores.train(store, tmp_path / "cut", **options)
    stores.train(store, tmp_path / "moved", checkpoint=tmp_path / "cut/last.pth", **options)
    stores.train(
        store, tmp_path / "cut", checkpoint=tmp_path / "cut/last.pth", num_workers=3, memory_limit=0, **options
    )
    for name in ("cut", "moved"):
        assert same(tmp_path / "whole", tmp_path / name)
        assert tiny.column(tmp_path / name, "loss") == tiny.column(tmp_path / "whole", "loss")
    assert same(tmp_path / "whole/checkpoints/best", tmp_path / "cut/checkpoints/best")
    with pytest.raises(TiltyardError, match=r"lr was 0\.001"):
        stores.train(store, tmp_path / "cut", lr=0.5, **options)
    with pytest.raises(TiltyardError, match="training data changed"):
        stores.train(stores.write(tmp_path / "other.zarr", stores.arrays(seed=1)), tmp_path / "cut", **options)


def test_the_originals_spelling_trains_and_eval_only_repeats_its_metrics(store, tmp_path, cli):
    options = stores.options(store, None, eval_data_dir=store, base_log_dir=tmp_path, exp_log_dir="a", run_log_dir="b")
    del options["out"]
    options |= {"use_ema": "Yes", "keypose_only": "F", "pre_tokenize": 0, "checkpoint": "None", "custom_img_size": 48}
    code, out, err = cli("robot", "train", *flags(options), "--json")
    assert code == 0, err
    settings = read_record(tmp_path / "a/b/run.json")["settings"]
    assert [settings[name] for name in ("use_ema", "keypose_only", "pre_tokenize")] == [True, False, False]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    again = robot.train(
        eval_only=True, eval_data_dir=store, checkpoint=tmp_path / "a/b/best.pth", batch_size_val=3, cpu=True
    )
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert again.validation.keys() == {"mean", "lift", "push"}
    for task, figures in json.loads(out)["validation"].items():
        assert figures == pytest.approx({name: again.validation[task][name] for name in figures}, abs=1e-5)
    with pytest.raises(TiltyardError, match="embedding_dim was 24 and is now 48"):
        robot.train(eval_only=True, eval_data_dir=store, checkpoint=tmp_path / "a/b", embedding_dim=48)


def test_snapshots_are_the_moving_average_and_best_follows_accuracy(store, tmp_path, monkeypatch):
    accuracies = iter([0.9, 0.2, 0.5, 0.5, 0.1])
    monkeypatch.setattr(ImitationObjective, "evaluate", lambda _: {ACCURACY: next(accuracies, 0)})
    stores.train(store, tmp_path / "ema", train_iters=4, val_freq=1, interm_ckpt_freq=1, use_ema=True)
    stores.train(store, tmp_path / "raw", train_iters=4, interm_ckpt_freq=1)
    average = 0
    for step in range(4):
        decay = 1 - (1 + max(0, step - 1)) ** (-2 / 3)
        average = (
            decay * average + (1 - decay) * tiny.weights(tmp_path / f"raw/checkpoints/interm{step + 1}")["head.arms"]
        )
    assert torch.allclose(tiny.weights(tmp_path / "ema")["head.arms"], average, atol=1e-7)
    assert not same(tmp_path / "ema", tmp_path / "raw")
    assert same(tmp_path / "ema/checkpoints/best", tmp_path / "ema/checkpoints/interm3")


def test_schedules(store, tmp_path):
    assert [tristage_schedule(step) * 2e-5 for step in (0, 1250, 2500, 7500, 28_750, 50_000, 10**6)] == pytest.approx(
        [2e-6, 1.1e-5, 2e-5, 2e-5, 1.5e-5, 1e-5, 1e-5]
    )
    for name, rates in (
        ("constant", [1e-3] * 3),
        ("cosine", [1e-3, 7.5e-4, 2.5e-4]),
        ("tristage_flower", [2e-6, 2.0072e-6, 2.0144e-6]),
    ):
        assert tiny.column(
            stores.train(store, tmp_path / name, train_iters=3, lr_scheduler=name).out, "lr"
        ) == pytest.approx(rates)


def test_padding_counts_for_nothing_and_a_still_axis_divides_by_nothing(tmp_path):
    rows = stores.arrays(4) | {"valid": np.array([[1, 1, 1], [1, 0, 0]] * 2, bool)}
    rows["action"][..., 2] = 0.25
    for name, padding in (("one", 0), ("other", 99)):
        rows["action"][~rows["valid"], :, :3] = padding
        path = stores.write(tmp_path / f"{name}.zarr", rows)
        stores.train(path, tmp_path / name, keypose_only=False, workspace_normalizer_buffer=0, lr=0)
    assert tiny.column(tmp_path / "one", "loss") == tiny.column(tmp_path / "other", "loss")
    # An untrained gripper's loss is near log 2 a step. Counting the padding would give two thirds of that.
    assert tiny.column(tmp_path / "one", "gripper_loss")[0] == pytest.approx(np.log(2), abs=0.1)
    found = robot.Policy.load(tmp_path / "one").act(stores.observation(rows))
    assert found[..., 2] == pytest.approx(0.25, abs=0.002)
    save_file(
        {name: part for name, part in tiny.weights(tmp_path / "one").items() if name != "bounds"},
        tmp_path / "one/model.safetensors",
    )
    with pytest.raises(TiltyardError, match=r"Missing key.*bounds"):
        robot.Policy.load(tmp_path / "one")


@pytest.mark.parametrize("spelling", ["quat_wxyz", "euler"])
def test_a_rotation_format_changes_only_the_spelling(store, tmp_path, spelling):
    rows = stores.arrays()
    spelt = rows | {
        name: format_poses(torch.from_numpy(rows[name]), spelling).numpy() for name in ("action", "proprioception")
    }
    options = {"relative_action": True, "keypose_only": False, "lr": 0}
    plain = stores.train(store, tmp_path / "plain", **options)
    other = stores.train(
        stores.write(tmp_path / "a.zarr", spelt), tmp_path / "other", rotation_format=spelling, **options
    )
    assert other.loss == pytest.approx(plain.loss, rel=1e-4)
    wanted = robot.Policy.load(plain.out).act(stores.observation(rows), seed=1)
    found = robot.Policy.load(other.out).act(stores.observation(spelt), seed=1)
    signs = np.sign(found[..., 3:4] * wanted[..., 6:7]) if spelling == "quat_wxyz" else 1
    found[..., 3:-1] *= signs
    assert found == pytest.approx(format_poses(torch.from_numpy(wanted), spelling).numpy(), abs=1e-3)


def test_stored_changes_take_priority(tmp_path):
    rows = stores.arrays(4)
    rows["rel_action"] = rows["action"] * np.array([0.1] * 3 + [1] * 5, np.float32)
    out = stores.train(
        stores.write(tmp_path / "a.zarr", rows), tmp_path / "run", relative_action=True, keypose_only=False
    ).out
    assert tiny.weights(out)["bounds"][1].numpy() == pytest.approx(rows["rel_action"][..., :3].max((0, 1, 2)) + 0.04)


def test_one_compiled_graph_and_micro_batches_give_the_plain_losses(store, tmp_path, monkeypatch):
    options = {"dropout": 0, "num_branch_attn_layers": 0, "relative_action": True}
    wanted = tiny.column(stores.train(store, tmp_path / "plain", **options).out, "loss")
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    stores.train(store, tmp_path / "compiled", use_compile=True, **options)
    assert len(graphs) == 1 and tiny.column(tmp_path / "compiled", "loss") == pytest.approx(wanted, rel=1e-5)

    def cramped(own, batch, loss=ImitationObjective.loss):
        if len(batch[1]) > 1:
            raise torch.OutOfMemoryError
        return loss(own, batch)

    monkeypatch.setattr(ImitationObjective, "loss", cramped)
    assert tiny.column(stores.train(store, tmp_path / "cut", **options).out, "loss") == pytest.approx(wanted, rel=1e-4)


def test_two_ranks_give_one_process_with_twice_the_batch(store, tmp_path):
    options = stores.options(store, tmp_path / "two", dropout=0, eval_data_dir=store, use_ema=True, train_iters=4)
    words = flags(options | {"batch_size": 2, "batch_size_val": 3, "num_workers": 1})
    for code, _, err in on_two_ranks(main, ["robot", "train", *map(str, words)], logs=tmp_path):
        assert code == 0, err
    robot.train(**options | {"out": tmp_path / "one"})
    for name in ("loss", "grad_norm", "eval_loss", "val-loss/push/traj_pos_l2"):
        assert tiny.column(tmp_path / "two", name) == pytest.approx(tiny.column(tmp_path / "one", name), rel=1e-3)


def test_a_target_with_two_modes_gives_both_and_not_their_mean(tmp_path):
    rows = {name: array.repeat(16, 0) for name, array in stores.arrays(1, steps=1).items()}
    rows["action"][:, 0, 0, 0] = [-0.2, 0.2] * 8
    bare = {f"num_{part}_attn_layers": 0 for part in ("vis_instr", "proprio", "shared", "branch")}
    options = {
        "batch_size": 4,
        "lv2_batch_size": 16,
        "lr": 1e-2,
        "lr_scheduler": "cosine",
        "dropout": 0,
        "augment": False,
    }
    stores.train(stores.write(tmp_path / "a.zarr", rows), tmp_path / "run", train_iters=150, **bare, **options)
    policy = robot.Policy.load(tmp_path / "run")
    found = np.array([policy.act(stores.observation(rows), seed=seed, steps=8)[0, 0, 0] for seed in range(40)])
    assert min((abs(found - mode) < 0.04).sum() for mode in (-0.2, 0.2)) >= 8 and (abs(found) < 0.1).sum() <= 2


def test_a_policy_stands_alone_and_explains_a_wrong_observation(store, tmp_path):
    stores.train(store, tmp_path / "run", model_type="denoise2d", denoise_model="ddim")
    (tmp_path / "copy").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "run" / name, tmp_path / "copy")
    rows, policy = stores.arrays(), robot.Policy.load(tmp_path / "copy")
    seen = {"rgb": rows["rgb"][0], "proprioception": rows["proprioception"][0, -1], "instruction": "lift it"}
    wanted = robot.Policy.load(tmp_path / "run").act(stores.observation(rows), seed=3)
    assert np.array_equal(policy.act(robot.Observation(**seen), seed=3), wanted)
    for name, value, message in (
        ("rgb", seen["rgb"].transpose(0, 2, 3, 1), r"rgb has shape \(1, 32, 32, 3\)"),
        ("rgb", seen["rgb"] / 255, "Give uint8"),
        ("proprioception", seen["proprioception"] * 2, "no unit quaternion"),
        ("instruction", " ", "must be a sentence"),
    ):
        with pytest.raises(TiltyardError, match=message):
            policy.act(robot.Observation(**seen | {name: value}))
    with pytest.raises(TiltyardError, match="knows 2 noise levels"):
        policy.act(robot.Observation(**seen), steps=3)


def test_a_dry_run_counts_the_steps_and_writes_nothing(store, tmp_path, cli):
    options = stores.options(store, tmp_path / "run", train_iters=9)
    code, out, _ = cli("robot", "train", *flags(options), "--dry-run", "--json")
    assert (code, json.loads(out)["steps"], any(tmp_path.iterdir())) == (0, 9, False)


def test_a_continued_run_keeps_its_optimiser_and_rates(store, tmp_path):
    own = {"optimizer": "muon", "lr": 4e-3, "wd": 0}
    stores.train(store, tmp_path / "whole", train_iters=4, **own)
    stores.train(store, tmp_path / "half", **own)
    rest = {"train_data_dir": store, "checkpoint": tmp_path / "half", "train_iters": 4, "batch_size": 4, "cpu": True}
    robot.train(out=tmp_path / "rest", **rest)
    assert same(tmp_path / "rest", tmp_path / "whole")
    with pytest.raises(TiltyardError, match="optimizer was 'muon'"):
        robot.train(out=tmp_path / "other", optimizer="adamw", **rest)


def test_the_small_preset_is_named_on_a_processor_and_gives_way_to_flags(store, tmp_path, cli):
    given = ["--train_data_dir", store, "--text_encoder", "scratch", "--train_iters", 1, "--cpu", "--batch_size", 2]
    code, _, err = cli("robot", "train", *given, "--backbone", "scratch", "--out", tmp_path / "large")
    assert code == 0 and "--preset small" in err.splitlines()[0]
    code, _, err = cli("robot", "train", *given, "--preset", "small", "--lr", 1e-4, "--out", tmp_path / "small")
    assert code == 0 and "--preset small" not in err
    settings = read_record(tmp_path / "small/run.json")["settings"]
    assert [settings[name] for name in ("embedding_dim", "keypose_only", "lr", "batch_size")] == [64, False, 1e-4, 2]


@pytest.mark.parametrize("stored_changes", [False, True])
def test_shaking_moves_an_arms_history_as_one_and_leaves_its_goal_in_place(store, tmp_path, stored_changes):
    settings = TrainSettings(**stores.options(store, tmp_path, keypose_only=False, shake=0.01))
    rows, network = open_data(settings)[0], stores.network(relative_action=True)
    if stored_changes:
        rows.in_memory["rel_action"] = network.target_actions(rows.in_memory)
    batches = BatchLoader(rows, network, settings)
    loaded, clean = batches.load(range(len(rows)), 0), batches.load(range(len(rows))).arrays
    assert torch.equal(clean["proprioception"], rows.in_memory["proprioception"])
    moved = loaded.arrays["proprioception"] - clean["proprioception"]
    assert 0.005 < moved[..., :3].std() < 0.02 and not moved[..., 3:].any()
    assert torch.allclose(moved, moved[:, :1], atol=1e-6)
    inputs, targets = batches.prepare(loaded)
    reached = inputs.history[:, -1:, :, :3] + targets.actions[..., :3].cumsum(1)
    assert torch.allclose(reached, clean["action"][..., :3], atol=1e-6)


@pytest.mark.parametrize("pcd", [False, True])
def test_shifting_slides_the_scene_the_arms_and_their_goals_together(tmp_path, pcd):
    arrays = stores.arrays(views=2, arms=2)
    store = stores.write(tmp_path / "a.zarr", arrays | ({"pcd": stores.cloud(arrays)} if pcd else {}))
    options = stores.options(store, tmp_path / "run", keypose_only=False, bimanual=True, augment=False, shift=0.1)
    settings = TrainSettings(**options)
    batches = BatchLoader(open_data(settings)[0], stores.network(views=2, bimanual=True), settings)

    def places(step):
        inputs, targets = batches.prepare(batches.load(range(10), step))
        parts = inputs.points[:, :3].movedim(1, -1), inputs.history[..., :3], targets.actions[..., :3]
        return torch.cat([part.flatten(1, -2) for part in parts], 1)

    clean, moved = places(None), places(0) - places(None)
    assert torch.allclose(moved, moved[:, :1], atol=1e-3) and torch.equal(clean, places(None))
    assert 0.05 < moved.abs().max() < 0.101 and moved[:, 0, 0].std() > 0.02 and moved[..., 2].abs().max() < 1e-6
    with pytest.raises(TiltyardError, match="denoise2d sees none"):
        robot.train(**options, model_type="denoise2d")


def test_stacked_muon_takes_the_steps_of_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((16, 16), (16, 16), (16, 32), (32, 16))]
    ours, theirs = ([one.clone().requires_grad_() for one in start] for _ in range(2))
    optimizers = StackedMuon(ours, 0.1), torch.optim.Muon(theirs, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.04 * (other - first).norm()  # torch's works in bf16.


def test_a_checkpoint_may_be_missing_only_if_it_is_the_runs_own(store, tmp_path, capsys):
    for missing in ("typo", "typo/last.pth", "typo/best.pth"):
        with pytest.raises(TiltyardError, match=r"typo.* does not exist"):
            stores.train(store, tmp_path / "run", checkpoint=tmp_path / missing)
    assert not (tmp_path / "run").exists()
    assert stores.train(store, tmp_path / "run", checkpoint=tmp_path / "run/last.pth", train_iters=1).steps == 1
    assert "does not exist yet" in " ".join(capsys.readouterr().err.split())
