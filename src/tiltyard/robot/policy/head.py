"""The half of the pose network that runs once for each level of noise: noisy actions in, clean actions out.

Each step of each arm is a token. The tokens attend to the sentence and to the whole scene, and then to each other and
to the subsampled scene. One branch gives the position and the gripper, and another the rotation.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.robot.policy.attention import AttentionLayer, KeyValues, Rotary, layer_norm, mlp, sinusoid
from tiltyard.robot.policy.scene import Scene
from tiltyard.robot.settings import ModelSettings

ACTION_WIDTH = 9
"""What is denoised of a pose: xyz and a 6D rotation. The gripper is classified instead."""
TIME_SCALE = 30.0
"""Stretches times of 0 to 1 over the frequencies of the sinusoidal embedding."""


class PoseHead(nn.Module):
    """Estimates clean poses from noisy ones and an encoded scene."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.embedding_dim
        heads = settings.num_attn_heads
        spatial = settings.model_type == "denoise3d"

        def layers(count: int) -> Any:
            return nn.ModuleList(
                AttentionLayer(width, heads, settings.dropout, spatial=spatial, modulated=True) for _ in range(count)
            )

        self.width = width
        self.rotary = Rotary(width, heads)
        self.action = nn.Linear(ACTION_WIDTH, width)
        self.time = mlp(width, width, width)
        self.arms = nn.Parameter(torch.randn(settings.arms, width) * 0.3)
        self.reading = AttentionLayer(width, heads, settings.dropout, expansion=4)  # Cross-attention to the sentence.
        self.looking = layers(2)  # Cross-attention to the scene.
        self.shared = layers(settings.num_shared_attn_layers)
        self.moving = layers(settings.num_branch_attn_layers)  # The position branch.
        self.turning = layers(settings.num_branch_attn_layers)  # The rotation branch.
        self.position = mlp(width, width, 3)
        self.rotation = mlp(width, width, 6)
        self.gripper = mlp(width, width, 1)

    def key_values(self, scene: Scene, word_mask: Tensor) -> list[KeyValues]:
        """Return the keys and values that no noise changes: the sentence's, and then the scene's for each layer."""
        of_scene = [layer.key_values(scene.tokens, scene.positions, scene.prior) for layer in self.looking]
        return [self.reading.key_values(scene.words, mask=word_mask), *of_scene]

    def forward(self, scene: Scene, contexts: list[KeyValues], noisy: Tensor, xyz: Tensor, time: Tensor) -> Tensor:
        """Return the clean action and the gripper's logit, (B, D, T, A, 10).

        `noisy` is (B, D, T, A, 9), `xyz` is its positions in the scene's coordinates, and `time` is (B, D).
        """
        _, draws, steps, arms, _ = noisy.shape
        action_count = steps * arms

        # From here on, each draw is a row of its own.
        state = scene.state.repeat_interleave(draws, 0)
        condition = functional.silu(self.time(sinusoid(time.flatten() * TIME_SCALE, self.width)) + state)
        step_embedding = sinusoid(torch.arange(steps, device=noisy.device), self.width)[:, None]
        tokens = self.action(noisy) + self.arms + step_embedding
        tokens = tokens.reshape(-1, action_count, self.width) + state[:, None]
        xyz = xyz.reshape(-1, action_count, 3)
        positions = None if scene.positions is None else self.rotary(xyz)

        # Cross-attention to the sentence and the whole scene.
        tokens = self.reading(tokens, context=contexts[0])
        for layer, context in zip(self.looking, contexts[1:], strict=True):
            tokens = layer(tokens, positions, context, condition)

        # Self-attention over the actions and the subsampled scene.
        tokens = torch.cat([tokens, scene.subsampled.repeat_interleave(draws, 0)], 1)
        if scene.subsampled_xyz is not None:
            positions = self.rotary(torch.cat([xyz, scene.subsampled_xyz.repeat_interleave(draws, 0)], 1))

        def self_attend(layers: nn.ModuleList, tokens: Tensor) -> Tensor:
            for layer in layers:
                tokens = layer(tokens, positions, condition=condition)
            return tokens

        tokens = self_attend(self.shared, tokens)
        position_tokens = layer_norm(self_attend(self.moving, tokens)[:, :action_count])
        rotation_tokens = layer_norm(self_attend(self.turning, tokens)[:, :action_count])

        # In bf16, a position across a workspace of one metre would come in steps of 2 mm.
        with torch.autocast(noisy.device.type, enabled=False):
            position = self.position(position_tokens.float())
            rotation = self.rotation(rotation_tokens.float())
            gripper = self.gripper(position_tokens.float())
        return torch.cat([position, rotation, gripper], -1).reshape(*noisy.shape[:-1], ACTION_WIDTH + 1)
