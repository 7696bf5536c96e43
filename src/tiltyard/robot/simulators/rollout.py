"""Closed loop: look, plan, follow the first half of the plan, and look again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import seed_of
from tiltyard.robot.policy.inference import Policy
from tiltyard.robot.policy.poses import read_poses
from tiltyard.robot.settings import Rig, RolloutSettings
from tiltyard.robot.simulators.simulator import SimulatedEpisode, Simulator
from tiltyard.robot.simulators.tasks import SimulatedTask

_FILM_SIZE, _FILM_FRAMES, _FRAME_MS = 160, 60, 120


@dataclass(frozen=True)
class EpisodeStart:
    task: str
    number: int
    sentence: str

    @property
    def id(self) -> str:
        return f"{self.task}-{self.number}"


@dataclass
class RolloutResult:
    start: EpisodeStart
    success: bool
    steps: int
    gif: bytes
    """Empty if the start was not filmed."""


def rig_of(policy: Policy, folder: Path) -> Rig:
    rig = policy._network.layout.rig
    if rig is None:
        raise TiltyardError(
            f"{folder} was not trained on a store from `robot collect`, so the simulator has no cameras for it. "
            "Validate it with `robot train --eval_only true`, or call Policy.act from your own robot's code."
        )
    return rig


def starts_of(sentences: dict[str, list[str]], settings: RolloutSettings) -> list[EpisodeStart]:
    return [
        EpisodeStart(task, number, said[seed_of(settings.seed, task, number) % len(said)])
        for task, said in sentences.items()
        for number in range(settings.episodes)
    ]


def play(
    policy: Policy,
    rig: Rig,
    tasks: dict[str, SimulatedTask],
    starts: Sequence[EpisodeStart],
    settings: RolloutSettings,
    films: int,
) -> Iterator[RolloutResult]:
    """One episode at a time, so that none can depend on another. A task's first `films` starts are filmed."""
    for task in dict.fromkeys(start.task for start in starts):
        with Simulator(tasks[task], rig, "test", settings.seed) as simulator:
            for start in (start for start in starts if start.task == task):
                episode = simulator.begin(start.number)
                frames = [episode.picture(_FILM_SIZE)] if start.number < films else []
                for _ in _drive(policy, episode, start, settings):
                    frames += [episode.picture(_FILM_SIZE)] if frames else []
                yield RolloutResult(start, episode.success, episode.steps, _gif(frames) if frames else b"")


def _drive(policy: Policy, episode: SimulatedEpisode, start: EpisodeStart, settings: RolloutSettings) -> Iterator[None]:
    """Yields after each waypoint."""
    if len(episode.setpoint) != policy._network.settings.arms:
        raise TiltyardError(f"{start.task} and the policy differ in their number of arms. Name other --tasks.")
    while episode.going(settings.max_steps):
        seen = {name: torch.from_numpy(array) for name, array in episode.observe().items()}
        seen["proprioception"] = read_poses(seen["proprioception"], "quat_xyzw")
        if settings.blank_images:
            seen |= {name: torch.zeros_like(seen[name]) for name in ("rgb", "depth")}
        seed = seed_of(settings.seed, start.id, episode.steps)
        plan = policy._plan([seen], [start.sentence], [seed], settings.denoise_timesteps)[0].numpy()
        if not np.isfinite(plan).all():
            raise TiltyardError(f"The policy's action is not finite in {start.id}. Check its weights.")
        # A keypose is the last of the stored waypoints, and takes as long to reach as all of them.
        steps = episode.rig.stride * episode.rig.waypoints // len(plan)
        for waypoint in plan[: max(1, len(plan) // 2)]:
            episode.follow(waypoint, steps, settings.max_steps)
            yield


def _gif(frames: list[NDArray[np.uint8]]) -> bytes:
    kept = np.linspace(0, len(frames) - 1, min(len(frames), _FILM_FRAMES)).round().astype(int)
    first, *rest = (require("PIL.Image", "robot").fromarray(frames[at]) for at in kept)
    file, pauses = BytesIO(), [_FRAME_MS] * len(rest) + [1000]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=pauses, loop=0)
    return file.getvalue()
