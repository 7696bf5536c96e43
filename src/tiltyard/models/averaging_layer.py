"""The layer that is saved after a trained BERT's last, so that its stock head reads the mean of a text's states."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import nn

MEAN_GAIN = 1000.0
"""In the averaging layer, the mean outweighs the token's own residual state by this factor."""
# The largest norm of an input to that layer's LayerNorm. Some runtimes square it in fp16, which ends at 256 ** 2.
_MAX_STATE_NORM = 200.0


@torch.no_grad()
def append_to(network: Any) -> None:
    """Give a model in one of BERT's families an averaging layer, and note that in its config."""
    layers = network.base_model.encoder.layer
    scale = _scale_for_fp16(layers[-1])
    scale_output(layers[-1], scale)
    layers.append(_averaging_layer(like=layers[-1]))
    network.config.update(
        {"num_hidden_layers": len(layers), "last_layer_averages": True, "averaged_input_scale": scale}
    )


def _scale_for_fp16(layer: Any) -> float:
    """Return the factor for `layer`'s output that keeps the averaging layer after it within fp16, for any text.

    LayerNorm undoes the factor. It is a power of two, so that training can take it out again exactly.
    """
    norm = layer.output.LayerNorm
    # The norm of a normalised state is the square root of its width.
    largest_norm = math.sqrt(len(norm.weight)) * float(norm.weight.abs().max()) + float(norm.bias.norm())
    return 2.0 ** math.floor(math.log2(_MAX_STATE_NORM / (largest_norm * (MEAN_GAIN + 1))))


@torch.no_grad()
def scale_output(layer: Any, factor: float) -> None:
    """Multiply what a layer gives by `factor`."""
    for parameter in layer.output.LayerNorm.parameters():
        parameter.mul_(factor)


@torch.no_grad()
def is_averaging_layer(layer: Any) -> bool:
    """Return whether a layer has exactly the weights of an averaging layer."""
    return all(map(torch.equal, layer.parameters(), _averaging_layer(like=layer).parameters()))


def _averaging_layer(like: Any) -> Any:
    """Return a layer that gives every token the normalised mean of its text.

    Queries of zero attend to every token alike, and a feed-forward block of zeros adds nothing.
    """
    layer = deepcopy(like)
    for name, parameter in layer.named_parameters():
        parameter.fill_(1 if name.endswith("LayerNorm.weight") else 0)
    nn.init.eye_(layer.attention.self.value.weight)
    nn.init.eye_(layer.attention.output.dense.weight).mul_(MEAN_GAIN)
    return layer
