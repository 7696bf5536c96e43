"""Give an encoder the lean path, once that has matched the stock model on a few made-up texts."""

from dataclasses import replace

import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.engine.encoder.lean import FAMILIES, LeanEncoder
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.models.encoder import Encoder

# One text is longer than a block of queries in the C kernel.
_PROBE_LENGTHS = (3, 35, 6)
# How far a result may be from the stock model's, as a share of its size.
_TOLERANCE = 2e-3
# Some gradients cancel to nothing, as a key's bias does, and leave only rounding. This share of the largest is allowed.
_TOLERANCE_OF_LARGEST = 1e-5


def with_fast_path(encoder: Encoder, training: bool = False) -> Encoder:
    """Return the encoder, set to use the lean path if that gives what the stock model gives.

    For `training`, the gradients must match too. A GPU keeps the stock model, where padding costs little.
    """
    if encoder.hardware.device.type != "cpu" or not compiles():
        return encoder
    model_type = encoder.network.config.model_type
    fault = _fault(encoder, training) if model_type in FAMILIES else f"there is none for {model_type} models"
    if fault:
        say(f"This encoder runs more slowly, without the fast path: {fault}.")
    encoder.fast_path = None if fault else LeanEncoder(encoder.network, bf16=encoder.hardware.dtype == torch.bfloat16)
    return encoder


def _fault(encoder: Encoder, training: bool) -> str | None:
    """Return why the lean path cannot stand in for this encoder, or None. Both are run in fp32, without dropout."""
    hardware = encoder.hardware
    was_training = encoder.training
    encoder.eval()
    encoder.hardware = replace(hardware, dtype=torch.float32)
    try:
        encoder.fast_path = None
        expected = _results(encoder, training)
        encoder.fast_path = LeanEncoder(encoder.network, bf16=False)
        actual = _results(encoder, training)
    except (AttributeError, IndexError, OSError, RuntimeError, TypeError, ValueError) as error:
        return first_line(error)
    finally:
        encoder.hardware = hardware
        encoder.train(was_training)

    floor = _TOLERANCE_OF_LARGEST * max(float(result.norm()) for result in expected.values())
    for name, result in expected.items():
        if not (actual[name] - result).norm() <= _TOLERANCE * result.norm() + floor:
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
