"""How many tokens go into a micro-batch, and whether activations must be recomputed to fit."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tiltyard.core import ranks
from tiltyard.core.console import say, warn
from tiltyard.engine.fast_linear import ACTIVE_PROJECTOR, using_projector
from tiltyard.models.hardware import Hardware
from tiltyard.models.settings import MemorySettings
from tiltyard.models.sharded import local_shard

# On a CPU, matrix products gain little past a few hundred rows, so a micro-batch stays small.
_CPU_ACTIVATION_BYTES = 0.75e9
_MIN_CPU_TOKENS = 512
_MAX_CPU_TOKENS = 4096
_MIN_GPU_TOKENS = 256
_MAX_GPU_TOKENS = 16_384
# After running out of memory, a micro-batch is halved until it has no more tokens than this.
_MIN_SHRUNK_TOKENS = 128
# A gradient and Adam's two moments, in fp32.
_BYTES_PER_TRAINED_PARAMETER = 12
# The share of the remaining memory that activations may take.
_ACTIVATION_SHARE = 0.5


class MemoryPlan:
    """How a model's training fits in memory. It starts from an estimate, which `plan` and `shrink` adjust."""

    def __init__(self, transformer: Any, hardware: Hardware) -> None:
        self._transformer = transformer
        self._hardware = hardware
        self._bytes_per_token = _activation_bytes_per_token(transformer.config.get_text_config(), hardware.dtype)
        self.tokens = self._default_tokens()
        """The most tokens in a micro-batch."""
        self.may_double = False
        """Whether a micro-batch may have twice the tokens, where that saves computing a long prefix again."""
        self.recompute = False
        """Whether gradient checkpointing is on."""

    def plan(self, longest: int, settings: MemorySettings) -> None:
        """Apply the user's settings, and choose what they leave open. `longest` is the largest uncuttable tree."""
        self.tokens = settings.micro_batch_tokens or self.tokens
        within_budget = self.tokens * self._bytes_per_token <= _CPU_ACTIVATION_BYTES
        self.may_double = settings.micro_batch_tokens is None and self._hardware.device.type == "cpu" and within_budget

        checkpointing = settings.gradient_checkpointing
        if checkpointing is None:
            largest = max(longest, 2 * self.tokens if self.may_double else self.tokens)
            checkpointing = largest > self._capacity()
            if checkpointing:
                say(f"Gradient checkpointing is on: {largest:,} tokens would not fit without it.")
        if checkpointing:
            self._enable_checkpointing()

    def shrink(self) -> str | None:
        """Need less, after running out of memory. Returns what was changed, or None if nothing is left to change."""
        if self.tokens > _MIN_SHRUNK_TOKENS:
            self.tokens //= 2
            self.may_double = False
            return f"micro-batches of {self.tokens:,} tokens"
        if not self.recompute:
            self._enable_checkpointing()
            return "gradient checkpointing"
        return None

    def _default_tokens(self) -> int:
        if self._hardware.device.type == "cuda":
            return max(_MIN_GPU_TOKENS, min(_MAX_GPU_TOKENS, self._capacity()))
        # This follows from the config alone, so that a resumed run adds its numbers in the same order.
        return max(_MIN_CPU_TOKENS, min(_MAX_CPU_TOKENS, int(_CPU_ACTIVATION_BYTES / self._bytes_per_token)))

    def _capacity(self) -> int:
        """Return how many tokens' activations fit beside the gradients and the optimiser's state, with some spare."""
        trained = sum(local_shard(weight).numel() for weight in self._transformer.parameters() if weight.requires_grad)
        free_here = self._hardware.free_memory() - _BYTES_PER_TRAINED_PARAMETER * trained
        free = min(ranks.gather(free_here))  # Ranks must cut a step alike.
        return max(0, int(free * _ACTIVATION_SHARE / self._bytes_per_token))

    def _enable_checkpointing(self) -> None:
        """Checkpoint each layer. The stock switch works only in training mode, which would also turn dropout on."""
        self.recompute = True
        layers = [module for module in self._transformer.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            warn("this model's layers cannot be checkpointed.")
        for layer in layers:
            if not isinstance(layer.forward, partial):
                layer.forward = partial(_checkpointed_forward, layer.forward)


def _activation_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Return about how many bytes the backward pass keeps for each token."""
    width = config.hidden_size
    mlp_width = getattr(config, "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * width
    numbers_per_layer = 8 * width + 3.5 * mlp_width
    return int(config.num_hidden_layers * numbers_per_layer * dtype.itemsize)


def _checkpointed_forward(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    project = ACTIVE_PROJECTOR.get()

    def forward_with_projector(*inputs: Any) -> Any:
        with using_projector(project):  # The backward pass calls this after the caller's context has ended.
            return forward(*inputs, **kwargs)

    return checkpoint(forward_with_projector, *args, use_reentrant=False)
