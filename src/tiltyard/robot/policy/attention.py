"""Attention between tokens that have 3D positions. Its result depends on their offsets alone.

Rotary embeddings rotate queries and keys by their coordinates, so a score sees only a difference of positions. Each
head also reports where it attended, as an offset from the query. That is the very quantity that a reach needs, and it
is slow to learn from scores.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Radians a metre: wavelengths from the whole room down to a hand's width.
_LOWEST_FREQUENCY = 0.5
_HIGHEST_FREQUENCY = 30.0
_NEAR = 0.05  # Metres. Offsets count in full up to about here, and by their logarithm beyond.


class Positions(NamedTuple):
    """The 3D positions of tokens, with their rotary embedding."""

    xyz: Tensor
    """(B, N, 3)"""
    cos: Tensor
    """(B, N, heads, head width), and likewise `sin`."""
    sin: Tensor


class KeyValues(NamedTuple):
    """Keys and values (B, heads, N, head width), computed once however often they are attended to."""

    keys: Tensor
    values: Tensor
    mask: Tensor | None = None
    """(B, 1, 1, N): true for the keys that may be attended to, or a number to add to each key's score."""


def signed_log(offsets: Tensor) -> Tensor:
    """Compress offsets in metres, so that near ones stay distinct and far ones stay small."""
    return offsets.sign().detach() * (offsets.abs() / _NEAR).log1p()


def sinusoid(values: Tensor, width: int) -> Tensor:
    """Return the sinusoidal embedding (..., width) of indices or times."""
    frequencies = torch.logspace(0, -4, -(-width // 2), device=values.device)
    angles = values[..., None].float() * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Return a perceptron with one hidden layer."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def layer_norm(tokens: Tensor) -> Tensor:
    """Normalise the last axis, with no learned scale or shift."""
    return functional.layer_norm(tokens, tokens.shape[-1:])


class Rotary(nn.Module):
    """A 3D rotary position embedding.

    Every head rotates pairs of its own channels along all three axes, so no pair straddles two heads.
    """

    rates: Tensor
    """(3, heads, pairs): the radians by which each pair of channels rotates for a metre along each axis."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        pairs = width // heads // 2
        pairs_per_axis = pairs // 3
        exponents = torch.linspace(0, 1, pairs_per_axis * heads)
        frequencies = _LOWEST_FREQUENCY * (_HIGHEST_FREQUENCY / _LOWEST_FREQUENCY) ** exponents
        rates = torch.zeros(3, heads, pairs)
        for axis in range(3):
            first = axis * pairs_per_axis
            rates[axis, :, first : first + pairs_per_axis] = frequencies.view(pairs_per_axis, heads).T
        self.unpaired_channels = width // heads % 2
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, xyz: Tensor) -> Positions:
        """Embed positions (B, N, 3). A head of odd width has a last channel that does not rotate."""
        x, y, z = xyz.detach()[..., None, None].unbind(2)
        angles = x * self.rates[0] + y * self.rates[1] + z * self.rates[2]
        cos = angles.cos()
        sin = angles.sin()
        unpaired = angles[..., : self.unpaired_channels]
        return Positions(
            xyz,
            cos=torch.cat([cos, cos, torch.ones_like(unpaired)], -1),
            sin=torch.cat([-sin, sin, unpaired * 0], -1),
        )


class AttentionLayer(nn.Module):
    """A pre-norm transformer layer, for self-attention or cross-attention.

    A `spatial` layer also reads the offset of what each head attended to. A `modulated` layer scales and shifts its
    normalised tokens by a condition (adaptive layer norm). `expansion` widens the feed-forward block.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float,
        *,
        spatial: bool = False,
        modulated: bool = False,
        expansion: int = 1,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.offset = nn.Linear(6 * heads, width, bias=False) if spatial else None
        self.feed = mlp(width, expansion * width, width)
        self.modulation = nn.Linear(width, 4 * width) if modulated else None
        if self.modulation:
            nn.init.zeros_(self.modulation.weight)
            nn.init.zeros_(self.modulation.bias)

    def key_values(self, tokens: Tensor, positions: Positions | None = None, mask: Tensor | None = None) -> KeyValues:
        """Project normalised tokens (B, N, width) to this layer's keys and values. `mask` is (B, N)."""
        keys, values = self.key_value(tokens).unflatten(-1, (2, self.heads, -1)).unbind(2)
        if positions is not None:
            # Three channels of each head's value carry the position, so one fused attention call serves both.
            xyz = positions.xyz[:, :, None].expand(-1, -1, self.heads, -1)
            keys = _rotate(keys, positions)
            values = torch.cat([values[..., :-3], xyz.to(values.dtype)], -1)
        if mask is not None:
            if mask.is_floating_point():
                mask = mask.to(keys.dtype)
            mask = mask[:, None, None]
        return KeyValues(keys.transpose(1, 2), values.transpose(1, 2), mask)

    def forward(
        self,
        tokens: Tensor,
        positions: Positions | None = None,
        context: KeyValues | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Update tokens (B, N, width), which attend to `context` or, without one, to each other.

        Several consecutive rows of `tokens` may share one row of `context`, as the draws of noise share their scene.
        """
        # A scale and a shift for attention, and then the same for the feed-forward block.
        modulation = self.modulation(condition)[:, None].chunk(4, -1) if self.modulation else ()
        normalised = _adaptive_norm(tokens, *modulation[:2])
        if context is None:
            context = self.key_values(normalised, positions)

        queries = self.query(normalised).unflatten(-1, (self.heads, -1))
        if positions is not None:
            queries = _rotate(queries, positions)
        grouped = queries.reshape(len(context.keys), -1, *queries.shape[2:]).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(grouped, context.keys, context.values, context.mask)
        attended = attended.transpose(1, 2).reshape_as(queries)

        if positions is None or self.offset is None:
            update = self.output(attended.flatten(2))
        else:
            offsets = attended[..., -3:].float() - positions.xyz[:, :, None]
            update = self.output(functional.pad(attended[..., :-3], (0, 3)).flatten(2))
            offset_features = torch.cat([signed_log(offsets), (offsets / _NEAR).tanh()], -1)
            update = update + self.offset(offset_features.flatten(2))
        tokens = tokens + self.dropout(update)
        return tokens + self.dropout(self.feed(_adaptive_norm(tokens, *modulation[2:])))


def _adaptive_norm(tokens: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    if scale is None or shift is None:
        return layer_norm(tokens)
    return layer_norm(tokens) * (1 + scale) + shift


def _rotate(heads: Tensor, positions: Positions) -> Tensor:
    """Apply the rotary embedding to queries or keys (B, N, heads, head width)."""
    half = heads.shape[-1] // 2
    if heads.shape[-1] % 2:
        swapped = torch.cat([heads[..., :-1].roll(half, -1), heads[..., -1:]], -1)
    else:  # Slices would double the time of the backward pass.
        swapped = heads.roll(half, -1)
    return torch.addcmul(heads * positions.cos, swapped, positions.sin).to(heads.dtype)
