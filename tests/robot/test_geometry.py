import numpy as np
import pytest
import torch
from robot import stores
from scipy.spatial.transform import Rotation

from tiltyard.robot.policy import poses
from tiltyard.robot.policy.views import draw_warps, prepare_images, sample_points
from tiltyard.robot.settings import ModelSettings


def turn_between(one, other):
    return (Rotation.from_quat(one.reshape(-1, 4)) * Rotation.from_quat(other.reshape(-1, 4)).inv()).magnitude().max()


def test_each_spelling_of_a_rotation_is_scipys():
    truth = stores.poses(np.random.default_rng(0), 50)
    turns = Rotation.from_quat(truth[:, 3:7])
    spelt = {"quat_xyzw": truth[:, 3:7], "quat_wxyz": turns.as_quat(scalar_first=True), "euler": turns.as_euler("xyz")}
    for spelling, turn in spelt.items():
        given = np.column_stack([truth[:, :3], turn, truth[:, 7:]]).astype(np.float32)
        assert turn_between(poses.read_poses(torch.from_numpy(given), spelling)[:, 3:7].numpy(), truth[:, 3:7]) < 1e-5
        assert poses.format_poses(torch.from_numpy(truth), spelling).numpy() == pytest.approx(given, abs=1e-4)
    six = poses.rotation_6d(torch.from_numpy(truth))
    assert six.numpy() == pytest.approx(np.hstack([turns.as_matrix()[..., 0], turns.as_matrix()[..., 1]]), abs=1e-6)
    assert turn_between(poses.quaternion_from_6d(six * 0.7).numpy(), truth[:, 3:7]) < 1e-5


def test_changes_chain_each_arm_from_its_own_pose():
    draw = np.random.default_rng(0)
    path, current = torch.from_numpy(stores.poses(draw, 2, 4, 2)), torch.from_numpy(stores.poses(draw, 2, 2))
    changes = poses.to_deltas(path, current)
    assert torch.equal(changes[1, 0, 1, :3], path[1, 0, 1, :3] - current[1, 1, :3])
    step = Rotation.from_quat(path[0, 2, 1, 3:7]) * Rotation.from_quat(path[0, 1, 1, 3:7]).inv()
    assert turn_between(changes[0, 2, 1, 3:7].numpy(), step.as_quat()) < 1e-5
    assert torch.allclose(poses.from_deltas(changes, current), path, atol=1e-5)


@pytest.mark.parametrize("warped", [False, True])
def test_points_are_their_pixels_own_to_a_micrometre_under_autocast(warped):
    rows = stores.arrays(rows=3, views=2)
    rows["depth"] += 1.3
    rows["rgb"][:, :, :2] = np.indices((32, 32)) * 8  # A pixel's colour tells where it is.
    warps = torch.stack([draw_warps(np.random.default_rng(row), 2) for row in range(3)]) if warped else None
    with torch.autocast("cpu", torch.bfloat16):
        points = sample_points(stores.tensors(rows), ModelSettings(), warps).numpy()
    down, across = (points[:, 3:5] * 255 / 8).round().astype(int).swapaxes(0, 1)
    truth = stores.cloud(rows)[np.arange(3)[:, None, None], np.arange(32) // 16, :, down, across]
    assert points[:, :3] == pytest.approx(np.moveaxis(truth, -1, 1), abs=1e-6)

    # And each token's points lie under its patch of the image, warped or not.
    patches = torch.nn.functional.avg_pool2d(prepare_images(torch.from_numpy(rows["rgb"]), ModelSettings(), warps), 8)
    patches = patches.reshape(3, 2, 3, 16).transpose(1, 2).flatten(2)[:, :2]
    assert abs(points[:, 3:5].mean(2) - patches.numpy()).max() * 255 / 8 < 0.8
    assert warped == (down.min((0, 1)).max() != 25 or len(np.unique(across)) != 16)


def test_a_cloud_gives_what_its_depth_does_and_holes_are_harmless():
    rows = stores.arrays(rows=2)
    given = {"rgb": rows["rgb"], "pcd": stores.cloud(rows)}
    assert torch.allclose(*(sample_points(stores.tensors(one), ModelSettings()) for one in (rows, given)), atol=1e-6)
    rows["depth"][0], rows["depth"][1] = np.nan, np.inf
    points = sample_points(stores.tensors(rows), ModelSettings())
    assert points[:, :3, 0, 0].numpy() == pytest.approx(rows["extrinsics"][:, 0, :3, 3])
