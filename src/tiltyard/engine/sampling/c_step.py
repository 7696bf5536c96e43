"""A decode step of the lean decoder as one call into C, in place of some hundreds from Python.

step.c calls the same kernels as `lean_hidden` does, over the same weights and cache. A sampler's first decode step is
computed both ways, and C is used from then on only if they agree.
"""

import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.engine.kernels.layers import rms_norm
from tiltyard.engine.kernels.native.build import call, compiles, library
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.kv_cache import KVCache
from tiltyard.engine.sampling.merged_lora import MAX_THIN_ROWS, MergedProjector

# How far the logits may be from torch's, as a share of their size. In int8, a tiny difference can round the other way.
_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.1
_say_once = cache(say)


class StepInputs(NamedTuple):
    """A decode step. Slots that are equal so far share one row, which is computed once."""

    ids: Tensor
    positions: Tensor
    """Each row's token, and its position."""
    row_table: Tensor
    """As for `KVCache.decode_attention`, shaped [3, slot]."""
    row_of_slot: Tensor
    first_slot_of_row: Tensor


class CStep:
    """Computes decode steps with a projector's weights. Make a new one when they change."""

    def __init__(self, model: LanguageModel, project: MergedProjector) -> None:
        self._model = model
        self._project = project
        self._decoder = model.transformer.get_decoder()
        self._agrees: bool | None = None
        self._weights: list[Tensor] = []  # This keeps alive what `_layers` points to.

    @staticmethod
    def suits(model: LanguageModel) -> bool:
        """Return whether the model is of the kind that step.c computes."""
        hardware = model.hardware
        on_cpu_in_fp32 = hardware.device.type == "cpu" and hardware.dtype == torch.float32
        return model.route.path == "lean" and on_cpu_in_fp32 and compiles()

    def logits(self, inputs: StepInputs, kv_cache: KVCache, in_torch: Callable[[], Tensor]) -> Tensor:
        """Return each row's logits. `in_torch` computes the same, and does so wherever C cannot."""
        windows = self._model.route.windows.values()
        is_past_window = bool(windows) and int(inputs.positions.max()) >= min(windows)
        if self._agrees is False or is_past_window or len(inputs.ids) > MAX_THIN_ROWS or self._layers is None:
            return in_torch()
        if self._agrees:
            return self._in_c(inputs, kv_cache)

        # Both write the same place in the cache, so torch goes last.
        actual = self._in_c(inputs, kv_cache)
        expected = in_torch()
        tolerance = _INT8_TOLERANCE if self._model.route.int8 else _TOLERANCE
        self._agrees = bool((actual - expected).norm() <= tolerance * expected.norm())
        if not self._agrees and expected.isfinite().all():
            _say_once("The C kernel for a whole decode step is not used: it differs from torch's result.")
        return expected

    def _in_c(self, inputs: StepInputs, kv_cache: KVCache) -> Tensor:
        assert self._layers is not None
        decoder = self._decoder
        attention = decoder.layers[0].self_attn
        epsilon = float(decoder.norm.variance_epsilon)
        kernels = library("step", attention.head_dim)
        slots = len(inputs.row_of_slot)

        hidden = decoder.embed_tokens(inputs.ids).float()
        cos, sin = decoder.rotary_emb(hidden, inputs.positions[None])
        scratch = hidden.new_empty(
            kernels.scratch_floats(ctypes.c_void_p(self._layers.data_ptr()), ctypes.c_long(slots))
        )
        tensors = (hidden, scratch, self._layers, kv_cache.addresses(), cos, sin)
        places = (inputs.row_table, inputs.row_of_slot, inputs.first_slot_of_row)
        sizes = (len(decoder.layers), len(hidden), slots, kv_cache.length)
        call(kernels.step, *tensors, *places, self._int8_product, *sizes, float(attention.scaling), epsilon)
        return self._model.logits(rms_norm(hidden, decoder.norm.weight, epsilon), self._project)

    @cached_property
    def _int8_product(self) -> int:
        """The address of the C function that multiplies in int8, or 0 if nothing needs it."""
        if not self._model.route.int8:
            return 0
        return ctypes.cast(library("thin_int8").thin_int8, ctypes.c_void_p).value or 0

    @cached_property
    def _layers(self) -> Tensor | None:
        """step.c's `Layer` for each layer, or None if one has weights that only its own code can read."""
        try:
            _ = library("step", self._decoder.layers[0].self_attn.head_dim), self._int8_product
        except OSError:
            return None
        table = []
        for layer in self._decoder.layers:
            attention = layer.self_attn
            norms = [layer.input_layernorm, getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)]
            for norm in (*norms, layer.post_attention_layernorm):
                table.append(self._address(None if norm is None else norm.weight.float()))
            for group in (
                (attention.q_proj, attention.k_proj, attention.v_proj),
                (attention.o_proj,),
                (layer.mlp.gate_proj, layer.mlp.up_proj),
                (layer.mlp.down_proj,),
            ):
                merged = self._project.merged_layers(*group)
                if not merged:
                    return None
                for linear in merged:
                    table += [*map(self._address, linear), *linear.weight.shape]
        return torch.tensor(table)

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._weights.append(tensor.contiguous())
        return self._weights[-1].data_ptr()
