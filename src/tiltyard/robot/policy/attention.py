"""Attention between tokens that have places in space. Its result depends on their offsets alone.

Queries and keys turn by their coordinates, so a score sees only a difference of places. Each head also reports where
it looked, as an offset from the query. That is the very quantity a reach needs, and it is slow to learn from scores.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_SLOWEST, _FASTEST = 0.5, 30.0  # Radians a metre: from the whole room down to a hand's width.
NEAR = 0.05  # Metres. Offsets count in full up to about here, and by their logarithm beyond.


class Positions(NamedTuple):
    xyz: Tensor
    """(B, N, 3)"""
    cos: Tensor
    """(B, N, heads, width of a head), and likewise `sin`."""
    sin: Tensor


class KeyValues(NamedTuple):
    """Keys and values (B, heads, N, width of a head), made once however often they are read."""

    keys: Tensor
    values: Tensor
    mask: Tensor | None = None
    """True for the keys that may be read, or a number to add to each one's score."""


def squash(offsets: Tensor) -> Tensor:
    return offsets.sign().detach() * (offsets.abs() / NEAR).log1p()


def sinusoid(values: Tensor, width: int) -> Tensor:
    angles = values[..., None].float() * torch.logspace(0, -4, -(-width // 2), device=values.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


class Rotary(nn.Module):
    """Every head turns pairs of its own channels along all three axes, so no pair straddles two heads."""

    rates: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        half = width // heads // 2
        each = half // 3
        speeds = _SLOWEST * (_FASTEST / _SLOWEST) ** torch.linspace(0, 1, each * heads)
        rates = torch.zeros(3, heads, half)
        for axis in range(3):
            rates[axis, :, axis * each : (axis + 1) * each] = speeds.view(each, heads).T
        self.odd = width // heads % 2
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, xyz: Tensor) -> Positions:
        x, y, z = xyz.detach()[..., None, None].unbind(2)
        angles = x * self.rates[0] + y * self.rates[1] + z * self.rates[2]
        cos, sin, still = angles.cos(), angles.sin(), angles[..., : self.odd]
        cos, sin = torch.cat([cos, cos, torch.ones_like(still)], -1), torch.cat([-sin, sin, still * 0], -1)
        return Positions(xyz, cos, sin)


class AttentionLayer(nn.Module):
    """Attention and a feed-forward block, each normalised first and, given a condition, modulated by it."""

    def __init__(
        self, width: int, heads: int, dropout: float, *, spatial: bool = False, modulated: bool = False, wide: int = 1
    ) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.offset = nn.Linear(6 * heads, width, bias=False) if spatial else None
        self.feed = mlp(width, wide * width, width)
        self.modulation = nn.Linear(width, 4 * width) if modulated else None
        for part in self.modulation.parameters() if self.modulation else ():
            nn.init.zeros_(part)

    def remember(self, tokens: Tensor, places: Positions | None = None, mask: Tensor | None = None) -> KeyValues:
        """`tokens` are normalised already. `mask` is (B, N)."""
        keys, values = self.key_value(tokens).unflatten(-1, (2, self.heads, -1)).unbind(2)
        if places is not None:
            # Three channels of each head's value carry the place, so one fused attention call serves both.
            xyz = places.xyz[:, :, None].expand(-1, -1, self.heads, -1)
            keys, values = _turned(keys, places), torch.cat([values[..., :-3], xyz.to(values.dtype)], -1)
        mask = mask.to(keys.dtype) if mask is not None and mask.is_floating_point() else mask
        return KeyValues(keys.transpose(1, 2), values.transpose(1, 2), None if mask is None else mask[:, None, None])

    def forward(
        self,
        tokens: Tensor,
        places: Positions | None = None,
        memory: KeyValues | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """With no memory, tokens attend to each other. Several rows of tokens in a row may share one of memory."""
        changes = self.modulation(condition)[:, None].chunk(4, -1) if self.modulation else ()
        normal = _modulated(tokens, *changes[:2])
        keys, values, mask = self.remember(normal, places) if memory is None else memory
        queries = self.query(normal).unflatten(-1, (self.heads, -1))
        queries = queries if places is None else _turned(queries, places)
        grouped = queries.reshape(len(keys), -1, *queries.shape[2:]).transpose(1, 2)
        read = functional.scaled_dot_product_attention(grouped, keys, values, mask).transpose(1, 2).reshape_as(queries)
        if places is None or self.offset is None:
            update = self.output(read.flatten(2))
        else:
            offsets = read[..., -3:].float() - places.xyz[:, :, None]
            update = self.output(functional.pad(read[..., :-3], (0, 3)).flatten(2))
            update = update + self.offset(torch.cat([squash(offsets), (offsets / NEAR).tanh()], -1).flatten(2))
        tokens = tokens + self.dropout(update)
        return tokens + self.dropout(self.feed(_modulated(tokens, *changes[2:])))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def normalised(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:])


def _modulated(tokens: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    return normalised(tokens) if scale is None or shift is None else normalised(tokens) * (1 + scale) + shift


def _turned(heads: Tensor, places: Positions) -> Tensor:
    half = heads.shape[-1] // 2
    if heads.shape[-1] % 2:
        swapped = torch.cat([heads[..., :-1].roll(half, -1), heads[..., -1:]], -1)
    else:  # Slices would double the time of the backward pass.
        swapped = heads.roll(half, -1)
    return torch.addcmul(heads * places.cos, swapped, places.sin).to(heads.dtype)
