"""Let a stock model's linear layers use the lean decoder's matrix products.

`patch_linear_layers` replaces each layer's `forward` once. The replacement calls a projector inside `using_projector`,
and outside it the model computes as it always did.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from tiltyard.engine.kernels.products import cast
from tiltyard.engine.projectors import Projector, is_plain, is_plain_lora

ACTIVE_PROJECTOR = ContextVar[Projector | None]("project", default=None)


def patch_linear_layers(module: nn.Module) -> None:
    """Make the linear layers in a module use the active projector, but for any whose `forward` is already replaced."""
    if "forward" not in vars(module) and is_plain(module):
        module.forward = partial(_patched_forward, module)
    if not isinstance(module, BaseTunerLayer):  # An adapter's inner layers are part of the layer that holds them.
        for child in module.children():
            patch_linear_layers(child)


@contextmanager
def using_projector(project: Projector | None) -> Iterator[None]:
    """Within this context, patched layers use `project`. With None they use their own code."""
    previous = ACTIVE_PROJECTOR.set(project)
    try:
        yield
    finally:
        ACTIVE_PROJECTOR.reset(previous)


def _patched_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    project = ACTIVE_PROJECTOR.get()
    if project is None or args or kwargs or not _can_project(layer, x):
        return type(layer).forward(layer, x, *args, **kwargs)
    out = project(cast(x).reshape(-1, x.shape[-1]), layer)[0]
    return out.view(*x.shape[:-1], layer.out_features)


def _can_project(layer: Any, x: Tensor) -> bool:
    """Return whether the types suit a projector. A model may keep a layer in a type of its own, as some do a router."""
    if x.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type):
        return False
    return type(layer) is nn.Linear or (is_plain_lora(layer) and layer.weight.dtype == cast(x).dtype)
