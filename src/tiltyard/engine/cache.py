"""The sampler's keys and values: allocated once, with a slot for each row being written."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tiltyard.engine.attention import Attend, tree_attention
from tiltyard.engine.tree import Tree


class Cache:
    """Live rows fill the first slots, so that a step reads one slice."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # Each is [slot, head, position, head size].

    def prefill(self, tree: Tree, first_slot: int) -> Attend:
        """Attend over a tree of prompts, and copy each prompt's path through it into a slot."""
        attend = tree_attention(tree.segments)
        nodes = torch.cat([torch.as_tensor(path) for path in tree.paths])
        positions = torch.as_tensor(tree.positions)[nodes]
        slots = torch.repeat_interleave(torch.tensor([len(path) for path in tree.paths])) + first_slot

        def fill(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            if layer not in self._layers:
                keys, values = (v.new_zeros(self.slots, x.shape[1], self.length, x.shape[3]) for x in (k, v))
                self._layers[layer] = keys, values
            for store, new in zip(self._layers[layer], (k, v), strict=True):
                store[slots, :, positions] = new[0].transpose(0, 1)[nodes].to(store.dtype)
            return attend(layer, q, k, v, scale)

        return fill

    def step(self, positions: Tensor) -> Attend:
        """Attend with one new token for each live row. The rows lie along the token axis."""
        rows, width = len(positions), int(positions.max()) + 1
        slots = torch.arange(rows, device=positions.device)
        future = torch.arange(width, device=positions.device) > positions[:, None, None, None]
        mask = torch.zeros(future.shape, device=positions.device).masked_fill_(future, -torch.inf)

        def extend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            keys, values = self._layers[layer]
            keys[slots, :, positions] = k[0].transpose(0, 1).to(keys.dtype)
            values[slots, :, positions] = v[0].transpose(0, 1)
            # Query heads that share a key head act as its several queries, so each key is read once.
            grouped = q[0].transpose(0, 1).unflatten(1, (k.shape[1], -1)).to(keys.dtype)
            out = scaled_dot_product_attention(
                grouped, keys[:rows, :, :width], values[:rows, :, :width], mask.to(keys.dtype), scale=scale
            )
            return out.flatten(1, 2).transpose(0, 1)[None]

        return extend

    def move(self, sources: Sequence[int], targets: Sequence[int], width: int) -> None:
        for layer in self._layers.values():
            for store in layer:
                for source, target in zip(sources, targets, strict=True):
                    store[target, :, :width] = store[source, :, :width]
