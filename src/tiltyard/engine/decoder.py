"""The lean path: our own forward pass for Llama-style decoders, over the weights of the stock transformers modules.

There is no batch axis, so hidden states are shaped [token, width]. The caller supplies two things: an `Attend`, which
computes attention, and a `Projector`, which computes the linear layers. Training and sampling differ only in those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.attention import Attend
from tiltyard.engine.gpu.compiling import Compiler, compiled_if_training
from tiltyard.engine.kernels.int8 import FrozenInt8Linears, Int8Matrix, quantise, smoothing_factors
from tiltyard.engine.kernels.int16 import FrozenInt16Linears
from tiltyard.engine.kernels.layers import (
    FrozenLinears,
    LoraProducts,
    RmsNorm,
    Rope,
    SwiGlu,
    apply_rope,
    rms_norm,
    swiglu,
)
from tiltyard.engine.kernels.products import add_bias, cast, linear

Projector = Callable[..., Sequence[Tensor]]
"""Applies several linear layers to one input: `project(x, *layers)` returns each layer's output."""

_LEAN_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def is_lean(model: Any) -> bool:
    """Return whether a transformers model is of an architecture that `lean_hidden` computes."""
    config = model.get_decoder().config
    has_stock_code = type(model).__module__.startswith("transformers.models.")
    return config.model_type in _LEAN_FAMILIES and has_stock_code and config.hidden_act == "silu"


def lean_hidden(
    decoder: Any,
    embeddings: Tensor,
    positions: Tensor,
    attend: Attend,
    project: Projector,
    keep: Tensor,
    recompute: bool,
    compiler: Compiler | None,
) -> Tensor:
    """Return the final hidden states of the tokens at the indices `keep`, shaped [kept token, width].

    With `recompute`, each layer's activations are recomputed in the backward pass.
    """
    hidden = embeddings.float()  # The residual stream is fp32 at every precision.
    # Each is [token, 1, head size]. Their two halves are equal, and `apply_rope` takes one half of the sines.
    cos, sin = (cast(table[0, :, None]) for table in decoder.rotary_emb(hidden, positions[None]))
    sin = sin.chunk(2, dim=-1)[0].contiguous()
    before_attention = compiled_if_training(compiler, _before_attention)
    after_attention = compiled_if_training(compiler, _after_attention)

    def run_layer(hidden: Tensor, index: int, layer: Any) -> Tensor:
        q, k, v = (heads.transpose(0, 1)[None] for heads in before_attention(layer, project, hidden, cos, sin))
        attended = attend(index, q, k, v, layer.self_attn.scaling)[0].transpose(0, 1).flatten(1)
        if index == len(decoder.layers) - 1:  # Nothing reads the other tokens after the last attention.
            hidden = hidden[keep]
            attended = attended[keep]
        return after_attention(layer, project, hidden, attended)

    for index, layer in enumerate(decoder.layers):
        if recompute:
            hidden = checkpoint(run_layer, hidden, index, layer, use_reentrant=False)
        else:
            hidden = run_layer(hidden, index, layer)
    return _norm(hidden, decoder.norm)


# Without gradients, the three functions below skip autograd. Its bookkeeping costs as much as the arithmetic does when
# each row has one new token.


def _before_attention(layer: Any, project: Projector, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Return a layer's queries, keys and values, each shaped [token, head, head size]."""
    attention = layer.self_attn
    rope = Rope.apply if torch.is_grad_enabled() else apply_rope
    projections = project(_norm(hidden, layer.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (projection.unflatten(1, (-1, attention.head_dim)) for projection in projections)
    if "q_norm" in attention._modules:
        q = _norm(q.float(), attention.q_norm)
        k = _norm(k.float(), attention.k_norm)
    return rope(q, cos, sin), rope(k, cos, sin), v


def _after_attention(layer: Any, project: Projector, hidden: Tensor, attended: Tensor) -> Tensor:
    """Return a layer's output: the residual stream, plus attention's projected output, plus the MLP's."""
    mlp = layer.mlp
    activation = SwiGlu.apply if torch.is_grad_enabled() else swiglu
    hidden = hidden + project(attended, layer.self_attn.o_proj)[0]
    gate, up = project(_norm(hidden, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj)
    return hidden + project(activation(gate, up), mlp.down_proj)[0]


def _norm(hidden: Tensor, module: Any) -> Tensor:
    """Return what a stock RMSNorm module gives, in the type that the next matrix product takes."""
    norm = RmsNorm.apply if torch.is_grad_enabled() else rms_norm
    return cast(norm(hidden, module.weight, module.variance_epsilon))


# Projectors for training. The sampler's is in `sampling/merged_lora.py`.


def is_plain_lora(layer: Any) -> bool:
    """Return whether a layer is a frozen `nn.Linear` under ordinary LoRA: no variant such as DoRA, and no LoRA bias."""
    if type(layer) is not lora.Linear:
        return False
    base = layer.base_layer
    if type(base) is not nn.Linear:
        return False
    base_trains = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    return not base_trains and not layer.lora_variant and layer.lora_B["default"].bias is None


def project_unmerged(x: Tensor, *layers: Any, frozen: Any = None) -> Sequence[Tensor]:
    """The projector that reads the weights as they are now, with each adapter apart from its base so that it trains.

    `frozen` stands in for the layers' base weights, as their int8 copies do.
    """
    if not all(map(is_plain_lora, layers)):
        return [linear(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x) for layer in layers]
    lora_a = torch.cat([layer.lora_A["default"].weight * layer.scaling["default"] for layer in layers])
    lora_bs = [cast(layer.lora_B["default"].weight) for layer in layers]
    frozen = frozen or FrozenLinears([layer.base_layer for layer in layers])
    return LoraProducts.apply(x, frozen, cast(lora_a), *lora_bs)


def project_in_int16(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """`project_unmerged` with the frozen weights under adapters multiplied in 16-bit integers."""
    if not all(map(is_plain_lora, layers)):
        return project_unmerged(x, *layers)
    return project_unmerged(x, *layers, frozen=FrozenInt16Linears([layer.base_layer for layer in layers]))


class Int8Projector:
    """`project_unmerged` with the frozen weights in int8.

    Layers that read one input form a group, which is known by its first layer. A group's first input calibrates it,
    and is projected exactly.
    """

    def __init__(self) -> None:
        self.smoothing: dict[Any, Tensor] = {}
        """The `smoothing_factors` of each group that has been calibrated."""
        self._with_adapters: dict[Any, FrozenInt8Linears] = {}
        # The groups below the first that trains, through which no gradient passes.
        self._forward_only: dict[Any, list[Int8Matrix]] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        group = layers[0]
        if group in self._forward_only and not x.requires_grad:
            quantised = quantise(x, self.smoothing[group])
            pairs = zip(self._forward_only[group], layers, strict=True)
            return [add_bias(matrix(quantised), layer.bias) for matrix, layer in pairs]
        if group in self.smoothing:
            return project_unmerged(x, *layers, frozen=self._with_adapters.get(group))
        self._calibrate(x, layers)
        return project_unmerged(x, *layers)

    def _calibrate(self, x: Tensor, layers: Sequence[Any]) -> None:
        """Choose a group's smoothing factors from its input `x`, and quantise its frozen weights."""
        group = layers[0]
        is_frozen = all(type(layer) is nn.Linear and not layer.weight.requires_grad for layer in layers)
        nothing_below_trains = len(self._forward_only) == len(self.smoothing)
        smoothing = smoothing_factors(x, [layer.weight for layer in layers])
        self.smoothing[group] = smoothing
        if is_frozen and nothing_below_trains:
            self._forward_only[group] = [Int8Matrix(layer.weight, smoothing) for layer in layers]
        elif all(map(is_plain_lora, layers)):
            self._with_adapters[group] = FrozenInt8Linears([layer.base_layer for layer in layers], smoothing)
