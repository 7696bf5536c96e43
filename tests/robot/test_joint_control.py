"""LeRobot data from the ALOHA tasks, and its policies in closed loop. These need gym-aloha, and a GL library."""

import json
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from robot import stores

from tiltyard import TiltyardError, robot
from tiltyard.core.storage import read_record, write_record
from tiltyard.robot.data.lerobot import LeRobotDataset
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.policy.keypoints import Keypoints
from tiltyard.robot.settings import RolloutSettings, TrainSettings
from tiltyard.robot.simulators import rollout
from tiltyard.robot.simulators.simulator import Simulator
from tiltyard.robot.simulators.tasks import find_tasks

TASKS = ["aloha-turn", "aloha-handover"]
CAMERA = "observation.images.right_hand"
QUICK = {"format": "lerobot", "episodes": 1, "size": 32, "stride": 4, "cameras": "right_hand"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    try:
        find_tasks(TASKS)
    except TiltyardError as error:
        pytest.skip(str(error))
    result = robot.collect(tmp_path_factory.mktemp("aloha"), **QUICK)
    assert result.failed == dict.fromkeys(TASKS, 0)
    return result.out


def rows_of(data):
    dataset = LeRobotDataset(data, None)
    return LeRobotRows(dataset, dataset.episodes, TrainSettings(train_data_dir=data, action_steps=4, **stores.SMALL))


def test_the_libraries_that_lerobot_reads_with_find_what_meta_promises(data, tmp_path):
    info, stats = (json.loads((data / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    kinds = {"image": datasets.Image(), "float32": datasets.Value("float32"), "int64": datasets.Value("int64")}
    features = {name: kinds[feature["dtype"]] for name, feature in info["features"].items()}
    features |= dict.fromkeys(("observation.state", "action"), datasets.List(kinds["float32"], length=14))
    files = sorted(map(str, data.glob("data/*/*.parquet")))
    frames = datasets.Dataset.from_parquet(files, features=datasets.Features(features), cache_dir=str(tmp_path))
    frames = frames.with_format("numpy")[:]
    assert frames["index"].tolist() == list(range(info["total_frames"]))
    assert frames["timestamp"] == pytest.approx(frames["frame_index"] / 10) and info["fps"] == 10

    sentences = pd.read_parquet(data / "meta/tasks.parquet").index
    for episode in pd.read_parquet(data / "meta/episodes/chunk-000/file-000.parquet").to_dict("records"):
        own = slice(episode["dataset_from_index"], episode["dataset_to_index"])
        assert frames["episode_index"][own].tolist() == [episode["episode_index"]] * episode["length"]
        assert set(sentences[frames["task_index"][own]]) == set(episode["tasks"])
        assert episode["stats/action/max"] == pytest.approx(frames["action"][own].max(0))
    for name in ("min", "max", "mean", "std"):
        assert stats["action"][name] == pytest.approx(getattr(np, name)(frames["action"], 0), abs=1e-5)
        of_channels = getattr(np, name)(frames[CAMERA] / 255, (0, 1, 2))
        assert np.array(stats[CAMERA][name]) == pytest.approx(of_channels[:, None, None], abs=1e-5)


@pytest.mark.parametrize(("episode", "held", "succeeds"), [(0, [], True), (1, [], True), (0, [12], False)])
def test_recorded_actions_replay_to_the_recorded_observations(data, monkeypatch, episode, held, succeeds):
    """So a policy sees in closed loop what it saw in training. With its wrist held still, the arm fails."""
    rows = rows_of(data)
    own = np.flatnonzero(rows.episode_of_row == episode)
    monkeypatch.setattr(rollout, "Simulator", lambda task, rig, _, seed: Simulator(task, rig, "train", seed))

    def act(seen, **_):
        row = {name: array[0].numpy() for name, array in rows.read([own[min(len(seen.actions), len(own) - 1)]]).items()}
        if succeeds:
            # The expert's planning leaves a trace in the solver's rounding.
            assert (abs(seen.rgb.astype(int) - row["rgb"]) > 2).mean() < 0.01
            assert seen.proprioception[-1] == pytest.approx(row["proprioception"][-1], abs=0.03)
            assert not len(seen.actions) or np.array_equal(seen.actions[-2:], row["last_actions"])
        row["action"][:, held] = 0
        return row["action"]

    starts, settings = [rollout.EpisodeStart(TASKS[episode], 0, "go")], RolloutSettings(max_steps=4 * len(own))
    [ending] = rollout.roll_out(SimpleNamespace(act=act), rows.layout.rig, find_tasks(TASKS), starts, settings, 0)
    assert ending.success == succeeds


def test_a_push_moves_the_hands_by_its_offsets_and_the_experts_first_action_ignores_it(data):
    offsets = np.array([[0.01, 0, 0], [0, -0.005, 0.01]])
    with Simulator(find_tasks(TASKS)[TASKS[0]], rows_of(data).layout.rig, "train", 0) as simulator:
        episode, env = simulator.begin(0), simulator.env
        before, unpushed = [env.hand_position(arm) for arm in (0, 1)], episode.expert_waypoints()[0][0]
        env.push(offsets, np.zeros((2, 3)))
        assert np.array_equal(episode.expert_waypoints()[0][0], unpushed)
        env.advance(20)
        assert np.subtract([env.hand_position(arm) for arm in (0, 1)], before) == pytest.approx(offsets, abs=0.001)


def test_eval_and_duel_play_policies_of_joints(data, tmp_path):
    options = {"holdout": 0, "action_steps": 4, "train_iters": 1}
    seeing = stores.train(data, tmp_path / "seeing", last_actions=False, **options).out
    with pytest.raises(TiltyardError, match="holds a different run"):
        stores.train(data, seeing, **options)
    blind = stores.train(data, tmp_path / "blind", last_actions=True, cameras="none", **options).out
    result = robot.evaluate(blind, tasks=TASKS[0], episodes=1, max_steps=8)
    assert result.overall.episodes == 1 and (result.out / "failed/aloha-turn.gif").exists()
    duel = robot.duel(seeing, blind, tmp_path / "duel", episodes=1, max_steps=8)
    assert {data_slice.value for data_slice in duel.slices} == set(TASKS)

    def plans_differ(policy):
        seen = [np.zeros((3, 32, 32), np.uint8)], np.zeros(14), "go"
        first, second = (
            policy.act(robot.Observation(*seen, actions=sent), seed=0) for sent in (None, np.ones((2, 14)))
        )
        return not np.array_equal(first, second)

    assert [plans_differ(robot.Policy.load(folder)) for folder in (seeing, blind)] == [False, True]


def test_a_released_run_with_a_camera_goes_on_without_keypoints(data, tmp_path):
    unbroken = stores.train(data, tmp_path / "unbroken", holdout=0, keypoints=0).out
    old = stores.train(data, tmp_path / "old", holdout=0, keypoints=0, train_iters=1).out
    for path in (old / "run.json", old / "config.json"):
        record = read_record(path) | {"format_version": 1}
        del record["settings"]["keypoints"], record["settings"]["last_actions"]
        write_record(path, record)
    assert robot.Policy.load(old).joints.size == 32
    stores.train(data, old, holdout=0)
    assert (old / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"stride": 3}, "must divide 40"),
        ({"dense": True}, "every frame"),
        ({"val_episodes": 1}, "holds episodes out"),
        ({"tasks": "reach-v3"}, "driven by poses"),
    ],
)
def test_what_lerobot_data_cannot_hold_is_refused(data, tmp_path, flags, said):
    with pytest.raises(TiltyardError, match=said):
        robot.collect(tmp_path, **QUICK | {"tasks": TASKS[0]} | flags)
    assert not (tmp_path / "meta").exists()


def test_collect_never_replaces_a_persons_own_recordings(data, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.parquet").write_text("mine")
    with pytest.raises(TiltyardError, match="no record of writing"):
        robot.collect(tmp_path, overwrite=True, **QUICK)
    with pytest.raises(TiltyardError, match="--overwrite"):
        robot.collect(data, **QUICK)


def test_keypoints_are_the_mean_and_covariance_of_what_is_lit():
    keypoints = Keypoints(channels=1, cameras=1, count=1, width=8)
    keypoints.heat.data.fill_(100)
    keypoints.summary = torch.nn.Identity()
    maps = torch.zeros(1, 1, 5, 9)
    maps[0, 0, [0, 1, 3], [2, 4, 8]] = 1
    points = np.array([[2, 4, 8], [0, 1, 3]]) / [[4], [2]] - 1
    covariance = np.cov(points, bias=True)
    expected = [*points.mean(1), *covariance.diagonal(), covariance[0, 1]]
    assert (keypoints(maps)[0] / 3).tolist() == pytest.approx(expected, abs=1e-5)
