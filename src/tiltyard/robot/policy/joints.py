"""The network for plain vectors, such as joint angles, with any number of colour cameras or none.

Each action step is a token, which attends to the sentence and the images. The recent states, with the last two
actions if the policy reads those, form one vector of proprioception. That and the images' keypoints condition every
layer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.attention import AttentionLayer, KeyValues, layer_norm, mlp, sinusoid
from tiltyard.robot.policy.encoders import Encoders
from tiltyard.robot.policy.head import TIME_SCALE
from tiltyard.robot.policy.keypoints import Keypoints
from tiltyard.robot.policy.network import Denoiser, Inputs, Layout, Targets
from tiltyard.robot.policy.scene import image_tokens
from tiltyard.robot.settings import ModelSettings

# A joint that hardly moved in training is scaled as if it had this share of the median spread, and so counts little.
_MIN_SHARE_OF_SPREAD = 0.05
_MIN_SPREAD = 1e-6
_MAX_DEVIATIONS = 10  # Standardised inputs are clamped to this.


class Encoded(NamedTuple):
    """What is known of the robot's state, before any noise is drawn."""

    proprioception: Tensor
    state: Tensor
    """(B, width): a summary of the proprioception and the keypoints."""


class Standardizer(nn.Module):
    """Scales values to mean 0 and standard deviation 1, and back. The last axis counts joints."""

    mean: Tensor
    spread: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))

    def fit(self, values: Tensor) -> None:
        """Take the mean and the standard deviation from `values` (rows, *shape)."""
        spread, self.mean = torch.std_mean(values, 0, correction=0)
        floor = _MIN_SHARE_OF_SPREAD * spread.quantile(0.5, -1, keepdim=True)
        self.spread = spread.maximum(floor).clamp_min(_MIN_SPREAD)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread

    def inverse(self, standardised: Tensor) -> Tensor:
        """Return standardised values in their original units."""
        return standardised * self.spread + self.mean


class JointNetwork(Denoiser):
    """The network for LeRobot data. It denoises standardised actions, (T, joints)."""

    loss_names = ("action_loss",)
    metric_names = ("action_error",)

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__(settings, layout, encoders)
        assert layout.joints
        width = settings.embedding_dim
        state_width = len(layout.joints.state)
        action_width = len(layout.joints.action)
        proprioception_width = settings.num_history * state_width
        if settings.last_actions:
            proprioception_width += 2 * action_width + 1  # The last is a flag that says whether they are unknown.
        self.noise_shape = (layout.steps, action_width)
        self.relative = settings.relative_action and state_width == action_width
        self.states = Standardizer(settings.num_history, state_width)
        self.actions = Standardizer(layout.steps, action_width)
        self.commands = Standardizer(2, action_width)  # For the last two actions.

        def layers(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                AttentionLayer(width, settings.num_attn_heads, settings.dropout, modulated=True, expansion=2)
                for _ in range(count)
            )

        map_widths = self.map_widths if layout.cameras else []
        self.scene: Any = nn.ModuleDict(
            {
                "words": nn.Linear(self.word_width, width),
                "state": mlp(proprioception_width, 4 * width, width),
                "laterals": nn.ModuleList(nn.Conv2d(channels, width, kernel_size=1) for channels in map_widths),
            }
        )
        self.head: Any = nn.ModuleDict(
            {
                "action": nn.Linear(action_width, width),
                "time": mlp(width, width, width),
                "looking": layers(2),  # Cross-attention to the sentence and the images.
                "shared": layers(settings.num_shared_attn_layers),  # Self-attention.
                "output": mlp(width, 2 * width, action_width),
            }
        )
        # A linear shortcut. Much of the near future is linear in the recent states, and need not pass through a token.
        self.straight = nn.Linear(proprioception_width, layout.steps * action_width)
        nn.init.zeros_(self.straight.weight)
        nn.init.zeros_(self.head.get_parameter("output.2.weight"))
        self.views = nn.Parameter(torch.randn(layout.cameras, 1, width) * 0.02) if layout.cameras else None
        if layout.cameras and settings.keypoints:
            self.scene["keypoints"] = Keypoints(map_widths[0], layout.cameras, settings.keypoints, width)

    def to_targets(self, actions: Tensor, history: Tensor) -> Tensor:
        return actions - history[:, -1:] if self.relative else actions

    def to_actions(self, estimated: Tensor, history: Tensor) -> Tensor:
        actions = self.actions.inverse(estimated)
        return actions + history[:, -1:] if self.relative else actions

    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        history = rows["proprioception"]
        self.states.fit(_deltas_and_newest(history))
        last_actions = _deltas_and_newest(self.to_targets(rows["last_actions"], history))
        is_known = last_actions.isfinite().flatten(1).all(1)
        if is_known.any():
            self.commands.fit(last_actions[is_known])
        self.actions.fit(self.to_targets(rows["action"], history))

    def forward(self, inputs: Inputs, targets: Targets) -> Tensor:
        """Return the L1 loss (B, 1): a mean over draws and joints, summed over valid steps."""
        clean = self.actions(targets.actions)[:, None]
        time, clean_weight, noise_weight = targets.times.unbind(-1)
        noisy = clean_weight[..., None, None] * clean + noise_weight[..., None, None] * targets.noise
        encoded, contexts = self.encode(inputs)
        errors = (self.estimate(encoded, contexts, inputs.history, noisy, time) - clean).abs()
        return (errors.mean((1, 3)) * targets.valid).sum(1, keepdim=True)

    def encode(self, inputs: Inputs) -> tuple[Encoded, list[KeyValues]]:
        """Return the robot's state, and the keys and values of the sentence and the images."""
        maps, words = self.encoder_features(inputs)
        tokens = self.scene.words(words)
        mask = inputs.word_mask
        if self.views is not None:
            patches = image_tokens(self.scene.laterals, maps, inputs.grid, len(words))
            index_embedding = sinusoid(torch.arange(patches.shape[2], device=patches.device), patches.shape[3])
            tokens = torch.cat([tokens, (patches + self.views + index_embedding).flatten(1, 2)], 1)
            mask = functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=True)
        tokens = layer_norm(tokens)
        contexts = [layer.key_values(tokens, mask=mask) for layer in self.head.looking]

        proprioception = self._proprioception(inputs)
        state = self.scene.state(proprioception)
        if "keypoints" in self.scene:
            state = state + self.scene.keypoints(maps[0])
        return Encoded(proprioception, state), contexts

    def estimate(
        self, encoded: Encoded, contexts: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor
    ) -> Tensor:
        _, draws, steps, _ = noisy.shape
        width = self.settings.embedding_dim
        state = encoded.state.repeat_interleave(draws, 0)
        condition = functional.silu(self.head.time(sinusoid(time.flatten() * TIME_SCALE, width)) + state)
        step_embedding = sinusoid(torch.arange(steps, device=noisy.device), width)
        tokens = self.head.action(noisy.flatten(0, 1)) + step_embedding + state[:, None]
        for layer, context in zip(self.head.looking, contexts, strict=True):
            tokens = layer(tokens, context=context, condition=condition)
        for layer in self.head.shared:
            tokens = layer(tokens, condition=condition)
        with torch.autocast(noisy.device.type, enabled=False):
            estimated: Tensor = self.head.output(layer_norm(tokens.float())).view_as(noisy)
            return estimated + self.straight(encoded.proprioception).view(-1, 1, *self.noise_shape)

    def step_metrics(self, predicted: Tensor, recorded: Tensor) -> Tensor:
        return (predicted - recorded).abs().mean(-1, keepdim=True)

    def selection_score(self, metrics: dict[str, float]) -> float:
        return -metrics["action_error"]

    def _proprioception(self, inputs: Inputs) -> Tensor:
        """Return the recent states and any last actions as one standardised vector for each row."""
        states = self.states(_deltas_and_newest(inputs.history)).flatten(1)
        if not self.settings.last_actions:
            return states.clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        assert inputs.last_actions is not None
        last_actions = self.to_targets(inputs.last_actions, inputs.history)
        last_actions = self.commands(_deltas_and_newest(last_actions)).flatten(1)
        is_unknown = last_actions[:, :1].isnan()
        return torch.cat([states, last_actions.nan_to_num(0), is_unknown], 1).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


def _deltas_and_newest(history: Tensor) -> Tensor:
    """Return the change from each step of (B, steps, joints) to the next, and then the newest step.

    The changes are far smaller than the values themselves, so they need a scale of their own.
    """
    return torch.cat([history.diff(dim=1), history[:, -1:]], 1)
