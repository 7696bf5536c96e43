"""What the built-in environments share: MuJoCo's cameras, and an expert that looks ahead by winding time back."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium
import mujoco
import numpy as np
from numpy.typing import NDArray

from tiltyard.robot.simulators.rendering import AddedCamera, CameraRenderer

Poses = NDArray[Any]
_EVERYTHING = mujoco.mjtState.mjSTATE_INTEGRATION


class MujocoEnv(gymnasium.Env[Poses, Poses], ABC):
    """An observation is the grippers' poses, (arms, 8), and an action is the poses to move to."""

    def __init__(self, model: Any, data: Any, cameras: list[str], added: dict[str, AddedCamera], arms: int) -> None:
        self.model, self.data, self.renderer = model, data, CameraRenderer(model, cameras, added)
        self.observation_space = self.action_space = gymnasium.spaces.Box(-2, 2, (arms, 8))

    @abstractmethod
    def expert_step(self) -> Poses:
        """Take the expert's next action, and return it."""

    def plan(self, steps: int) -> Poses:
        saved = np.empty(mujoco.mj_stateSize(self.model, _EVERYTHING))
        mujoco.mj_getState(self.model, self.data, saved, _EVERYTHING)
        actions = np.stack([self.expert_step() for _ in range(steps)])
        mujoco.mj_setState(self.model, self.data, saved, _EVERYTHING)
        mujoco.mj_forward(self.model, self.data)
        return actions

    def views(self, size: int) -> dict[str, NDArray[Any]]:
        return self.renderer.views(self.model, self.data, size)

    def first_view(self, size: int) -> NDArray[np.uint8]:
        return self.renderer.view(self.model, self.data, self.renderer.cameras[0], size)["rgb"]

    def close(self) -> None:
        self.renderer.close()
