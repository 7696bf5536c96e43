"""The geometry of gripper poses and of depth images.

Inside the package a pose is 8 floats: x, y, z, a quaternion in xyzw order, and the gripper's opening.
"""

import torch
from torch import Tensor

from tiltyard.core.errors import require
from tiltyard.robot.settings import RotationFormat

roma = require("roma", "robot")

POSE_WIDTHS = {"quat_xyzw": 8, "quat_wxyz": 8, "euler": 7}
OPEN_THRESHOLD = 0.5
"""A gripper counts as open from this value up."""
_UNIT_TOLERANCE = 0.01  # Well above the rounding of float16.
_POSITION_TOLERANCE = 0.01  # Metres, for traj_pos_acc_001.
_ROTATION_TOLERANCE = 0.025  # For traj_rot_acc_0025.


def read_poses(poses: Tensor, rotation_format: RotationFormat) -> Tensor:
    """Convert poses from `rotation_format` to the package's own format, (..., 8).

    Euler angles are radians about the fixed x, y and z axes, in that order.
    """
    rotation = poses[..., 3:-1]
    if rotation_format == "euler":
        rotation = roma.euler_to_unitquat("xyz", rotation.flatten(0, -2)).reshape(*rotation.shape[:-1], 4)
    elif rotation_format == "quat_wxyz":
        rotation = roma.quat_wxyz_to_xyzw(rotation)
    return torch.cat([poses[..., :3], roma.quat_normalize(rotation), poses[..., -1:]], -1)


def format_poses(poses: Tensor, rotation_format: RotationFormat) -> Tensor:
    """Convert poses (..., 8) to `rotation_format`. This is the inverse of `read_poses`."""
    rotation = poses[..., 3:7]
    if rotation_format == "euler":
        rotation = roma.unitquat_to_euler("xyz", rotation)
    elif rotation_format == "quat_wxyz":
        rotation = roma.quat_xyzw_to_wxyz(rotation)
    return torch.cat([poses[..., :3], rotation, poses[..., 7:]], -1)


def has_non_unit_quaternion(poses: Tensor) -> Tensor:
    """Return which poses, in any rotation format, hold a quaternion whose length is not 1."""
    holds_quaternion = poses.shape[-1] != POSE_WIDTHS["euler"]
    length_error = (poses[..., 3:7].norm(dim=-1) - 1).abs()
    return (length_error > _UNIT_TOLERANCE) & holds_quaternion


def rotation_6d(poses: Tensor) -> Tensor:
    """Return the first two columns of each pose's rotation matrix, (..., 6).

    Unlike angles or a quaternion, this representation is continuous.
    """
    return roma.unitquat_to_rotmat(poses[..., 3:7]).mT[..., :2, :].flatten(-2)


def quaternion_from_6d(rotation: Tensor) -> Tensor:
    """Return the xyzw quaternion of two matrix columns (..., 6), which need not be orthonormal."""
    columns = rotation.unflatten(-1, (2, 3)).mT
    return roma.rotmat_to_unitquat(roma.special_gramschmidt(columns, epsilon=1e-8))


def to_deltas(poses: Tensor, current: Tensor) -> Tensor:
    """Return each pose (B, T, A, 8) as a change from the one before, and the first from `current` (B, A, 8)."""
    previous = torch.cat([current[:, None], poses[:, :-1]], 1)
    rotation = roma.quat_product(poses[..., 3:7], roma.quat_conjugation(previous[..., 3:7]))
    return torch.cat([poses[..., :3] - previous[..., :3], rotation, poses[..., 7:]], -1)


def from_deltas(deltas: Tensor, current: Tensor) -> Tensor:
    """Return the poses (B, T, A, 8) that `deltas` lead to from `current`. This is the inverse of `to_deltas`."""
    poses = []
    for delta in deltas.unbind(1):
        rotation = roma.quat_product(delta[..., 3:7], current[..., 3:7])
        current = torch.cat([current[..., :3] + delta[..., :3], rotation, delta[..., 7:]], -1)
        poses.append(current)
    return torch.stack(poses, 1)


def pose_metrics(predicted: Tensor, recorded: Tensor) -> Tensor:
    """Return the five `PoseNetwork.metric_names` of each pair of poses, (..., 5)."""
    distance = (predicted[..., :3] - recorded[..., :3]).norm(dim=-1)
    # A quaternion and its negative are the same rotation.
    rotation_error = torch.minimum(
        (predicted[..., 3:7] - recorded[..., 3:7]).abs().sum(-1),
        (predicted[..., 3:7] + recorded[..., 3:7]).abs().sum(-1),
    )
    same_gripper = (predicted[..., 7] >= OPEN_THRESHOLD) == (recorded[..., 7] >= OPEN_THRESHOLD)
    metrics = [
        distance,
        distance < _POSITION_TOLERANCE,
        rotation_error,
        rotation_error < _ROTATION_TOLERANCE,
        same_gripper,
    ]
    return torch.stack(metrics, -1)


def unproject(depth: Tensor, intrinsics: Tensor, extrinsics: Tensor, column: Tensor, row: Tensor) -> Tensor:
    """Return the world points (images, 3, pixels) of some pixels of depth images.

    `depth`, `column` and `row` are (images, 1, pixels). No matrix product is used, since autocast or TF32 would round
    it by millimetres.
    """
    rotation = extrinsics[:, :3, :3, None].float()
    pixel_to_world = (rotation * torch.linalg.inv(intrinsics.float())[:, None]).sum(2)
    rays = pixel_to_world[..., :1] * column + pixel_to_world[..., 1:2] * row + pixel_to_world[..., 2:]
    # Real sensors mark a hole as 0, NaN or infinity. It lands on the camera, clear of the scene.
    depth = depth.float().nan_to_num(nan=0, posinf=0, neginf=0)
    return rays * depth + extrinsics[:, :3, 3:].float()
