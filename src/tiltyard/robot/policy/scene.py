"""The half of the pose network that runs once for an observation.

Image features become scene tokens, which attend to the sentence. The grippers' recent poses then attend to the scene,
and are summed up in one state vector.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.anchors import Anchors, workspace_coordinates
from tiltyard.robot.policy.attention import AttentionLayer, Positions, Rotary, layer_norm, mlp, signed_log, sinusoid
from tiltyard.robot.policy.poses import rotation_6d
from tiltyard.robot.settings import ModelSettings

_NEIGHBOURS = 8
_POSE_FEATURES = 13  # The position, its offset from the newest pose, the rotation and the gripper.


class Scene(NamedTuple):
    """An encoded observation. Positions are metres from the grippers' current centre, and are None for denoise2d."""

    tokens: Tensor
    """(B, N, width)"""
    positions: Positions | None
    prior: Tensor | None
    """(B, N): the log of each token's share of attention, before anything is learned."""
    subsampled: Tensor
    """The most distinctive tokens, which join the actions in self-attention."""
    subsampled_xyz: Tensor | None
    words: Tensor
    """(B, sentence length, width)"""
    state: Tensor
    """(B, width): a summary of the grippers' recent poses."""


class SceneEncoder(nn.Module):
    """Encodes the images, the sentence and the recent poses as a `Scene`."""

    # Both are lists of `AttentionLayer`. torch's type hints forget what a ModuleList holds.
    reading: Any
    """Cross-attention from the scene to the sentence."""
    looking: Any
    """Cross-attention from the recent poses to the scene."""

    def __init__(self, settings: ModelSettings, map_widths: list[int], word_width: int, cameras: int) -> None:
        super().__init__()
        width = settings.embedding_dim
        heads = settings.num_attn_heads
        spatial = settings.model_type == "denoise3d"
        self.settings = settings
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, kernel_size=1) for channels in map_widths)
        self.words = nn.Linear(word_width, width)
        self.reading = nn.ModuleList(
            AttentionLayer(width, heads, settings.dropout, expansion=4)
            for _ in range(settings.num_vis_instr_attn_layers)
        )
        if spatial:
            self.rotary = Rotary(width, heads)
            self.anchors = Anchors(width)
        else:
            self.cameras = nn.Parameter(torch.randn(cameras, 1, width) * 0.02)

        pose_count = settings.num_history * settings.arms
        self.pose = nn.Linear(_POSE_FEATURES, width)
        self.slots = nn.Parameter(torch.randn(pose_count, width) * 0.3)  # Which arm and step a pose belongs to.
        self.looking = nn.ModuleList(
            AttentionLayer(width, heads, settings.dropout, spatial=spatial)
            for _ in range(settings.num_proprio_attn_layers)
        )
        self.state = mlp(pose_count * width, width, width)

    def forward(
        self,
        maps: list[Tensor],
        grid: tuple[int, int],
        points: Tensor | None,
        words: Tensor,
        word_mask: Tensor,
        history: Tensor,
        workspace: Tensor,
    ) -> Scene:
        """Encode a batch. `maps` and `words` are the encoders' outputs, and `Inputs` describes the rest."""
        width = self.settings.embedding_dim

        # Give the image tokens their positions: in the image for denoise2d, and otherwise in the world.
        tokens = image_tokens(self.laterals, maps, grid, len(history))
        positions = pose_positions = prior = None
        if points is None:
            index_embedding = sinusoid(torch.arange(tokens.shape[2], device=tokens.device), width)
            tokens = (tokens + self.cameras + index_embedding).flatten(1, 2)
        else:
            # Centred, positions are small where they matter most, and so survive rounding to 16 bits.
            centre = history[:, -1, :, :3].mean(1, keepdim=True)
            point_features, anchors, prior = self.anchors(points, workspace)
            tokens = tokens.flatten(1, 2) + point_features
            positions = self.rotary(anchors - centre)
            pose_positions = self.rotary(history[..., :3].flatten(1, 2) - centre)

        # The scene attends to the sentence.
        words = layer_norm(self.words(words))
        for layer in self.reading:
            tokens = layer(tokens, context=layer.key_values(words, mask=word_mask))
        tokens = layer_norm(tokens)

        # The recent poses attend to the scene.
        poses = self.pose(_pose_features(history, workspace)).flatten(1, 2) + self.slots
        for layer in self.looking:
            poses = layer(poses, pose_positions, layer.key_values(tokens, positions, prior))

        kept = subsample(tokens, self.settings.fps_subsampling_factor)[..., None]
        subsampled_xyz = None if positions is None else positions.xyz.gather(1, kept.expand(-1, -1, 3))
        subsampled = tokens.gather(1, kept.expand(-1, -1, width))
        state = self.state(poses.flatten(1))
        return Scene(tokens, positions, prior, subsampled, subsampled_xyz, words, state)


def image_tokens(laterals: nn.ModuleList, maps: list[Tensor], grid: tuple[int, int], batch_size: int) -> Tensor:
    """Project a backbone's feature maps and sum them on one grid, as (B, V, tokens of a view, width)."""
    projected = [_resized(lateral(feature_map), grid) for lateral, feature_map in zip(laterals, maps, strict=True)]
    summed = sum(projected[1:], projected[0])
    return summed.flatten(2).mT.unflatten(0, (batch_size, -1)).float()


def subsample(tokens: Tensor, factor: int) -> Tensor:
    """Return the indices of the one token in `factor` that lie farthest from their neighbours in feature space."""
    batch_size, count, _ = tokens.shape
    if factor == 1:
        return torch.arange(count, device=tokens.device).expand(batch_size, -1)
    with torch.autocast(tokens.device.type, enabled=False):
        tokens = tokens.detach().float()
        # Normalised tokens are equally long, so the nearest are those with the largest product.
        products = (tokens @ tokens.mT).topk(min(_NEIGHBOURS, count), sorted=False).values
        distances = (tokens.square().sum(-1, keepdim=True) - products).clamp_min(0).sqrt()
    return distances.mean(-1).topk(max(1, count // factor), sorted=False).indices


def _pose_features(history: Tensor, workspace: Tensor) -> Tensor:
    """Describe poses (B, steps, A, 8) by `_POSE_FEATURES` numbers of about -2 to 2."""
    position = workspace_coordinates(history[..., :3], workspace)
    motion = signed_log(history[..., :3] - history[:, -1:, :, :3]) * 2
    gripper = history[..., 7:] * 4 - 2
    return torch.cat([position, motion, rotation_6d(history), gripper], -1)


def _resized(features: Tensor, grid: tuple[int, int]) -> Tensor:
    return features if features.shape[-2:] == grid else functional.interpolate(features, grid, mode="bilinear")
