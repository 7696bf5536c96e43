"""FSDP2, for a model larger than one device. Decoder layers are split among ranks; embeddings and head are not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError
from tiltyard.models.hardware import Hardware

# An idle rank could not tell which of the other's passes will be run backwards.
_OUT_OF_STEP = "With fsdp, a loss can neither sample nor run the model without gradients. Leave fsdp out."


def shard(model: Any, hardware: Hardware) -> None:
    """Split a transformers model among the ranks, in place.

    The model comes memory-mapped from its files, and only this rank's part of each layer goes to the device.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise TiltyardError("--fsdp finds no decoder layers in this model. Leave it out.")
    ranks.join()
    mesh = init_device_mesh(hardware.device.type, (ranks.size(),))
    unsharded = set(model.parameters()) - {parameter for layer in layers for parameter in layer.parameters()}
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    for parameter in unsharded:
        parameter.data = parameter.data.to(hardware.device)
    fully_shard(model, mesh=mesh, ignored_params=unsharded)


class Lockstep:
    """Makes every rank run the same number of forward passes, since a pass through sharded layers needs them all.

    Before each pass, a rank tells the others that it has work. A rank that has none left makes an idle pass each time
    that it hears this, until no rank has any.
    """

    def __init__(self, model: Any) -> None:
        self._active = False
        self._learning = False
        model.register_forward_pre_hook(self._announce_pass, prepend=True)

    @contextmanager
    def __call__(self, idle_pass: Callable[[], Tensor], learning: bool) -> Iterator[list[Tensor]]:
        """A context around this rank's passes, at whose end it makes its idle ones.

        It yields a list that gains a zero for each idle pass. Added to a loss, they keep backward passes in step too.
        """
        if self._active:
            raise TiltyardError(_OUT_OF_STEP)
        zeros: list[Tensor] = []
        self._active = True
        self._learning = learning
        try:
            yield zeros
        finally:
            self._active = False
        while _any_rank_has_work(this_rank=False):
            with torch.set_grad_enabled(learning):
                zeros.append(idle_pass().sum() * 0)

    def _announce_pass(self, *_: Any) -> None:
        if not self._active:
            return
        if self._learning and not torch.is_grad_enabled():
            raise TiltyardError(_OUT_OF_STEP)
        _any_rank_has_work(this_rank=True)


def _any_rank_has_work(this_rank: bool) -> bool:
    """Tell the other ranks whether this one has a pass to make, and return whether any has."""
    return any(ranks.gather(this_rank))
