"""Keypoints by a spatial softmax: where in each image some learned features are, and how they are spread.

Attention over patches says what is in view, and says where only to the nearest patch. A heat map's mean is exact to a
fraction of a pixel, and moves smoothly with the object, so a few episodes teach all the places between theirs.
"""

import torch
from torch import Tensor, nn

from tiltyard.robot.policy.attention import mlp

_MOMENTS = 5  # The mean x and y, the two variances, and the covariance.
_SCALE = 3.0  # Brings the moments of images that span -1 to 1 to about the size of standardised inputs.


class Keypoints(nn.Module):
    """Sums up the feature maps of a row's cameras as one vector, by the moments of `count` heat maps for each."""

    def __init__(self, channels: int, cameras: int, count: int, width: int) -> None:
        super().__init__()
        self.heat = nn.Parameter(torch.randn(cameras, count, channels) / channels**0.5)
        self.summary = mlp(cameras * count * _MOMENTS, 4 * width, width)

    def forward(self, maps: Tensor) -> Tensor:
        """Return (B, width) for `maps` (B * V, channels, rows, columns)."""
        rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[-2:])
        y, x = (axis.flatten() for axis in torch.meshgrid(rows, columns, indexing="ij"))
        with torch.autocast(maps.device.type, enabled=False):  # In 16 bits, a position would come in steps.
            features = maps.float().flatten(2).unflatten(0, (-1, len(self.heat)))
            heat = (self.heat @ features).softmax(-1)
            mean_x, mean_y, xx, yy, xy = (heat @ torch.stack([x, y, x * x, y * y, x * y], -1)).unbind(-1)
        # The second moments give the direction of a long object.
        moments = torch.stack([mean_x, mean_y, xx - mean_x**2, yy - mean_y**2, xy - mean_x * mean_y], -1)
        return self.summary(moments.flatten(1) * _SCALE)
