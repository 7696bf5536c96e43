"""A Gymnasium environment behind a robot's interface: cameras and the grippers' poses out, waypoints in."""

from collections import deque
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import seed_of
from tiltyard.core.plugins import call_plugin
from tiltyard.robot.settings import Rig
from tiltyard.robot.simulators.tasks import SimulatedTask

HORIZON = 500
STARTS_IN_A_BLOCK = 50
"""Meta-World draws so many starts at once, so seeds come in runs of this length."""
_HISTORY, _STARTS_COMPARED = 3, 4


class Simulator:
    """One task. A start follows from its purpose, seed and number alone, whatever was run before it."""

    def __init__(self, task: SimulatedTask, rig: Rig, purpose: str, seed: int) -> None:
        self.task, self.rig, self.key = task.name, rig, (task.name, purpose, seed)
        self.env = call_plugin(task.make, task.name, {}, {"cameras": rig.cameras})
        if task.code:
            self._check_starts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.ask("close")

    def begin(self, number: int) -> "SimulatedEpisode":
        """It replaces the episode of the last call."""
        block, within = divmod(number, STARTS_IN_A_BLOCK)
        return SimulatedEpisode(self, seed_of(*self.key, block) % 2**32 * STARTS_IN_A_BLOCK + within)

    def ask(self, method: str, *given: Any, read: Callable[[Any], Any] = lambda said: said, **named: Any) -> Any:
        try:
            return read(self.env.get_wrapper_attr(method)(*given, **named))
        except Exception as error:  # A user's environment may raise anything.
            raise TiltyardError(
                f"{self.task}: `{method}` failed ({type(error).__name__}: {first_line(error)}). "
                "docs/robot.md says what an environment must offer."
            ) from error

    def _check_starts(self) -> None:
        """A duel on starts that differ between its sides, or never differ at all, would mislead."""
        numbers = (*range(_STARTS_COMPARED), 0)
        seen = [b"".join(map(np.ndarray.tobytes, self.begin(number).observe().values())) for number in numbers]
        if seen[0] != seen[-1] or len(set(seen)) == 1:
            fault = "one seed gives two starts" if seen[0] != seen[-1] else "every seed gives the same start"
            raise TiltyardError(f"{self.task}: {fault}. Call super().reset(seed=seed), and draw from self.np_random.")


class SimulatedEpisode:
    """A waypoint is a setpoint of the arms' controller."""

    def __init__(self, simulator: Simulator, seed: int) -> None:
        self.ask, self.rig, self.steps, self.success, self.ended = simulator.ask, simulator.rig, 0, False, False
        self.has_first_view = simulator.env.has_wrapper_attr("first_view")
        poses, info = self.ask("reset", seed=seed, read=lambda said: (_poses(said[0], "arms"), dict(said[1])))
        kept = (_HISTORY - 1) * self.rig.stride + 1
        self.setpoint, self.history = info.get("setpoint", poses), deque([poses] * kept, kept)

    def going(self, limit: int = HORIZON) -> bool:
        return not self.success and not self.ended and self.steps < limit

    def observe(self) -> dict[str, NDArray[Any]]:
        """All that a policy may know. Nothing here comes from the objects' state but through a camera."""
        return self._views(self.rig.size) | {"proprioception": np.stack(self.history)[:: self.rig.stride]}

    def picture(self, size: int) -> NDArray[np.uint8]:
        """Return what the first camera sees, as (size, size, 3). Only `first_view` can leave the others unrendered."""

        def checked(rgb: Any) -> NDArray[np.uint8]:
            pixels = np.array(rgb)
            if pixels.shape != (3, size, size) or pixels.dtype != np.uint8:
                raise ValueError(f"it must return uint8 of shape {(3, size, size)}")
            return pixels

        if self.has_first_view:
            return self.ask("first_view", size, read=checked).transpose(1, 2, 0)
        return self._views(size)["rgb"][0].transpose(1, 2, 0)

    def follow(self, waypoint: NDArray[Any], steps: int, limit: int = HORIZON) -> None:
        """Move evenly to the poses (arms, 8) over `steps`, stopping early at success or at step `limit`."""
        for left in range(steps, 0, -1):
            self.step_toward(waypoint, left, limit)

    def step_toward(self, waypoint: NDArray[Any], left: int, limit: int = HORIZON) -> None:
        if self.going(limit):
            action = _toward(self.setpoint, waypoint, 1 / left)
            info = self.ask("step", action, read=lambda said: self._stepped(*said))
            self.setpoint = info.get("setpoint", action)

    def demonstrate(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The expert's next waypoints (waypoints, arms, 8), and which of them come before the horizon."""
        stride, ends = self.rig.stride, self.rig.stride * np.arange(1, self.rig.waypoints + 1)
        steps = min(int(ends[-1]), HORIZON - self.steps)
        actions = self.ask("plan", steps, read=lambda said: _poses(said, steps, len(self.setpoint)))
        poses = actions[ends.clip(max=steps) - 1]
        # The gripper obeys a waypoint from the first step of the way there, so it takes the command given halfway.
        poses[..., 7] = actions[(ends - stride // 2).clip(max=steps) - 1, :, 7]
        return poses, ends - stride < steps

    def _stepped(self, poses: Any, _: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> Any:
        self.steps, self.ended = self.steps + 1, terminated or truncated
        self.success = bool(info["is_success" if "is_success" in info else "success"])
        self.history.append(_poses(poses, len(self.setpoint)))
        return info

    def _views(self, size: int) -> dict[str, NDArray[Any]]:
        def checked(views: dict[str, Any]) -> dict[str, NDArray[Any]]:
            shapes = {"rgb": (3, size, size), "depth": (size, size), "intrinsics": (3, 3), "extrinsics": (4, 4)}
            found = {name: np.array(views[name]) for name in shapes}
            for name, shape in shapes.items():
                wanted, kind = (len(self.rig.cameras), *shape), np.uint8 if name == "rgb" else np.floating
                if found[name].shape != wanted or not np.issubdtype(found[name].dtype, kind):
                    raise ValueError(f"{name} must hold {kind.__name__} of shape {wanted}, a row for each of --cameras")
            return found

        return dict(self.ask("views", size, read=checked))


def _poses(given: Any, *shape: int | str) -> NDArray[np.float32]:
    poses = np.array(given, np.float32)
    fits = poses.shape == (*shape, 8) or (shape == ("arms",) and poses.shape in ((1, 8), (2, 8)))
    if not fits or not np.isfinite(poses).all() or (abs(np.linalg.norm(poses[..., 3:7], axis=-1) - 1) > 0.01).any():
        raise ValueError(f"poses must have the shape {(*shape, 8)}: xyz, a unit quaternion (xyzw) and the gripper")
    return poses


def _toward(start: NDArray[Any], end: NDArray[Any], share: float) -> NDArray[np.float64]:
    """The gripper does not wait. A quaternion and its negative are one rotation, so the nearer is taken."""
    start, end = np.array(start, np.float64), np.array(end, np.float64)
    end[:, 3:7] *= np.where((start[:, 3:7] * end[:, 3:7]).sum(1, keepdims=True) < 0, -1, 1)
    poses = start + (end - start) * share
    poses[:, 3:7] /= np.linalg.norm(poses[:, 3:7], axis=1, keepdims=True)
    poses[:, 7] = end[:, 7] >= 0.5
    return poses
