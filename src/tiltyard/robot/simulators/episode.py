"""One episode in a simulator: camera views and the robot's state out, waypoints in.

A *waypoint* is an action for each arm, which the controller's setpoint moves to over several simulator steps. It is a
pose or the angles of the joints, and ends with the gripper. The environment may be a user's, so everything that it
returns is checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.robot.settings import Rig

HORIZON = 500
"""The most steps in an episode."""
_HISTORY_POSES = 3


class SimulatedEpisode:
    """One attempt at a task, driven by poses, from its start until it succeeds, ends or runs out of steps.

    `call` calls a method of the environment, as `Simulator.call` does.
    """

    def __init__(self, call: Callable[..., Any], rig: Rig, seed: int, has_first_view: bool) -> None:
        self._call = call
        self._has_first_view = has_first_view
        self.rig = rig
        self.steps = 0
        self.success = False
        self.ended = False
        state, info = self._call("reset", seed=seed, parse=self._parse_reset)
        self.setpoint = info.get("setpoint", state)
        self.arms = len(self.setpoint)
        self.states = [state]
        """The robot's state at the start, and after each step."""

    def is_running(self, max_steps: int = HORIZON) -> bool:
        """Return whether the episode may take another step."""
        return not self.success and not self.ended and self.steps < max_steps

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return all that a policy may know. Nothing here comes from the objects' state but through a camera."""
        steps = self.steps + self.rig.stride * np.arange(1 - _HISTORY_POSES, 1)
        history = np.stack([self.states[step] for step in steps.clip(min=0)])
        return self._views(self.rig.size) | {"proprioception": history}

    def image(self, size: int) -> NDArray[np.uint8]:
        """Return what the first camera sees, as (size, size, 3). Only `first_view` can leave the others unrendered."""
        if self._has_first_view:
            rgb = self._call("first_view", size, parse=partial(_parse_image, size=size))
        else:
            rgb = self._views(size)["rgb"][0]
        return rgb.transpose(1, 2, 0)

    def follow(self, waypoint: NDArray[Any], steps: int, max_steps: int = HORIZON) -> None:
        """Move evenly to a waypoint over `steps`, stopping early if the episode ends."""
        for steps_left in range(steps, 0, -1):
            self.step_toward(waypoint, steps_left, max_steps)

    def step_toward(self, waypoint: NDArray[Any], steps_left: int, max_steps: int = HORIZON) -> None:
        """Take the next of `steps_left` equal steps to a waypoint, unless the episode has ended."""
        if self.is_running(max_steps):
            action = self._interpolate(self.setpoint, waypoint, 1 / steps_left)
            info = self._call("step", action, parse=lambda result: self._record_step(*result))
            self.setpoint = info.get("setpoint", action)

    def expert_waypoints(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the expert's next waypoints (waypoints, arms, values), and which of them begin before the horizon."""
        stride = self.rig.stride
        arrival_steps = stride * np.arange(1, self.rig.waypoints + 1)
        steps = min(int(arrival_steps[-1]), HORIZON - self.steps)
        actions = self._call("plan", steps, parse=lambda result: self._parse(result, steps, self.arms))
        waypoints = actions[arrival_steps.clip(max=steps) - 1]
        # The gripper obeys a waypoint from the first step of the way there, so it takes the command given halfway.
        halfway_steps = arrival_steps - stride // 2
        waypoints[..., -1] = actions[halfway_steps.clip(max=steps) - 1, :, -1]
        return waypoints, arrival_steps - stride < steps

    def _record_step(self, state: Any, _reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> Any:
        self.steps += 1
        self.ended = terminated or truncated
        self.success = bool(info["is_success" if "is_success" in info else "success"])
        self.states.append(self._parse(state, self.arms))
        return info

    def _views(self, size: int) -> dict[str, NDArray[Any]]:
        return self._call("views", size, parse=partial(_parse_views, cameras=len(self.rig.cameras), size=size))

    def _parse_reset(self, result: Any) -> tuple[NDArray[np.float32], dict[str, Any]]:
        return self._parse(result[0], "arms"), dict(result[1])

    def _parse(self, value: Any, *shape: int | str) -> NDArray[np.float32]:
        return _parse_poses(value, *shape)

    def _interpolate(self, start: NDArray[Any], end: NDArray[Any], share: float) -> NDArray[np.float64]:
        return _interpolate_poses(start, end, share)


class JointEpisode(SimulatedEpisode):
    """An episode that is driven by joint angles. A frame of LeRobot data passes with each waypoint."""

    def __init__(self, call: Callable[..., Any], rig: Rig, seed: int, has_first_view: bool) -> None:
        super().__init__(call, rig, seed, has_first_view)
        self.sent: list[NDArray[Any]] = []
        """The waypoints so far, each as one vector."""

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return the colour images, and the state and the action of every frame so far. There is no depth."""
        states = np.stack(self.states[:: self.rig.stride])
        rgb = self._views(self.rig.size)["rgb"]
        return {"rgb": rgb, "proprioception": states.reshape(len(states), -1), "actions": np.array(self.sent)}

    def follow(self, waypoint: NDArray[Any], steps: int, max_steps: int = HORIZON) -> None:
        self.sent.append(waypoint.ravel())
        super().follow(waypoint.reshape(self.arms, -1), steps, max_steps)

    def _parse(self, value: Any, *shape: int | str) -> NDArray[np.float32]:
        return np.array(value, np.float32)  # Only built-in environments have joints.

    def _interpolate(self, start: NDArray[Any], end: NDArray[Any], share: float) -> NDArray[np.float64]:
        joints = start + (end - start) * np.float64(share)
        joints[:, -1] = end[:, -1]  # The gripper switches at once.
        return joints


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


def _interpolate_poses(start: NDArray[Any], end: NDArray[Any], share: float) -> NDArray[np.float64]:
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
