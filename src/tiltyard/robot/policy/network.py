"""What every network shares, and the one for poses: its loss, and the scales between metres and what it denoises."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.core.settings import Settings
from tiltyard.robot.policy.attention import KeyValues
from tiltyard.robot.policy.encoders import Encoders
from tiltyard.robot.policy.head import PoseHead
from tiltyard.robot.policy.noise import denoise
from tiltyard.robot.policy.poses import closeness, from_changes, quaternion_of, six_numbers, to_changes
from tiltyard.robot.policy.scene import Scene, SceneEncoder
from tiltyard.robot.settings import ModelSettings, Rig

_WEIGHTS = (30.0, 10.0, 1.0)  # Position, rotation and gripper.
_SMALLEST_SPAN = 0.001  # Metres.


class Joints(Settings):
    """What a policy for plain vectors reads and writes, in order."""

    state: list[str]
    action: list[str]
    cameras: list[str]
    size: int
    """The side to which pictures are shrunk."""
    fps: float
    """States, and action steps, a second."""
    trained: list[str] = Field(default_factory=list)
    """A hash of each episode that the weights have seen. None of them may be held out."""


class Layout(Settings):
    """What the data decided about a policy."""

    cameras: int
    steps: int
    instructions: dict[str, list[str]] = Field(default_factory=dict)
    rig: Rig | None = None
    joints: Joints | None = None


class Inputs(NamedTuple):
    images: Tensor | list[Tensor]
    """(B * V, 3, H, W), or a frozen backbone's maps of them."""
    grid: tuple[int, int]
    points: Tensor | None
    words: Tensor
    """Token ids, or a frozen text encoder's features of them."""
    mask: Tensor
    history: Tensor
    """(B, steps, A, 8), oldest first. Here and in `Targets`, joints take the place of the last two axes."""
    commands: Tensor | None = None
    """(B, 2, joints): the last two actions, or NaN where they are not known."""


class Targets(NamedTuple):
    actions: Tensor
    """(B, T, A, 8): world poses or, for relative actions, changes."""
    valid: Tensor
    """(B, T): false for steps past the end of an episode."""
    noise: Tensor
    """(B, D, T, A, 9)"""
    times: Tensor
    """(B, D, 3), as `draw_times` gives them."""


class Denoiser(nn.Module, ABC):
    """Called on `Inputs` and `Targets`, it gives each row's `losses`."""

    losses: tuple[str, ...]
    metrics: tuple[str, ...]
    shape: tuple[int, ...]
    """Of one draw of noise."""

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__()
        self.settings, self.layout, self.encoders = settings, layout, encoders
        self.image, self.text = encoders.image.eval(), encoders.text.eval()
        with torch.no_grad():
            self.map_widths = [one.shape[1] for one in self.image(torch.zeros(1, 3, 64, 64))]
            ids = self.text.tokenize("go")[None]
            self.word_width = self.text(ids, torch.ones_like(ids, dtype=torch.bool)).shape[-1]

    @abstractmethod
    def learned(self, actions: Tensor, history: Tensor) -> Tensor:
        """Recorded actions as `Targets` holds them."""

    @abstractmethod
    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        """Before training. `margin` is in metres, for a network that has a workspace."""

    @abstractmethod
    def encode(self, inputs: Inputs) -> tuple[Any, list[KeyValues]]:
        """The work that no noise changes."""

    @abstractmethod
    def estimate(
        self, scene: Any, memories: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor
    ) -> Tensor: ...

    @abstractmethod
    def spelled(self, found: Tensor, history: Tensor) -> Tensor:
        """A clean estimate as the data writes actions."""

    @abstractmethod
    def closeness(self, found: Tensor, truth: Tensor) -> Tensor:
        """(B, T, metrics)"""

    @abstractmethod
    def merit(self, figures: dict[str, float]) -> float:
        """The highest marks a run's best policy."""

    @property
    def device(self) -> torch.device:
        return next(self.text.parameters()).device

    def train(self, mode: bool = True) -> Self:
        """The encoders' batch statistics never move, so a row's result never depends on its batch."""
        super().train(mode)
        self.image.eval()
        self.text.eval()
        return self

    def wanted(self, rows: dict[str, Tensor]) -> Tensor:
        return rows["rel_action"] if "rel_action" in rows else self.learned(rows["action"], rows["proprioception"])

    def features(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        maps = inputs.images if isinstance(inputs.images, list) else self.image(inputs.images)
        return maps, inputs.words if inputs.words.is_floating_point() else self.text(inputs.words, inputs.mask)

    @torch.no_grad()
    def sample(self, inputs: Inputs, seeds: list[int], steps: int | None = None) -> Tensor:
        scene, memories = self.encode(inputs)

        def estimate(noisy: Tensor, time: float) -> Tensor:
            times = noisy.new_full((len(noisy), 1), time)
            return self.estimate(scene, memories, inputs.history, noisy[:, None], times)[:, 0]

        generators, steps = (
            [torch.Generator().manual_seed(seed) for seed in seeds],
            steps or self.settings.denoise_timesteps,
        )
        found = denoise(estimate, self.shape, generators, self.settings, steps, self.device)
        with torch.autocast(found.device.type, enabled=False):
            return self.spelled(found, inputs.history)


class PoseNetwork(Denoiser):
    losses = ("position_loss", "rotation_loss", "gripper_loss")
    metrics = ("traj_pos_l2", "traj_pos_acc_001", "traj_rot_l1", "traj_rot_acc_0025", "traj_gripper")
    workspace: Tensor
    """The least and the greatest xyz of the actions, (2, 3)."""
    bounds: Tensor
    """The same for what is denoised, which with relative actions is the changes."""

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__(settings, layout, encoders)
        self.scene = SceneEncoder(settings, self.map_widths, self.word_width, layout.cameras)
        self.head, self.shape = PoseHead(settings), (layout.steps, settings.arms, 9)
        self.register_buffer("workspace", torch.full((2, 3), torch.nan))
        self.register_buffer("bounds", torch.full((2, 3), torch.nan))

    def learned(self, actions: Tensor, history: Tensor) -> Tensor:
        return to_changes(actions, history[:, -1]) if self.settings.relative_action else actions

    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        for bounds, poses in ((self.workspace, rows["action"]), (self.bounds, self.wanted(rows))):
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

    def encode(self, inputs: Inputs) -> tuple[Scene, list[KeyValues]]:
        maps, words = self.features(inputs)
        scene = self.scene(maps, inputs.grid, inputs.points, words, inputs.mask, inputs.history, self.workspace)
        return scene, self.head.remember(scene, inputs.mask)

    def estimate(self, scene: Scene, memories: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        xyz, current = _unscaled(noisy[..., :3], self.bounds), history[:, -1, :, :3][:, None, None]
        xyz = current + xyz.cumsum(2) if self.settings.relative_action else xyz
        return self.head(scene, memories, noisy, xyz - current.mean(3, keepdim=True), time)

    def spelled(self, found: Tensor, history: Tensor) -> Tensor:
        """World poses (B, T, A, 8). The gripper's value is the chance that it is open."""
        xyz, turn = _unscaled(found[..., :3], self.bounds), quaternion_of(found[..., 3:9])
        poses = torch.cat([xyz, turn, found[..., 9:].sigmoid()], -1)
        return from_changes(poses, history[:, -1]) if self.settings.relative_action else poses

    def closeness(self, found: Tensor, truth: Tensor) -> Tensor:
        return closeness(found, truth).mean(2)

    def merit(self, figures: dict[str, float]) -> float:
        return figures["traj_pos_acc_001"]


def _scaled(xyz: Tensor, bounds: Tensor) -> Tensor:
    return (xyz - bounds[0]) / (bounds[1] - bounds[0]) * 2 - 1


def _unscaled(scaled: Tensor, bounds: Tensor) -> Tensor:
    return (scaled + 1) / 2 * (bounds[1] - bounds[0]) + bounds[0]
