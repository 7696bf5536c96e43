"""Muon, an optimiser that orthogonalises each matrix's update. It trains the hidden matrices, and AdamW the rest."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.models.hardware import bf16_is_fast
from tiltyard.training.optimizers import adamw
from tiltyard.training.settings import LoopSettings

# The typical root mean square of an AdamW update. Muon's is scaled to match, so that one learning rate serves both.
_ADAMW_UPDATE_RMS = 0.2


def muon(
    module: nn.Module, settings: LoopSettings, *output_heads: nn.Module, **options: Any
) -> list[torch.optim.Optimizer]:
    """Return Muon for the module's hidden matrices, and AdamW for its other parameters.

    Embeddings and `output_heads` are left to AdamW, because they are tables of rows, which Muon does not suit.
    `options` are those of torch's Muon.
    """
    assert settings.lr is not None
    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    table_ids = {id(parameter) for table in [*output_heads, *embeddings] for parameter in table.parameters()}

    hidden_matrices = []
    others = []
    for parameter in module.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 2 and id(parameter) not in table_ids:
            hidden_matrices.append(parameter)
        else:
            others.append(parameter)

    # torch's Muon computes in bf16, which is very slow where it is emulated.
    optimizer = torch.optim.Muon if bf16_is_fast(cpu=not hidden_matrices[0].is_cuda) else StackedMuon
    return [
        optimizer(hidden_matrices, settings.lr, settings.weight_decay, adjust_lr_fn="match_rms_adamw", **options),
        adamw(others, settings, betas=(0.9, 0.95)),
    ]


class StackedMuon(torch.optim.Muon):
    """torch's Muon in fp32, with the matrices of one shape stacked and orthogonalised together.

    It is for tiny networks, where calling a matrix product costs more than computing it, and for hardware
    without bf16 instructions.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every matrix that has a gradient."""
        for group in self.param_groups:
            pairs_by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                # Nesterov momentum.
                momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - group["momentum"])
                update = matrix.grad.lerp(momentum, group["momentum"])
                # A tall matrix is handled as its transposed view, which makes the Gram matrix the smaller one.
                if matrix.shape[0] > matrix.shape[1]:
                    matrix = matrix.T
                    update = update.T
                pairs_by_shape[matrix.shape].append((matrix, update))

            for (_, width), pairs in pairs_by_shape.items():
                matrices, updates = zip(*pairs, strict=True)
                updates = _orthogonalise(torch.stack(updates), group).unbind()
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(matrices, updates, alpha=-group["lr"] * _ADAMW_UPDATE_RMS * width**0.5)


def _orthogonalise(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """Return matrices, shaped [matrix, height, width], with their singular values brought near 1.

    Each Newton-Schulz iteration is X <- aX + (bG + cGG)X, where G is the Gram matrix of X.
    """
    a, b, c = group["ns_coefficients"]
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        stack = torch.baddbmm(stack, polynomial, stack, beta=a)
    return stack
