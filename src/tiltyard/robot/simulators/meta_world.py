"""Meta-World's tasks and its own experts. Its hand never turns, so an action's rotation is ignored."""

import warnings
from functools import cache, lru_cache
from typing import Any

import metaworld
import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from tiltyard.robot.simulators.mujoco_env import MujocoEnv, Poses
from tiltyard.robot.simulators.rendering import AddedCamera
from tiltyard.robot.simulators.simulator import STARTS_IN_A_BLOCK

# Its own cameras are so far off that a puck covers a pixel or two. The first of these looks between the fingers, and
# the second over a thermos and into a shelf.
_CAMERAS = {
    "side": AddedCamera((0.62, 0.56, 0.5), (0.0, 0.72, 0.13)),
    "high": AddedCamera((0.47, 0.3, 0.66), (0.0, 0.69, 0.11)),
}
_STEPS_TO_A_GRASP = 100


@cache
def effort_of(task: str) -> float:
    """How hard the fingers close. Many experts close them slowly on the way down, and at full speed would miss."""
    with MetaWorld(task, []) as world:
        world.reset(seed=0)
        efforts = (float(world.expert_action()[3]) for _ in range(_STEPS_TO_A_GRASP))
        first = next((effort for effort in efforts if effort > 0), 1.0)
    return first


class MetaWorld(MujocoEnv):
    def __init__(self, task: str, cameras: list[str], effort: float = 1) -> None:
        expert: Any = ENV_POLICY_MAP[task]
        self.env, self.expert = metaworld.ALL_V3_ENVIRONMENTS[task](), expert()
        self.starts = lru_cache(1)(lambda block: metaworld.MT1(task, seed=block).train_tasks)
        super().__init__(self.env.model, self.env.data, cameras, _CAMERAS, arms=1)
        self.effort = effort

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        super().reset(seed=seed)
        block, within = divmod(int(self.np_random.integers(2**32)) if seed is None else seed, STARTS_IN_A_BLOCK)
        self.env.set_task(self.starts(block)[within])
        self.state, _ = self.env.reset()
        mujoco.mj_forward(self.model, self.data)
        return self._pose(), {"setpoint": self._setpoint(self.state[3])}

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        move = (action[0, :3] - self.data.mocap_pos[0]) / self.env.action_scale
        effort = -1 if action[0, 7] >= 0.5 else self.effort
        self.state, reward, _, truncated, info = self.env.step(np.append(move.clip(-1, 1), effort))
        return self._pose(), reward, False, truncated, info | {"setpoint": self._setpoint(action[0, 7])}

    def expert_step(self) -> Poses:
        return self._setpoint(self.expert_action()[3] <= 0)

    def plan(self, steps: int) -> Poses:
        before, turn = (self.state, self.env.curr_path_length), self._pose()[:, 3:7]
        actions = super().plan(steps)
        (self.state, self.env.curr_path_length), actions[..., 3:7] = before, turn
        return actions

    def expert_action(self) -> Poses:
        with warnings.catch_warnings(action="ignore"):  # The experts warn whenever they ask for full speed.
            action = self.expert.get_action(self.state.copy()).clip(-1, 1)
        self.state = self.env.step(action)[0]
        return action

    def _setpoint(self, gripper: float) -> Poses:
        return np.array([[*self.data.mocap_pos[0], *self._pose()[0, 3:7], gripper]])

    def _pose(self) -> Poses:
        hand = self.data.body("hand")
        return np.array([[*hand.xpos, *np.roll(hand.xquat, -1), self.state[3]]], np.float32)
