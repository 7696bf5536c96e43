"""Meta-World's tasks and its own experts, driven by poses. Its hand never turns, so an action's rotation is ignored.

Meta-World's own action is a move of the hand's setpoint and a gripper effort, each from -1 to 1.
"""

import warnings
from functools import cache, lru_cache
from typing import Any

import metaworld
import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP
from numpy.typing import NDArray

from tiltyard.robot.simulators.mujoco_env import MujocoEnv, Poses
from tiltyard.robot.simulators.rendering import AddedCamera
from tiltyard.robot.simulators.simulator import STARTS_IN_A_BLOCK

# Meta-World's own cameras are so far off that a puck covers a pixel or two.
_CAMERAS = {
    "side": AddedCamera(eye=(0.62, 0.56, 0.5), target=(0.0, 0.72, 0.13)),  # Looks between the fingers.
    "high": AddedCamera(eye=(0.47, 0.3, 0.66), target=(0.0, 0.69, 0.11)),  # Looks over a thermos and into a shelf.
}
_MAX_STEPS_TO_A_GRASP = 100
_GRIPPER = 3  # Its index in Meta-World's actions, and in its observations.


@cache
def grip_effort(task: str) -> float:
    """Return how hard the task's expert first closes the fingers.

    Many experts close them slowly on the way down, and at full speed would miss.
    """
    with MetaWorld(task, cameras=[]) as env:
        env.reset(seed=0)
        for _ in range(_MAX_STEPS_TO_A_GRASP):
            effort = float(env.native_expert_step()[_GRIPPER])
            if effort > 0:
                return effort
    return 1.0


class MetaWorld(MujocoEnv):
    """One of Meta-World's tasks. A closed gripper closes with `effort`."""

    def __init__(self, task: str, cameras: list[str], effort: float = 1) -> None:
        expert_class: Any = ENV_POLICY_MAP[task]
        self.env = metaworld.ALL_V3_ENVIRONMENTS[task]()
        self.expert = expert_class()
        self.starts = lru_cache(maxsize=1)(lambda block: metaworld.MT1(task, seed=block).train_tasks)
        super().__init__(self.env.model, self.env.data, cameras, _CAMERAS, arms=1)
        self.effort = effort

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**32))
        block, index = divmod(seed, STARTS_IN_A_BLOCK)
        self.env.set_task(self.starts(block)[index])
        self.state, _ = self.env.reset()
        mujoco.mj_forward(self.model, self.data)
        return self._pose(), {"setpoint": self._setpoint(self.state[_GRIPPER])}

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        move = (action[0, :3] - self.data.mocap_pos[0]) / self.env.action_scale
        gripper = action[0, 7]
        effort = -1 if gripper >= 0.5 else self.effort
        self.state, reward, _, truncated, info = self.env.step(np.append(move.clip(-1, 1), effort))
        return self._pose(), reward, False, truncated, info | {"setpoint": self._setpoint(gripper)}

    def expert_step(self) -> Poses:
        is_open = self.native_expert_step()[_GRIPPER] <= 0
        return self._setpoint(is_open)

    def plan(self, steps: int) -> Poses:
        """Plan as any `MujocoEnv` does, and also rewind what Meta-World keeps outside MuJoCo."""
        state = self.state
        path_length = self.env.curr_path_length
        rotation = self._pose()[:, 3:7]
        actions = super().plan(steps)
        self.state = state
        self.env.curr_path_length = path_length
        actions[..., 3:7] = rotation
        return actions

    def native_expert_step(self) -> NDArray[Any]:
        """Take the expert's next action, and return it in Meta-World's own form."""
        with warnings.catch_warnings(action="ignore"):  # The experts warn whenever they ask for full speed.
            action = self.expert.get_action(self.state.copy()).clip(-1, 1)
        self.state = self.env.step(action)[0]
        return action

    def _setpoint(self, gripper: float) -> Poses:
        """Return the pose that the controller is heading for, which the hand lags behind."""
        return np.array([[*self.data.mocap_pos[0], *self._pose()[0, 3:7], gripper]])

    def _pose(self) -> Poses:
        hand = self.data.body("hand")
        quaternion_xyzw = np.roll(hand.xquat, -1)
        return np.array([[*hand.xpos, *quaternion_xyzw, self.state[_GRIPPER]]], np.float32)
