"""Meta-World behind a robot's interface: cameras and the gripper's pose out, waypoints in."""

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import seed_of
from tiltyard.robot.settings import Rig
from tiltyard.robot.simulators.rendering import Renderer, load_mujoco, place_side_camera

HORIZON = 500
_HISTORY, _STARTS_IN_A_BLOCK = 3, 50


def check_tasks(tasks: Sequence[str]) -> None:
    load_mujoco()
    known = require("metaworld.policies", "sim").ENV_POLICY_MAP
    for task in tasks:
        if task not in known:
            raise TiltyardError(f"Meta-World has no task {task!r}. {suggest(task, known)}")


class Simulator:
    """One task. A start follows from its purpose, seed and number alone, whatever was run before it."""

    def __init__(self, task: str, rig: Rig, purpose: str, seed: int) -> None:
        check_tasks([task])
        self.task, self.rig, self.key = task, rig, (task, purpose, seed)
        self.metaworld = require("metaworld", "sim")
        self.expert = require("metaworld.policies", "sim").ENV_POLICY_MAP[task]()
        self.env = self.metaworld.ALL_V3_ENVIRONMENTS[task]()
        place_side_camera(self.env.model)
        self.renderer = Renderer(self.env.model, rig.cameras)
        self._blocks: dict[int, list[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.renderer.close()

    def begin(self, number: int) -> "Episode":
        """It replaces the episode of the last call."""
        return Episode(self, self.env, self._start(number))

    def _start(self, number: int) -> Any:
        block, within = divmod(number, _STARTS_IN_A_BLOCK)
        if block not in self._blocks:
            self._blocks[block] = self.metaworld.MT1(self.task, seed=seed_of(*self.key, block) % 2**32).train_tasks
        return self._blocks[block][within]


class Episode:
    """A waypoint is a setpoint of the arm's controller. Meta-World's hand never turns, so its rotation is ignored."""

    def __init__(self, simulator: Simulator, env: Any, start: Any) -> None:
        self.simulator, self.env, self.rig = simulator, env, simulator.rig
        env.set_task(start)
        self._state, _ = env.reset()
        load_mujoco().mj_forward(env.model, env.data)
        self.success = False
        self.history = deque([self._pose()] * _HISTORY, _HISTORY)

    @property
    def steps(self) -> int:
        return int(self.env.curr_path_length)

    def observe(self) -> dict[str, NDArray[Any]]:
        """All that a policy may know. Nothing here comes from the objects' state but through a camera."""
        views = self.simulator.renderer.views(self.env.model, self.env.data, self.rig.size)
        return views | {"proprioception": np.stack(self.history)[:, None]}

    def picture(self, size: int) -> NDArray[np.uint8]:
        renderer = self.simulator.renderer
        return renderer.view(self.env.model, self.env.data, renderer.cameras[0], size)["rgb"].transpose(1, 2, 0)

    def follow(self, waypoint: NDArray[Any], steps: int, limit: int = HORIZON) -> None:
        """Move evenly to a pose over `steps`, stopping early at success or at step `limit`."""
        for left in range(steps, 0, -1):
            if self.success or self.steps >= limit:
                return
            move = (waypoint[:3] - self.env.data.mocap_pos[0]) / left / self.env.action_scale
            self._state, *_, info = self.env.step(np.append(move.clip(-1, 1), -1 if waypoint[-1] >= 0.5 else 1))
            self.success = bool(info["success"])
            if self.steps % self.rig.stride == 0:
                self.history.append(self._pose())

    def demonstrate(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The expert's next waypoints, and which of them come before the horizon. Time is then wound back."""
        env, mujoco = self.env, load_mujoco()
        everything, began = mujoco.mjtState.mjSTATE_INTEGRATION, self.steps
        saved = np.empty(mujoco.mj_stateSize(env.model, everything))
        mujoco.mj_getState(env.model, env.data, saved, everything)
        state, poses = self._state, np.tile(self._pose(), (self.rig.waypoints, 1))
        valid = began + self.rig.stride * np.arange(self.rig.waypoints) < HORIZON
        with warnings.catch_warnings(action="ignore"):  # The experts warn whenever they ask for full speed.
            for step in range(min(self.rig.waypoints * self.rig.stride, HORIZON - began)):
                action = self.simulator.expert.get_action(state.copy()).clip(-1, 1)
                state = env.step(action)[0]
                poses[step // self.rig.stride, [0, 1, 2, 7]] = *env.data.mocap_pos[0], action[3] <= 0
        mujoco.mj_setState(env.model, env.data, saved, everything)
        mujoco.mj_forward(env.model, env.data)
        env.curr_path_length = began
        return poses, valid

    def _pose(self) -> NDArray[np.float32]:
        hand, opening = self.env.data.body("hand"), self._state[3]
        return np.array([*hand.xpos, *np.roll(hand.xquat, -1), opening], np.float32)
