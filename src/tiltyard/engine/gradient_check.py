"""Compare the gradient of a fast path with a reference's. A path can give the right outputs and a wrong gradient."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.core import ranks
from tiltyard.engine.model import LanguageModel
from tiltyard.models.sharded import local_shard

# How far two gradients may differ, as a share of their size, beyond what rounding is measured to explain.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.1}
# Rounding may explain this many times the difference that it is measured to make.
_ROUNDING_FACTOR = 3
# About this many numbers of each weight's gradient are kept, since two whole gradients might not fit.
_SAMPLE_SIZE = 2**12


def trains(model: LanguageModel) -> bool:
    """Return whether any of the model's weights is being trained."""
    return any(weight.requires_grad for weight in model.parameters())


class GradientCheck:
    """Compares the gradient of a path with that of a reference, which is computed once.

    A path is a function that returns a loss. Weights are compared role by role, so that a wrong gradient for `q_proj`
    cannot hide behind larger ones.
    """

    def __init__(self, model: LanguageModel, reference: Callable[[], Tensor]) -> None:
        self._model = model
        self._reference = reference
        self._expected = self._gradient(reference)

    def fault(self, loss: Callable[[], Tensor]) -> str | None:
        """Return which weights' gradient differs from the reference's, or None."""
        errors = self._errors(loss)
        tolerance = _TOLERANCES[self._model.hardware.dtype]
        wrong = [role for role, error in errors.items() if not error <= tolerance]
        # Rounding is measured only when it matters. That takes another pass, which all ranks must make together.
        if any(ranks.gather(bool(wrong))):
            rounding = self._rounding
            wrong = [role for role in wrong if not errors[role] <= tolerance + _ROUNDING_FACTOR * rounding[role]]
        wrong = [role for of_rank in ranks.gather(wrong) for role in of_rank]  # Ranks must choose alike.
        return f"its gradient for {wrong[0]} differs" if wrong else None

    def _errors(self, loss: Callable[[], Tensor]) -> dict[str, float]:
        """Return the mean relative error of each role's weights."""
        actual = self._gradient(loss)
        sizes = {name: float(expected.norm()) for name, expected in self._expected.items()}
        # fp16 may overflow, which the loss scaler deals with in training.
        sizes = {name: size for name, size in sizes.items() if math.isfinite(size)}
        # Some gradients are zero but for rounding, as that of a bias on the keys is.
        floor = 0.01 * sum(sizes.values()) / max(1, len(sizes)) + 1e-30
        errors = defaultdict(list)
        for name, size in sizes.items():
            errors[_role(name)].append(float((actual[name] - self._expected[name]).norm()) / (size + floor))
        return {role: fmean(of_role) for role, of_role in errors.items()}

    @cached_property
    def _rounding(self) -> dict[str, float]:
        """How far the reference's gradient moves when each embedding moves by about one rounding error."""
        generator = torch.Generator().manual_seed(0)

        def jitter(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            noise = torch.randn(embedded.shape, generator=generator).to(embedded.device)
            return (embedded * (1 + torch.finfo(self._model.hardware.dtype).eps / 4 * noise)).to(embedded.dtype)

        with self._model.transformer.get_input_embeddings().register_forward_hook(jitter):
            return self._errors(self._reference)

    @torch.enable_grad()
    def _gradient(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Return a sample of each weight's gradient, in main memory. The model is left with no gradients."""
        samples = {}
        try:
            with _adapters_switched_on(self._model):
                loss().backward()
            for name, weight in self._model.transformer.named_parameters():
                if weight.requires_grad:
                    numbers = local_shard(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
                    stride = (len(numbers) // _SAMPLE_SIZE) | 1  # Odd, so that it reaches many columns.
                    samples[name] = numbers[::stride].to("cpu", torch.float32, copy=True)
        finally:
            self._model.zero_grad()
        return samples


@contextmanager
def _adapters_switched_on(model: LanguageModel) -> Iterator[None]:
    """Within this context, an adapter's B matrices that are zero hold random numbers.

    A new adapter's are zero, which makes its A matrices' gradients zero on any path, right or wrong.
    """
    generator = torch.Generator().manual_seed(0)
    lora_bs = [
        local_shard(weight) for name, weight in model.named_parameters() if "lora_B" in name and weight.requires_grad
    ]
    zeros = [matrix for matrix in lora_bs if not matrix.any()]
    try:
        for matrix in zeros:
            matrix.copy_(0.01 * torch.randn(matrix.shape, generator=generator))
        yield
    finally:
        for matrix in zeros:
            matrix.zero_()


def _role(name: str) -> str:
    """Return a weight's name within its layer, such as `self_attn.q_proj.weight`."""
    return re.sub(r"^.*\.\d+\.", "", name)
