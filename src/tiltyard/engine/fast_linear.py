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
_IS_REAL_TOKEN = ContextVar[Tensor | None]("is_real_token", default=None)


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


@contextmanager
def skipping_padding(is_real: Tensor) -> Iterator[None]:
    """Within this context, patched layers give zeros for a batch's padding. `is_real` is shaped [row, token].

    It is only for a model whose answers are known not to depend on its padding.
    """
    rows, tokens = is_real.shape
    # An input is known by its shape, which in a square batch would not show a model that swaps the two axes.
    previous = _IS_REAL_TOKEN.set(None if rows == tokens or is_real.all() else is_real)
    try:
        yield
    finally:
        _IS_REAL_TOKEN.reset(previous)


def _patched_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    project = ACTIVE_PROJECTOR.get()
    if project is None or args or kwargs or not _can_project(layer, x):
        return type(layer).forward(layer, x, *args, **kwargs)
    is_real = _IS_REAL_TOKEN.get()
    if is_real is not None and x.is_cpu and x.shape[:-1] == is_real.shape:
        of_real = project(cast(x)[is_real], layer)[0]
        return of_real.new_zeros(*is_real.shape, layer.out_features).index_put_((is_real,), of_real)
    out = project(cast(x).reshape(-1, x.shape[-1]), layer)[0]
    return out.view(*x.shape[:-1], layer.out_features)


def _can_project(layer: Any, x: Tensor) -> bool:
    """Return whether the types suit a projector. A model may keep a layer in a type of its own, as some do a router."""
    if x.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type):
        return False
    return type(layer) is nn.Linear or (is_plain_lora(layer) and layer.weight.dtype == cast(x).dtype)
