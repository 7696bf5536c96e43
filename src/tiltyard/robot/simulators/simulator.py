"""A Gymnasium environment behind a robot's interface: camera views and the grippers' poses out, waypoints in.

A *waypoint* is a pose for each arm, which the controller's setpoint moves to over several simulator steps. The
environment may be a user's, so everything that it returns is checked.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import seed_of
from tiltyard.core.plugins import call_plugin
from tiltyard.robot.settings import Rig
from tiltyard.robot.simulators.tasks import SimulatedTask

HORIZON = 500
"""The most steps in an episode."""
STARTS_IN_A_BLOCK = 50
"""Meta-World draws so many starts at once, so seeds come in runs of this length."""
_HISTORY_POSES = 3
_STARTS_COMPARED = 4


class Simulator:
    """The environment of one task. A start follows from the split, the seed and its number alone."""

    def __init__(self, task: SimulatedTask, rig: Rig, split: str, seed: int) -> None:
        self.task = task.name
        self.rig = rig
        self.seed_key = (task.name, split, seed)
        self.env = call_plugin(task.make, task.name, {}, {"cameras": rig.cameras})
        if task.code:
            self._check_starts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.call("close")

    def begin(self, number: int) -> "SimulatedEpisode":
        """Reset the environment to a start, and return its episode. The previous episode can no longer be used."""
        block, index = divmod(number, STARTS_IN_A_BLOCK)
        block_seed = seed_of(*self.seed_key, block) % 2**32
        return SimulatedEpisode(self, block_seed * STARTS_IN_A_BLOCK + index)

    def call(self, method: str, *args: Any, parse: Callable[[Any], Any] | None = None, **kwargs: Any) -> Any:
        """Call a method of the environment and `parse` its result. A failure of either is reported as the method's."""
        try:
            result = self.env.get_wrapper_attr(method)(*args, **kwargs)
            return parse(result) if parse else result
        except Exception as error:  # A user's environment may raise anything.
            raise TiltyardError(
                f"{self.task}: `{method}` failed ({type(error).__name__}: {first_line(error)}). "
                "docs/robot.md says what an environment must offer."
            ) from error

    def _check_starts(self) -> None:
        """Refuse an environment whose starts would differ between a duel's sides, or would never differ at all."""

        def first_observation(number: int) -> bytes:
            return b"".join(array.tobytes() for array in self.begin(number).observe().values())

        observations = [first_observation(number) for number in range(_STARTS_COMPARED)]
        if first_observation(0) != observations[0]:
            fault = "one seed gives two starts"
        elif len(set(observations)) == 1:
            fault = "every seed gives the same start"
        else:
            return
        raise TiltyardError(f"{self.task}: {fault}. Call super().reset(seed=seed), and draw from self.np_random.")


class SimulatedEpisode:
    """One attempt at a task, from its start until it succeeds, ends or runs out of steps."""

    def __init__(self, simulator: Simulator, seed: int) -> None:
        self._call = simulator.call
        self._has_first_view = simulator.env.has_wrapper_attr("first_view")
        self.rig = simulator.rig
        self.steps = 0
        self.success = False
        self.ended = False
        poses, info = self._call("reset", seed=seed, parse=_parse_reset)
        self.setpoint = info.get("setpoint", poses)
        self.arms = len(self.setpoint)
        # The poses of the recent steps. An observation shows those that are a stride apart.
        length = (_HISTORY_POSES - 1) * self.rig.stride + 1
        self.history = deque([poses] * length, maxlen=length)

    def is_running(self, max_steps: int = HORIZON) -> bool:
        """Return whether the episode may take another step."""
        return not self.success and not self.ended and self.steps < max_steps

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return all that a policy may know. Nothing here comes from the objects' state but through a camera."""
        return self._views(self.rig.size) | {"proprioception": np.stack(self.history)[:: self.rig.stride]}

    def image(self, size: int) -> NDArray[np.uint8]:
        """Return what the first camera sees, as (size, size, 3). Only `first_view` can leave the others unrendered."""
        if self._has_first_view:
            rgb = self._call("first_view", size, parse=partial(_parse_image, size=size))
        else:
            rgb = self._views(size)["rgb"][0]
        return rgb.transpose(1, 2, 0)

    def follow(self, waypoint: NDArray[Any], steps: int, max_steps: int = HORIZON) -> None:
        """Move evenly to a waypoint (arms, 8) over `steps`, stopping early if the episode ends."""
        for steps_left in range(steps, 0, -1):
            self.step_toward(waypoint, steps_left, max_steps)

    def step_toward(self, waypoint: NDArray[Any], steps_left: int, max_steps: int = HORIZON) -> None:
        """Take the next of `steps_left` equal steps to a waypoint, unless the episode has ended."""
        if self.is_running(max_steps):
            action = _interpolate(self.setpoint, waypoint, 1 / steps_left)
            info = self._call("step", action, parse=lambda result: self._record_step(*result))
            self.setpoint = info.get("setpoint", action)

    def expert_waypoints(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the expert's next waypoints (waypoints, arms, 8), and which of them begin before the horizon."""
        stride = self.rig.stride
        arrival_steps = stride * np.arange(1, self.rig.waypoints + 1)
        steps = min(int(arrival_steps[-1]), HORIZON - self.steps)
        actions = self._call("plan", steps, parse=lambda result: _parse_poses(result, steps, self.arms))
        waypoints = actions[arrival_steps.clip(max=steps) - 1]
        # The gripper obeys a waypoint from the first step of the way there, so it takes the command given halfway.
        halfway_steps = arrival_steps - stride // 2
        waypoints[..., 7] = actions[halfway_steps.clip(max=steps) - 1, :, 7]
        return waypoints, arrival_steps - stride < steps

    def _record_step(self, poses: Any, _reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> Any:
        self.steps += 1
        self.ended = terminated or truncated
        self.success = bool(info["is_success" if "is_success" in info else "success"])
        self.history.append(_parse_poses(poses, self.arms))
        return info

    def _views(self, size: int) -> dict[str, NDArray[Any]]:
        return self._call("views", size, parse=partial(_parse_views, cameras=len(self.rig.cameras), size=size))


def _parse_reset(result: Any) -> tuple[NDArray[np.float32], dict[str, Any]]:
    return _parse_poses(result[0], "arms"), dict(result[1])


def _parse_poses(value: Any, *shape: int | str) -> NDArray[np.float32]:
    """Return poses of the shape (*shape, 8), or raise ValueError. The shape "arms" allows one arm or two."""
    poses = np.array(value, np.float32)
    allowed_shapes = [(1, 8), (2, 8)] if shape == ("arms",) else [(*shape, 8)]
    if (
        poses.shape not in allowed_shapes
        or not np.isfinite(poses).all()
        or (abs(np.linalg.norm(poses[..., 3:7], axis=-1) - 1) > 0.01).any()
    ):
        raise ValueError(f"poses must have the shape {(*shape, 8)}: xyz, a unit quaternion (xyzw) and the gripper")
    return poses


def _parse_image(rgb: Any, size: int) -> NDArray[np.uint8]:
    pixels = np.array(rgb)
    if pixels.shape != (3, size, size) or pixels.dtype != np.uint8:
        raise ValueError(f"it must return uint8 of shape {(3, size, size)}")
    return pixels


def _parse_views(views: dict[str, Any], cameras: int, size: int) -> dict[str, NDArray[Any]]:
    shapes = {
        "rgb": (cameras, 3, size, size),
        "depth": (cameras, size, size),
        "intrinsics": (cameras, 3, 3),
        "extrinsics": (cameras, 4, 4),
    }
    arrays = {name: np.array(views[name]) for name in shapes}
    for name, shape in shapes.items():
        dtype = np.uint8 if name == "rgb" else np.floating
        if arrays[name].shape != shape or not np.issubdtype(arrays[name].dtype, dtype):
            raise ValueError(f"{name} must hold {dtype.__name__} of shape {shape}, a row for each of --cameras")
    return arrays


def _interpolate(start: NDArray[Any], end: NDArray[Any], share: float) -> NDArray[np.float64]:
    """Return the poses (arms, 8) that lie `share` of the way from `start` to `end`. The gripper switches at once."""
    start = np.array(start, np.float64)
    end = np.array(end, np.float64)
    # A quaternion and its negative are one rotation, so the nearer is taken.
    is_farther = (start[:, 3:7] * end[:, 3:7]).sum(1, keepdims=True) < 0
    end[:, 3:7] *= np.where(is_farther, -1, 1)
    poses = start + (end - start) * share
    poses[:, 3:7] /= np.linalg.norm(poses[:, 3:7], axis=1, keepdims=True)
    poses[:, 7] = end[:, 7] >= 0.5
    return poses
