"""A lean forward pass for Llama-style decoders on a CPU, over the weights of the stock transformers modules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.attention import Attend
from tiltyard.engine.kernels.int8 import FrozenInt8, balance_of
from tiltyard.engine.kernels.layers import Frozen, Gate, LoraProducts, Normalise, Rotate, gated, normalise, rotate
from tiltyard.engine.kernels.products import cast, linear

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
# Applies several linear layers to one input.
Project = Callable[..., Sequence[Tensor]]


def is_lean(model: Any) -> bool:
    decoder = model.get_decoder()
    family = decoder.config.model_type in _FAMILIES and type(model).__module__.startswith("transformers.models.")
    return family and decoder.config.hidden_act == "silu"


def lean_hidden(
    decoder: Any, embedded: Tensor, positions: Tensor, attend: Attend, project: Project, keep: Tensor, recompute: bool
) -> Tensor:
    """The final hidden states of the tokens at `keep`."""
    count, normed_heads = len(embedded), decoder.config.model_type == "qwen3"
    hidden = embedded.float()  # The residual stream is fp32 at every precision.
    cos, sin = (cast(part[0, :, None]) for part in decoder.rotary_emb(hidden, positions[None]))
    sin = sin.chunk(2, -1)[0].contiguous()
    # Autograd's bookkeeping costs as much as these functions do, when each row has one new token.
    learning = torch.is_grad_enabled()
    norm, turn, gate = (Normalise.apply, Rotate.apply, Gate.apply) if learning else (normalise, rotate, gated)

    def normed(x: Tensor, module: Any) -> Tensor:
        return cast(norm(x, module.weight, module.variance_epsilon))

    def block(hidden: Tensor, index: int, layer: Any) -> Tensor:
        attention, mlp = layer.self_attn, layer.mlp
        parts = project(normed(hidden, layer.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (part.view(count, -1, attention.head_dim) for part in parts)
        if normed_heads:
            q, k = normed(q.float(), attention.q_norm), normed(k.float(), attention.k_norm)
        q, k, v = (part.transpose(0, 1)[None] for part in (turn(q, cos, sin), turn(k, cos, sin), v))
        mixed = attend(index, q, k, v, attention.scaling)[0].transpose(0, 1).flatten(1)
        if index == len(decoder.layers) - 1:  # Nothing reads the other tokens after this.
            hidden, mixed = hidden[keep], mixed[keep]
        hidden = hidden + project(mixed, attention.o_proj)[0]
        inner = project(normed(hidden, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj)
        return hidden + project(gate(*inner), mlp.down_proj)[0]

    run = partial(checkpoint, block, use_reentrant=False) if recompute else block
    for index, layer in enumerate(decoder.layers):
        hidden = run(hidden, index, layer)
    return normed(hidden, decoder.norm)


def plain_lora(layer: Any) -> bool:
    if type(layer) is not lora.Linear or type(layer.base_layer) is not nn.Linear:
        return False
    frozen = not any(part.requires_grad for part in layer.base_layer.parameters())
    return frozen and not layer.lora_variant and layer.lora_B["default"].bias is None


def project_live(x: Tensor, *layers: Any, frozen: Any = None) -> Sequence[Tensor]:
    """For training: reads the weights as they are now."""
    if not all(map(plain_lora, layers)):
        return [linear(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x) for layer in layers]
    down = torch.cat([layer.lora_A["default"].weight * layer.scaling["default"] for layer in layers])
    ups = [cast(layer.lora_B["default"].weight) for layer in layers]
    return LoraProducts.apply(x, frozen or Frozen([layer.base_layer for layer in layers]), cast(down), *ups)


class ProjectInt8:
    """The same with the frozen weights in int8. A layer's first input calibrates it, and is projected exactly."""

    def __init__(self) -> None:
        self.balances: dict[Any, Tensor] = {}
        self._frozen: dict[Any, FrozenInt8] = {}

    def __call__(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        if layers[0] in self.balances:
            return project_live(x, *layers, frozen=self._frozen.get(layers[0]))
        self.balances[layers[0]] = balance = balance_of(x, [layer.weight for layer in layers])
        if all(map(plain_lora, layers)):
            self._frozen[layers[0]] = FrozenInt8([layer.base_layer for layer in layers], balance)
        return project_live(x, *layers)
