"""List the tensors in a model's safetensors files (its shards) without loading them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tiltyard.core.errors import TiltyardError

INDEX = "model.safetensors.index.json"
_WRAPPER_MODULES = ("model", "language_model", "transformer", "gpt_neox", "backbone")


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a shard, as the shard's header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it, such as `BF16`."""

    def load(self) -> torch.Tensor:
        """Read this tensor alone from its shard."""
        with safe_open(self.file, framework="pt") as shard:
            return shard.get_tensor(self.name)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return every tensor in the folder's shards, by name. Only the shards' headers are read."""
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise TiltyardError(f"{folder} has no model*.safetensors files. Save the model as safetensors.")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as shard:
                for name in shard.keys():  # noqa: SIM118
                    if name in tensors:
                        raise TiltyardError(f"{name} is in both {tensors[name].file} and {file}. Remove the stale one.")
                    header = shard.get_slice(name)
                    tensors[name] = StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())
        except SafetensorError as error:
            raise TiltyardError(f"{file} is damaged ({error}). Fetch or export it again.") from error
    return tensors


def bare_name(name: str) -> str:
    """Return a tensor's name without the leading modules that differ between the classes of one model.

    Both `model.language_model.norm.weight` and `model.norm.weight` become `norm.weight`.
    """
    parts = name.split(".")
    while len(parts) > 2 and parts[0] in _WRAPPER_MODULES:
        del parts[0]
    return ".".join(parts)


def by_bare_name(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the same tensors, keyed by their bare names."""
    return {bare_name(name): tensor for name, tensor in tensors.items()}
