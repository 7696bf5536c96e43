"""Muon for the matrices inside a model, and AdamW for the rest."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.training.optimizers import adamw
from tiltyard.training.settings import LoopSettings


def muon(module: nn.Module, settings: LoopSettings, *ends: nn.Module) -> list[torch.optim.Optimizer]:
    """`ends` are output heads. They and the embeddings are tables of rows, which Muon does not suit."""
    assert settings.lr is not None
    tables = [*ends, *(part for part in module.modules() if isinstance(part, nn.Embedding))]
    outer = {id(part) for table in tables for part in table.parameters()}
    trainable = [part for part in module.parameters() if part.requires_grad]
    inner = [part for part in trainable if part.ndim == 2 and id(part) not in outer]
    rest = [part for part in trainable if part.ndim != 2 or id(part) in outer]
    # Scaled to AdamW's update size, so that one learning rate serves both.
    matrices = torch.optim.Muon(inner, settings.lr, settings.weight_decay, adjust_lr_fn="match_rms_adamw")
    return [matrices, adamw(rest, settings, betas=(0.9, 0.95))]


class StackedMuon(torch.optim.Muon):
    """torch's Muon for a tiny network, where the calls cost more than the products. Like matrices share them."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            stacks = defaultdict(list)
            for part in (part for part in group["params"] if part.grad is not None):
                momentum = self.state[part].setdefault("momentum_buffer", torch.zeros_like(part))
                momentum.lerp_(part.grad, 1 - group["momentum"])
                update = part.grad.lerp(momentum, group["momentum"])
                wide = (part, update) if part.shape[0] <= part.shape[1] else (part.T, update.T)
                stacks[wide[0].shape].append(wide)
            for (_, width), pairs in stacks.items():
                parts, updates = zip(*pairs, strict=True)
                updates = _orthogonal(torch.stack(updates), group).unbind()
                torch._foreach_mul_(parts, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parts, updates, alpha=-group["lr"] * 0.2 * width**0.5)  # AdamW's size of step.


def _orthogonal(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """Newton-Schulz iterations, which bring every singular value near 1."""
    a, b, c = group["ns_coefficients"]
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack
