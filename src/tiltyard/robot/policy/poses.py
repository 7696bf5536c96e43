"""Poses and points. Inside the package a pose is 8 floats: x, y, z, a quaternion in xyzw order, and the gripper."""

import torch
from torch import Tensor

from tiltyard.core.errors import require
from tiltyard.robot.settings import RotationFormat

roma = require("roma", "robot")
WIDTHS = {"quat_xyzw": 8, "quat_wxyz": 8, "euler": 7}
_UNIT = 0.01  # Well above the rounding of float16.


def read_poses(poses: Tensor, spelling: RotationFormat) -> Tensor:
    """Euler angles are radians about the fixed x, y and z axes, in that order."""
    turn = poses[..., 3:-1]
    if spelling == "euler":
        turn = roma.euler_to_unitquat("xyz", turn.flatten(0, -2)).reshape(*turn.shape[:-1], 4)
    turn = roma.quat_wxyz_to_xyzw(turn) if spelling == "quat_wxyz" else turn
    return torch.cat([poses[..., :3], roma.quat_normalize(turn), poses[..., -1:]], -1)


def spell_poses(poses: Tensor, spelling: RotationFormat) -> Tensor:
    turn = poses[..., 3:7]
    if spelling == "euler":
        turn = roma.unitquat_to_euler("xyz", turn)
    turn = roma.quat_xyzw_to_wxyz(turn) if spelling == "quat_wxyz" else turn
    return torch.cat([poses[..., :3], turn, poses[..., 7:]], -1)


def not_unit(poses: Tensor) -> Tensor:
    """Which poses, as spelt, hold a quaternion of another length than 1."""
    return ((poses[..., 3:7].norm(dim=-1) - 1).abs() > _UNIT) & (poses.shape[-1] == 8)


def six_numbers(poses: Tensor) -> Tensor:
    """The first two columns of the rotation matrix. Unlike angles or a quaternion, they never jump."""
    return roma.unitquat_to_rotmat(poses[..., 3:7]).mT[..., :2, :].flatten(-2)


def quaternion_of(six: Tensor) -> Tensor:
    return roma.rotmat_to_unitquat(roma.special_gramschmidt(six.unflatten(-1, (2, 3)).mT, epsilon=1e-8))


def to_changes(poses: Tensor, current: Tensor) -> Tensor:
    """Each of the poses (B, T, A, 8) as a change from the one before, the first from `current` (B, A, 8)."""
    before = torch.cat([current[:, None], poses[:, :-1]], 1)
    turn = roma.quat_product(poses[..., 3:7], roma.quat_conjugation(before[..., 3:7]))
    return torch.cat([poses[..., :3] - before[..., :3], turn, poses[..., 7:]], -1)


def from_changes(changes: Tensor, current: Tensor) -> Tensor:
    poses = []
    for change in changes.unbind(1):
        turn = roma.quat_product(change[..., 3:7], current[..., 3:7])
        current = torch.cat([current[..., :3] + change[..., :3], turn, change[..., 7:]], -1)
        poses.append(current)
    return torch.stack(poses, 1)


def closeness(found: Tensor, truth: Tensor) -> Tensor:
    """`PoseNetwork.metrics`, along a last axis, of each pair of poses."""
    distance = (found[..., :3] - truth[..., :3]).norm(dim=-1)
    # A quaternion and its negative are the same rotation.
    turn = torch.minimum(*((found[..., 3:7] - sign * truth[..., 3:7]).abs().sum(-1) for sign in (1, -1)))
    agree = (found[..., 7] >= 0.5) == (truth[..., 7] >= 0.5)
    return torch.stack([distance, distance < 0.01, turn, turn < 0.025, agree], -1)


def unproject(depth: Tensor, intrinsics: Tensor, extrinsics: Tensor, column: Tensor, row: Tensor) -> Tensor:
    """World points (N, 3, P) of the depths (N, 1, P) at pixels (N, 1, P).

    No matrix product is used, since autocast or TF32 would round it by millimetres.
    """
    back = (extrinsics[:, :3, :3, None].float() * torch.linalg.inv(intrinsics.float())[:, None]).sum(2)
    rays = back[..., :1] * column + back[..., 1:2] * row + back[..., 2:]
    # Real sensors mark a hole as 0, NaN or infinity. It lands on the camera, clear of the scene.
    return rays * depth.float().nan_to_num(0, 0, 0) + extrinsics[:, :3, 3:].float()
