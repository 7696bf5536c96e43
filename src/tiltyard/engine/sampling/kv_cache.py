"""The sampler's keys and values: with a slot for each row being written."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tiltyard.engine.attention import Attend, softmax_scale
from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.sampling.prefix_cache import LayerKV, behind
from tiltyard.engine.tree import Tree
from tiltyard.engine.windows import Windows, windowed_attention


class KVCache:
    """Live rows fill the first slots, so that a step reads one slice."""

    def __init__(self, windows: Windows) -> None:
        self.windows, self.slots, self.length = windows, 0, 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # Each is [slot, head, position, head size].

    def prefill(self, tree: Tree, first_slot: int, past: LayerKV) -> Attend:
        """Attend over a tree of prompts, and copy each prompt's path through it into a slot. All start with `past`."""
        attend = behind(past, tree, self.windows) if past else windowed_attention(tree, self.windows)
        nodes = torch.cat([torch.as_tensor(path) for path in tree.paths])
        positions = torch.as_tensor(tree.positions)[nodes]
        slots = torch.repeat_interleave(torch.tensor([len(path) for path in tree.paths])) + first_slot

        def fill(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            if layer not in self._layers:
                keys, values = (v.new_zeros(self.slots, x.shape[1], self.length, x.shape[3]) for x in (k, v))
                self._layers[layer] = keys, values
            for store, new in zip(self._layers[layer], (k, v), strict=True):
                store[slots, :, positions] = new[0].transpose(0, 1)[nodes].to(store.dtype)
            for store, old in zip(self._layers[layer], past.get(layer, ()), strict=False):
                store[first_slot : first_slot + len(tree.paths), :, : old.shape[1]] = old
            return attend(layer, q, k, v, scale)

        return fill

    def copy_of(self, slot: int, length: int) -> LayerKV:
        return {
            layer: (k[slot, :, :length].clone(), v[slot, :, :length].clone()) for layer, (k, v) in self._layers.items()
        }

    def step(self, places: Tensor, width: int) -> Attend:
        """Attend with one new token for each live row. The rows lie along the token axis.

        `places` is [3, row]: the new token's position, the first slot with the same prompt, and the prompt's length.
        Every position is below `width`.
        """
        back = places[0, :, None, None, None] - torch.arange(width, device=places.device)
        mask = torch.where(back < 0, -torch.inf, 0.0)
        reached = {size for size in self.windows.values() if size < back.shape[-1]}
        near = {size: mask.masked_fill(back >= size, -torch.inf) for size in reached}

        def extend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            (keys, values), window = self._layers[layer], self.windows.get(layer, 0)
            attend = _in_c if k.shape == v.shape and window not in near else decode
            return attend(q, k, v, keys, values, places, near.get(window, mask), softmax_scale(q, scale))

        return extend

    def resize(self, slots: int, length: int) -> None:
        """Whatever still fits is kept."""
        padding, self.slots, self.length = (0, 0, 0, length - self.length, 0, 0, 0, slots - self.slots), slots, length
        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = pad(keys, padding), pad(values, padding)

    def clear(self) -> None:
        """Zero every slot in place. A mask hides what an earlier row left behind only if that is finite."""
        for layer in self._layers.values():
            for store in layer:
                store.zero_()

    def move(self, sources: Sequence[int], targets: Sequence[int], width: int) -> None:
        for layer in self._layers.values():
            for store in layer:
                for source, target in zip(sources, targets, strict=True):
                    store[target, :, :width] = store[source, :, :width]


def spread_out(attend: Attend, distinct: Tensor, spread: Tensor) -> Attend:
    """For a step in which only the `distinct` rows are computed. Every slot still gains its key and value."""

    def spreading(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        q, k, v = (part.transpose(1, 2)[:, spread].transpose(1, 2) for part in (q, k, v))
        return attend(layer, q, k, v, scale)[:, :, distinct]

    return spreading


def decode(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Store each row's new key and value, and attend to all that the row has."""
    rows, _, _, width = mask.shape
    slots = torch.arange(rows, device=q.device)
    keys[slots, :, places[0]] = k[0].transpose(0, 1).to(keys.dtype)
    values[slots, :, places[0]] = v[0].transpose(0, 1)
    # Query heads that share a key head act as its several queries, so each key is read once.
    grouped = q[0].transpose(0, 1).unflatten(1, (k.shape[1], -1)).to(keys.dtype)
    keys, values, mask = keys[:rows, :, :width], values[:rows, :, :width], mask.to(keys.dtype)
    return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2).transpose(0, 1)[None]


_in_c = with_c_kernel(calls.decode)(decode)
