"""The lean encoder: Tiltyard's own forward pass over a stock encoder's weights, with the texts laid end to end."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from tiltyard.engine.encoder.layers import Packing, add_dropped, attention, gelu
from tiltyard.engine.kernels.linears import Linears
from tiltyard.engine.kernels.packed import Arithmetic
from tiltyard.models.averaging_layer import MEAN_GAIN, is_averaging_layer
from tiltyard.models.encoder import FastPath, packed_mean


class Layer(NamedTuple):
    """The parts of one transformer layer, which normalises after each residual sum. Only DistilBERT lacks the last."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: nn.Dropout
    attention_out: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    activation: Callable[[Tensor], Tensor]
    down: nn.Linear
    down_dropout: nn.Dropout
    norm: nn.LayerNorm
    attention_out_dropout: nn.Dropout | None = None


_BERT_FEED_FORWARD = "intermediate.dense intermediate.intermediate_act_fn output.dense output.dropout output.LayerNorm"
_BERT = (
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.self.dropout attention.output.dense "
    f"attention.output.LayerNorm {_BERT_FEED_FORWARD} attention.output.dropout",
)
_MPNET = (
    "encoder.layer",
    "attention.attn.q attention.attn.k attention.attn.v attention.attn.dropout attention.attn.o "
    f"attention.LayerNorm {_BERT_FEED_FORWARD} attention.dropout",
)
_DISTILBERT = (
    "transformer.layer",
    "attention.q_lin attention.k_lin attention.v_lin attention.dropout attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.activation ffn.lin2 ffn.dropout output_layer_norm",
)
FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "camembert": _BERT,
    "mpnet": _MPNET,
    "distilbert": _DISTILBERT,
}
"""By model type: where the stock model keeps its layers, and where a layer keeps each field of `Layer`."""
# The states of frozen layers may take this much memory. Further texts are computed each time.
_KEPT_STATES_BYTES = 2**30


class LeanEncoder:
    """The `FastPath` of a model in one of `FAMILIES`. It holds no weights of its own."""

    def __init__(self, network: Any, arithmetic: Arithmetic, frozen_layers: int = 0) -> None:
        """`arithmetic` is that of the layers' products. All else is in fp32.

        The lowest `frozen_layers`, and all below them, must neither train nor have dropout.
        """
        self.network = network
        self.linears = Linears(arithmetic, adds_to_grad=True)
        self.in_fp32: FastPath | None = LeanEncoder(network, "fp32") if arithmetic == "int16" else None
        config = network.config
        layers_path, part_paths = FAMILIES[config.model_type]
        stock_layers = list(attrgetter(layers_path)(network.base_model))
        # The weights decide, since another program may have trained that layer and kept the config.
        self._ends_by_averaging = getattr(config, "last_layer_averages", False) and is_averaging_layer(stock_layers[-1])
        self._layers = [Layer(*attrgetter(*part_paths.split())(layer)) for layer in stock_layers]
        self._heads = config.num_attention_heads
        self._head_size = config.hidden_size // self._heads
        self._frozen_layers = frozen_layers
        self._kept_states: dict[bytes, Tensor] = {}
        self._free_bytes = _KEPT_STATES_BYTES

    def states(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        """Return the last hidden state of each real token of a batch that is padded on the right."""
        lengths = attention_mask.sum(1)
        packing = Packing.of(lengths)
        if self._frozen_layers:
            hidden = self._frozen_states(input_ids, attention_mask, token_type_ids)
        else:
            hidden = self._embed(input_ids, attention_mask.bool(), token_type_ids)
        bias = self._position_bias(packing.longest)
        *layers, last = self._layers[self._frozen_layers :]
        for layer in layers:
            hidden = self._layer(layer, hidden, bias, packing)
        if self._ends_by_averaging:
            means = packed_mean(hidden, lengths).repeat_interleave(lengths, dim=0)
            return last.norm(last.attention_norm(hidden.add(means, alpha=MEAN_GAIN)))
        return self._layer(last, hidden, bias, packing)

    def classify(self, pooled: Tensor) -> Tensor:
        """Return the logits of the stock head for one state a text, which stands where the first token's would."""
        network = self.network
        if network.config.model_type == "bert":
            return network.classifier(network.dropout(network.base_model.pooler(pooled[:, None])))
        if network.config.model_type == "distilbert":
            return network.classifier(network.dropout(network.pre_classifier(pooled).relu()))
        return network.classifier(pooled[:, None])

    def _frozen_states(self, ids: Tensor, mask: Tensor, segments: Tensor | None) -> Tensor:
        """Return what the frozen layers give. A text's states are computed once, while there is room to keep them."""
        lengths = mask.sum(1)
        keys = [text[:length].tobytes() for text, length in zip(ids.numpy(), lengths.tolist(), strict=True)]
        computed = {}
        if new := [index for index, key in enumerate(keys) if key not in self._kept_states]:
            packing = Packing.of(lengths[new])
            hidden = self._embed(ids[new], mask[new].bool(), None if segments is None else segments[new])
            bias = self._position_bias(packing.longest)
            for layer in self._layers[: self._frozen_layers]:
                hidden = self._layer(layer, hidden, bias, packing)
            computed = dict(zip([keys[index] for index in new], hidden.split(lengths[new].tolist()), strict=True))
            if hidden.nbytes <= self._free_bytes:
                self._free_bytes -= hidden.nbytes
                self._kept_states |= computed
        return torch.cat([computed[key] if key in computed else self._kept_states[key] for key in keys])

    def _embed(self, ids: Tensor, real: Tensor, segments: Tensor | None) -> Tensor:
        embeddings = self.network.base_model.embeddings
        if hasattr(embeddings, "padding_idx"):  # RoBERTa and MPNet count from their padding token's number.
            counted = ids != embeddings.padding_idx
            positions = counted.cumsum(1) * counted + embeddings.padding_idx
        else:
            positions = real.cumsum(1) - 1
        inputs = {"input_ids": ids, "position_ids": positions}
        if hasattr(embeddings, "token_type_embeddings"):
            inputs["token_type_ids"] = torch.zeros_like(ids) if segments is None else segments
        return embeddings(**{name: values[real][None] for name, values in inputs.items()})[0]

    def _position_bias(self, longest: int) -> Tensor | None:
        """Return what MPNet adds to a score for each distance between key and query, or None for any other model."""
        if self.network.config.model_type != "mpnet":
            return None
        encoder = self.network.base_model.encoder
        buckets = encoder.relative_position_bucket(torch.arange(1 - longest, longest))
        return encoder.relative_attention_bias(buckets).T.contiguous()

    def _layer(self, layer: Layer, hidden: Tensor, bias: Tensor | None, packing: Packing) -> Tensor:
        q, k, v = self.linears(hidden, layer.query, layer.key, layer.value)
        mixed = attention(q, k, v, bias, packing, self._heads, _rate(layer.attention_dropout))
        (attended,) = self.linears(mixed, layer.attention_out)
        hidden = add_dropped(attended, hidden, _rate(layer.attention_out_dropout), self._head_size)
        hidden = layer.attention_norm(hidden)

        (inner,) = self.linears(hidden, layer.up)
        is_gelu = isinstance(layer.activation, GELUActivation)
        (out,) = self.linears(gelu(inner, self._head_size) if is_gelu else layer.activation(inner), layer.down)
        return layer.norm(add_dropped(out, hidden, _rate(layer.down_dropout), self._head_size))


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
