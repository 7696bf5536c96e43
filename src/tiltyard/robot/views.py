"""From cameras' arrays to what the network sees: images, and a grid of world points that stays aligned with them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tiltyard.robot.poses import unproject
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


def images_of(rgb: Tensor, settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """uint8 (B, V, 3, H, W) to floats from 0 to 1, (B * V, 3, H, W)."""
    images = rgb.flatten(0, 1).float().div_(255)
    if warps is not None:
        window = _window(*images.shape[-2:], warps.flatten(0, 1))
        images = functional.grid_sample(images, window, padding_mode="reflection", align_corners=False)
    if settings.custom_img_size:
        images = functional.interpolate(images, settings.custom_img_size, mode="bilinear", antialias=True)
    return images


def points_of(rows: Mapping[str, Tensor], settings: ModelSettings, warps: Tensor | None = None) -> Tensor:
    """World xyz and colour of SAMPLES x SAMPLES pixels in each token: (B, tokens, SAMPLES ** 2, 6).

    Each is one real pixel. A blend of two depths would be a point in the air between an object and its background.
    """
    size, views, _, height, width = rows["rgb"].shape
    down, across = token_grid(height, width, settings)
    if warps is None:
        warps = torch.tensor([1.0, 0, 0], device=rows["rgb"].device).expand(size, views, 3)
    window = _window(down * SAMPLES, across * SAMPLES, warps.flatten(0, 1))
    reflected = 1 - (window.abs() - 1).abs()
    sides = window.new_tensor([width, height])
    # The nudge keeps a sample that falls exactly between two pixels on the same side of them on every device.
    pixels = ((reflected * window.sign() + 1) / 2 * sides + 1e-3).floor().clamp_min(0).minimum(sides - 1)
    index = (pixels[..., 1].long() * width + pixels[..., 0].long()).flatten(1)[:, None]

    def picked(array: Tensor) -> Tensor:
        flat = array.reshape(size * views, -1, height * width)
        return flat.gather(2, index.expand(-1, flat.shape[1], -1)).mT.unflatten(1, pixels.shape[1:3]).float()

    if "pcd" in rows:
        xyz = picked(rows["pcd"]).nan_to_num(0, 0, 0)
    else:
        intrinsics, extrinsics = rows["intrinsics"].flatten(0, 1), rows["extrinsics"].flatten(0, 1)
        xyz = unproject(picked(rows["depth"])[..., 0], intrinsics, extrinsics, pixels)
    points = torch.cat([xyz, picked(rows["rgb"]) / 255], -1).reshape(-1, down, SAMPLES, across, SAMPLES, 6)
    return points.transpose(2, 3).reshape(size, -1, SAMPLES**2, 6)


def _window(height: int, width: int, warps: Tensor) -> Tensor:
    """Where each cell of a grid reads its image, from -1 to 1: (N, height, width, 2)."""
    across, down = ((torch.arange(side, device=warps.device) + 0.5) * 2 / side - 1 for side in (width, height))
    across, down = across * warps[:, :1] + warps[:, 1:2], down * warps[:, :1] + warps[:, 2:]
    return torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1)
