"""A network for plain vectors, such as joint angles, with any number of colour cameras or none."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.attention import AttentionLayer, KeyValues, mlp, normalised, sinusoid
from tiltyard.robot.policy.encoders import Encoders
from tiltyard.robot.policy.head import TIME_SCALE
from tiltyard.robot.policy.network import Denoiser, Inputs, Layout, Targets
from tiltyard.robot.policy.scene import tokens_of
from tiltyard.robot.settings import ModelSettings

# A joint that hardly moved in training is scaled as if it had moved this share of the usual, and counts little.
_FLOOR, _TINY, _FARTHEST = 0.05, 1e-6, 10


class Standardizer(nn.Module):
    """To and from numbers of mean 0 and spread 1. The last axis counts joints."""

    mean: Tensor
    spread: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))

    def fit(self, values: Tensor) -> None:
        spread, mean = torch.std_mean(values, 0, correction=0)
        self.mean, self.spread = mean, spread.maximum(_FLOOR * spread.quantile(0.5, -1, keepdim=True)).clamp_min(_TINY)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread


class JointNetwork(Denoiser):
    losses, metrics = ("action_loss",), ("action_error",)

    def __init__(self, settings: ModelSettings, layout: Layout, encoders: Encoders) -> None:
        super().__init__(settings, layout, encoders)
        assert layout.joints
        width, heads, dropout = settings.embedding_dim, settings.num_attn_heads, settings.dropout
        joints, history, self.shape = layout.joints, settings.num_history, (layout.steps, len(layout.joints.action))
        self.relative = settings.relative_action and len(joints.state) == len(joints.action)
        self.states, self.actions = Standardizer(history, len(joints.state)), Standardizer(*self.shape)
        self.commands, known = Standardizer(2, self.shape[1]), history * len(joints.state) + 2 * self.shape[1] + 1

        def layers(count: int) -> nn.ModuleList:
            return nn.ModuleList(AttentionLayer(width, heads, dropout, modulated=True, wide=2) for _ in range(count))

        self.scene: Any = nn.ModuleDict(
            {"words": nn.Linear(self.word_width, width), "state": mlp(known, 4 * width, width)}
            | {"laterals": nn.ModuleList(nn.Conv2d(size, width, 1) for size in self.map_widths if layout.cameras)}
        )
        self.head: Any = nn.ModuleDict(
            {"action": nn.Linear(self.shape[1], width), "time": mlp(width, width, width)}
            | {"looking": layers(2), "shared": layers(settings.num_shared_attn_layers)}
            | {"output": mlp(width, 2 * width, self.shape[1])}
        )
        # Much of the near future is linear in the recent states, and that should not have to pass through a token.
        self.straight = nn.Linear(known, layout.steps * self.shape[1])
        for weight in (self.straight.weight, self.head.get_parameter("output.2.weight")):
            nn.init.zeros_(weight)
        self.views = nn.Parameter(torch.randn(layout.cameras, 1, width) * 0.02) if layout.cameras else None

    def fit_scales(self, rows: dict[str, Tensor], margin: float) -> None:
        self.states.fit(_with_changes(rows["proprioception"]))
        commands = _with_changes(self.learned(rows["commands"], rows["proprioception"]))
        if (given := commands.isfinite().flatten(1).all(1)).any():
            self.commands.fit(commands[given])
        self.actions.fit(self.learned(rows["action"], rows["proprioception"]))

    def learned(self, actions: Tensor, history: Tensor) -> Tensor:
        return actions - history[:, -1:] if self.relative else actions

    def forward(self, inputs: Inputs, targets: Targets) -> Tensor:
        """(B, 1): the loss, a mean over draws and joints, summed over valid steps."""
        clean, (time, kept, added) = self.actions(targets.actions)[:, None], targets.times.unbind(-1)
        noisy = kept[..., None, None] * clean + added[..., None, None] * targets.noise
        errors = (self.estimate(*self.encode(inputs), inputs.history, noisy, time) - clean).abs()
        return (errors.mean((1, 3)) * targets.valid).sum(1, keepdim=True)

    def encode(self, inputs: Inputs) -> tuple[Tensor, list[KeyValues]]:
        maps, words = self.features(inputs)
        tokens, mask = self.scene.words(words), inputs.mask
        if self.views is not None:
            seen = tokens_of(self.scene.laterals, maps, inputs.grid, len(words))
            places = sinusoid(torch.arange(seen.shape[2], device=seen.device), seen.shape[3])
            tokens = torch.cat([tokens, (seen + self.views + places).flatten(1, 2)], 1)
            mask = functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=True)
        assert inputs.commands is not None
        commands = self.commands(_with_changes(self.learned(inputs.commands, inputs.history))).flatten(1)
        parts = self.states(_with_changes(inputs.history)).flatten(1), commands.nan_to_num(0), commands[:, :1].isnan()
        known = torch.cat(parts, 1).clamp(-_FARTHEST, _FARTHEST)
        tokens = normalised(tokens)
        return known, [layer.remember(tokens, mask=mask) for layer in self.head.looking]

    def estimate(
        self, known: Tensor, memories: list[KeyValues], history: Tensor, noisy: Tensor, time: Tensor
    ) -> Tensor:
        """`noisy` is (B, draws, T, joints)."""
        head, width = self.head, self.settings.embedding_dim
        state = self.scene.state(known).repeat_interleave(noisy.shape[1], 0)
        condition = functional.silu(head.time(sinusoid(time.flatten() * TIME_SCALE, width)) + state)
        order = sinusoid(torch.arange(noisy.shape[2], device=noisy.device), width)
        tokens = head.action(noisy.flatten(0, 1)) + order + state[:, None]
        for layer, memory in zip_longest([*head.looking, *head.shared], memories):
            tokens = layer(tokens, None, memory, condition)
        with torch.autocast(noisy.device.type, enabled=False):
            found: Tensor = head.output(normalised(tokens.float())).view_as(noisy)
            return found + self.straight(known).view(-1, 1, *self.shape)

    def spelled(self, found: Tensor, history: Tensor) -> Tensor:
        actions = found * self.actions.spread + self.actions.mean
        return actions + history[:, -1:] if self.relative else actions

    def closeness(self, found: Tensor, truth: Tensor) -> Tensor:
        return (found - truth).abs().mean(-1, keepdim=True)

    def merit(self, figures: dict[str, float]) -> float:
        return -figures["action_error"]


def _with_changes(history: Tensor) -> Tensor:
    """The steps from each state to the next, then the newest. They are far smaller than the states themselves."""
    return torch.cat([history.diff(dim=1), history[:, -1:]], 1)
