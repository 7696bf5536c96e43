"""These need Meta-World and gym-aloha, and a GL library that renders without a display."""

import json
import pickle
from io import BytesIO
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from robot import stores

from tiltyard import robot
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.core.storage import read_log, read_record
from tiltyard.robot.settings import Rig, RolloutSettings
from tiltyard.robot.simulators import rollout
from tiltyard.robot.simulators.episode import SimulatedEpisode
from tiltyard.robot.simulators.evaluation import Success
from tiltyard.robot.simulators.simulator import Simulator
from tiltyard.robot.simulators.tasks import find_tasks

TASK, RIG = "button-press-v3", Rig(size=32)


@pytest.fixture(scope="module")
def simulator():
    try:
        with Simulator(find_tasks([TASK])[TASK], RIG, "test", 0) as found:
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


def test_an_added_camera_is_calibrated_and_leaves_the_scenes_own_alone(simulator):
    def views(*cameras):
        with Simulator(find_tasks([TASK])[TASK], Rig(size=32, cameras=cameras), "test", 0) as own:
            return own.begin(0).observe()

    borrowed = simulator.env.model.camera(0).name
    both, alone = views("high", borrowed), views(borrowed)
    assert all(np.array_equal(both[name][1], alone[name][0]) for name in ("rgb", "intrinsics", "extrinsics"))
    assert np.median(abs(stores.cloud({name: part[None] for name, part in both.items()})[0, 0, 2, -4:])) < 0.001


def test_a_start_follows_from_its_number_alone(simulator):
    def begun(number):
        episode = simulator.begin(number)
        seen = episode.observe()
        episode.follow(episode.expert_waypoints()[0][-1], 30)
        return seen["depth"].tobytes() + seen["proprioception"].tobytes() + episode.observe()["rgb"].tobytes()

    forward = [begun(number) for number in (0, 1, 50)]
    assert forward == [begun(number) for number in (50, 1, 0)][::-1] and len(set(forward)) == 3
    with Simulator(find_tasks([TASK])[TASK], RIG, "train", 0) as other:
        assert all(other.begin(at).observe()["depth"].tobytes() not in b"".join(forward) for at in (0, 1))
    # Stored duels were played from these.
    block = simulator.env.starts(seed_of(TASK, "test", 0, 1) % 2**32)
    simulator.begin(53)
    assert np.array_equal(simulator.env.env._last_rand_vec, pickle.loads(block[3].data)["rand_vec"])


@pytest.mark.parametrize(
    ("task", "held", "succeeds"),
    [
        (TASK, np.s_[:0], True),
        (TASK, np.s_[:], False),
        ("assembly-v3", np.s_[:0], True),  # Fingers that close at full speed drop the nut.
        ("aloha-turn", np.s_[:0], True),
        ("aloha-turn", np.s_[..., 3:7], False),
        ("aloha-handover", np.s_[:0], True),
        ("aloha-handover", np.s_[:, 0], False),
    ],
)
def test_the_experts_plans_succeed_unless_a_part_is_held_still(simulator, monkeypatch, task, held, succeeds):
    episodes, observe = [], SimulatedEpisode.observe
    monkeypatch.setattr(SimulatedEpisode, "observe", lambda own: episodes.append(own) or observe(own))

    class Scripted:
        _network = SimpleNamespace(settings=SimpleNamespace(arms=1 + (task == "aloha-handover")))

        def _plan(self, rows, *_):
            assert rows[0].keys() == {"rgb", "depth", "intrinsics", "extrinsics", "proprioception"}
            plan = torch.from_numpy(episodes[-1].expert_waypoints()[0])
            plan[held] = rows[0]["proprioception"][-1].expand_as(plan)[held]
            return plan[None]

    starts, settings = [rollout.EpisodeStart(task, 0, "go")], RolloutSettings(max_steps=100)
    [ending] = rollout.roll_out(Scripted(), RIG, find_tasks([task]), starts, settings, 0)
    assert ending.success == succeeds and (ending.steps < 100) == succeeds


def test_tasks_of_one_arm_and_of_two_do_not_share_a_store(simulator, tmp_path):
    with pytest.raises(TiltyardError, match="number of arms"):
        robot.collect(tmp_path, tasks="aloha-turn,aloha-handover", episodes=1, size=32, jitter=0)
    assert not list(tmp_path.glob("*.zarr"))


def test_eval_prints_a_count_and_an_interval_and_saves_a_gif(policies, cli):
    code, out, err = cli("robot", "eval", "--policy", policies[0], "--episodes", 2, "--max-steps", 8)
    assert code == 0 and f"{TASK}: 0 of 2, 0% (95% interval 0% to 66%)" in out, err
    assert Image.open(policies[0] / "eval" / f"{TASK}.gif").n_frames == 3
    assert [one["steps"] for one in read_record(policies[0] / "eval/eval.json")["episodes"]] == [8, 8]
    assert Success.of([True] * 40 + [False] * 10).interval == pytest.approx((0.6696, 0.8876), abs=1e-4)
    code, _, err = cli("robot", "eval", "--policy", policies[0], "--tasks", "reach-v3")
    assert code == 1 and "--instructions" in err


def test_a_duel_gives_both_sides_the_same_start_and_noise_and_shows_films(policies, tmp_path, cli, monkeypatch):
    calls, taken, plan = [], [], robot.Policy._plan

    def watched(own, rows, sentences, seeds, steps):
        calls.append((rows[0]["rgb"].numpy().tobytes(), sentences, seeds))
        taken.append(steps)
        return plan(own, rows, sentences, seeds, steps)

    monkeypatch.setattr(robot.Policy, "_plan", watched)
    words = ["--challenger", policies[0], "--king", policies[1], "--out", tmp_path, "--episodes", 2, "--max-steps", 8]
    words += ["--denoise-timesteps", 1, "--king-timesteps", 3]
    code, out, err = cli("robot", "duel", *words, "--json")
    assert taken == [1, 1, 3, 3]
    assert (code, json.loads(out)["verdict"], json.loads(out)["n"]) == (2, "inconclusive", 2), err
    assert calls[:2] == calls[2:] and calls[0][0] != calls[1][0] and calls[0][2] != calls[1][2]
    assert (tmp_path / "report.html").read_text().count("data:image/gif;base64,") == 4
    assert cli("robot", "duel", *words)[0] == 2 and len(calls) == 4 and len(read_log(tmp_path / "king.jsonl")) == 2


def test_a_duel_does_not_resume_with_another_grip(policies, tmp_path, monkeypatch):
    robot.duel(*policies, tmp_path, episodes=1, max_steps=4)
    monkeypatch.setattr("tiltyard.robot.simulators.meta_world.grip_effort", lambda _: 0.6)
    with pytest.raises(TiltyardError, match="--overwrite"):
        robot.duel(*policies, tmp_path, episodes=1, max_steps=4)


def test_a_long_film_is_thinned_and_keeps_its_end():
    film = Image.open(BytesIO(rollout._encode_gif([np.full((4, 4, 3), shade, np.uint8) for shade in range(200)])))
    film.seek(film.n_frames - 1)
    assert (film.n_frames, film.convert("L").getpixel((0, 0))) == (60, 199)


def test_a_picture_renders_the_first_camera_alone(simulator, monkeypatch):
    rig = Rig(size=32, cameras=["high", simulator.env.model.camera(0).name])
    with Simulator(find_tasks([TASK])[TASK], rig, "test", 0) as own:
        episode = own.begin(0)
        expected = episode.observe()["rgb"][0].transpose(1, 2, 0)
        view = Mock(wraps=own.env.renderer.view)
        monkeypatch.setattr(own.env.renderer, "view", view)
        assert np.array_equal(episode.image(32), expected)
        assert view.call_count == 1
