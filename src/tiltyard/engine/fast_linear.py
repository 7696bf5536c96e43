"""A stock model's linear layers on the lean decoder's products. Outside `projecting`, the model is as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from tiltyard.engine.decoder import Project, plain_lora
from tiltyard.engine.kernels.products import cast

PROJECT = ContextVar[Project | None]("project", default=None)


def divert(module: nn.Module) -> None:
    if "forward" not in vars(module) and (type(module) is nn.Linear or plain_lora(module)):
        module.forward = partial(_forward, module)
    for child in () if isinstance(module, BaseTunerLayer) else module.children():
        divert(child)


@contextmanager
def projecting(project: Project | None) -> Iterator[None]:
    before = PROJECT.set(project)
    try:
        yield
    finally:
        PROJECT.reset(before)


def _forward(layer: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
    project = PROJECT.get()
    if project is None or others or options or not _suits(layer, x):
        return type(layer).forward(layer, x, *others, **options)
    return project(cast(x).reshape(-1, x.shape[-1]), layer)[0].view(*x.shape[:-1], layer.out_features)


def _suits(layer: Any, x: Tensor) -> bool:
    """A model may keep a layer in a type of its own, as some do a router."""
    usual = x.dtype == torch.float32 or torch.is_autocast_enabled(x.device.type)
    return usual and (type(layer) is nn.Linear or (plain_lora(layer) and layer.weight.dtype == cast(x).dtype))
