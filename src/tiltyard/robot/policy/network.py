"""A policy's network is a denoiser: given an observation and a noisy action, it estimates the clean action.

`Denoiser` is what every such network shares, with the sampling loop. `PoseNetwork` is the one for gripper poses, and
the module `joints` has the one for plain vectors.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.core.settings import Settings
from tiltyard.robot.policy.attention import KeyValues
from tiltyard.robot.policy.encoders import Encoders
from tiltyard.robot.policy.head import ACTION_WIDTH, PoseHead
from tiltyard.robot.policy.noise import denoise
from tiltyard.robot.policy.poses import (
    OPEN_THRESHOLD,
    from_deltas,
    pose_metrics,
    quaternion_from_6d,
    rotation_6d,
    to_deltas,
)
from tiltyard.robot.policy.scene import Scene, SceneEncoder
from tiltyard.robot.settings import ModelSettings, Rig

_LOSS_WEIGHTS = (30.0, 10.0, 1.0)  # Position, rotation and gripper.
_SMALLEST_SPAN = 0.001  # Metres. The bounds need some width even along an axis that never moves.


class Joints(Settings):
    """What a policy for plain vectors reads and writes, in order."""

    state: list[str]
    action: list[str]
    cameras: list[str]
    size: int
    """The side to which images are resized."""
    fps: float
    """States, and action steps, a second."""
    trained: list[str] = Field(default_factory=list)
    """A hash of each episode that the weights have seen. None of them may be held out."""


class Layout(Settings):
    """What the training data decided about a policy. It is stored with the weights."""

    cameras: int
    steps: int
    """How many action steps the policy predicts at once."""
    instructions: dict[str, list[str]] = Field(default_factory=dict)
    """The training sentences of each task."""
    rig: Rig | None = None
    """Only for data from `robot collect`."""
    joints: Joints | None = None
    """Only for LeRobot data."""


class Inputs(NamedTuple):
    """A batch of observations. Here and in `Targets`, an axis of joints may take the place of the arms and the pose."""

    images: Tensor | list[Tensor]
    """(B * V, 3, H, W), or a frozen backbone's feature maps of them."""
    grid: tuple[int, int]
    """The rows and columns of scene tokens in one view."""
    points: Tensor | None
    """As `sample_points` gives them, for denoise3d."""
    words: Tensor
    """Token ids, or a frozen text encoder's features of them."""
    word_mask: Tensor
    """False for the padding in `words`."""
    history: Tensor
    """(B, steps, A, 8): the recent poses, oldest first."""
    last_actions: Tensor | None = None
    """(B, 2, joints): the last two actions, or NaN where they are not known."""


class Targets(NamedTuple):
    """A batch of recorded actions, with the noise to train on."""

    actions: Tensor
    """(B, T, A, 8): world poses or, for relative actions, deltas."""
    valid: Tensor
    """(B, T): false for steps past the end of an episode."""
    noise: Tensor
    """(B, D, T, A, 9)"""
    times: Tensor
    """(B, D, 3), as `draw_times` gives them."""


class Denoiser(nn.Module, ABC):
    """A policy's network. Called on `Inputs` and `Targets` it returns the losses, (B, len(loss_names))."""

    loss_names: tuple[str, ...]
    metric_names: tuple[str, ...]
    noise_shape: tuple[int, ...]
    """The shape of one draw of noise."""

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__()
        self.settings = settings
        self.layout = layout
        self.encoders = encoders
        self.image = encoders.image.eval()
        self.text = encoders.text.eval()
        # Run each encoder once, to learn the widths of its outputs.
        with torch.no_grad():
            self.map_widths = [feature_map.shape[1] for feature_map in self.image(torch.zeros(1, 3, 64, 64))]
            ids = self.text.tokenize("go")[None]
            self.word_width = self.text(ids, torch.ones_like(ids, dtype=torch.bool)).shape[-1]

    @abstractmethod
    def to_targets(self, actions: Tensor, history: Tensor) -> Tensor:
        """Return recorded actions as they are learned: as they are, or relative to the robot's state."""

    @abstractmethod
    def to_actions(self, estimated: Tensor, history: Tensor) -> Tensor:
        """Return the network's estimate as actions in the data's units."""

    @abstractmethod
    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        """Fit the normalisation to the training rows. `margin` is in metres, for a network that has a workspace."""

    @abstractmethod
    def encode(self, inputs: Inputs) -> tuple[Any, list[KeyValues]]:
        """Do the work that no noise changes. Return the first two arguments of `estimate`."""

    @abstractmethod
    def estimate(self, encoded: Any, contexts: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Estimate the clean, normalised actions from `noisy` (B, D, *noise_shape) at `time` (B, D)."""

    @abstractmethod
    def step_metrics(self, predicted: Tensor, recorded: Tensor) -> Tensor:
        """Return the metrics of each action step, (B, T, len(metric_names))."""

    @abstractmethod
    def selection_score(self, metrics: dict[str, float]) -> float:
        """Return the number whose highest value marks a run's best policy."""

    @property
    def device(self) -> torch.device:
        return next(self.text.parameters()).device

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all but the encoders, so that their batch statistics never make a row depend on its batch."""
        super().train(mode)
        self.image.eval()
        self.text.eval()
        return self

    def target_actions(self, rows: dict[str, Tensor]) -> Tensor:
        """Return `Targets.actions` for some rows. Deltas that the data stores take priority over computed ones."""
        if "rel_action" in rows:
            return rows["rel_action"]
        return self.to_targets(rows["action"], rows["proprioception"])

    def encoder_features(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        """Return the images' feature maps and the words' features, running whichever encoder has not run yet."""
        maps = inputs.images if isinstance(inputs.images, list) else self.image(inputs.images)
        words = inputs.words if inputs.words.is_floating_point() else self.text(inputs.words, inputs.word_mask)
        return maps, words

    @torch.no_grad()
    def sample(self, inputs: Inputs, seeds: list[int], steps: int | None = None) -> Tensor:
        """Return actions for each row, denoised from the noise of its seed. The observation is encoded only once."""
        encoded, contexts = self.encode(inputs)

        def estimate(noisy: Tensor, time: float) -> Tensor:
            times = noisy.new_full((len(noisy), 1), time)
            return self.estimate(encoded, contexts, inputs.history, noisy[:, None], times)[:, 0]

        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        steps = steps or self.settings.denoise_timesteps
        estimated = denoise(estimate, self.noise_shape, generators, self.settings, steps, self.device)
        with torch.autocast(estimated.device.type, enabled=False):
            return self.to_actions(estimated, inputs.history)


class PoseNetwork(Denoiser):
    """The network for gripper poses. It denoises a position scaled to -1 to 1 and a 6D rotation."""

    loss_names = ("position_loss", "rotation_loss", "gripper_loss")
    metric_names = ("traj_pos_l2", "traj_pos_acc_001", "traj_rot_l1", "traj_rot_acc_0025", "traj_gripper")
    workspace: Tensor
    """The least and the greatest xyz of the actions, (2, 3)."""
    bounds: Tensor
    """The same for what is denoised, which with relative actions is the deltas."""

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__(settings, layout, encoders)
        self.scene = SceneEncoder(settings, self.map_widths, self.word_width, layout.cameras)
        self.head = PoseHead(settings)
        self.noise_shape = (layout.steps, settings.arms, ACTION_WIDTH)
        self.register_buffer("workspace", torch.full((2, 3), torch.nan))
        self.register_buffer("bounds", torch.full((2, 3), torch.nan))

    def to_targets(self, actions: Tensor, history: Tensor) -> Tensor:
        return to_deltas(actions, history[:, -1]) if self.settings.relative_action else actions

    def to_actions(self, estimated: Tensor, history: Tensor) -> Tensor:
        """Return world poses (B, T, A, 8). The gripper's value is the chance that it is open."""
        xyz = _denormalise(estimated[..., :3], self.bounds)
        rotation = quaternion_from_6d(estimated[..., 3:ACTION_WIDTH])
        poses = torch.cat([xyz, rotation, estimated[..., ACTION_WIDTH:].sigmoid()], -1)
        return from_deltas(poses, history[:, -1]) if self.settings.relative_action else poses

    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        self.workspace.copy_(_bounding_box(rows["action"], margin))
        self.bounds.copy_(_bounding_box(self.target_actions(rows), margin))

    def forward(self, inputs: Inputs, targets: Targets) -> Tensor:
        """Return the three weighted losses (B, 3). Each is a mean over draws and arms, summed over valid steps."""
        xyz = _normalise(targets.actions[..., :3], self.bounds)
        clean = torch.cat([xyz, rotation_6d(targets.actions)], -1)[:, None]
        time, clean_weight, noise_weight = targets.times.unbind(-1)
        noisy = clean_weight[..., None, None, None] * clean + noise_weight[..., None, None, None] * targets.noise

        scene, contexts = self.encode(inputs)
        estimated = self.estimate(scene, contexts, inputs.history, noisy, time)

        errors = (estimated[..., :ACTION_WIDTH] - clean).abs()
        logits = estimated[..., ACTION_WIDTH]
        is_open = (targets.actions[:, None, ..., 7] >= OPEN_THRESHOLD).float().expand_as(logits)
        gripper_loss = functional.binary_cross_entropy_with_logits(logits, is_open, reduction="none")
        position_loss = errors[..., :3].mean(-1)
        rotation_loss = errors[..., 3:].mean(-1)
        losses = torch.stack([position_loss, rotation_loss, gripper_loss], -1).mean((1, 3))
        return (losses * targets.valid[..., None]).sum(1) * losses.new_tensor(_LOSS_WEIGHTS)

    def encode(self, inputs: Inputs) -> tuple[Scene, list[KeyValues]]:
        maps, words = self.encoder_features(inputs)
        scene = self.scene(maps, inputs.grid, inputs.points, words, inputs.word_mask, inputs.history, self.workspace)
        return scene, self.head.key_values(scene, inputs.word_mask)

    def estimate(
        self, encoded: Scene, contexts: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor
    ) -> Tensor:
        # The head needs each noisy action's position in the scene's coordinates: metres from the grippers' centre.
        xyz = _denormalise(noisy[..., :3], self.bounds)
        current = history[:, -1, :, :3][:, None, None]
        if self.settings.relative_action:
            xyz = current + xyz.cumsum(2)
        return self.head(encoded, contexts, noisy, xyz - current.mean(3, keepdim=True), time)

    def step_metrics(self, predicted: Tensor, recorded: Tensor) -> Tensor:
        return pose_metrics(predicted, recorded).mean(2)

    def selection_score(self, metrics: dict[str, float]) -> float:
        return metrics["traj_pos_acc_001"]


def _bounding_box(poses: Tensor, margin: float) -> Tensor:
    """Return the least and the greatest xyz of some poses, (2, 3), widened by `margin` on each side."""
    low, high = poses[..., :3].reshape(-1, 3).aminmax(dim=0)
    padding = ((_SMALLEST_SPAN - (high - low)) / 2).clamp_min(margin)
    return torch.stack([low - padding, high + padding])


def _normalise(xyz: Tensor, bounds: Tensor) -> Tensor:
    return (xyz - bounds[0]) / (bounds[1] - bounds[0]) * 2 - 1


def _denormalise(normalised: Tensor, bounds: Tensor) -> Tensor:
    return (normalised + 1) / 2 * (bounds[1] - bounds[0]) + bounds[0]
