"""What the built-in environments share: MuJoCo's cameras, and an expert that plans by acting and then rewinding."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium
import mujoco
import numpy as np
from numpy.typing import NDArray

from tiltyard.robot.simulators.rendering import AddedCamera, CameraRenderer

Poses = NDArray[Any]
_FULL_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class MujocoEnv(gymnasium.Env[Poses, Poses], ABC):
    """An environment whose observation is the grippers' poses, (arms, 8), and whose action is the poses to move to."""

    def __init__(
        self, model: Any, data: Any, cameras: list[str], added_cameras: dict[str, AddedCamera], arms: int
    ) -> None:
        self.model = model
        self.data = data
        self.renderer = CameraRenderer(model, cameras, added_cameras)
        self.observation_space = self.action_space = gymnasium.spaces.Box(-2, 2, (arms, 8))

    @abstractmethod
    def expert_step(self) -> Poses:
        """Take the expert's next action, and return it."""

    def plan(self, steps: int) -> Poses:
        """Return the expert's next actions (steps, arms, 8), and leave the simulation as it was."""
        saved_state = np.empty(mujoco.mj_stateSize(self.model, _FULL_STATE))
        mujoco.mj_getState(self.model, self.data, saved_state, _FULL_STATE)
        actions = np.stack([self.expert_step() for _ in range(steps)])
        mujoco.mj_setState(self.model, self.data, saved_state, _FULL_STATE)
        mujoco.mj_forward(self.model, self.data)
        return actions

    def views(self, size: int) -> dict[str, NDArray[Any]]:
        """Return every camera's rgb, depth, intrinsics and extrinsics, as in one row of a store."""
        return self.renderer.views(self.model, self.data, size)

    def first_view(self, size: int) -> NDArray[np.uint8]:
        """Return the first camera's rgb alone, (3, size, size)."""
        return self.renderer.view(self.model, self.data, self.renderer.cameras[0], size)["rgb"]

    def close(self) -> None:
        self.renderer.close()
