"""The sampler's key-value cache, with a slot for each running row, and the attention that fills and reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tiltyard.engine.attention import Attend, softmax_scale
from tiltyard.engine.kernels.native import calls
from tiltyard.engine.kernels.native.build import with_c_kernel
from tiltyard.engine.sampling.prefix_cache import LayerKV, attention_after_prefix
from tiltyard.engine.tree import Tree
from tiltyard.engine.windows import Windows, windowed_attention


class KVCache:
    """Each layer's keys and values, shaped [slot, head, position, head size].

    Running rows fill the first slots, so that a step reads one slice. A layer's tensors are made at its first prefill,
    which shows their shape and type.
    """

    def __init__(self, windows: Windows) -> None:
        self.slots = 0
        self.length = 0
        self._windows = windows
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def prefill_attention(self, tree: Tree, first_slot: int, past: LayerKV, device: torch.device) -> Attend:
        """Return the attention of a tree of prompts, which also copies each prompt's keys and values into a slot.

        The slots follow one another from `first_slot`. `past` is a cached prefix of all the prompts, or is empty.
        """
        attend = attention_after_prefix(past, tree, self._windows) if past else windowed_attention(tree, self._windows)
        # For every token of every prompt: its node in the tree, and where it goes in the cache.
        nodes = torch.cat([torch.as_tensor(path) for path in tree.paths])
        positions = torch.as_tensor(tree.positions)[nodes]
        slots = torch.repeat_interleave(torch.tensor([len(path) for path in tree.paths])) + first_slot
        nodes, positions, slots = (indices.to(device) for indices in (nodes, positions, slots))

        def store_and_attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            if layer not in self._layers:
                keys = v.new_zeros(self.slots, k.shape[1], self.length, k.shape[3])
                values = v.new_zeros(self.slots, v.shape[1], self.length, v.shape[3])
                self._layers[layer] = (keys, values)
            for cached, new in zip(self._layers[layer], (k, v), strict=True):
                cached[slots, :, positions] = new[0].transpose(0, 1)[nodes].to(cached.dtype)
            if layer in past:
                for cached, prefix in zip(self._layers[layer], past[layer], strict=True):
                    cached[first_slot : first_slot + len(tree.paths), :, : prefix.shape[1]] = prefix
            return attend(layer, q, k, v, scale)

        return store_and_attend

    def decode_attention(self, row_table: Tensor, length: int) -> Attend:
        """Return the attention of one new token for each running row. The rows lie along the token axis.

        `row_table` is shaped [3, row]. It holds the new token's position, the first slot that has the same shared
        prefix, and that prefix's length. Every position is below `length`.
        """
        distance = row_table[0, :, None, None, None] - torch.arange(length, device=row_table.device)
        causal_mask = torch.where(distance < 0, -torch.inf, 0.0)  # [row, 1, 1, position]
        exceeded_windows = {window for window in self._windows.values() if window < distance.shape[-1]}
        window_masks = {window: causal_mask.masked_fill(distance >= window, -torch.inf) for window in exceeded_windows}

        def store_and_attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            keys, values = self._layers[layer]
            window = self._windows.get(layer, 0)
            mask = window_masks.get(window, causal_mask)
            attend = _decode_in_c if k.shape == v.shape else decode
            return attend(q, k, v, keys, values, row_table, mask, window, softmax_scale(q, scale))

        return store_and_attend

    def of_layer(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values themselves. They are replaced when the cache is resized."""
        return self._layers[layer]

    def copy_of(self, slot: int, length: int) -> LayerKV:
        """Return a copy of the keys and values at a slot's first `length` positions."""
        return {
            layer: (keys[slot, :, :length].clone(), values[slot, :, :length].clone())
            for layer, (keys, values) in self._layers.items()
        }

    def move(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """Copy the first `length` positions of each source slot into its target slot."""
        for keys_and_values in self._layers.values():
            for cached in keys_and_values:
                for source, target in zip(sources, targets, strict=True):
                    cached[target, :, :length] = cached[source, :, :length]

    def resize(self, slots: int, length: int) -> None:
        """Change the number of slots and of positions, keeping whatever still fits."""
        # `pad` takes a pair for each axis, from the last to the first. A negative amount cuts.
        padding = (0, 0, 0, length - self.length, 0, 0, 0, slots - self.slots)
        self.slots = slots
        self.length = length
        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = (pad(keys, padding), pad(values, padding))

    def clear(self) -> None:
        """Zero every slot in place. A mask hides what an earlier row left behind only if that is finite."""
        for keys_and_values in self._layers.values():
            for cached in keys_and_values:
                cached.zero_()


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    row_table: Tensor,
    mask: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """Store each row's new key and value in the cache's `keys` and `values`, and return its attention over them.

    `q`, `k`, `v` and the result are shaped [1, head, row, head size]. `mask` holds the sliding `window` already.
    """
    rows, _, _, length = mask.shape
    slots = torch.arange(rows, device=q.device)
    keys[slots, :, row_table[0]] = k[0].transpose(0, 1).to(keys.dtype)
    values[slots, :, row_table[0]] = v[0].transpose(0, 1)
    # Query heads that share a key head act as its several queries, so each key is read once.
    queries = q[0].transpose(0, 1).unflatten(1, (k.shape[1], -1)).to(keys.dtype)  # [row, key head, group, head size]
    keys = keys[:rows, :, :length]
    values = values[:rows, :, :length]
    out = scaled_dot_product_attention(queries, keys, values, mask.to(keys.dtype), scale=scale)
    return out.flatten(1, 2).transpose(0, 1)[None]


_decode_in_c = with_c_kernel(calls.decode)(decode)


def for_distinct_rows(attend: Attend, distinct_slots: Tensor, distinct_index: Tensor) -> Attend:
    """Return a decode step's attention for a pass that computes only the rows in `distinct_slots`.

    `distinct_index` says for every slot which of those rows it equals, so that each still gains its key and value.
    """

    def attend_distinct(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        q, k, v = (tensor.transpose(1, 2)[:, distinct_index].transpose(1, 2) for tensor in (q, k, v))
        return attend(layer, q, k, v, scale)[:, :, distinct_slots]

    return attend_distinct


def bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values, over all of a model's layers."""
    if getattr(config, "is_heterogeneous", False):  # Gemma 4's layers differ, and its config will not answer for all.
        layer_configs = config.per_layer_config
    else:
        layer_configs = [config] * config.num_hidden_layers
    return 2 * sum(map(_key_width, layer_configs)) * dtype.itemsize


def _key_width(config: Any) -> int:
    """Return the numbers in one token's keys in one layer."""
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(key_heads * head_size)
