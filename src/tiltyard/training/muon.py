"""Muon for the matrices inside a model, and AdamW for the rest."""

import torch
from torch import nn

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
