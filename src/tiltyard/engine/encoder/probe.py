"""Give an encoder the lean path, once that has matched the stock model on a few made-up texts."""

from dataclasses import replace

import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.engine.encoder.lean import FAMILIES, LeanEncoder
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.engine.kernels.packed import FOR_BF16, INT16_IS_FAST, NARROWEST_FOR_INT16, Arithmetic
from tiltyard.models.encoder import Encoder

# One text is longer than a block of queries in the C kernel.
_PROBE_LENGTHS = (3, 35, 6)
# How far a result may be from the stock model's, as a share of its size.
_TOLERANCE = 2e-3
# Some gradients cancel to nothing, as a key's bias does, and leave only rounding. This share of the largest is allowed.
_TOLERANCE_OF_LARGEST = 1e-5
# Products in 16-bit integers may be off by this many times as much. A model that they move further gets fp32.
_SLACK_FOR_INT16 = 5


def with_fast_path(encoder: Encoder, training: bool = False) -> Encoder:
    """Return the encoder, set to use the lean path if that gives what the stock model gives.

    For `training`, the gradients must match too. A GPU keeps the stock model, where padding costs little.
    """
    if encoder.hardware.device.type != "cpu" or not compiles():
        return encoder
    config = encoder.network.config
    fault: str | None = f"there is none for {config.model_type} models"
    if config.model_type in FAMILIES:
        may_round = not encoder.hardware.exact and INT16_IS_FAST and config.hidden_size >= NARROWEST_FOR_INT16
        arithmetics: list[Arithmetic] = ["int16", "fp32"] if may_round else ["fp32"]
        for arithmetic in arithmetics:
            fault = _fault(encoder, arithmetic, training)
            if not fault:
                in_bf16 = encoder.hardware.dtype == torch.bfloat16
                encoder.fast_path = LeanEncoder(
                    encoder.network, FOR_BF16 if in_bf16 else arithmetic, encoder.frozen_layers
                )
                return encoder
    say(f"This encoder runs more slowly, without the fast path: {fault}.")
    encoder.fast_path = None
    return encoder


def _fault(encoder: Encoder, arithmetic: Arithmetic, training: bool) -> str | None:
    """Return why the lean path cannot stand in for the stock model in fp32, or None. Both run without dropout."""
    hardware = encoder.hardware
    was_training = encoder.training
    encoder.eval()
    encoder.zero_grad()  # The lean path would add to a gradient that is there.
    encoder.hardware = replace(hardware, dtype=torch.float32)
    try:
        encoder.fast_path = None
        expected = _results(encoder, training)
        encoder.fast_path = LeanEncoder(encoder.network, arithmetic, encoder.frozen_layers)
        actual = _results(encoder, training)
    except (AttributeError, IndexError, OSError, RuntimeError, TypeError, ValueError) as error:
        return first_line(error)
    finally:
        encoder.hardware = hardware
        encoder.train(was_training)

    slack = _SLACK_FOR_INT16 if arithmetic == "int16" else 1
    floor = _TOLERANCE_OF_LARGEST * max(float(result.norm()) for result in expected.values())
    for name, result in expected.items():
        if not (actual[name] - result).norm() <= slack * (_TOLERANCE * result.norm() + floor):
            return f"it differs from transformers in {name}"
    return None


def _results(encoder: Encoder, training: bool) -> dict[str, Tensor]:
    """Return the probe's states and logits by name and, for `training`, the gradient of each weight that trains."""
    config = encoder.network.config
    generator = torch.Generator().manual_seed(0)
    longest = config.max_position_embeddings - 2
    texts = [
        torch.randint(config.vocab_size, (min(length, longest),), generator=generator).tolist()
        for length in _PROBE_LENGTHS
    ]
    # The table of embeddings is large, and both paths read it with the stock code.
    table = encoder.network.get_input_embeddings().weight
    trained = encoder.named_parameters() if training else ()
    weights = {name: weight for name, weight in trained if weight.requires_grad and weight is not table}
    with torch.set_grad_enabled(bool(weights)):
        outputs = {"the hidden states": encoder.states(texts), "the logits": encoder(texts)}
        loss = sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs.values())
    results = {name: output.detach() for name, output in outputs.items()}
    if weights:
        assert isinstance(loss, Tensor)
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        results |= {f"the gradient of {name}": gradient for name, gradient in zip(weights, gradients, strict=True)}
    return results
