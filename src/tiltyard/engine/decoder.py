"""The lean path: our own forward pass for Llama-style decoders, over the weights of the stock transformers modules.

There is no batch axis, so hidden states are shaped [token, width]. The caller supplies two things: an `Attend`, which
computes attention, and a `Projector`, which computes the linear layers. Training and sampling differ only in those.
`families.py` says which models these are.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tiltyard.engine.attention import Attend
from tiltyard.engine.families import LeanLayer, Rotation, lean_layers, norm_epsilon, norm_weight, rotations
from tiltyard.engine.gpu.compiling import Compiler, compiled_if_training
from tiltyard.engine.kernels.layers import Glu, RmsNorm, Rope, apply_rope, glu, rms_norm
from tiltyard.engine.kernels.products import cast
from tiltyard.engine.projectors import Projector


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
    layers = lean_layers(decoder)
    before_attention = compiled_if_training(compiler, _before_attention)
    after_attention = compiled_if_training(compiler, _after_attention)

    def run_layer(hidden: Tensor, index: int, rotation: Rotation | None) -> Tensor:
        layer = layers[index]
        q, k, v = (heads.transpose(0, 1)[None] for heads in before_attention(layer, project, hidden, rotation))
        attended = attend(index, q, k, v, layer.scale)[0].transpose(0, 1).flatten(1)
        if index == len(layers) - 1:  # Nothing reads the other tokens after the last attention.
            hidden = hidden[keep]
            attended = attended[keep]
        return after_attention(layer, project, hidden, attended)

    for index, rotation in enumerate(rotations(decoder, positions)):
        if recompute:
            hidden = checkpoint(run_layer, hidden, index, rotation, use_reentrant=False)
        else:
            hidden = run_layer(hidden, index, rotation)
    return cast(_norm(hidden, decoder.norm))


# Without gradients, the three functions below skip autograd. Its bookkeeping costs as much as the arithmetic does when
# each row has one new token. `cast` gives a tensor the type that the next matrix product takes.


def _before_attention(
    layer: LeanLayer, project: Projector, hidden: Tensor, rotation: Rotation | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a layer's queries, keys and values, each shaped [token, head, head size]."""
    projections = project(cast(_norm(hidden, layer.attention_norm)), *layer.qkv)
    if len(projections) == 1:
        q_width = layer.attention_out.in_features
        k_width = (projections[0].shape[1] - q_width) // 2
        projections = projections[0].split([q_width, k_width, k_width], dim=1)
    q, k, v = (projection.unflatten(1, (-1, layer.head_size)) for projection in projections)
    if layer.q_norm is not None:
        q = cast(_norm(q, layer.q_norm))
        k = cast(_norm(k, layer.k_norm))
    if rotation is None:
        return q, k, v
    rope = Rope.apply if torch.is_grad_enabled() else apply_rope
    cos = cast(rotation.cos)
    sin = cast(rotation.sin)
    return rope(q, cos, sin), rope(k, cos, sin), v


def _after_attention(layer: LeanLayer, project: Projector, hidden: Tensor, attended: Tensor) -> Tensor:
    """Return a layer's output: the residual stream, plus attention's projected output, plus the MLP's."""
    activation = Glu.apply if torch.is_grad_enabled() else glu
    hidden = hidden + _norm(project(attended, layer.attention_out)[0], layer.attention_out_norm)
    projections = project(cast(_norm(hidden, layer.mlp_norm)), *layer.gate_up)
    gate, up = projections if len(projections) == 2 else projections[0].chunk(2, dim=1)
    return hidden + _norm(project(activation(gate, up, layer.gelu), layer.down)[0], layer.mlp_out_norm)


def _norm(hidden: Tensor, module: Any) -> Tensor:
    """Return what a stock RMSNorm module gives, in fp32. With no module, return `hidden` as it is."""
    if module is None:
        return hidden
    norm = RmsNorm.apply if torch.is_grad_enabled() else rms_norm
    return norm(hidden.float(), norm_weight(module), norm_epsilon(module))
