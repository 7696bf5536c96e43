"""A stock model's linear layers on the lean decoder's products. Outside `projecting`, the model is as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from tiltyard.engine.decoder import Projector, is_plain_lora
from tiltyard.engine.kernels.products import cast

ACTIVE_PROJECTOR = ContextVar[Projector | None]("project", default=None)


def patch_linear_layers(module: nn.Module) -> None:
    if "forward" not in vars(module) and (type(module) is nn.Linear or is_plain_lora(module)):
        module.forward = partial(_forward, module)
    for child in () if isinstance(module, BaseTunerLayer) else module.children():
        patch_linear_layers(child)


@contextmanager
def using_projector(project: Projector | None) -> Iterator[None]:
    before = ACTIVE_PROJECTOR.set(project)
    try:
        yield
    finally:
        ACTIVE_PROJECTOR.reset(before)


def _forward(layer: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
    project = ACTIVE_PROJECTOR.get()
    if project is None or others or options or not _suits(layer, x):
        return type(layer).forward(layer, x, *others, **options)
    return project(cast(x).reshape(-1, x.shape[-1]), layer)[0].view(*x.shape[:-1], layer.out_features)


def _suits(layer: Any, x: Tensor) -> bool:
    """A model may keep a layer in a type of its own, as some do a router."""
    usual = x.dtype == torch.float32 or torch.is_autocast_enabled(x.device.type)
    return usual and (type(layer) is nn.Linear or (is_plain_lora(layer) and layer.weight.dtype == cast(x).dtype))
