"""Two tasks for gym-aloha's pair of arms, each with a scripted expert. One needs the wrist turned, and one both arms.

gym-aloha supplies the arms and the table. Its own environments take joint angles and give no depth, so its scene is run
in MuJoCo directly. A gripper's x axis runs out between its fingers, which close along y.
"""

from abc import abstractmethod
from typing import Any

import mujoco
import numpy as np
from gym_aloha.constants import ASSETS_DIR
from scipy.spatial.transform import Rotation

from tiltyard.robot.simulators.mujoco_env import MujocoEnv, Poses
from tiltyard.robot.simulators.rendering import AddedCamera

_CAMERAS = {"side": AddedCamera((0.06, 0.08, 0.45), (0.06, 0.5, 0.05))}
_LEFT, _RIGHT, _SIDES = 0, 1, ("left", "right")
# Metres: half the bar's sides, from the wrist to between the fingertips, and a finger's travel.
_BAR, _TIP, _SHUT, _OPEN = (0.1, 0.0125, 0.0125), 0.145, 0.021, 0.057
_HOME, _BENT = np.array([[-0.2, 0.5, 0.17], [0.2, 0.5, 0.17]]), (0, -0.2, 0.3, 0, 1.47, 0)
_SUBSTEPS, _SETTLING = 12, 15
# The expert's greatest move in a step, in metres and radians, and its height above what it is about to grasp.
_SPEED, _TURNING, _HOVER = 0.006, 0.05, 0.06


def _scene() -> Any:
    spec = mujoco.MjSpec.from_file(str(ASSETS_DIR / "bimanual_viperx_end_effector_transfer_cube.xml"))
    next(geom for geom in spec.geoms if geom.name == "red_box").size = _BAR
    spec.body("box").mass, spec.option.integrator = 0.02, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    # A pressed bar would pass through the table's thin mesh, and cannot through a plane.
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(1, 1, 1), group=3)
    table = next(geom for geom in spec.geoms if geom.name == "table")
    table.contype = table.conaffinity = 0
    model = spec.compile()
    # Each setpoint is the point between the fingertips, and is followed stiffly.
    model.eq_data[:], model.eq_solimp[:, :2] = (_TIP, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1), 0.95
    model.dof_frictionloss[:-6], model.dof_damping[:-6], model.dof_armature[:-6] = 0, 10, 0.1
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = 400, -400
    model.site_rgba[:, 3] = 0  # Markers would show a policy its setpoints.
    return model


def _downward(arm: int, yaw: float) -> Rotation:
    return Rotation.from_euler("yz", [np.pi / 2, yaw + np.pi * arm])


class Aloha(MujocoEnv):
    arms: list[int]
    degrees: tuple[float, float]
    """How far the bar lies turned, either way."""

    def __init__(self, cameras: list[str]) -> None:
        model = _scene()
        super().__init__(model, mujoco.MjData(model), cameras, _CAMERAS, len(self.arms))
        self.bar = self.data.body("box")
        self.fingers = [[model.body(f"vx300s_{arm}/{one}_finger_link").id for one in _SIDES] for arm in _SIDES]

    @abstractmethod
    def succeeded(self) -> bool: ...

    @abstractmethod
    def wanted(self) -> list[Poses]:
        """The expert's action for each arm. It has no memory, so it goes on from wherever the arms were led."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        super().reset(seed=seed)
        x, y = self.np_random.uniform((0.08, 0.42), (0.18, 0.58))
        self.yaw = yaw = np.radians(self.np_random.uniform(*self.degrees)) * self.np_random.choice([-1, 1])
        mujoco.mj_resetData(self.model, self.data)
        arm = (*_BENT, _OPEN, -_OPEN)
        self.data.qpos = *arm, *arm, x, y, _BAR[2], np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        self._command(np.array([[*_HOME[arm], *_downward(arm, 0).as_quat(), 1] for arm in (0, 1)]), [0, 1], _SETTLING)
        return self._poses(), {}

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        self._command(action, self.arms)
        success = self.succeeded()
        return self._poses(), float(success), success, False, {"success": success}

    def expert_step(self) -> Poses:
        self._command(action := np.array(self.wanted()), self.arms)
        return action

    def _command(self, poses: Poses, arms: list[int], steps: int = 1) -> None:
        self.data.mocap_pos[arms], self.data.mocap_quat[arms] = poses[:, :3], np.roll(poses[:, 3:7], 1, 1)
        self.data.ctrl.reshape(2, 2)[arms] = np.where(poses[:, 7:] >= 0.5, _OPEN, _SHUT) * [1, -1]
        mujoco.mj_step(self.model, self.data, _SUBSTEPS * steps)
        mujoco.mj_forward(self.model, self.data)

    def _poses(self) -> Poses:
        wrists = [self.data.body(f"vx300s_{_SIDES[arm]}/gripper_link") for arm in self.arms]
        tips = [[*wrist.xpos + _TIP * wrist.xmat[::3], *np.roll(wrist.xquat, -1)] for wrist in wrists]
        return np.column_stack([tips, [self._opening(arm) for arm in self.arms]]).astype(np.float32)

    def _opening(self, arm: int) -> float:
        one, other = self.data.qpos[8 * arm + 6 : 8 * arm + 8]
        return float(((one - other) / 2 - _SHUT) / (_OPEN - _SHUT))

    def touching(self, arm: int) -> bool:
        bodies = self.model.geom_bodyid[self.data.contact.geom]
        return bool({*bodies[(bodies == self.bar.id).any(1)].flat} & {*self.fingers[arm]})

    def holds(self, arm: int) -> bool:
        """Contacts come and go from step to step, so it is enough that the bar keeps the fingers from shutting."""
        return self.touching(arm) and 0.25 < self._opening(arm) < 0.5

    def move(self, arm: int, xyz: Any, yaw: float, is_open: bool) -> Poses:
        """One step from the arm's setpoint toward a place."""
        here, turn = self.data.mocap_pos[arm], Rotation.from_quat(self.data.mocap_quat[arm], scalar_first=True)
        turn = Rotation.from_rotvec(_limited((_downward(arm, yaw) * turn.inv()).as_rotvec(), _TURNING)) * turn
        return np.array([*here + _limited(xyz - here, _SPEED), *turn.as_quat(), is_open])

    def grasp(self, arm: int, along: float) -> Poses:
        """Come down a funnel onto a point of the bar, which narrows as the hand lines up, and close there."""
        axis, here = self.bar.xmat[::3], self.data.mocap_pos[arm]
        point, yaw = self.bar.xpos + along * axis, (np.arctan2(axis[1], axis[0]) + np.pi / 2) % np.pi - np.pi / 2
        turn = Rotation.from_quat(self.data.mocap_quat[arm], scalar_first=True)
        astray = np.linalg.norm((point - here)[:2]) + 0.06 * (_downward(arm, yaw) * turn.inv()).magnitude()
        there = astray < 0.012 and here[2] - point[2] < 0.008
        return self.move(arm, point + np.array([0, 0, np.clip(3 * (astray - 0.01), 0, _HOVER)]), yaw, not there)


class Turn(Aloha):
    """Lift a bar without twisting it. Fingers that were not turned to it would twist it as they closed."""

    arms, degrees = [_RIGHT], (20, 80)

    def succeeded(self) -> bool:
        straight = self.bar.xmat[::3] @ (np.cos(self.yaw), np.sin(self.yaw), 0) > np.cos(np.radians(15))
        return self.holds(_RIGHT) and bool(straight and self.bar.xpos[2] > 0.1)

    def wanted(self) -> list[Poses]:
        if not self.holds(_RIGHT):
            return [self.grasp(_RIGHT, 0)]
        x, y, _ = self.data.mocap_pos[_RIGHT]
        return [self.move(_RIGHT, np.array([x, y, _HOME[_RIGHT, 2]]), np.arctan2(*self.bar.xmat[[3, 0]]), False)]


class Handover(Aloha):
    """The right hand lifts a bar by one end, and the left takes it by the other before it touches the table again."""

    arms, degrees = [_LEFT, _RIGHT], (0, 30)
    _GRIP, _MEETING = 0.07, np.array([0.07, 0.5, 0.08])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        self.carried = False
        return super().reset(seed=seed)

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        aloft = self.bar.xpos[2] - _BAR[0] * abs(self.bar.xmat[6]) > 2 * _BAR[2]
        self.carried = bool(aloft) and (self.carried or self.holds(_RIGHT))
        return super().step(action)

    def succeeded(self) -> bool:
        away = self.data.mocap_pos[_RIGHT, 2] > self.bar.xpos[2] + 0.04 and not self.touching(_RIGHT)
        return bool(self.carried and self.holds(_LEFT) and away)

    def wanted(self) -> list[Poses]:
        left, right = self.data.mocap_pos
        if self.holds(_LEFT):
            # Both rise together first, so that the right hand cannot let go before the left has closed.
            alone, rise = left[2] > self._MEETING[2] + 0.025, np.array([0, 0, _SPEED])
            return [self.move(_LEFT, left + rise * (not alone), 0, False), self.move(_RIGHT, right + rise, 0, alone)]
        waiting = self.move(_LEFT, self._MEETING * (-1.5, 1, 1) + (0, 0, _HOVER), 0, True)
        if not self.holds(_RIGHT):
            return [waiting, self.grasp(_RIGHT, self._GRIP)]
        arrived = np.linalg.norm((right - self._MEETING)[:2]) < 0.04 and right[2] > 0.05
        return [self.grasp(_LEFT, -self._GRIP) if arrived else waiting, self.move(_RIGHT, self._MEETING, 0, False)]


def _limited(vector: Poses, most: float) -> Poses:
    return np.asarray(vector * most / max(most, float(np.linalg.norm(vector))))
