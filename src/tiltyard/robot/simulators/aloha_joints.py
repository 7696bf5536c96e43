"""The two ALOHA tasks with the interface of a real ALOHA: the state and the action are the angles of the joints.

Each joint has a motor that is told an angle. The scripted experts still think in poses, and inverse kinematics turns
each pose into angles. Both arms are always driven, so the two tasks can share a data set and a policy.
"""

from typing import Any, ClassVar

import gymnasium
import mujoco
import numpy as np
from gym_aloha.constants import JOINTS
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from tiltyard.robot.simulators.aloha import (
    FINGER_OPEN,
    FINGER_SHUT,
    JOINTS_PER_ARM,
    PHYSICS_STEPS_PER_STEP,
    SIDES,
    STIFFNESS,
    Aloha,
    Handover,
    TurnToBar,
)
from tiltyard.robot.simulators.mujoco_env import Poses
from tiltyard.robot.simulators.rendering import AddedCamera

Joints = NDArray[Any]
"""(2, 7): each arm's six angles in radians, and then its gripper, from 0 (shut) to 1 (open)."""

_STEPS_PER_SECOND = 40
_HINGES = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate")
_HINGE_INDICES = JOINTS_PER_ARM * np.arange(2)[:, None] + np.arange(len(_HINGES))  # In qpos and qvel, for each arm.
_FINGER_MOTORS = 4  # They come first in ctrl.
_NEWTON_STEPS = 4
# In the gripper's frame. The camera sits beside the wrist, and looks past the fingertips.
_HAND_CAMERA = AddedCamera(eye=(0.02, 0, 0.09), target=(0.2, 0, 0))
_HAND_FIELD_OF_VIEW = 80.0


class JointControl(Aloha):
    """Replaces a task's controller of poses with a motor at each joint.

    The bodies that held the controller's setpoints no longer pull the hands. They follow the commanded angles, since
    the experts move on from them.
    """

    joint_names: ClassVar[list[str]] = JOINTS
    steps_per_second = _STEPS_PER_SECOND

    def __init__(self, cameras: list[str]) -> None:
        super().__init__(cameras)
        self.observation_space = self.action_space = gymnasium.spaces.Box(-np.pi, np.pi, (2, len(_HINGES) + 1))
        self.kinematics = mujoco.MjData(self.model)  # For trying angles without moving the arms.

    def edit_scene(self, spec: Any) -> None:
        spec.option.timestep = 1 / (_STEPS_PER_SECOND * PHYSICS_STEPS_PER_STEP)
        spec.visual.map.znear = 0.01  # Or the hand cameras would see through the fingers.
        for weld in spec.equalities:
            weld.active = False
        for body in spec.bodies:
            body.gravcomp = body.name.startswith("vx300s")
        for side in SIDES:
            for hinge in _HINGES:
                spec.add_actuator(
                    target=f"vx300s_{side}/{hinge}",
                    trntype=mujoco.mjtTrn.mjTRN_JOINT,
                    biastype=mujoco.mjtBias.mjBIAS_AFFINE,
                )
            spec.body(f"vx300s_{side}/gripper_link").add_camera(
                name=f"{side}_hand",
                pos=_HAND_CAMERA.eye,
                quat=Rotation.from_matrix(_HAND_CAMERA.rotation()).as_quat(scalar_first=True),
                fovy=_HAND_FIELD_OF_VIEW,
            )

    def push(self, offsets: NDArray[Any], turns: NDArray[Any]) -> None:
        """Push the hands off their commanded poses, by `offsets` (2, 3) and the rotation vectors `turns` (2, 3).

        The push is a torque on each joint, and lasts until the next one.
        """
        for arm, hinges in enumerate(_HINGE_INDICES):
            angles = np.linalg.solve(self._jacobian(self.data, arm), np.concatenate([offsets[arm], turns[arm]]))
            self.data.qfrc_applied[hinges] = STIFFNESS * angles

    def expert_step(self) -> Joints:
        super().expert_step()
        return self._command()

    def act(self, action: Joints, steps: int = 1) -> None:
        fingers = FINGER_SHUT + action[:, -1:] * (FINGER_OPEN - FINGER_SHUT)
        self.data.ctrl[:_FINGER_MOTORS] = (fingers * [1, -1]).ravel()
        self.data.ctrl[_FINGER_MOTORS:] = action[:, :-1].ravel()
        self._try_angles(action[:, :-1])
        for arm in range(len(SIDES)):
            self.data.mocap_pos[arm] = self.fingertips(self.kinematics, arm)
            self.data.mocap_quat[arm] = self.wrist(self.kinematics, arm).xquat
        self.advance(steps)

    def state(self) -> Joints:
        openings = [self.opening(arm) for arm in range(len(SIDES))]
        return np.column_stack([self.data.qpos[_HINGE_INDICES], openings]).astype(np.float32)

    def hand_position(self, arm: int) -> NDArray[np.float64]:
        return self.fingertips(self.data, arm)  # A pushed hand is not at its setpoint.

    def drive(self, poses: Poses, arms: list[int], steps: int = 1) -> None:
        # The motors are told nothing before the first move of an episode, so that starts from where the arms are.
        action = self._command() if self.data.time else self.state().astype(np.float64)
        for _ in range(_NEWTON_STEPS):
            self._try_angles(action[:, :-1])
            for arm, pose in zip(arms, poses, strict=True):
                action[arm, :-1] += np.linalg.solve(self._jacobian(self.kinematics, arm), self._error(arm, pose))
        action[arms, -1] = poses[:, -1]
        self.act(action, steps)

    def _command(self) -> Joints:
        """Return the action that the motors were last given."""
        openings = (self.data.ctrl[:_FINGER_MOTORS:2] - FINGER_SHUT) / (FINGER_OPEN - FINGER_SHUT)
        return np.column_stack([self.data.ctrl[_FINGER_MOTORS:].reshape(len(SIDES), -1), openings])

    def _try_angles(self, angles: NDArray[Any]) -> None:
        self.kinematics.qpos[_HINGE_INDICES] = angles
        mujoco.mj_kinematics(self.model, self.kinematics)
        mujoco.mj_comPos(self.model, self.kinematics)

    def _error(self, arm: int, pose: Poses) -> NDArray[np.float64]:
        """Return the move and the rotation vector that take a hand from the tried angles to a pose, (6,)."""
        wrist = self.wrist(self.kinematics, arm)
        turn = np.empty(3)
        mujoco.mju_subQuat(turn, np.roll(pose[3:7], 1), wrist.xquat)  # In the wrist's frame.
        return np.concatenate([pose[:3] - self.fingertips(self.kinematics, arm), wrist.xmat.reshape(3, 3) @ turn])

    def _jacobian(self, data: Any, arm: int) -> NDArray[np.float64]:
        """Return how a hand moves and turns with each of its arm's six angles, (6, 6)."""
        jacobian = np.empty((6, self.model.nv))
        mujoco.mj_jac(
            self.model, data, jacobian[:3], jacobian[3:], self.fingertips(data, arm), self.wrist(data, arm).id
        )
        return jacobian[:, _HINGE_INDICES[arm]]


class TurnToBarByJoints(JointControl, TurnToBar):
    """`TurnToBar`, driven by joint angles."""


class HandoverByJoints(JointControl, Handover):
    """`Handover`, driven by joint angles."""
