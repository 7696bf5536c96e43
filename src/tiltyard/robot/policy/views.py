"""From the cameras' arrays to what the network sees: images, and world points that stay aligned with them.

Augmentation reads each view through a *warp*: the (scale, x shift, y shift) of a window on the image, in coordinates
that run from -1 to 1. The images and the points are read through the same window.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tiltyard.robot.policy.poses import unproject
from tiltyard.robot.settings import ModelSettings

_POINTS_PER_SIDE = 4  # Of the patch that a scene token covers.
_ZOOM_CHANCE = 0.8
_ZOOM_RANGE = (0.75, 1.25)
_CROP_CHANCE = 0.1
_CROP_AREA_RANGE = (0.95, 1.05)


def token_grid(height: int, width: int, settings: ModelSettings) -> tuple[int, int]:
    """Return how many rows and columns of scene tokens an image of this size gives."""
    stride = 8 if settings.model_type == "denoise3d" else 16
    height = settings.custom_img_size or height
    width = settings.custom_img_size or width
    return -(-height // stride), -(-width // stride)


def draw_warps(rng: np.random.Generator, views: int) -> Tensor:
    """Return a random zoom followed by a random crop for each view, as warps (V, 3)."""
    zoom = np.where(rng.random(views) < _ZOOM_CHANCE, rng.uniform(*_ZOOM_RANGE, views), 1)
    crop_side = np.where(rng.random(views) < _CROP_CHANCE, rng.uniform(*_CROP_AREA_RANGE, views) ** 0.5, 1)
    shift = rng.uniform(-1, 1, (views, 2)) * abs(1 - crop_side)[:, None]
    return torch.from_numpy(np.column_stack([crop_side, shift]) / zoom[:, None]).float()


def resize_square(image: Tensor, size: int) -> Tensor:
    """Resize a uint8 image (3, H, W) to (3, size, size).

    Recordings and live cameras both come through here, and so look alike to the policy.
    """
    batch = image[None].contiguous(memory_format=torch.channels_last)
    return functional.interpolate(batch, size, mode="bilinear", antialias=True)[0]


def prepare_images(rgb: Tensor, settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """Convert uint8 (B, V, 3, H, W) to warped and resized floats from 0 to 1, (B * V, 3, H, W)."""
    images = rgb.flatten(0, 1).float().div_(255)
    if warps is not None:
        across = _window(images.shape[3], warps.flatten(0, 1), axis=0)
        down = _window(images.shape[2], warps.flatten(0, 1), axis=1)
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1)
        images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    if settings.custom_img_size:
        images = functional.interpolate(images, settings.custom_img_size, mode="bilinear", antialias=True)
    return images


def sample_points(rows: Mapping[str, Tensor], settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """Return the world xyz and the colour of a grid of pixels under each scene token, (B, 6, points, N).

    Each point is one real pixel. A blend of two depths would lie in the air between an object and its background.
    """
    batch_size, views, _, height, width = rows["rgb"].shape
    token_rows, token_columns = token_grid(height, width, settings)
    if warps is None:
        warps = torch.tensor([1.0, 0, 0], device=rows["rgb"].device).expand(batch_size, views, 3)
    warps = warps.flatten(0, 1)

    # The pixel of each point, as (B * V, 1, points * tokens of one view).
    column = _nearest_pixels(_window(token_columns * _POINTS_PER_SIDE, warps, axis=0), width)
    row = _nearest_pixels(_window(token_rows * _POINTS_PER_SIDE, warps, axis=1), height)
    column, row = torch.broadcast_tensors(column[:, None, :, None, :], row[:, :, None, :, None])
    column = column.flatten(1)[:, None]
    row = row.flatten(1)[:, None]

    def at_points(name: str) -> Tensor:
        pixels = rows[name].reshape(batch_size * views, -1, height * width)
        return pixels.gather(2, (row * width + column).expand(-1, pixels.shape[1], -1)).float()

    if "pcd" in rows:
        xyz = at_points("pcd").nan_to_num(nan=0, posinf=0, neginf=0)
    else:
        intrinsics = rows["intrinsics"].flatten(0, 1)
        extrinsics = rows["extrinsics"].flatten(0, 1)
        xyz = unproject(at_points("depth"), intrinsics, extrinsics, column, row)
    points = torch.cat([xyz, at_points("rgb") / 255], 1).reshape(batch_size, views, 6, _POINTS_PER_SIDE**2, -1)
    return points.permute(0, 2, 3, 1, 4).flatten(3)


def _window(cells: int, warps: Tensor, axis: int) -> Tensor:
    """Return where each of `cells` equal cells reads its image along x (axis 0) or y (axis 1), (images, cells)."""
    centres = (torch.arange(cells, device=warps.device) + 0.5) * 2 / cells - 1
    return centres * warps[:, :1] + warps[:, 1 + axis, None]


def _nearest_pixels(window: Tensor, side: int) -> Tensor:
    """Return a window's pixel indices, reflected at the borders, (images, points per side, tokens along the axis)."""
    reflected = (1 - (window.abs() - 1).abs()) * window.sign()
    # The nudge keeps a point that falls exactly between two pixels on the same side of them on every device.
    pixels = ((reflected + 1) / 2 * side + 1e-3).long().clamp(0, side - 1)
    return pixels.unflatten(1, (-1, _POINTS_PER_SIDE)).mT
