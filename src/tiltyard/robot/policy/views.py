"""From cameras' arrays to what the network sees: images, and a grid of world points that stays aligned with them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tiltyard.robot.policy.poses import unproject
from tiltyard.robot.settings import ModelSettings

SAMPLES = 4
"""Points along each side of a scene token."""


def token_grid(height: int, width: int, settings: ModelSettings) -> tuple[int, int]:
    stride = 8 if settings.model_type == "denoise3d" else 16
    return -(-(settings.custom_img_size or height) // stride), -(-(settings.custom_img_size or width) // stride)


def draw_warps(draw: np.random.Generator, views: int) -> Tensor:
    """For each view, a zoom and then a crop, as (scale, x shift, y shift) of the window that is read."""
    zoom = np.where(draw.random(views) < 0.8, draw.uniform(0.75, 1.25, views), 1)
    side = np.where(draw.random(views) < 0.1, draw.uniform(0.95, 1.05, views) ** 0.5, 1)
    shift = draw.uniform(-1, 1, (views, 2)) * abs(1 - side)[:, None]
    return torch.from_numpy(np.column_stack([side, shift]) / zoom[:, None]).float()


def shrunk(picture: Tensor, size: int) -> Tensor:
    """uint8 (3, H, W) to a square. Recordings and live cameras both come through here, and so look alike."""
    pixels = picture[None].contiguous(memory_format=torch.channels_last)
    return functional.interpolate(pixels, size, mode="bilinear", antialias=True)[0]


def images_of(rgb: Tensor, settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """uint8 (B, V, 3, H, W) to floats from 0 to 1, (B * V, 3, H, W)."""
    images = rgb.flatten(0, 1).float().div_(255)
    if warps is not None:
        across, down = (_window(images.shape[3 - axis], warps.flatten(0, 1), axis) for axis in (0, 1))
        window = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1)
        images = functional.grid_sample(images, window, padding_mode="reflection", align_corners=False)
    if settings.custom_img_size:
        images = functional.interpolate(images, settings.custom_img_size, mode="bilinear", antialias=True)
    return images


def points_of(rows: Mapping[str, Tensor], settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """World xyz and colour of SAMPLES x SAMPLES pixels in each token: (B, 6, SAMPLES ** 2, tokens).

    Each is one real pixel. A blend of two depths would be a point in the air between an object and its background.
    """
    size, views, _, height, width = rows["rgb"].shape
    down, across = token_grid(height, width, settings)
    if warps is None:
        warps = torch.tensor([1.0, 0, 0], device=rows["rgb"].device).expand(size, views, 3)
    column = _pixels(_window(across * SAMPLES, warps.flatten(0, 1), 0), width)[:, None, :, None, :]
    row = _pixels(_window(down * SAMPLES, warps.flatten(0, 1), 1), height)[:, :, None, :, None]
    column, row = (one.flatten(1)[:, None] for one in torch.broadcast_tensors(column, row))

    def picked(name: str) -> Tensor:
        flat = rows[name].reshape(size * views, -1, height * width)
        return flat.gather(2, (row * width + column).expand(-1, flat.shape[1], -1)).float()

    if "pcd" in rows:
        xyz = picked("pcd").nan_to_num(0, 0, 0)
    else:
        xyz = unproject(
            picked("depth"), rows["intrinsics"].flatten(0, 1), rows["extrinsics"].flatten(0, 1), column, row
        )
    points = torch.cat([xyz, picked("rgb") / 255], 1).reshape(size, views, 6, SAMPLES**2, -1)
    return points.permute(0, 2, 3, 1, 4).flatten(3)


def _window(cells: int, warps: Tensor, axis: int) -> Tensor:
    """Where each cell along one axis reads its image, which spans -1 to 1: (N, cells)."""
    return ((torch.arange(cells, device=warps.device) + 0.5) * 2 / cells - 1) * warps[:, :1] + warps[:, 1 + axis, None]


def _pixels(window: Tensor, side: int) -> Tensor:
    """The nearest pixels, reflected at the borders: (N, SAMPLES, tokens along the axis)."""
    reflected = (1 - (window.abs() - 1).abs()) * window.sign()
    # The nudge keeps a sample that falls exactly between two pixels on the same side of them on every device.
    return ((reflected + 1) / 2 * side + 1e-3).long().clamp(0, side - 1).unflatten(1, (-1, SAMPLES)).mT
