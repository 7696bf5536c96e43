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
    """The model comes mapped from its files, and only this rank's part of each layer goes to the device."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise TiltyardError("--fsdp finds no decoder layers in this model. Leave it out.")
    ranks.join()
    mesh = init_device_mesh(hardware.device.type, (ranks.size(),))
    kept_whole = set(model.parameters()) - {part for layer in layers for part in layer.parameters()}
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    for part in kept_whole:
        part.data = part.data.to(hardware.device)
    fully_shard(model, mesh=mesh, ignored_params=kept_whole)


class Lockstep:
    """A pass through sharded layers needs every rank, so a rank that runs out of work makes idle passes."""

    def __init__(self, model: Any) -> None:
        self.counting = self.learning = False
        model.register_forward_pre_hook(self._announce, prepend=True)

    @contextmanager
    def __call__(self, idle_pass: Callable[[], Tensor], learning: bool) -> Iterator[list[Tensor]]:
        """Yields a list that gains a zero for each idle pass. Added to a loss, they keep backward passes in step."""
        if self.counting:
            raise TiltyardError(_OUT_OF_STEP)
        zeros: list[Tensor] = []
        self.counting, self.learning = True, learning
        try:
            yield zeros
        finally:
            self.counting = False
        while any(ranks.gather(False)):
            with torch.set_grad_enabled(learning):
                zeros.append(idle_pass().sum() * 0)

    def _announce(self, *_: Any) -> None:
        if self.counting and self.learning and not torch.is_grad_enabled():
            raise TiltyardError(_OUT_OF_STEP)
        if self.counting:
            ranks.gather(True)
