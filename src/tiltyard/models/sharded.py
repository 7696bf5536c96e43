"""Tensors that FSDP has split among ranks, along their first axis. Any other tensor passes through these unchanged."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: Tensor | None) -> bool:
    """Return whether FSDP has split this tensor among ranks."""
    return isinstance(tensor, DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard, detached and sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def gathered(tensor: Tensor) -> Tensor:
    """Return the whole tensor, gathered from its shards and detached. Every rank must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(tensor: Tensor, like: Tensor | None) -> Tensor:
    """Return a copy of a whole tensor, sharded as `like` is. A tensor of another shape is copied whole."""
    if not isinstance(like, DTensor) or tensor.shape != like.shape:
        return tensor.clone()
    with torch.no_grad():
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()
