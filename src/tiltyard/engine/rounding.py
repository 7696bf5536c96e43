"""Let a model on a CPU round the factors of its products, where that is faster and its results stay close.

Each function takes a model, and returns it either on a route that rounds or as it was. All else stays in fp32.
"""

import numpy as np
import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import say
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.families import lean_layers
from tiltyard.engine.gradient_check import trains
from tiltyard.engine.kernels.int8 import int8_is_fast
from tiltyard.engine.kernels.linears import Linears
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.engine.kernels.packed import FOR_BF16, INT16_IS_FAST, NARROWEST_FOR_INT16, Arithmetic
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe_checks import joined_logprobs, probe_branches
from tiltyard.engine.projectors import Int8Projector, is_plain

# How far int8 may move log-probabilities on average, as a share of their size.
_INT8_TOLERANCE = 0.05
# How far int16 may move the log-probabilities or the gradient, as a share of their size.
_INT16_TOLERANCE = 0.02


def with_bf16_kernels(lean: LanguageModel) -> LanguageModel:
    """Return a lean model that computes in bf16 with the C kernels in place of autocast. The probe then checks it."""
    if lean.hardware.dtype != torch.bfloat16 or not (lean.route.linear_head and _has_kernels(lean)):
        return lean
    layers = lean_layers(lean.transformer.get_decoder())
    if not all(is_plain(part) for layer in layers for part in layer.linears):
        return lean
    return lean.rerouted(linears=_linears(lean, FOR_BF16), sampling=FOR_BF16)


def in_int16(exact: LanguageModel) -> LanguageModel:
    """Return a model that trains and samples in 16-bit integers, if the user left that open and it is faster here.

    Both the log-probabilities and the gradient must stay close to the exact ones.
    """
    is_faster = INT16_IS_FAST and exact.config.hidden_size >= NARROWEST_FOR_INT16
    if exact.hardware.exact or not (is_faster and _can_round(exact)):
        return exact
    rounded = exact.rerouted(linears=_linears(exact, "int16"), sampling="int16")
    branches = probe_branches(exact)
    weights = [weight for weight in exact.parameters() if weight.requires_grad]

    def results(model: LanguageModel) -> tuple[list[Tensor], list[Tensor]]:
        logprobs = joined_logprobs(model.rerouted(), branches)  # A copy, so that no trained token is counted.
        return [logprobs.detach()], list(torch.autograd.grad(logprobs.sum(), weights, materialize_grads=True))

    pairs = zip(results(rounded), results(exact), strict=True)
    if not all(ranks.gather(all(_gap(actual, expected) <= _INT16_TOLERANCE for actual, expected in pairs))):
        return exact
    say("Products are in 16-bit integers, which is faster on this processor. --precision fp32 is exact.")
    return rounded


@torch.no_grad()
def in_int8(model: LanguageModel) -> LanguageModel:
    """Return the model with its weights in 8-bit integers wherever that is faster here, if it stays close.

    It is faster for the sampler on any processor, and for training only on one with VNNI.
    """
    if not _can_round(model):
        say("int8 is not used. It needs a CPU, a C compiler, and weights in fp32 or on the lean path.")
        return model
    # The same tokens every time, so that a resumed run rounds as the first one did.
    rows = np.random.default_rng(0).integers(0, min(model.config.vocab_size, 8000), size=(4, 64))
    branches = [Branch.of(prompt=[], answer=ids) for ids in rows]

    uses_vnni = trains(model) and model.route.path == "lean" and int8_is_fast()
    if uses_vnni:
        rounded = model.rerouted(int8=Int8Projector(model.route.linears), sampling="int8")
        joined_logprobs(rounded, branches)  # The first pass calibrates the projector.
    else:
        rounded = model.rerouted(linears=_linears(model, "int8"), sampling="int8")

    expected = joined_logprobs(model, branches)
    gap = float((joined_logprobs(rounded, branches) - expected).abs().mean() / expected.abs().mean())
    if not gap < _INT8_TOLERANCE:
        say(f"int8 is not used: it moves this model's log-probabilities by {gap:.0%}.")
        return model
    if trains(model) and not uses_vnni:
        say("Answers are sampled with weights in 8-bit integers. Training would be no faster in them here.")
        return model.rerouted(sampling="int8")
    say("The weights are rounded to 8-bit integers, which is faster and changes some answers.")
    return rounded


def _has_kernels(model: LanguageModel) -> bool:
    return model.hardware.device.type == "cpu" and compiles()


def _can_round(model: LanguageModel) -> bool:
    """Return whether the model's linear layers go through a projector, and hand it fp32."""
    has_projector = model.route.path == "lean" or model.route.fast_linears
    return has_projector and model.activation_dtype == torch.float32 and _has_kernels(model)


def _linears(model: LanguageModel, arithmetic: Arithmetic) -> Linears:
    return Linears(arithmetic, keeps_packed=model.has_room_for_copies())


def _gap(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return how far apart two lists of tensors are, as a share of the second's size."""
    distances = torch.stack([(ours - theirs).norm() for ours, theirs in zip(actual, expected, strict=True)])
    return float(distances.norm() / torch.stack([tensor.norm() for tensor in expected]).norm())
