"""Two tasks for gym-aloha's pair of arms, each with a scripted expert. One needs the wrist turned, and one both arms.

gym-aloha supplies the arms and the table. Its own environments take joint angles and give no depth, so its scene is run
in MuJoCo directly. A gripper's x axis runs out between its fingers, which close along y. Lengths are in metres.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import mujoco
import numpy as np
from gym_aloha.constants import ASSETS_DIR
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from tiltyard.robot.simulators.mujoco_env import MujocoEnv, Poses
from tiltyard.robot.simulators.rendering import AddedCamera

_CAMERAS = {"side": AddedCamera(eye=(0.06, 0.08, 0.45), target=(0.06, 0.5, 0.05))}
_LEFT = 0
_RIGHT = 1
SIDES = ("left", "right")

# The scene.
_BAR_HALF_SIZE = (0.1, 0.0125, 0.0125)
_BAR_AREA = ((0.08, 0.42), (0.18, 0.58))  # The least and the greatest x and y at which the bar starts.
_WRIST_TO_FINGERTIPS = 0.145
FINGER_SHUT = 0.021
FINGER_OPEN = 0.057
JOINTS_PER_ARM = 8  # The last two are the fingers.
_HOME_POSITIONS = np.array([[-0.2, 0.5, 0.17], [0.2, 0.5, 0.17]])
_HOME_JOINT_ANGLES = (0, -0.2, 0.3, 0, 1.47, 0)
PHYSICS_STEPS_PER_STEP = 12
_SETTLING_STEPS = 15
STIFFNESS = 400  # Of every motor.

# The expert.
_MAX_MOVE = 0.006  # In one step.
_MAX_TURN = 0.05  # Radians in one step.
_HOVER_HEIGHT = 0.06  # Above what it is about to grasp.


def _build_model(edit_scene: Callable[[Any], None]) -> Any:
    """Return gym-aloha's scene, with a bar in place of its cube and a stiff controller that follows poses."""
    spec = mujoco.MjSpec.from_file(str(ASSETS_DIR / "bimanual_viperx_end_effector_transfer_cube.xml"))
    geoms = {geom.name: geom for geom in spec.geoms}
    geoms["red_box"].size = _BAR_HALF_SIZE
    spec.body("box").mass = 0.02
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    # A pressed bar would pass through the table's thin mesh, and cannot through a plane.
    geoms["table"].contype = geoms["table"].conaffinity = 0
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(1, 1, 1), group=3)
    edit_scene(spec)
    model = spec.compile()

    # Each setpoint is the point between the fingertips, and is followed stiffly.
    model.eq_data[:] = (_WRIST_TO_FINGERTIPS, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1)
    model.eq_solimp[:, :2] = 0.95
    arm_joints = slice(None, -6)  # The last six degrees of freedom are the bar's.
    model.dof_frictionloss[arm_joints] = 0
    model.dof_damping[arm_joints] = 10
    model.dof_armature[arm_joints] = 0.1
    model.actuator_gainprm[:, 0] = STIFFNESS
    model.actuator_biasprm[:, 1] = -STIFFNESS
    model.site_rgba[:, 3] = 0  # Markers would show a policy its setpoints.
    return model


class Aloha(MujocoEnv):
    """The arms and a bar on the table, with the moves from which each task's expert is built."""

    arms: ClassVar[list[int]]
    """The arms that the task uses."""
    yaw_degrees: tuple[float, float]
    """The least and the greatest angle by which the bar starts turned, either way."""

    def __init__(self, cameras: list[str]) -> None:
        model = _build_model(self.edit_scene)
        super().__init__(model, mujoco.MjData(model), cameras, _CAMERAS, len(self.arms))
        self.bar = self.data.body("box")
        self.finger_ids = [{model.body(f"vx300s_{arm}/{finger}_finger_link").id for finger in SIDES} for arm in SIDES]

    def edit_scene(self, spec: Any) -> None:
        """Change the scene before it is compiled."""

    @abstractmethod
    def succeeded(self) -> bool:
        """Return whether the task is done."""

    @abstractmethod
    def expert_action(self) -> list[Poses]:
        """Return the expert's action for each arm. It has no memory, so it goes on from wherever the arms were led."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        super().reset(seed=seed)
        x, y = self.np_random.uniform(*_BAR_AREA)
        self.start_yaw = np.radians(self.np_random.uniform(*self.yaw_degrees)) * self.np_random.choice([-1, 1])
        mujoco.mj_resetData(self.model, self.data)
        arm_joints = (*_HOME_JOINT_ANGLES, FINGER_OPEN, -FINGER_OPEN)
        bar_pose = (x, y, _BAR_HALF_SIZE[2], np.cos(self.start_yaw / 2), 0, 0, np.sin(self.start_yaw / 2))
        self.data.qpos = (*arm_joints, *arm_joints, *bar_pose)
        both_arms = [_LEFT, _RIGHT]
        home = np.array([[*_HOME_POSITIONS[arm], *_pointing_down(arm, yaw=0).as_quat(), 1] for arm in both_arms])
        self.drive(home, both_arms, steps=_SETTLING_STEPS)
        return self.state(), {}

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        self.act(action)
        success = self.succeeded()
        return self.state(), float(success), success, False, {"success": success}

    def expert_step(self) -> Poses:
        action = np.array(self.expert_action())
        self.drive(action, self.arms)
        return action

    @property
    def bar_axis(self) -> NDArray[np.float64]:
        """The direction in which the bar is long."""
        return self.bar.xmat[::3]

    def touches_bar(self, arm: int) -> bool:
        """Return whether either finger of an arm touches the bar."""
        body_pairs = self.model.geom_bodyid[self.data.contact.geom]
        pairs_with_bar = body_pairs[(body_pairs == self.bar.id).any(1)]
        return not self.finger_ids[arm].isdisjoint(pairs_with_bar.flat)

    def holds_bar(self, arm: int) -> bool:
        """Return whether an arm holds the bar.

        Contacts come and go from step to step, so it is enough that the bar keeps the fingers from shutting.
        """
        return self.touches_bar(arm) and 0.25 < self.opening(arm) < 0.5

    def move(self, arm: int, target: Any, *, yaw: float = 0, is_open: bool) -> Poses:
        """Return the action that takes an arm's setpoint one step toward `target`, with the hand pointing down."""
        position = self.data.mocap_pos[arm]
        rotation = self._setpoint_rotation(arm)
        turn = (_pointing_down(arm, yaw) * rotation.inv()).as_rotvec()
        next_rotation = Rotation.from_rotvec(_clip_norm(turn, _MAX_TURN)) * rotation
        next_position = position + _clip_norm(target - position, _MAX_MOVE)
        return np.array([*next_position, *next_rotation.as_quat(), is_open])

    def grasp(self, arm: int, along_bar: float) -> Poses:
        """Return the next action of a grasp at a point of the bar: descend as the hand lines up, and close there."""
        position = self.data.mocap_pos[arm]
        point = self.bar.xpos + along_bar * self.bar_axis
        # The bar is symmetric, so the hand never needs more than a quarter turn either way.
        yaw = (np.arctan2(self.bar_axis[1], self.bar_axis[0]) + np.pi / 2) % np.pi - np.pi / 2
        angle_left = (_pointing_down(arm, yaw) * self._setpoint_rotation(arm).inv()).magnitude()
        misalignment = np.linalg.norm((point - position)[:2]) + 0.06 * angle_left
        offset = point - self.hand_position(arm)
        has_arrived = np.linalg.norm(offset[:2]) + 0.06 * angle_left < 0.012 and -offset[2] < 0.008
        height = np.clip(3 * (misalignment - 0.01), 0, _HOVER_HEIGHT)
        return self.move(arm, point + np.array([0, 0, height]), yaw=yaw, is_open=not has_arrived)

    def hand_position(self, arm: int) -> NDArray[np.float64]:
        """Return where the expert takes a hand to be, as it decides whether to close it."""
        return self.data.mocap_pos[arm]

    def act(self, action: Poses) -> None:
        """Carry out a policy's action for one step."""
        self.drive(action, self.arms)

    def drive(self, poses: Poses, arms: list[int], steps: int = 1) -> None:
        """Give some arms new setpoints, and advance the simulation."""
        self.data.mocap_pos[arms] = poses[:, :3]
        self.data.mocap_quat[arms] = np.roll(poses[:, 3:7], 1, axis=1)  # MuJoCo's quaternions are wxyz.
        finger = np.where(poses[:, 7:] >= 0.5, FINGER_OPEN, FINGER_SHUT)
        self.data.ctrl.reshape(2, 2)[arms] = finger * [1, -1]
        self.advance(steps)

    def advance(self, steps: int) -> None:
        """Run the physics for some steps."""
        mujoco.mj_step(self.model, self.data, PHYSICS_STEPS_PER_STEP * steps)
        mujoco.mj_forward(self.model, self.data)

    def state(self) -> Poses:
        """Return what a policy is told of the arms."""
        poses = []
        for arm in self.arms:
            quaternion_xyzw = np.roll(self.wrist(self.data, arm).xquat, -1)
            poses.append([*self.fingertips(self.data, arm), *quaternion_xyzw, self.opening(arm)])
        return np.array(poses, np.float32)

    def wrist(self, data: Any, arm: int) -> Any:
        """Return the body that carries an arm's fingers."""
        return data.body(f"vx300s_{SIDES[arm]}/gripper_link")

    def fingertips(self, data: Any, arm: int) -> NDArray[np.float64]:
        """Return the point between an arm's fingertips."""
        wrist = self.wrist(data, arm)
        return wrist.xpos + _WRIST_TO_FINGERTIPS * wrist.xmat[::3]

    def opening(self, arm: int) -> float:
        """Return how far a gripper is open, from 0 to 1."""
        end = JOINTS_PER_ARM * (arm + 1)
        left_finger, right_finger = self.data.qpos[end - 2 : end]
        return float(((left_finger - right_finger) / 2 - FINGER_SHUT) / (FINGER_OPEN - FINGER_SHUT))

    def _setpoint_rotation(self, arm: int) -> Rotation:
        return Rotation.from_quat(self.data.mocap_quat[arm], scalar_first=True)


class TurnToBar(Aloha):
    """Lift a bar without twisting it. Fingers that were not turned to it would twist it as they closed."""

    arms: ClassVar = [_RIGHT]
    yaw_degrees = (20, 80)
    _MAX_TWIST_DEGREES = 15
    _LIFT_HEIGHT = 0.1

    def succeeded(self) -> bool:
        start_axis = (np.cos(self.start_yaw), np.sin(self.start_yaw), 0)
        is_straight = self.bar_axis @ start_axis > np.cos(np.radians(self._MAX_TWIST_DEGREES))
        return self.holds_bar(_RIGHT) and bool(is_straight and self.bar.xpos[2] > self._LIFT_HEIGHT)

    def expert_action(self) -> list[Poses]:
        if not self.holds_bar(_RIGHT):
            return [self.grasp(_RIGHT, along_bar=0)]
        x, y, _ = self.data.mocap_pos[_RIGHT]
        above = np.array([x, y, _HOME_POSITIONS[_RIGHT, 2]])
        yaw = np.arctan2(self.bar_axis[1], self.bar_axis[0])
        return [self.move(_RIGHT, above, yaw=yaw, is_open=False)]


class Handover(Aloha):
    """The right hand lifts a bar by one end, and the left takes it by the other before it touches the table again."""

    arms: ClassVar = [_LEFT, _RIGHT]
    yaw_degrees = (0, 30)
    _GRIP_FROM_CENTRE = 0.07
    _MEETING_POINT = np.array([0.07, 0.5, 0.08])  # Where the right hand offers the bar.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Poses, dict[str, Any]]:
        self.carried = False  # Whether the right hand lifted the bar, and it has been in the air since.
        return super().reset(seed=seed)

    def step(self, action: Poses) -> tuple[Poses, float, bool, bool, dict[str, Any]]:
        lower_end = self.bar.xpos[2] - _BAR_HALF_SIZE[0] * abs(self.bar_axis[2])
        is_in_air = bool(lower_end > 2 * _BAR_HALF_SIZE[2])
        self.carried = is_in_air and (self.carried or self.holds_bar(_RIGHT))
        return super().step(action)

    def succeeded(self) -> bool:
        right_is_away = self.data.mocap_pos[_RIGHT, 2] > self.bar.xpos[2] + 0.04 and not self.touches_bar(_RIGHT)
        return bool(self.carried and self.holds_bar(_LEFT) and right_is_away)

    def expert_action(self) -> list[Poses]:
        left, right = self.data.mocap_pos
        if self.holds_bar(_LEFT):
            # Both rise together first, so that the right hand cannot let go before the left has closed.
            rise = np.array([0, 0, _MAX_MOVE])
            has_risen = left[2] > self._MEETING_POINT[2] + 0.025
            return [
                self.move(_LEFT, left if has_risen else left + rise, is_open=False),
                self.move(_RIGHT, right + rise, is_open=has_risen),
            ]

        waiting_point = self._MEETING_POINT * (-1.5, 1, 1) + (0, 0, _HOVER_HEIGHT)
        left_action = self.move(_LEFT, waiting_point, is_open=True)
        if not self.holds_bar(_RIGHT):
            return [left_action, self.grasp(_RIGHT, self._GRIP_FROM_CENTRE)]
        right_has_arrived = np.linalg.norm((right - self._MEETING_POINT)[:2]) < 0.04 and right[2] > 0.05
        if right_has_arrived:
            left_action = self.grasp(_LEFT, -self._GRIP_FROM_CENTRE)
        return [left_action, self.move(_RIGHT, self._MEETING_POINT, is_open=False)]


def _pointing_down(arm: int, yaw: float) -> Rotation:
    """Return the rotation of a hand that points at the table. The two arms face each other, half a turn apart."""
    return Rotation.from_euler("yz", [np.pi / 2, yaw + np.pi * arm])


def _clip_norm(vector: NDArray[Any], max_norm: float) -> NDArray[Any]:
    return np.asarray(vector * max_norm / max(max_norm, float(np.linalg.norm(vector))))
