"""One episode of a scripted expert, recorded as the rows of a store or as the frames of LeRobot data.

Each is labelled with what the expert would do, but the arm is taken off the expert's path at random, as a learner's
would stray from it. So a recording also shows how to recover from a mistake.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from tiltyard.core.hashing import seed_of
from tiltyard.robot.simulators.episode import SimulatedEpisode
from tiltyard.robot.simulators.simulator import Simulator

Row = dict[str, NDArray[Any]]
_JITTER_RADIANS_PER_METRE = 5
_MEAN_STEPS_OF_A_PUSH = 6
_MAX_STEPS_OF_FRAMES = 200  # An expert that takes longer has lost the bar, and would fill the data with its fumbling.


def record_rows(simulator: Simulator, number: int, jitter: float, dense: bool) -> list[Row] | None:
    """Return a store's rows of the expert's episode from one start, or None if it fails."""
    episode = simulator.begin(number)
    rng = np.random.default_rng(seed_of(*simulator.seed_key, number))
    [rotation_rng] = rng.spawn(1)
    rows = []
    while episode.is_running():
        rows.append(_labelled_row(episode))
        plan = rows[-1]["action"]
        planned_at = episode.steps

        # Follow the first few waypoints, with each arm displaced and rotated at random.
        spread = jitter * rng.uniform(0, 2)
        offset = rng.normal(0, spread, (episode.arms, 3))
        rotation = Rotation.from_rotvec(rotation_rng.normal(0, spread * _JITTER_RADIANS_PER_METRE, (episode.arms, 3)))
        followed = rng.integers(1, len(plan) // 2 + 2)
        for poses in plan[:followed]:
            quaternions = (rotation * Rotation.from_quat(poses[:, 3:7])).as_quat()
            waypoint = np.column_stack([poses[:, :3] + offset, quaternions, poses[:, 7]])
            for steps_left in range(episode.rig.stride, 0, -1):
                if dense and episode.is_running() and episode.steps > planned_at:
                    rows.append(_labelled_row(episode))
                episode.step_toward(waypoint, steps_left)
    return rows if episode.success else None


def record_frames(simulator: Simulator, number: int, jitter: float) -> list[Row] | None:
    """Return the LeRobot frames of the expert's episode from one start, or None if it fails.

    A frame has one action, and a policy learns its plans from those of the following frames. Noise in them would be
    learned too. So the actions stay the expert's own, and the hands are pushed off the path.
    """
    episode = simulator.begin(number)
    rng = np.random.default_rng(seed_of(*simulator.seed_key, number))
    frames = []
    while episode.is_running(_MAX_STEPS_OF_FRAMES):
        if rng.random() < episode.rig.stride / _MEAN_STEPS_OF_A_PUSH:
            spread = jitter * rng.uniform(0, 2)
            offsets, turns = rng.normal(0, spread, (2, episode.arms, 3))
            simulator.call("push", offsets, turns * _JITTER_RADIANS_PER_METRE)
        [action], _ = episode.expert_waypoints()
        seen = episode.observe()
        frames.append({"rgb": seen["rgb"], "state": seen["proprioception"][-1], "action": action.ravel()})
        episode.follow(action, episode.rig.stride)
    return frames if episode.success else None


def _labelled_row(episode: SimulatedEpisode) -> Row:
    """Return what a policy would see now, with what the expert would do."""
    row = episode.observe()
    row["action"], row["valid"] = episode.expert_waypoints()
    return row
