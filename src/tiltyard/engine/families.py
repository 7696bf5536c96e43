"""The families that the lean decoder computes, and where each keeps the parts of a layer.

Each differs from Llama in a few ways, which `LeanLayer` lists. `decoder.py` and step.c read a layer through it alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma3_text"}
_GELU = "gelu_pytorch_tanh"
_ACTIVATIONS = ("silu", _GELU)


class LeanLayer(NamedTuple):
    """The stock modules of one layer, in the order in which they run. One that the family lacks is None."""

    attention_norm: Any
    qkv: tuple[Any, ...]
    """The projections of queries, keys and values. Phi has one for all three."""
    q_norm: Any
    k_norm: Any
    """Qwen3 and Gemma normalise each head's queries and keys."""
    attention_out: Any
    attention_out_norm: Any
    """Gemma normalises what attention and the MLP add to the residual stream."""
    mlp_norm: Any
    gate_up: tuple[Any, ...]
    """The two projections into the MLP. Phi has one for both."""
    down: Any
    mlp_out_norm: Any
    head_size: int
    scale: float
    """The factor on attention's scores."""
    gelu: bool
    """Whether the MLP's gate is GELU, as in Gemma, and not SiLU."""

    @property
    def linears(self) -> tuple[Any, ...]:
        """All its linear layers."""
        return (*self.qkv, self.attention_out, *self.gate_up, self.down)


class Rotation(NamedTuple):
    """The rotary embedding of some positions, as `apply_rope` takes it."""

    cos: Tensor
    """[position, 1, head size]. Phi rotates only a head's first channels, and the rest have a cosine of 1."""
    sin: Tensor
    """[position, 1, pair of channels that rotate]."""


def is_lean(model: Any) -> bool:
    """Return whether a transformers model is of an architecture that the lean decoder computes."""
    config = model.get_decoder().config
    has_stock_code = type(model).__module__.startswith("transformers.models.")
    return config.model_type in _FAMILIES and has_stock_code and _activation(config) in _ACTIVATIONS


def lean_layers(decoder: Any) -> list[LeanLayer]:
    """Return the parts of each of a stock decoder's layers."""
    gelu = _activation(decoder.config) == _GELU
    return [_lean_layer(layer, gelu) for layer in decoder.layers]


def rotations(decoder: Any, positions: Tensor) -> list[Rotation | None]:
    """Return each layer's rotary embedding of these positions, in fp32. Layers with the same one share its tensors.

    Gemma has one for each kind of layer, and SmolLM3 has none in every fourth layer.
    """
    config = decoder.config
    head_size = decoder.layers[0].self_attn.head_dim
    like = positions.new_zeros(0, dtype=torch.float32)  # The stock module reads only its type and its device.

    def rotation(*kind: str) -> Rotation:
        cos, sin = (table[0, :, None] for table in decoder.rotary_emb(like, positions[None], *kind))
        cos = torch.nn.functional.pad(cos, (0, head_size - cos.shape[-1]), value=1.0).contiguous()
        return Rotation(cos, sin.chunk(2, dim=-1)[0].contiguous())  # The two halves of a stock table are equal.

    if config.model_type == "gemma3_text":
        by_kind = {kind: rotation(kind) for kind in set(config.layer_types)}
        return [by_kind[kind] for kind in config.layer_types[: len(decoder.layers)]]
    shared = rotation()
    return [shared if getattr(layer.self_attn, "use_rope", True) else None for layer in decoder.layers]


def norm_weight(norm: Any) -> Tensor:
    """Return what a stock RMSNorm multiplies each channel by, in fp32. Gemma stores that less 1."""
    return norm.weight.float() if hasattr(norm, "variance_epsilon") else norm.weight.float() + 1


def norm_epsilon(norm: Any) -> float:
    """Return what a stock RMSNorm adds to the mean square."""
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _activation(config: Any) -> str:
    return str(config.hidden_activation if config.model_type == "gemma3_text" else config.hidden_act)


def _lean_layer(layer: Any, gelu: bool) -> LeanLayer:
    attention = layer.self_attn
    mlp = layer.mlp
    is_fused = "qkv_proj" in attention._modules
    norms_outputs = "pre_feedforward_layernorm" in layer._modules
    return LeanLayer(
        attention_norm=layer.input_layernorm,
        qkv=(attention.qkv_proj,) if is_fused else (attention.q_proj, attention.k_proj, attention.v_proj),
        q_norm=attention._modules.get("q_norm"),
        k_norm=attention._modules.get("k_norm"),
        attention_out=attention.o_proj,
        attention_out_norm=layer.post_attention_layernorm if norms_outputs else None,
        mlp_norm=layer.pre_feedforward_layernorm if norms_outputs else layer.post_attention_layernorm,
        gate_up=(mlp.gate_up_proj,) if is_fused else (mlp.gate_proj, mlp.up_proj),
        down=mlp.down_proj,
        mlp_out_norm=layer.post_feedforward_layernorm if norms_outputs else None,
        head_size=attention.head_dim,
        scale=attention.scaling,
        gelu=gelu,
    )
