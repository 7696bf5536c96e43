"""The half of the network that runs once for each level of noise: noisy actions in, clean ones out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.attention import AttentionLayer, KeyValues, Rotary, mlp, normalised, sinusoid
from tiltyard.robot.policy.scene import Scene
from tiltyard.robot.settings import ModelSettings

TIME_SCALE = 30.0


class PoseHead(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, heads, dropout = settings.embedding_dim, settings.num_attn_heads, settings.dropout
        spatial = settings.model_type == "denoise3d"

        def layers(count: int) -> Any:
            return nn.ModuleList(
                AttentionLayer(width, heads, dropout, spatial=spatial, modulated=True) for _ in range(count)
            )

        self.width, self.rotary = width, Rotary(width, heads)
        self.action, self.time = nn.Linear(9, width), mlp(width, width, width)
        self.arms = nn.Parameter(torch.randn(settings.arms, width) * 0.3)
        self.reading = AttentionLayer(width, heads, dropout, wide=4)
        self.looking, self.shared = layers(2), layers(settings.num_shared_attn_layers)
        self.moving, self.turning = layers(settings.num_branch_attn_layers), layers(settings.num_branch_attn_layers)
        self.position, self.rotation, self.gripper = (mlp(width, width, outputs) for outputs in (3, 6, 1))

    def remember(self, scene: Scene, mask: Tensor) -> list[KeyValues]:
        """The keys and values that no noise changes."""
        looks = [layer.remember(scene.tokens, scene.places, scene.prior) for layer in self.looking]
        return [self.reading.remember(scene.words, mask=mask), *looks]

    def forward(self, scene: Scene, memories: list[KeyValues], noisy: Tensor, xyz: Tensor, time: Tensor) -> Tensor:
        """For D draws a row: `noisy` (B, D, T, A, 9), its `xyz`, and `time` (B, D), to 9 values and a gripper logit."""
        _, draws, steps, arms, _ = noisy.shape
        state = scene.state.repeat_interleave(draws, 0)
        condition = functional.silu(self.time(sinusoid(time.flatten() * TIME_SCALE, self.width)) + state)
        order = sinusoid(torch.arange(steps, device=noisy.device), self.width)[:, None]
        tokens = (self.action(noisy) + self.arms + order).reshape(-1, steps * arms, self.width) + state[:, None]
        xyz = xyz.reshape(-1, steps * arms, 3)
        places = None if scene.places is None else self.rotary(xyz)
        tokens = self.reading(tokens, memory=memories[0])
        for layer, memory in zip(self.looking, memories[1:], strict=True):
            tokens = layer(tokens, places, memory, condition)

        tokens = torch.cat([tokens, scene.few.repeat_interleave(draws, 0)], 1)
        if scene.few_xyz is not None:
            places = self.rotary(torch.cat([xyz, scene.few_xyz.repeat_interleave(draws, 0)], 1))

        def through(layers: nn.ModuleList, tokens: Tensor) -> Tensor:
            for layer in layers:
                tokens = layer(tokens, places, None, condition)
            return tokens

        tokens = through(self.shared, tokens)
        moving, turning = (normalised(through(part, tokens)[:, : steps * arms]) for part in (self.moving, self.turning))
        # In bf16, a position across a workspace of one metre would come in steps of 2 mm.
        with torch.autocast(noisy.device.type, enabled=False):
            outputs = [self.position(moving.float()), self.rotation(turning.float()), self.gripper(moving.float())]
        return torch.cat(outputs, -1).reshape(*noisy.shape[:-1], 10)
