"""Where each scene token stands, and how much attention it gets before anything is learned.

A token spans centimetres, and often an object and the wall behind it, so it stands on a weighted mean of its pixels.
Weights start equal for every kind of pixel in view, a kind being a colour at a height. Were they equal for every
pixel, attention would settle on the table and the walls before it met a small object, and no gradient would reach that.
"""

import torch
from torch import Tensor, nn

from tiltyard.robot.policy.attention import mlp, squash

_SIGHT = 0.25  # Metres around the workspace. Whatever is further is drawn in to there, and counts as one kind.
_SHADES, _BANDS, _BAND = 4, 8, 0.15  # Levels of each colour channel, and bands of height of so many metres.
_HIDDEN, _SHARPNESS = 8, 4.0


class Anchors(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.salience = nn.Linear(7, _HIDDEN), nn.Parameter(torch.zeros(_HIDDEN))
        self.detail = mlp(10, width, width)

    def forward(self, points: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `points_of`'s (B, 6, samples, N): features (B, N, width), xyz (B, N, 3) and a log prior (B, N)."""
        low, high = workspace[..., None, None]
        xyz, colour = points[:, :3].clamp(low - _SIGHT, high + _SIGHT), points[:, 3:]
        shades = (colour * (_SHADES - 0.01)).long()
        band = ((xyz[:, 2] - low[2]) / _BAND).floor().long() % _BANDS
        kinds = ((band * _SHADES + shades[:, 0]) * _SHADES + shades[:, 1]) * _SHADES + shades[:, 2] + 1
        kinds = (kinds * (xyz == points[:, :3]).all(1)).flatten(1)
        counts = points.new_zeros(len(points), _BANDS * _SHADES**3 + 1)
        counts.scatter_add_(1, kinds, points.new_ones(kinds.shape))
        rarity = -counts.gather(1, kinds).log().view_as(colour[:, 0])

        local = torch.cat([squash(xyz - xyz.mean(2, keepdim=True)), colour * 4 - 2, rarity[:, None] / 2 + 2], 1)
        hidden = torch.baddbmm(
            self.hidden.bias[:, None], self.hidden.weight.expand(len(local), -1, -1), local.flatten(2)
        )
        learned = (hidden.relu() * self.salience[:, None]).sum(1).view_as(rarity)
        weights = (rarity + learned * _SHARPNESS).softmax(1)[:, None]
        anchors = (weights * xyz).sum(2).mT
        detail = self.detail(torch.cat([(weights * local).sum(2).mT, where(anchors, workspace)], -1))
        return detail * 3, anchors, rarity.logsumexp(1)


def where(xyz: Tensor, workspace: Tensor) -> Tensor:
    """Positions in the workspace, about -2 to 2. Training may never have moved along an axis, hence the floor."""
    return (xyz - workspace.mean(0)) / (workspace[1] - workspace[0]).clamp_min(_SIGHT) * 4
