import errno
import json
import os
import signal
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from robot import recordings, stores

from tiltyard import TiltyardError, robot
from tiltyard.core.errors import Interrupted
from tiltyard.core.storage import read_log
from tiltyard.robot.data.lerobot import LeRobotDataset, find_lerobot
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.policy.views import resize_square
from tiltyard.robot.settings import TrainSettings
from tiltyard.robot.training.objective import ImitationObjective

MADE = recordings.episodes()
# MADE as LeRobot 0.4.4's own LeRobotDataset wrote it.
BY_LEROBOT = Path(__file__).parents[1] / "fixtures/lerobot-v3"
FIRST = "data/chunk-000/episode_000000.parquet"


def opened(folder, **changes):
    data = LeRobotDataset(folder, None)
    settings = TrainSettings(
        train_data_dir=folder, **{"custom_img_size": 32, "num_history": 2, "action_steps": 3} | changes
    )
    return LeRobotRows(data, data.episodes, settings)


@pytest.fixture(scope="module")
def swings(tmp_path_factory):
    return recordings.write(tmp_path_factory.mktemp("swings"), recordings.episodes(12, 20), v3=True)


@pytest.fixture(scope="module")
def taught(swings, tmp_path_factory):
    small = {"preset": "small", "text_encoder": "scratch", "cpu": True, "warmup": 5, "action_steps": 4}
    return robot.train(train_data_dir=swings, out=tmp_path_factory.mktemp("taught"), train_iters=60, holdout=6, **small)


@pytest.mark.parametrize("writer", ["v2.1", "v3", "lerobot"])
@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_row_has_its_own_frame_and_nothing_of_another_episode(tmp_path, writer, camera):
    data = opened(
        BY_LEROBOT / camera if writer == "lerobot" else recordings.write(tmp_path, MADE, writer == "v3", camera)
    )
    rows, wanted = data.read(range(len(data))), []
    for number, (states, actions) in enumerate(MADE):
        for at in range(len(states)):
            row, ahead = len(wanted), actions[at : at + 3]
            wanted.append(recordings.shade(number, at))
            assert np.array_equal(rows["proprioception"][row], states[[max(0, at - 1), at]])
            assert np.array_equal(rows["action"][row][rows["valid"][row]], ahead)
            sent = actions[at - 2 : at] if at >= 2 else np.full((2, 3), np.nan)
            assert np.array_equal(rows["last_actions"][row], sent, equal_nan=True)
            assert data.sentences[row] == [recordings.SENTENCES[number % 2]]
    assert rows["rgb"].float().mean((1, 2, 3, 4)).tolist() == pytest.approx(wanted, abs=1.9)


@pytest.mark.skipif("TILTYARD_TEST_DATA" not in os.environ, reason="It needs the real recordings.")
def test_real_frames_line_up_with_their_timestamps():
    folder = Path(os.environ["TILTYARD_TEST_DATA"], "lerobot/g1_bottle_video")
    data, table = opened(folder), pd.read_parquet(folder / FIRST.replace("0.p", "1.p"))
    with av.open(next(folder.glob("videos/*/*/episode_000001.mp4"))) as video:
        shown = {round(one.time, 3): one.to_ndarray(format="rgb24") for one in video.decode(video=0) if one.time < 4}
    for at in (0, 1, 57, 110):
        row, frame = data.read([221 + at]), torch.tensor(shown[round(float(table["timestamp"][at]), 3)])
        assert torch.equal(row["rgb"][0, 0], resize_square(frame.permute(2, 0, 1), 32))
        assert not torch.equal(row["rgb"], data.read([224 + at])["rgb"])  # The camera repeats some frames.
        assert np.array_equal(row["action"][0, 0], table["action"][at])
    assert len(data) == 778 and data.layout.joints.action[3] == "kLeftElbow"


def changed(column, row, value):
    def change(folder):
        table = pd.read_parquet(folder / FIRST)
        table.at[row, column] = value
        table.to_parquet(folder / FIRST)

    return change


def edited(name, old, new):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes().replace(old, new))


VIDEO = f"videos/chunk-000/{recordings.CAMERA}/episode_000001.mp4"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("action", 4, np.float32([0, np.nan, 0])), "row 4: a value is not finite"),
        (changed("action", 5, np.float32([0, 0])), "row 5 does not hold the 3 values"),
        (changed("timestamp", 11, 9), "row 11: the timestamp"),
        (changed("task_index", 2, 7), "row 2: its task_index"),
        (lambda folder: (folder / FIRST).unlink(), "episode_000000.parquet cannot be read"),
        (lambda folder: (folder / VIDEO).write_text("version 1\noid sha256:0"), "episode_000001.mp4 cannot be read"),
        (lambda folder: recordings._film(folder / VIDEO, [0] * 12), "no frame at 1.200 s"),
        (edited("meta/episodes.jsonl", b'"length": 12', b'"length": 11'), "has 12 rows, and meta says 11"),
        (edited("meta/info.json", b'"data/', b'"../data/'), "leads out of the data set"),
        (edited("meta/info.json", b"v2.1", b"v1.6"), "Convert it"),
        (edited("meta/info.json", b'"video"', b'"Video"'), "must be video or image"),
        (edited("meta/episodes.jsonl", b'"length": 12', b'"length": Infinity'), "episodes.jsonl"),
        (edited("meta/info.json", b'"action"', b'"act"'), "no feature action"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, spoil, message):
    spoil(recordings.write(tmp_path, MADE, camera="video"))
    with pytest.raises(TiltyardError, match=message):
        opened(tmp_path)


def test_the_duel_is_on_whole_unseen_episodes_against_the_better_rule(taught):
    made, kings = recordings.episodes(12, 20), read_log(taught.out / "duel/king.jsonl")
    assert (taught.duel.verdict, taught.duel.n) == ("go", 6) and "does not show" in taught.duel.summary
    for king in kings:
        actions = made[int(king["id"])][1]
        steps = [(at, k) for at in range(2, len(actions)) for k in range(4) if at + k < len(actions)]
        errors = [
            np.mean(
                [
                    abs(actions[at - 1] + (actions[at - 1] - actions[at - 2]) * go * (k + 1) - actions[at + k])
                    for at, k in steps
                ]
            )
            for go in (0, 1)
        ]
        assert list(king["details"]["errors"].values()) == pytest.approx(errors, rel=1e-5)
        assert king["score"] == pytest.approx(min(errors), rel=1e-5)
    assert len(robot.Policy.load(taught.out).joints.trained) == 6


def test_act_continues_a_swing_in_the_datas_units(taught):
    policy, [(states, actions)] = robot.Policy.load(taught.out), recordings.episodes(1, seed=9)
    found = policy.act(robot.Observation([], states[:6], "wave"), seed=0)
    assert abs(found - actions[5:9]).mean() < abs(states[5] - actions[5:9]).mean() / 3 and abs(found[:, 2]).max() < 0.1
    told = policy.act(robot.Observation([], states[:6], "wave", actions=actions[:5]), seed=0)
    assert 0 < abs(told - found).mean() < 0.5
    assert (policy.joints.action, policy.joints.fps) == (["a.pos", "b.pos", "c.pos"], 10)
    with pytest.raises(TiltyardError, match=r"needs \(steps, 3\)"):
        policy.act(robot.Observation([], states[:, :2], "wave"))


def test_an_episode_that_any_earlier_run_trained_on_is_never_held_out(taught, swings, tmp_path, capsys):
    start = {"checkpoint": taught.out / "checkpoints/best", "train_iters": 1, "cpu": True, "train_data_dir": swings}
    further = robot.train(out=tmp_path / "further", holdout=9, **start)
    assert further.duel.n == 6 and "left out 3 held-out episodes" in capsys.readouterr().err
    copy = recordings.write(tmp_path / "copy", recordings.episodes(12, 20)[::-1])
    with pytest.raises(TiltyardError, match="trained on every episode"):
        robot.train(out=tmp_path / "other", eval_data_dir=copy, **start)
    alone = robot.train(eval_only=True, eval_data_dir=swings, checkpoint=taught.out, cpu=True)
    assert alone.validation["mean"]["action_error"] == pytest.approx(taught.validation["mean"]["action_error"])


def test_a_hub_id_with_a_camera_resumes_to_the_unbroken_bits_and_uses_its_pictures(tmp_path, monkeypatch):
    folder = recordings.write(tmp_path / "data", MADE, True, "video")
    monkeypatch.setattr("tiltyard.robot.data.lerobot.snapshot_download", lambda name, **_: {"me/arm": folder}[name])
    options = {"train_iters": 3, "holdout": 1, "custom_img_size": 32}
    stores.train("me/arm", tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            ImitationObjective, "after_step", lambda _, done: done == 1 and signal.raise_signal(signal.SIGINT)
        )
        stores.train(folder, tmp_path / "cut", **options)
    stores.train(folder, tmp_path / "cut", **options)
    torch.testing.assert_close(tiny.weights(tmp_path / "cut"), tiny.weights(tmp_path / "whole"), rtol=0, atol=0)
    policy, picture = (
        robot.Policy.load(tmp_path / "cut"),
        np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8),
    )
    last, first, dark = (
        policy.act(robot.Observation([one], MADE[0][0][0], "wave"), seed=0)
        for one in (picture, picture.transpose(2, 0, 1), 0 * picture)
    )
    assert np.array_equal(last, first) and not np.array_equal(last, dark)
    blind = stores.train(folder, tmp_path / "blind", cameras="none", **options)
    assert robot.Policy.load(blind.out).joints.cameras == []
    with pytest.raises(TiltyardError, match="did not download"):
        stores.train("me/other", tmp_path / "absent")


def test_a_further_seed_is_that_seeds_own_run_and_counts_in_the_duel(swings, tmp_path):
    both = stores.train(swings, tmp_path / "both", seeds=2, holdout=6, dropout=0.1)
    alone = stores.train(swings, tmp_path / "alone", seed=1, holdout=6, dropout=0.1)
    first, second, own = (
        (folder / "model.safetensors").read_bytes() for folder in (both.out, both.out / "seeds/2", alone.out)
    )
    assert first != second == own
    errors = [[one["score"] for one in read_log(both.out / f"duel/challenger{end}.jsonl")] for end in ("", "-2")]
    assert errors[0] != errors[1] and both.duel.challenger == pytest.approx(np.mean(errors))


def test_a_cached_data_set_is_used_whatever_keeps_the_hub_out_of_reach(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise RuntimeError("the proxy refused")

    commit = "0123456789" * 4
    snapshot = recordings.write(tmp_path / "datasets--me--arm/snapshots" / commit, MADE)
    (tmp_path / "datasets--me--arm/refs").mkdir()
    (tmp_path / "datasets--me--arm/refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", unreachable)
    assert find_lerobot(Path("me/arm"), None) == snapshot
    with pytest.raises(TiltyardError, match="the proxy refused"):
        find_lerobot(Path("me/other"), None)


def test_a_download_to_a_full_disk_names_that_cause(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tiltyard.robot.data.lerobot.snapshot_download", full)
    with pytest.raises(TiltyardError, match="cannot be written to the Hub's cache"):
        find_lerobot(Path("me/arm"), None)


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    ("section", "key"), [("info", "is_depth_map"), ("info", "video.is_depth_map"), ("video_info", "video.is_depth_map")]
)
def test_a_depth_camera_is_left_out_however_lerobot_marks_it(tmp_path, section, key, marked):
    folder = recordings.write(tmp_path / "data", MADE[:1], camera="image")
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"][recordings.CAMERA][section] = {key: marked}
    (folder / "meta/info.json").write_text(json.dumps(info))
    assert LeRobotDataset(folder, None).cameras == ([] if marked else [recordings.CAMERA])
