"""The reference policy of GRPO's KL penalty: the model as it was when the run began."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class ReferencePolicy:
    """A copy of a model's trainable tensors. The rest is shared with the policy, so no second model is loaded."""

    def __init__(self, policy: nn.Module) -> None:
        self._parameters = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
        self.weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Make the model compute with the reference's weights for the time of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def move_towards_policy(self, share: float) -> None:
        """Move the reference's weights this share of the way to the policy's."""
        for name, parameter in self._parameters.items():
            self.weights[name].lerp_(parameter, share)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            replaced = parameter.clone()
            parameter.copy_(self.weights[name])
            self.weights[name] = replaced
