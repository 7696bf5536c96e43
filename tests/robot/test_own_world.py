"""A user's Gymnasium environment, through the same commands as the built-in ones."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from robot import stores

from tiltyard import TiltyardError, robot
from tiltyard.arena.statistics.paired import compare
from tiltyard.core.hashing import seed_of
from tiltyard.core.storage import read_log, write_record
from tiltyard.robot.simulators.episode import _interpolate_poses
from tiltyard.robot.simulators.rollout import RolloutResult

SOURCE = (Path(__file__).parents[2] / "examples/robot/own_world.py").read_text()


def world(folder, old="", new=""):
    assert old in SOURCE
    (folder / "mine.py").write_text(SOURCE.replace(old, new) if old else SOURCE)
    return f"{folder / 'mine.py'}:Tile"


def without_a_simulator(monkeypatch, tasks, roll_out, **stand_ins):
    """Let `roll_out` decide a duel's episodes. It is given a policy's folder in place of the policy."""
    sentences = {task: [task] for task in tasks}
    stand_ins |= {
        "Policy.load": lambda folder, **_: folder,
        "rig_of": lambda *_: None,
        "_tasks_and_sentences": lambda *_: (dict.fromkeys(sentences, SimpleNamespace(code="", variant="")), sentences),
        "roll_out": roll_out,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(f"tiltyard.robot.simulators.evaluation.{name}", stand_in)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    robot.collect(folder / "data", tasks=world(folder), episodes=30, val_episodes=0, size=32)
    small = {"preset": "small", "text_encoder": "scratch", "cpu": True, "batch_size": 16, "warmup": 5}
    for name, steps in (("taught", 80), ("untaught", 1)):
        robot.train(train_data_dir=folder / "data/train.zarr", out=folder / name, train_iters=steps, **small)
    return folder


def test_its_expert_and_cameras_reach_the_store(trained):
    group = zarr.open_group(trained / "data/train.zarr", mode="r")
    rows = {name: group[name][:] for name in group}
    at = rows["action"][:, -1, 0, 2].argmin()  # This plan ends on the tile.
    tile = stores.cloud(rows)[at, 0][:, rows["rgb"][at, 0, 0] == 255].mean(1)
    assert tile == pytest.approx(rows["action"][at, -1, 0, :3], abs=0.015)
    assert json.loads((trained / "data/instructions.json").read_text()) == {"Tile": {"0": ["touch the red tile"]}}


def test_a_policy_that_learned_it_wins_and_a_change_to_its_code_is_another_duel(trained, tmp_path):
    sides, options = (trained / "taught", trained / "untaught", tmp_path / "duel"), {"episodes": 8, "max_steps": 48}
    result = robot.duel(*sides, tasks=world(tmp_path), **options)
    assert (result.verdict, result.king) == ("go", 0)
    with pytest.raises(TiltyardError, match="other data or settings"):
        robot.duel(*sides, tasks=world(tmp_path, "< HALF_TILE\n", "< 0.001\n"), **options)


def test_a_lost_task_withholds_the_go(tmp_path, monkeypatch):
    """The challenger succeeds at three tasks, and the king at the fourth. No policy or simulator is needed."""

    def roll_out(folder, rig, tasks, starts, settings, gifs):
        return [RolloutResult(start, (start.task == "lift") == (folder.name == "king"), 1, b"") for start in starts]

    without_a_simulator(monkeypatch, ["reach", "push", "pull", "lift"], roll_out, policy_hash=str)
    result = robot.duel(tmp_path / "challenger", tmp_path / "king", tmp_path / "duel", episodes=12)
    assert (result.verdict, result.challenger, result.king) == ("inconclusive", 0.75, 0.25)
    assert "worse on 1 slice: lift" in result.withheld


def test_a_duel_of_seeds_scores_each_side_by_all_its_trainings(trained, tmp_path):
    for side in ("taught", "untaught"):
        shutil.copytree(trained / side, tmp_path / side)
        shutil.copytree(trained / "taught", tmp_path / side / "seeds/2")
    sides, options = (tmp_path / "taught", tmp_path / "untaught"), {"episodes": 8, "max_steps": 48}
    with pytest.raises(TiltyardError, match="seeds/2 is not trained as far"):
        robot.duel(*sides, tmp_path / "duel", tasks=world(tmp_path), seeds=2, **options)
    shutil.copy(trained / "taught/run.json", tmp_path / "untaught")  # It now stands for an unlucky training.
    result = robot.duel(*sides, tmp_path / "duel", tasks=world(tmp_path), seeds=2, **options)
    assert result.seeds == [result.challenger] * 2 and result.king == result.challenger / 2 > 0
    assert len(read_log(tmp_path / "duel/challenger-2.jsonl")) == 8
    # The starts alone show a lead, but it comes from the king's luck.
    assert compare([one["score"] for one in read_log(tmp_path / "duel/king.jsonl")]).verdict == "go"
    assert result.verdict == "inconclusive"
    with pytest.raises(TiltyardError, match="seeds/3 does not exist"):
        robot.duel(*sides, tmp_path / "more", tasks=world(tmp_path), seeds=3, **options)


@pytest.mark.parametrize(
    ("kings", "paired"),
    [("abc", True), ("abx", False), ("xbc", False), ("acb", False), ("aaa", False), ("abC", False)],
)
def test_only_the_same_weights_and_settings_in_the_same_order_are_paired(tmp_path, monkeypatch, kings, paired):
    """A letter stands for a training's weights, and a capital for the same with another setting.

    The trainings differ widely, and each succeeds from 12 more of 40 starts as the challenger than as the king.
    """
    for side, letters in (("challenger", "abc"), ("king", kings)):
        for folder, letter in zip(("", "seeds/2", "seeds/3"), letters, strict=True):
            config = {"kind": "robot", "settings": {"dropout": letter.isupper()}, "layout": {}, "encoders": {}}
            write_record(tmp_path / side / folder / "config.json", config)
            write_record(tmp_path / side / folder / "run.json", {"step": 1})
            (tmp_path / side / folder / "model.safetensors").write_text(letter.lower())

    def roll_out(folder, rig, tasks, starts, settings, gifs):
        successes = {"2": 14, "3": 26}.get(folder.name, 2) + 12 * (settings.denoise_timesteps == 1)
        return [RolloutResult(start, start.number < successes, 1, b"") for start in starts]

    without_a_simulator(monkeypatch, ["reach"], roll_out)
    options = {"seeds": 3, "episodes": 40, "denoise_timesteps": 1, "king_timesteps": 5}
    result = robot.duel(tmp_path / "challenger", tmp_path / "king", tmp_path / "duel", **options)
    assert result.difference == pytest.approx(0.3)
    assert (result.verdict == "go", "compared with itself" in result.summary) == (paired, paired)


@pytest.mark.parametrize(("flags", "said"), [({}, "cannot continue another run"), ({"eval_only": True}, "one policy")])
def test_seeds_are_refused_where_they_would_be_one_training(trained, tmp_path, flags, said):
    store = trained / "data/train.zarr"
    with pytest.raises(TiltyardError, match=said):
        robot.train(
            train_data_dir=store, eval_data_dir=store, out=tmp_path, checkpoint=trained / "taught", seeds=2, **flags
        )


def test_eval_keeps_a_film_of_a_failure_only_while_there_is_one(trained, tmp_path):
    options = {"tasks": world(tmp_path), "out": tmp_path / "eval", "episodes": 1, "max_steps": 48}
    for name, succeeds in (("untaught", False), ("taught", True)):
        assert robot.evaluate(trained / name, **options).overall.successes == succeeds
        assert (tmp_path / "eval/failed/Tile.gif").exists() != succeeds


def test_dense_rows_are_every_step_of_the_same_episode(tmp_path):
    def rows(dense):
        options = {"tasks": world(tmp_path), "episodes": 1, "val_episodes": 0, "size": 32, "dense": dense}
        group = zarr.open_group(robot.collect(tmp_path / str(dense), **options).out / "train.zarr", mode="r")
        return group["proprioception"][:], [
            b"".join(group[name][at].tobytes() for name in sorted(group)) for at in range(group["rgb"].shape[0])
        ]

    (_, sparse), (poses, dense) = rows(False), rows(True)
    assert set(sparse) < set(dense) and len(sparse) > 1
    assert np.array_equal(poses[4:, -2], poses[:-4, -1])  # The history goes back a stride at a time.


def test_a_validation_split_without_a_success_does_not_cost_the_training_store(tmp_path):
    seed = seed_of("Tile", "train", 0, 0) % 2**32 * 50
    once = world(tmp_path, '{"success": success}', f'{{"success": success and self.np_random_seed == {seed}}}')
    result = robot.collect(tmp_path / "data", tasks=once, episodes=1, val_episodes=1, size=32, stride=50)
    assert result.episodes == {"Tile": 1} and (result.out / "train.zarr").exists()


def test_an_episode_in_which_the_expert_fails_is_replaced(tmp_path):
    half = world(tmp_path, '{"success": success}', '{"success": success and self.tile[0] > 0}')
    result = robot.collect(tmp_path / "data", tasks=half, episodes=3, val_episodes=0, size=32, stride=50)
    assert result.episodes == {"Tile": 3} and result.failed["Tile"] > 0


def test_a_policys_folder_cannot_name_code_to_run(trained, tmp_path):
    with pytest.raises(TiltyardError, match=r"file\.py:Tile"):
        robot.evaluate(trained / "taught", out=tmp_path / "eval")
    path = world(
        tmp_path,
        "HEIGHT, HALF_VIEW, HALF_TILE,",
        f"open({str(tmp_path / 'ran')!r}, 'w')\nHEIGHT, HALF_VIEW, HALF_TILE,",
    )
    (tmp_path / "config.json").write_text(
        (trained / "taught/config.json").read_text().replace('"Tile"', json.dumps(path))
    )
    (tmp_path / "model.safetensors").write_bytes((trained / "taught/model.safetensors").read_bytes())
    with pytest.raises(TiltyardError):
        robot.evaluate(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reset(seed=seed)", "reset(seed=0)", "every seed gives the same start"),
        ("reset(seed=seed)", "reset()", "one seed gives two starts"),
        ('{"success": success}', '{"success": False}', "never succeeded"),
        ("def plan", "def other", "`plan` failed"),
        ('{"success": success}', "{}", "`step` failed.*success"),
        ("0, 0, 0, 1, 1]]", "0, 0, 0, 0, 1]]", "unit quaternion"),
        ("128).astype(np.uint8)", "128) / 255", "rgb must hold uint8"),
    ],
)
def test_a_fault_in_it_is_named(tmp_path, old, new, message):
    with pytest.raises(TiltyardError, match=message):
        robot.collect(tmp_path / "data", tasks=world(tmp_path, old, new), episodes=1, size=96, stride=50)


def test_a_waypoints_rotation_is_reached_the_short_way():
    half = _interpolate_poses(
        np.array([[0, 0, 0, 0, 0, 0, 1, 1]]), np.array([[2, 0, 0, 0, 0, -(0.5**0.5), -(0.5**0.5), 0.4]]), 0.5
    )
    assert half[0] == pytest.approx([1, 0, 0, 0, 0, np.sin(np.pi / 8), np.cos(np.pi / 8), 0])
