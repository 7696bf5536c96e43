"""The 3D position of each scene token (its anchor), and how much attention it gets before anything is learned.

A token spans centimetres, and often an object and the wall behind it, so its anchor is a weighted mean of its points.
Points are sorted into bins by colour and height, and the weights start equal for every bin in view. Were they equal for
every point, attention would settle on the table and the walls before it met a small object, and no gradient would reach
that object.
"""

import torch
from torch import Tensor, nn

from tiltyard.robot.policy.attention import mlp, signed_log

_MARGIN = 0.25  # Metres around the workspace. Points beyond it are clamped to it, and share one bin.
_COLOUR_LEVELS = 4  # For each channel.
_HEIGHT_BANDS = 8
_BAND_METRES = 0.15
_BINS = _HEIGHT_BANDS * _COLOUR_LEVELS**3 + 1
_POINT_FEATURES = 7  # The offset from the token's mean, the colour and the rarity.
_HIDDEN = 8
_SHARPNESS = 4.0


class Anchors(nn.Module):
    """Pools the points under each scene token into a position, features and a prior for attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(_POINT_FEATURES, _HIDDEN)
        self.salience = nn.Parameter(torch.zeros(_HIDDEN))
        self.detail = mlp(_POINT_FEATURES + 3, width, width)

    def forward(self, points: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return features (B, N, width), anchors (B, N, 3) and a log prior (B, N), from points (B, 6, points, N)."""
        low, high = workspace[..., None, None]
        xyz = points[:, :3].clamp(low - _MARGIN, high + _MARGIN)
        colour = points[:, 3:]
        is_inside = (xyz == points[:, :3]).all(1)
        rarity = _rarity(colour, xyz[:, 2] - low[2], is_inside)

        # A small perceptron corrects each point's weight. The constants bring its inputs to about -2 to 2.
        offsets = signed_log(xyz - xyz.mean(2, keepdim=True))
        point_features = torch.cat([offsets, colour * 4 - 2, rarity[:, None] / 2 + 2], 1)
        hidden_weight = self.hidden.weight.expand(len(points), -1, -1)
        hidden = torch.baddbmm(self.hidden.bias[:, None], hidden_weight, point_features.flatten(2))
        correction = (hidden.relu() * self.salience[:, None]).sum(1).view_as(rarity)
        weights = (rarity + correction * _SHARPNESS).softmax(1)[:, None]

        anchors = (weights * xyz).sum(2).mT
        pooled = (weights * point_features).sum(2).mT
        features = self.detail(torch.cat([pooled, workspace_coordinates(anchors, workspace)], -1))
        return features * 3, anchors, rarity.logsumexp(1)


def workspace_coordinates(xyz: Tensor, workspace: Tensor) -> Tensor:
    """Scale world positions so that the workspace spans about -2 to 2.

    The span has a floor, because training may never have moved along an axis.
    """
    return (xyz - workspace.mean(0)) / (workspace[1] - workspace[0]).clamp_min(_MARGIN) * 4


def _rarity(colour: Tensor, height: Tensor, is_inside: Tensor) -> Tensor:
    """Return, for each point, minus the log of the number of points in its bin, (B, points, N)."""
    levels = (colour * (_COLOUR_LEVELS - 0.01)).long()
    bins = (height / _BAND_METRES).floor().long() % _HEIGHT_BANDS
    for channel in range(3):
        bins = bins * _COLOUR_LEVELS + levels[:, channel]
    bins = ((bins + 1) * is_inside).flatten(1)  # Bin 0 holds the points outside.
    counts = colour.new_zeros(len(colour), _BINS)
    counts.scatter_add_(1, bins, colour.new_ones(bins.shape))
    return -counts.gather(1, bins).log().view_as(height)
