"""The squares model's blocks in C, for training on a CPU. A saved model uses `SquareBlock.forward`, as a GPU does.

torch passes over a whole micro-batch for each small operation, and multiplies by a dense matrix to pass messages. The
kernel (squares.c) keeps one position in the cache, and walks along the board's lines.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiltyard.chess.models.squares import HEAD_WIDTH, Geometry, SquareBlock, SquareNetwork, run_blocks
from tiltyard.engine.kernels.native.build import agrees, call, compiles, library
from tiltyard.models.hardware import Hardware

# The kernel's products are this many columns wide, or a multiple of it.
_COLUMNS = 16


def can_fuse(network: SquareNetwork, hardware: Hardware) -> bool:
    """Return whether the kernel can run this network here, and gives torch's results for its first blocks."""
    block: Any = network.blocks[0]
    has_whole_tiles = block.say.in_features % (4 * _COLUMNS) == 0 and block.up.out_features % _COLUMNS == 0
    if not (hardware.device.type == "cpu" and hardware.precision == "fp32" and has_whole_tiles and compiles()):
        return False
    blocks = network.blocks[:2]
    geometry = Geometry(hardware.device)
    noise = torch.randn(2, 64, block.say.in_features, generator=torch.Generator().manual_seed(0))

    @torch.enable_grad()
    def chess_blocks(hidden: Tensor, run: Any = run_blocks) -> tuple[Tensor, ...]:
        out = run(blocks, hidden.requires_grad_(), noise[..., 0].abs(), geometry)
        return out.detach(), *torch.autograd.grad(out, [hidden, *blocks.parameters()], noise)

    return bool(agrees(partial(chess_blocks, run=run_fused), chess_blocks, (noise,)))


def run_fused(blocks: Any, hidden: Tensor, opacity: Tensor, geometry: Geometry) -> Tensor:
    """Return what `run_blocks` does."""
    transparency = (-opacity).exp()
    for block in blocks:
        hidden = _FusedBlock.apply(hidden, transparency, *_weights_of(block, geometry))
    return hidden


def _weights_of(block: SquareBlock, geometry: Geometry) -> tuple[Tensor, ...]:
    """Return the kernel's `project`, `up`, `down`, `mix` and `bias`. Weights that read one input are joined."""
    up = torch.cat([block.up.weight, block.hear.weight], dim=1)
    attention = block.attention
    if not attention:
        return block.say.weight, up, block.down.weight, up.new_empty(0, 0), up.new_empty(0, 64, 64)
    queries = attention.q.weight * HEAD_WIDTH**-0.5
    project = torch.cat([block.say.weight, queries, attention.k.weight, attention.v.weight])
    return project, up, block.down.weight, attention.mix.weight, attention.position_bias(geometry.offsets)


class _FusedBlock(torch.autograd.Function):
    """One block, from hidden states (N, 64, D) and each square's transparency (N, 64)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, transparency: Tensor, *weights: Tensor) -> Tensor:
        project, up, down, mix, bias = weights
        count, _, width = hidden.shape
        out = hidden.new_empty(hidden.shape)
        inner = hidden.new_empty(count, 64, len(up))
        kernel = library("squares", width // 4).forward
        call(kernel, out, inner, hidden, transparency, project.T, up.T, down.T, mix.T, bias, count, len(up), len(bias))
        ctx.save_for_backward(inner, hidden, transparency, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        inner, hidden, transparency, *weights = ctx.saved_tensors
        project, up, _, _, bias = weights
        count, _, width = hidden.shape
        parts = torch.get_num_threads()
        hidden_grad = hidden.new_empty(hidden.shape)
        shares = [weight.new_zeros(parts, *weight.shape) for weight in weights]
        inputs = (out_grad, inner, hidden, transparency, project.T, *weights)
        call(library("squares", width // 4).backward, hidden_grad, *shares, *inputs, count, len(up), len(bias), parts)
        return hidden_grad, None, *(share.sum(0) for share in shares)
