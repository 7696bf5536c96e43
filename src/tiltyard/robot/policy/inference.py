"""A trained policy as a robot calls it: an observation is checked, made into a row, and answered with actions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.core.errors import TiltyardError
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.models.settings import DeviceSettings
from tiltyard.robot.observation import Observation
from tiltyard.robot.policy.network import Denoiser, Joints
from tiltyard.robot.policy.poses import POSE_WIDTHS, format_poses, has_non_unit_quaternion, read_poses
from tiltyard.robot.policy.preprocessing import Preprocessor
from tiltyard.robot.policy.saving import load_network
from tiltyard.robot.policy.views import resize_square
from tiltyard.robot.settings import ModelSettings


class Policy:
    """A trained policy. Open one with `load`, and call `act` for each observation."""

    def __init__(self, network: Denoiser, hardware: Hardware) -> None:
        self._network = network.to(hardware.device).eval().requires_grad_(False)
        self._hardware = hardware
        self._preprocess = Preprocessor(network)

    @classmethod
    def load(cls, folder: str | Path, *, cpu: bool = False, precision: str = "auto") -> Self:
        """Load a policy. Its folder holds the settings, the bounds and both encoders, so nothing is downloaded."""
        device = DeviceSettings.parse({"cpu": cpu, "precision": precision})
        return cls(load_network(Path(folder)), choose_hardware(device.cpu, device.precision))

    @property
    def joints(self) -> Joints | None:
        """For a policy of LeRobot data, the names in its `state` and `action`, its `cameras` and its `fps`."""
        return self._network.layout.joints

    def act(
        self, observation: Observation, *, seed: int | None = None, steps: int | None = None
    ) -> NDArray[np.float32]:
        """Return the next world poses, (action steps, arms, pose). Each ends with the chance that the gripper is open.

        A policy that was trained on LeRobot data returns (action steps, joints), in its data's units. `seed` fixes
        the noise, and `steps` replaces the number of sampling steps.
        """
        if steps is not None and steps < 1:
            raise TiltyardError("steps must be at least 1.")
        noise_seed = int(np.random.default_rng(seed).integers(2**63))
        if not isinstance(observation.instruction, str) or not observation.instruction.strip():
            raise TiltyardError("The observation's instruction must be a sentence.")
        settings = self._network.settings
        if self.joints:
            row = _joint_row(observation, self.joints)
        else:
            row = _pose_row(observation, settings, self._network.layout.cameras)

        actions = self._plan([row], [observation.instruction], [noise_seed], steps)[0]
        if not self.joints:
            actions = format_poses(actions, settings.rotation_format)
        return actions.numpy()

    def _plan(
        self, rows: Sequence[dict[str, Tensor]], sentences: Sequence[str], seeds: list[int], steps: int | None
    ) -> Tensor:
        """Sample actions for rows that are already checked."""
        batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return self._plan_batch(batch, sentences, seeds, steps)

    def _plan_batch(
        self, batch: dict[str, Tensor], sentences: Sequence[str], seeds: list[int], steps: int | None
    ) -> Tensor:
        with torch.no_grad(), self._hardware.autocast():
            return self._network.sample(self._preprocess(batch, sentences), seeds, steps).cpu()


def _pose_row(observation: Observation, settings: ModelSettings, views: int) -> dict[str, Tensor]:
    """Check an observation for a policy of poses, and return it as a row of a store."""
    row = {"rgb": _checked_tensor(observation.rgb, "rgb", views, 3, "height", "width")}
    height, width = row["rgb"].shape[-2:]
    if settings.model_type == "denoise3d" and observation.pcd is not None:
        row["pcd"] = _checked_tensor(observation.pcd, "pcd", views, 3, height, width)
    elif settings.model_type == "denoise3d":
        row["depth"] = _checked_tensor(observation.depth, "depth", views, height, width)
        row["intrinsics"] = _checked_tensor(observation.intrinsics, "intrinsics", views, 3, 3)
        row["extrinsics"] = _checked_tensor(observation.extrinsics, "extrinsics", views, 4, 4)
        if (row["intrinsics"].det().abs() < 1e-6).any():
            raise TiltyardError("The observation's intrinsics are singular. Give each camera's pinhole matrix.")

    poses = np.asarray(observation.proprioception)
    if poses.ndim == 2:  # The current pose alone.
        poses = poses[None]
    history = _checked_tensor(poses, "proprioception", "steps", settings.arms, POSE_WIDTHS[settings.rotation_format])
    if has_non_unit_quaternion(history).any():
        raise TiltyardError(f"The observation's proprioception holds no unit quaternion ({settings.rotation_format}).")
    row["proprioception"] = read_poses(history, settings.rotation_format)
    return row


def _joint_row(observation: Observation, joints: Joints) -> dict[str, Tensor]:
    """Check an observation for a policy of joints, and return it as a row of LeRobot data."""
    states = np.asarray(observation.proprioception)
    if states.ndim == 1:  # The current state alone.
        states = states[None]
    row = {"proprioception": _checked_tensor(states, "proprioception", "steps", len(joints.state))}

    row["last_actions"] = torch.full((2, len(joints.action)), torch.nan)
    if observation.actions is not None and np.size(observation.actions):
        actions = _checked_tensor(observation.actions, "actions", "steps", len(joints.action))
        if len(actions) >= 2:
            row["last_actions"] = actions[-2:]

    if joints.cameras:
        images: Any = observation.rgb
        if not isinstance(images, Sequence | np.ndarray) or len(images) != len(joints.cameras):
            raise TiltyardError(f"The observation's rgb must be a list of images, from {', '.join(joints.cameras)}.")
        resized = []
        for image in images:
            if np.shape(image)[2:] == (3,):  # Cameras give the channels last, and stores first.
                image = np.moveaxis(image, -1, 0)
            resized.append(resize_square(_checked_tensor(image, "rgb", 3, "height", "width"), joints.size))
        row["rgb"] = torch.stack(resized)
    return row


def _checked_tensor(value: Any, name: str, *shape: int | str) -> Tensor:
    """Return a copy of one of an observation's arrays. A word in `shape` stands for any length but 0."""
    array = np.asarray(value)
    fits = array.ndim == len(shape) and all(
        length == expected if isinstance(expected, int) else length > 0
        for expected, length in zip(shape, array.shape, strict=True)
    )
    if not fits:
        problem = "is missing" if value is None else f"has shape {array.shape}"
        raise TiltyardError(f"The observation's {name} {problem}. This policy needs ({', '.join(map(str, shape))}).")
    if name == "rgb":
        if array.dtype != np.uint8:
            raise TiltyardError(f"The observation's rgb holds {array.dtype}. Give uint8, from 0 to 255.")
        return torch.from_numpy(array.copy())
    if name in ("depth", "pcd"):  # These may mark holes with NaN or infinity.
        if array.dtype.kind != "f":
            raise TiltyardError(f"The observation's {name} holds {array.dtype}. Convert it to metres, as floats.")
    elif not np.isfinite(array).all():
        raise TiltyardError(f"The observation's {name} holds a value that is not finite.")
    return torch.from_numpy(array.astype(np.float32, order="C"))
