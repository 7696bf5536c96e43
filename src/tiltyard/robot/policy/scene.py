"""The half of the network that runs once for an observation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.anchors import Anchors, where
from tiltyard.robot.policy.attention import AttentionLayer, Positions, Rotary, mlp, normalised, sinusoid, squash
from tiltyard.robot.policy.poses import six_numbers
from tiltyard.robot.settings import ModelSettings

_NEIGHBOURS = 8


class Scene(NamedTuple):
    """Places are metres from the grippers' current centre, and are None for denoise2d."""

    tokens: Tensor
    places: Positions | None
    prior: Tensor | None
    """The log of each token's share of attention, before anything is learned."""
    few: Tensor
    """The tokens that stand out, and then their xyz."""
    few_xyz: Tensor | None
    words: Tensor
    state: Tensor
    """(B, width): what the grippers' recent poses say."""


class SceneEncoder(nn.Module):
    reading: Any
    looking: Any
    """Lists of `AttentionLayer`. torch's hints forget what a ModuleList holds."""

    def __init__(self, settings: ModelSettings, map_widths: list[int], word_width: int, cameras: int) -> None:
        super().__init__()
        width, heads, dropout = settings.embedding_dim, settings.num_attn_heads, settings.dropout
        self.settings, self.spatial = settings, settings.model_type == "denoise3d"
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in map_widths)
        self.words = nn.Linear(word_width, width)
        self.reading = nn.ModuleList(
            AttentionLayer(width, heads, dropout, wide=4) for _ in range(settings.num_vis_instr_attn_layers)
        )
        if self.spatial:
            self.rotary, self.anchors = Rotary(width, heads), Anchors(width)
        else:
            self.cameras = nn.Parameter(torch.randn(cameras, 1, width) * 0.02)
        poses = settings.num_history * settings.arms
        self.pose, self.slots = nn.Linear(13, width), nn.Parameter(torch.randn(poses, width) * 0.3)
        self.looking = nn.ModuleList(
            AttentionLayer(width, heads, dropout, spatial=self.spatial) for _ in range(settings.num_proprio_attn_layers)
        )
        self.state = mlp(poses * width, width, width)

    def forward(
        self,
        maps: list[Tensor],
        grid: tuple[int, int],
        points: Tensor | None,
        words: Tensor,
        mask: Tensor,
        history: Tensor,
        workspace: Tensor,
    ) -> Scene:
        """`history` is (B, steps, A, 8), oldest first."""
        # Centred, places are small where they matter most, and so survive rounding to 16 bits.
        centre = history[:, -1, :, :3].mean(1, keepdim=True)
        width, tokens = self.settings.embedding_dim, tokens_of(self.laterals, maps, grid, len(history))
        if points is None:
            index = sinusoid(torch.arange(tokens.shape[2], device=tokens.device), width)
            tokens, places, prior, at = (tokens + self.cameras + index).flatten(1, 2), None, None, None
        else:
            detail, xyz, prior = self.anchors(points, workspace)
            tokens, places = tokens.flatten(1, 2) + detail, self.rotary(xyz - centre)
            at = self.rotary(history[..., :3].flatten(1, 2) - centre)
        words = normalised(self.words(words))
        for layer in self.reading:
            tokens = layer(tokens, memory=layer.remember(words, mask=mask))
        tokens = normalised(tokens)

        moved = squash(history[..., :3] - history[:, -1:, :, :3]) * 2
        poses = self.pose(
            torch.cat([where(history[..., :3], workspace), moved, six_numbers(history), history[..., 7:] * 4 - 2], -1)
        )
        poses = poses.flatten(1, 2) + self.slots
        for layer in self.looking:
            poses = layer(poses, at, layer.remember(tokens, places, prior))
        kept = outliers(tokens, self.settings.fps_subsampling_factor)[..., None]
        few_xyz = None if places is None else places.xyz.gather(1, kept.expand(-1, -1, 3))
        few = tokens.gather(1, kept.expand(-1, -1, width))
        return Scene(tokens, places, prior, few, few_xyz, words, self.state(poses.flatten(1)))


def tokens_of(laterals: nn.ModuleList, maps: list[Tensor], grid: tuple[int, int], rows: int) -> Tensor:
    """A backbone's maps, summed on one grid: (rows, cameras, tokens, width)."""
    layers = [_resized(lateral(one), grid) for lateral, one in zip(laterals, maps, strict=True)]
    return sum(layers[1:], layers[0]).flatten(2).mT.unflatten(0, (rows, -1)).float()


def outliers(tokens: Tensor, factor: int) -> Tensor:
    """Indices of the one token in `factor` that lie farthest from their nearest neighbours, in feature space."""
    size, count, _ = tokens.shape
    if factor == 1:
        return torch.arange(count, device=tokens.device).expand(size, -1)
    with torch.autocast(tokens.device.type, enabled=False):
        tokens = tokens.detach().float()
        # Normalised tokens are equally long, so the nearest are those with the largest product.
        products = (tokens @ tokens.mT).topk(min(_NEIGHBOURS, count), sorted=False).values
        distances = (tokens.square().sum(-1, keepdim=True) - products).clamp_min(0).sqrt()
    return distances.mean(-1).topk(max(1, count // factor), sorted=False).indices


def _resized(features: Tensor, grid: tuple[int, int]) -> Tensor:
    return features if features.shape[-2:] == grid else functional.interpolate(features, grid, mode="bilinear")
