"""The whole network: its loss, its sampling, and the scales between metres and what it denoises."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.core.settings import Settings
from tiltyard.robot.policy.attention import Memory
from tiltyard.robot.policy.encoders import Encoders
from tiltyard.robot.policy.head import Head
from tiltyard.robot.policy.noise import denoise
from tiltyard.robot.policy.poses import from_changes, quaternion_of, six_numbers, to_changes
from tiltyard.robot.policy.scene import Scene, SceneEncoder
from tiltyard.robot.settings import ModelSettings, Rig

_WEIGHTS = (30.0, 10.0, 1.0)  # Position, rotation and gripper.
_SMALLEST_SPAN = 0.001  # Metres.


class Layout(Settings):
    """What the data decided about a policy."""

    cameras: int
    steps: int
    instructions: dict[str, list[str]] = Field(default_factory=dict)
    rig: Rig | None = None


class Inputs(NamedTuple):
    images: Tensor | list[Tensor]
    """(B * V, 3, H, W), or a frozen backbone's maps of them."""
    grid: tuple[int, int]
    points: Tensor | None
    words: Tensor
    """Token ids, or a frozen text encoder's features of them."""
    mask: Tensor
    history: Tensor
    """(B, steps, A, 8), oldest first."""


class Targets(NamedTuple):
    actions: Tensor
    """(B, T, A, 8): world poses or, for relative actions, changes."""
    valid: Tensor
    """(B, T): false for steps past the end of an episode."""
    noise: Tensor
    """(B, D, T, A, 9)"""
    times: Tensor
    """(B, D, 3), as `draw_times` gives them."""


class Network(nn.Module):
    workspace: Tensor
    """The least and the greatest xyz of the actions, (2, 3)."""
    bounds: Tensor
    """The same for what is denoised, which with relative actions is the changes."""

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__()
        self.settings, self.layout, self.encoders = settings, layout, encoders
        self.image, self.text = encoders.image.eval(), encoders.text.eval()
        with torch.no_grad():
            map_widths = [one.shape[1] for one in self.image(torch.zeros(1, 3, 64, 64))]
            ids = self.text.tokenize("go")[None]
            word_width = self.text(ids, torch.ones_like(ids, dtype=torch.bool)).shape[-1]
        self.scene, self.head = SceneEncoder(settings, map_widths, word_width, layout.cameras), Head(settings)
        self.register_buffer("workspace", torch.full((2, 3), torch.nan))
        self.register_buffer("bounds", torch.full((2, 3), torch.nan))

    def train(self, mode: bool = True) -> "Network":
        """The encoders' batch statistics never move, so a row's result never depends on its batch."""
        super().train(mode)
        self.image.eval()
        self.text.eval()
        return self

    def learned(self, actions: Tensor, history: Tensor) -> Tensor:
        return to_changes(actions, history[:, -1]) if self.settings.relative_action else actions

    def fit_bounds(self, actions: Tensor, learned: Tensor, margin: float) -> None:
        for bounds, poses in ((self.workspace, actions), (self.bounds, learned)):
            low, high = poses[..., :3].reshape(-1, 3).aminmax(dim=0)
            spare = ((_SMALLEST_SPAN - (high - low)) / 2).clamp_min(margin)  # An axis may never move.
            bounds.copy_(torch.stack([low - spare, high + spare]))

    def forward(self, inputs: Inputs, targets: Targets) -> Tensor:
        """(B, 3): position, rotation and gripper losses, each a mean over draws and arms, summed over valid steps."""
        clean = torch.cat([_scaled(targets.actions[..., :3], self.bounds), six_numbers(targets.actions)], -1)[:, None]
        time, kept, added = targets.times.unbind(-1)
        noisy = kept[..., None, None, None] * clean + added[..., None, None, None] * targets.noise
        found = self.estimate(*self.encode(inputs), inputs.history, noisy, time)
        errors, logits = (found[..., :9] - clean).abs(), found[..., 9]
        is_open = (targets.actions[:, None, ..., 7] >= 0.5).float().expand_as(logits)
        gripper = functional.binary_cross_entropy_with_logits(logits, is_open, reduction="none")
        losses = torch.stack([errors[..., :3].mean(-1), errors[..., 3:].mean(-1), gripper], -1).mean((1, 3))
        return (losses * targets.valid[..., None]).sum(1) * losses.new_tensor(_WEIGHTS)

    def encode(self, inputs: Inputs) -> tuple[Scene, list[Memory]]:
        images, grid, points, words, mask, history = inputs
        maps = images if isinstance(images, list) else self.image(images)
        words = words if words.is_floating_point() else self.text(words, mask)
        scene = self.scene(maps, grid, points, words, mask, history, self.workspace)
        return scene, self.head.remember(scene, mask)

    def estimate(self, scene: Scene, memories: list[Memory], history: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        xyz, current = _unscaled(noisy[..., :3], self.bounds), history[:, -1, :, :3][:, None, None]
        xyz = current + xyz.cumsum(2) if self.settings.relative_action else xyz
        return self.head(scene, memories, noisy, xyz - current.mean(3, keepdim=True), time)

    @torch.no_grad()
    def sample(self, inputs: Inputs, seeds: list[int], steps: int | None = None) -> Tensor:
        """World poses (B, T, A, 8). The gripper's value is the chance that it is open."""
        scene, memories = self.encode(inputs)

        def estimate(noisy: Tensor, time: float) -> Tensor:
            times = noisy.new_full((len(noisy), 1), time)
            return self.estimate(scene, memories, inputs.history, noisy[:, None], times)[:, 0]

        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        shape, steps = (self.layout.steps, self.settings.arms), steps or self.settings.denoise_timesteps
        found = denoise(estimate, shape, generators, self.settings, steps, self.bounds.device)
        with torch.autocast(found.device.type, enabled=False):
            xyz, turn = _unscaled(found[..., :3], self.bounds), quaternion_of(found[..., 3:9])
            poses = torch.cat([xyz, turn, found[..., 9:].sigmoid()], -1)
            return from_changes(poses, inputs.history[:, -1]) if self.settings.relative_action else poses


def _scaled(xyz: Tensor, bounds: Tensor) -> Tensor:
    return (xyz - bounds[0]) / (bounds[1] - bounds[0]) * 2 - 1


def _unscaled(scaled: Tensor, bounds: Tensor) -> Tensor:
    return (scaled + 1) / 2 * (bounds[1] - bounds[0]) + bounds[0]
