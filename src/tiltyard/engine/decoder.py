"""A lean forward pass for Llama-style decoders, over the weights of the stock transformers modules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.attention import Attend
from tiltyard.engine.gpu.compiling import Compiler, compiled_if_training
from tiltyard.engine.kernels.int8 import FrozenInt8Linears, Int8Matrix, quantise, smoothing_factors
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

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
# Applies several linear layers to one input.
Projector = Callable[..., Sequence[Tensor]]


def is_lean(model: Any) -> bool:
    decoder = model.get_decoder()
    family = decoder.config.model_type in _FAMILIES and type(model).__module__.startswith("transformers.models.")
    return family and decoder.config.hidden_act == "silu"


def lean_hidden(
    decoder: Any,
    embedded: Tensor,
    positions: Tensor,
    attend: Attend,
    project: Projector,
    keep: Tensor,
    recompute: bool,
    compiler: Compiler | None,
) -> Tensor:
    """The final hidden states of the tokens at `keep`."""
    hidden = embedded.float()  # The residual stream is fp32 at every precision.
    cos, sin = (cast(part[0, :, None]) for part in decoder.rotary_emb(hidden, positions[None]))
    sin = sin.chunk(2, -1)[0].contiguous()
    before, after = (compiled_if_training(compiler, half) for half in (_before_attention, _after_attention))

    def block(hidden: Tensor, index: int, layer: Any) -> Tensor:
        q, k, v = (part.transpose(0, 1)[None] for part in before(layer, project, hidden, cos, sin))
        mixed = attend(index, q, k, v, layer.self_attn.scaling)[0].transpose(0, 1).flatten(1)
        if index == len(decoder.layers) - 1:  # Nothing reads the other tokens after this.
            hidden, mixed = hidden[keep], mixed[keep]
        return after(layer, project, hidden, mixed)

    run = partial(checkpoint, block, use_reentrant=False) if recompute else block
    for index, layer in enumerate(decoder.layers):
        hidden = run(hidden, index, layer)
    return _normed(hidden, decoder.norm)


def _before_attention(layer: Any, project: Projector, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    attention, turn = layer.self_attn, Rope.apply if torch.is_grad_enabled() else apply_rope
    parts = project(_normed(hidden, layer.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (part.unflatten(1, (-1, attention.head_dim)) for part in parts)
    if "q_norm" in attention._modules:
        q, k = _normed(q.float(), attention.q_norm), _normed(k.float(), attention.k_norm)
    return turn(q, cos, sin), turn(k, cos, sin), v


def _after_attention(layer: Any, project: Projector, hidden: Tensor, mixed: Tensor) -> Tensor:
    mlp, gate = layer.mlp, SwiGlu.apply if torch.is_grad_enabled() else swiglu
    hidden = hidden + project(mixed, layer.self_attn.o_proj)[0]
    inner = project(_normed(hidden, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj)
    return hidden + project(gate(*inner), mlp.down_proj)[0]


def _normed(x: Tensor, module: Any) -> Tensor:
    """Autograd's bookkeeping costs as much as the function does, when each row has one new token."""
    norm = RmsNorm.apply if torch.is_grad_enabled() else rms_norm
    return cast(norm(x, module.weight, module.variance_epsilon))


def is_plain_lora(layer: Any) -> bool:
    if type(layer) is not lora.Linear or type(base := layer.base_layer) is not nn.Linear:
        return False
    frozen = not base.weight.requires_grad and not (base.bias is not None and base.bias.requires_grad)
    return frozen and not layer.lora_variant and layer.lora_B["default"].bias is None


def project_unmerged(x: Tensor, *layers: Any, frozen: Any = None) -> Sequence[Tensor]:
    """For training: reads the weights as they are now."""
    if not all(map(is_plain_lora, layers)):
        return [linear(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x) for layer in layers]
    down = torch.cat([layer.lora_A["default"].weight * layer.scaling["default"] for layer in layers])
    ups = [cast(layer.lora_B["default"].weight) for layer in layers]
    return LoraProducts.apply(x, frozen or FrozenLinears([layer.base_layer for layer in layers]), cast(down), *ups)


class Int8Projector:
    """The same with the frozen weights in int8. A layer's first input calibrates it, and is projected exactly."""

    def __init__(self) -> None:
        self.balances: dict[Any, Tensor] = {}
        self._frozen: dict[Any, FrozenInt8Linears] = {}
        # The layers below the first that trains, through which no gradient passes.
        self._below: dict[Any, list[Int8Matrix]] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        if layers[0] in self._below and not x.requires_grad:
            integers = quantise(x, self.balances[layers[0]])
            return [
                add_bias(own(integers), layer.bias) for own, layer in zip(self._below[layers[0]], layers, strict=True)
            ]
        if layers[0] in self.balances:
            return project_unmerged(x, *layers, frozen=self._frozen.get(layers[0]))
        bare = all(type(layer) is nn.Linear and not layer.weight.requires_grad for layer in layers)
        below = bare and len(self._below) == len(self.balances)
        self.balances[layers[0]] = balance = smoothing_factors(x, [layer.weight for layer in layers])
        if below:
            self._below[layers[0]] = [Int8Matrix(layer.weight, balance) for layer in layers]
        elif all(map(is_plain_lora, layers)):
            self._frozen[layers[0]] = FrozenInt8Linears([layer.base_layer for layer in layers], balance)
        return project_unmerged(x, *layers)
