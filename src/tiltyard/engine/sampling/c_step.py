"""A decode step of the lean decoder as one call into C, in place of some hundreds from Python.

step.c calls the same kernels as `lean_hidden` does, over the same weights and cache, and then draws the tokens. A
sampler's first decode step is computed both ways, and C is used from then on only if they agree.
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.engine.families import LeanLayer, lean_layers, norm_epsilon, norm_weight, rotations
from tiltyard.engine.kernels.native.build import call, compiles, library
from tiltyard.engine.kernels.packed import ARITHMETICS, Packed
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.projectors import is_plain
from tiltyard.engine.sampling import c_structs
from tiltyard.engine.sampling.c_draw import CDraws, c_draws_agree
from tiltyard.engine.sampling.decode_step import DecodeStep
from tiltyard.engine.sampling.kv_cache import KVCache
from tiltyard.engine.sampling.merged_lora import MAX_THIN_ROWS, MergedProjector
from tiltyard.engine.sampling.request import ActiveRequest, Token, draw_tokens

# How far the logits may be from torch's, as a share of their size. Where a product's input is rounded, a tiny
# difference in it can round the other way.
_TOLERANCES = {"fp32": 1e-3, "int16": 1e-2, "int8": 1e-2, "bf16": 1e-1}
_say_once = cache(say)


class CStep:
    """Computes decode steps with a projector's weights. Make a new one when they change."""

    def __init__(self, model: LanguageModel, project: MergedProjector) -> None:
        self._model = model
        self._project = project
        self._decoder = model.transformer.get_decoder()
        self._embed = self._decoder.embed_tokens
        self._layers = lean_layers(self._decoder)
        self._agrees: bool | None = None
        self._c_model = c_structs.Model()
        # These keep alive what `_c_model` points to. The projector keeps the linear layers, and the sampler the cache.
        self._c_layers = (c_structs.Layer * len(self._layers))()
        self._norms: list[Tensor] = []
        self._rotations: list[Any] = []

    @staticmethod
    def suits(model: LanguageModel) -> bool:
        """Return whether the model is of the kind that step.c computes, and that can be built."""
        on_cpu_in_fp32 = model.hardware.device.type == "cpu" and model.activation_dtype == torch.float32
        if not (model.route.path == "lean" and on_cpu_in_fp32 and compiles()):
            return False
        layers = lean_layers(model.transformer.get_decoder())
        return all(is_plain(part) for layer in layers for part in layer.linears) and _builds(layers[0].head_size)

    def tokens(self, running: Sequence[ActiveRequest], step: DecodeStep, kv_cache: KVCache) -> list[Token]:
        """Return the next token of the request in each slot. torch computes whatever C cannot."""
        if self._agrees is None:
            return draw_tokens(running, step.by_slot(self._checked_logits(step, kv_cache)))
        if not self._agrees or len(step.ids) > MAX_THIN_ROWS:
            return draw_tokens(running, step.by_slot(step.logits(self._model, self._project, kv_cache)))

        vocabulary = self._c_model.head.outputs
        wants_alternatives = any(one.request.sampling.alternatives for one in running)
        if not vocabulary or wants_alternatives or not c_draws_agree(self._layers[0].head_size):
            return draw_tokens(running, step.by_slot(self.logits(step, kv_cache)))
        draws = CDraws(running, vocabulary)
        self.logits(step, kv_cache, draws)
        return draws.tokens()

    def logits(self, step: DecodeStep, kv_cache: KVCache, draws: CDraws | None = None) -> Tensor:
        """Run the step in C, and return each row's logits. It also makes the `draws`, if there are any."""
        if not self._c_model.layers:
            self._describe_weights()
        self._describe_cache(kv_cache)
        kernels = library("step", self._layers[0].head_size)
        model_address = ctypes.addressof(self._c_model)
        rows = len(step.ids)
        slots = len(step.positions)

        hidden = self._embed(torch.tensor(step.ids)).float().contiguous()
        vocabulary = self._c_model.head.outputs
        logits = hidden.new_empty(rows, vocabulary) if vocabulary else None
        scratch = hidden.new_empty(kernels.scratch_floats(ctypes.c_void_p(model_address), ctypes.c_long(slots)))
        places = step.positions + step.prefix_slots + step.prefix_lengths
        lists = [array("q", numbers) for numbers in (places, step.row_of_slot, step.first_slot_of_row)]
        addresses = [numbers.buffer_info()[0] for numbers in lists]
        call(kernels.step, model_address, hidden, logits, draws and draws.address, scratch, *addresses, rows, slots)
        return self._model.logits(hidden, self._project) if logits is None else logits

    def _checked_logits(self, step: DecodeStep, kv_cache: KVCache) -> Tensor:
        """Return torch's logits, and find out whether C's agree."""
        actual = self.logits(step, kv_cache)
        expected = step.logits(self._model, self._project, kv_cache)  # Both write to the cache, so torch goes last.
        self._agrees = bool((actual - expected).norm() <= _TOLERANCES[self._model.route.sampling] * expected.norm())
        if not self._agrees and expected.isfinite().all():
            _say_once("The C kernel for a whole decode step is not used: it differs from torch's result.")
        return expected

    # What C is told of the model.

    def _describe_weights(self) -> None:
        model = self._model
        for index, layer in enumerate(self._layers):
            self._c_layers[index] = self._c_layer(layer, model.route.windows.get(index, 0))
        self._c_model = c_structs.Model(
            layers=ctypes.addressof(self._c_layers),
            layer_count=len(self._layers),
            gelu=self._layers[0].gelu,
            final_norm=self._c_norm(self._decoder.norm),
            scale=self._layers[0].scale,
            epsilon=norm_epsilon(self._decoder.norm),
        )
        if model.route.linear_head:  # Otherwise it has no outputs, and torch computes it.
            self._c_model.head = self._c_linear(model.transformer.get_output_embeddings())

    def _describe_cache(self, kv_cache: KVCache) -> None:
        """Point each layer at its cache, and at the rotary embedding of every position in that."""
        if kv_cache.length != self._c_model.length:
            self._c_model.length = kv_cache.length
            # Past the tree's limit, a table's length would change its frequencies.
            self._rotations = rotations(self._decoder, torch.arange(min(kv_cache.length, self._model.route.tree_limit)))
            for c_layer, rotation in zip(self._c_layers, self._rotations, strict=True):
                if rotation:
                    c_layer.cosines = rotation.cos.data_ptr()
                    c_layer.sines = rotation.sin.data_ptr()
                    c_layer.rotated = rotation.sin.shape[-1]
        for index, c_layer in enumerate(self._c_layers):
            keys, values = kv_cache.of_layer(index)
            c_layer.keys = keys.data_ptr()
            c_layer.values = values.data_ptr()

    def _c_layer(self, layer: LeanLayer, window: int) -> c_structs.Layer:
        norms = {name: self._c_norm(part) for name, part in layer._asdict().items() if name.endswith("_norm")}
        return c_structs.Layer(
            **norms,
            qkv=self._c_linear(*layer.qkv),
            attention_out=self._c_linear(layer.attention_out),
            gate_up=self._c_linear(*layer.gate_up),
            down=self._c_linear(layer.down),
            window=window,
        )

    def _c_norm(self, norm: Any) -> int | None:
        if norm is None:
            return None
        self._norms.append(norm_weight(norm).contiguous())
        return self._norms[-1].data_ptr()

    def _c_linear(self, *layers: Any) -> c_structs.Linear:
        merged = self._project.merged(*layers)
        assert merged
        weights, bias = merged
        if isinstance(weights, Packed):
            parts = [(weights.data.data_ptr(), weights.outputs)]
        else:
            parts = [(weight.data_ptr(), len(weight)) for weight in weights]
        return c_structs.Linear(
            arithmetic=ARITHMETICS.index(weights.arithmetic if isinstance(weights, Packed) else "fp32"),
            inputs=layers[0].in_features,
            outputs=sum(outputs for _, outputs in parts),
            bias=None if bias is None else bias.data_ptr(),
            parts=tuple(parts),
        )


@cache
def _builds(head_size: int) -> bool:
    try:
        return bool(library("step", head_size))
    except OSError:
        return False
