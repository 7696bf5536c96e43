"""These need Meta-World, and a GL library that renders without a display."""

import json

import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from robot import stores

from tiltyard import robot
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import read_log, read_record
from tiltyard.robot.settings import Rig, RolloutSettings
from tiltyard.robot.simulators import rollout
from tiltyard.robot.simulators.evaluation import Success
from tiltyard.robot.simulators.simulator import Episode, Simulator

TASK, RIG = "button-press-v3", Rig(size=32)


@pytest.fixture(scope="module")
def simulator():
    try:
        with Simulator(TASK, RIG, "test", 0) as found:
            yield found
    except TiltyardError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def data(simulator, tmp_path_factory):
    return robot.collect(tmp_path_factory.mktemp("sim"), tasks=TASK, episodes=1, val_episodes=0, size=32).out


@pytest.fixture(scope="module")
def policies(data):
    return [stores.train(data / "train.zarr", data / str(seed), keypose_only=False, seed=seed).out for seed in (0, 1)]


def test_a_collected_store_is_calibrated(data):
    group = zarr.open_group(data / "train.zarr", mode="r")
    heights = stores.cloud({name: group[name][:] for name in group})[:, 0, 2, -4:]
    assert np.median(abs(heights)) < 0.001  # The bottom of the picture is the table.
    assert group.metadata.zarr_format == 2 and group["action"].shape[1:] == (4, 1, 8)
    with pytest.raises(TiltyardError, match="--overwrite"):
        robot.collect(data, tasks=TASK)


def test_a_start_follows_from_its_number_alone(simulator):
    def begun(number):
        episode = simulator.begin(number)
        seen = episode.observe()
        episode.follow(episode.demonstrate()[0][-1], 30)
        return seen["depth"].tobytes() + seen["proprioception"].tobytes() + episode.observe()["rgb"].tobytes()

    forward = [begun(number) for number in (0, 1, 50)]
    assert forward == [begun(number) for number in (50, 1, 0)][::-1] and len(set(forward)) == 3
    with Simulator(TASK, RIG, "train", 0) as other:
        assert not {other._start(at).data for at in range(50)} & {simulator._start(at).data for at in range(50)}


@pytest.mark.parametrize("moving", [True, False])
def test_the_experts_plans_succeed_and_standing_still_does_not(simulator, monkeypatch, moving):
    episodes, observe = [], Episode.observe
    monkeypatch.setattr(Episode, "observe", lambda own: episodes.append(own) or observe(own))

    class Scripted:
        def _plan(self, rows, *_):
            assert rows[0].keys() == {"rgb", "depth", "intrinsics", "extrinsics", "proprioception"}
            still = rows[0]["proprioception"][-1].expand(4, 8)
            return (torch.from_numpy(episodes[-1].demonstrate()[0]) if moving else still)[None, :, None]

    [ending] = rollout.play(Scripted(), RIG, [rollout.Start(TASK, 0, "press")], RolloutSettings(max_steps=100), 0)
    assert ending.success == moving and (ending.steps < 100) == moving


def test_eval_prints_a_count_and_an_interval_and_saves_a_gif(policies, cli):
    code, out, err = cli("robot", "eval", "--policy", policies[0], "--episodes", 2, "--max-steps", 8)
    assert code == 0 and f"{TASK}: 0 of 2, 0% (95% interval 0% to 66%)" in out, err
    assert Image.open(policies[0] / "eval" / f"{TASK}.gif").n_frames == 3
    assert [one["steps"] for one in read_record(policies[0] / "eval/eval.json")["episodes"]] == [8, 8]
    assert Success.of([True] * 40 + [False] * 10).interval == pytest.approx((0.6696, 0.8876), abs=1e-4)
    code, _, err = cli("robot", "eval", "--policy", policies[0], "--tasks", "reach-v3")
    assert code == 1 and "--instructions" in err


def test_a_duel_gives_both_sides_the_same_start_and_noise_and_shows_films(policies, tmp_path, cli, monkeypatch):
    calls, plan = [], robot.Policy._plan

    def watched(own, rows, sentences, seeds, steps):
        calls.append((rows[0]["rgb"].numpy().tobytes(), sentences, seeds))
        return plan(own, rows, sentences, seeds, steps)

    monkeypatch.setattr(robot.Policy, "_plan", watched)
    words = ["--challenger", policies[0], "--king", policies[1], "--out", tmp_path, "--episodes", 2, "--max-steps", 8]
    code, out, err = cli("robot", "duel", *words, "--json")
    assert (code, json.loads(out)["verdict"], json.loads(out)["n"]) == (2, "inconclusive", 2), err
    assert calls[:2] == calls[2:] and calls[0][0] != calls[1][0] and calls[0][2] != calls[1][2]
    assert (tmp_path / "report.html").read_text().count("data:image/gif;base64,") == 4
    assert cli("robot", "duel", *words)[0] == 2 and len(calls) == 4 and len(read_log(tmp_path / "king.jsonl")) == 2
