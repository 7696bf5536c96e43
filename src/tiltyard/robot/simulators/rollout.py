"""A policy in closed loop: observe, plan, follow the first half of the plan, and observe again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import seed_of
from tiltyard.robot.observation import Observation
from tiltyard.robot.policy.inference import Policy
from tiltyard.robot.policy.poses import read_poses
from tiltyard.robot.settings import Rig, RolloutSettings
from tiltyard.robot.simulators.episode import SimulatedEpisode
from tiltyard.robot.simulators.simulator import Simulator
from tiltyard.robot.simulators.tasks import SimulatedTask

_GIF_SIZE = 160
_MAX_GIF_FRAMES = 60
_FRAME_MS = 120
_LAST_FRAME_MS = 1000


@dataclass(frozen=True)
class EpisodeStart:
    """One of a task's numbered starts, with the sentence that the policy is given."""

    task: str
    number: int
    sentence: str

    @property
    def id(self) -> str:
        return f"{self.task}-{self.number}"


@dataclass
class RolloutResult:
    """How a policy's episode ended."""

    start: EpisodeStart
    success: bool
    steps: int
    gif: bytes
    """Empty if the episode was not recorded."""


def rig_of(policy: Policy, folder: Path) -> Rig:
    """Return the cameras and timing with which a policy's training data was collected."""
    rig = policy._network.layout.rig
    if rig is None:
        raise TiltyardError(
            f"{folder} was not trained on data from `robot collect`, so the simulator has no cameras for it. "
            "Validate it with `robot train --eval_only true`, or call Policy.act from your own robot's code."
        )
    return rig


def list_starts(sentences: dict[str, list[str]], settings: RolloutSettings) -> list[EpisodeStart]:
    """Return the test starts of each task, each with a seeded choice of the task's sentences."""
    starts = []
    for task, choices in sentences.items():
        for number in range(settings.episodes):
            sentence = choices[seed_of(settings.seed, task, number) % len(choices)]
            starts.append(EpisodeStart(task, number, sentence))
    return starts


def roll_out(
    policy: Policy,
    rig: Rig,
    tasks: dict[str, SimulatedTask],
    starts: Sequence[EpisodeStart],
    settings: RolloutSettings,
    gifs: int,
) -> Iterator[RolloutResult]:
    """Run the policy from each start, and record a GIF of those whose number is below `gifs`.

    Episodes run one at a time, so that none can depend on another.
    """
    for task in dict.fromkeys(start.task for start in starts):
        with Simulator(tasks[task], rig, "test", settings.seed) as simulator:
            for start in starts:
                if start.task == task:
                    episode = simulator.begin(start.number)
                    yield _run_episode(policy, episode, start, settings, record_gif=start.number < gifs)


def _run_episode(
    policy: Policy, episode: SimulatedEpisode, start: EpisodeStart, settings: RolloutSettings, record_gif: bool
) -> RolloutResult:
    frames = [episode.image(_GIF_SIZE)] if record_gif else []
    if not episode.rig.drives_joints and episode.arms != policy._network.settings.arms:
        raise TiltyardError(f"{start.task} and the policy differ in their number of arms. Name other --tasks.")
    while episode.is_running(settings.max_steps):
        plan = _next_plan(policy, episode, start, settings)
        if not np.isfinite(plan).all():
            raise TiltyardError(f"The policy's action is not finite in {start.id}. Check its weights.")

        # A keypose is the last of the stored waypoints, and takes as long to reach as all of them.
        steps_per_waypoint = episode.rig.stride * episode.rig.waypoints // len(plan)
        for waypoint in plan[: max(1, len(plan) // 2)]:
            episode.follow(waypoint, steps_per_waypoint, settings.max_steps)
            if record_gif:
                frames.append(episode.image(_GIF_SIZE))
    return RolloutResult(start, episode.success, episode.steps, _encode_gif(frames) if record_gif else b"")


def _next_plan(
    policy: Policy, episode: SimulatedEpisode, start: EpisodeStart, settings: RolloutSettings
) -> NDArray[Any]:
    """Return the waypoints that the policy answers the episode's present observation with."""
    seen = episode.observe()
    if settings.blank_images:
        seen |= {name: np.zeros_like(seen[name]) for name in seen.keys() & {"rgb", "depth"}}
    seed = seed_of(settings.seed, start.id, episode.steps)
    if episode.rig.drives_joints:
        return policy.act(Observation(instruction=start.sentence, **seen), seed=seed, steps=settings.denoise_timesteps)
    # The simulator's quaternions are xyzw, whichever rotation format the policy's own robot has.
    row = {name: torch.from_numpy(array) for name, array in seen.items()}
    row["proprioception"] = read_poses(row["proprioception"], "quat_xyzw")
    return policy._plan([row], [start.sentence], [seed], settings.denoise_timesteps)[0].numpy()


def _encode_gif(frames: list[NDArray[np.uint8]]) -> bytes:
    """Return a looping GIF of evenly spaced frames, the first and the last among them."""
    pillow = require("PIL.Image", "robot")
    kept = np.linspace(0, len(frames) - 1, min(len(frames), _MAX_GIF_FRAMES)).round().astype(int)
    first, *rest = (pillow.fromarray(frames[index]) for index in kept)
    durations = [_FRAME_MS] * len(rest) + [_LAST_FRAME_MS]
    buffer = BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()
