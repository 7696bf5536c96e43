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
from tiltyard.models.sharded import local

# On a CPU, matrix products gain little past a few hundred rows.
_CPU_ACTIVATIONS, _CPU_TOKENS, _GPU_TOKENS = 0.75e9, 4096, 16_384
_LEAST_TOKENS = 128


class MemoryPlan:
    def __init__(self, transformer: Any, hardware: Hardware) -> None:
        self.transformer, self.hardware, config = transformer, hardware, transformer.config.get_text_config()
        width, inner = config.hidden_size, getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * width
        self.per_token = int(config.num_hidden_layers * (8 * width + 3.5 * inner) * hardware.dtype.itemsize)
        """About the bytes that the backward pass keeps for each token."""
        # On a CPU this follows from the config alone, so that a resumed run adds its numbers in the same order.
        self.tokens = max(512, min(_CPU_TOKENS, int(_CPU_ACTIVATIONS / self.per_token)))
        if hardware.device.type == "cuda":
            self.tokens = max(256, min(_GPU_TOKENS, self._capacity()))
        self.stretch = False
        """Whether a tree may have twice the tokens, where that saves computing a long prefix again."""
        self.recompute = False

    def plan(self, longest: int, settings: MemorySettings) -> None:
        """`longest` is the largest tree that cannot be cut."""
        self.tokens, checkpointing = settings.micro_batch_tokens or self.tokens, settings.gradient_checkpointing
        modest = self.tokens * self.per_token <= _CPU_ACTIVATIONS
        self.stretch = settings.micro_batch_tokens is None and self.hardware.device.type == "cpu" and modest
        largest = max(longest, self.tokens * (2 if self.stretch else 1))
        if checkpointing is None and (checkpointing := largest > self._capacity()):
            say(f"Gradient checkpointing is on: {largest:,} tokens would not fit without it.")
        if checkpointing:
            self._recompute_layers()

    def shrink(self) -> str | None:
        """After running out of memory: what was changed to need less, or None if nothing is left to change."""
        if self.tokens > _LEAST_TOKENS:
            self.tokens, self.stretch = self.tokens // 2, False
            return f"micro-batches of {self.tokens:,} tokens"
        if not self.recompute:
            self._recompute_layers()
            return "gradient checkpointing"
        return None

    def _capacity(self) -> int:
        """The tokens whose activations fit beside the gradients and the optimiser's state, with room to spare."""
        trainable = sum(local(part).numel() for part in self.transformer.parameters() if part.requires_grad)
        free = min(ranks.gather(self.hardware.free_memory() - 12 * trainable))  # Ranks must cut a step alike.
        return max(0, int(free * 0.5 / self.per_token))

    def _recompute_layers(self) -> None:
        self.recompute = True
        layers = [module for module in self.transformer.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            warn("this model's layers cannot be checkpointed.")
        # The stock switch works only in training mode, which would also turn dropout on.
        for layer in (layer for layer in layers if not isinstance(layer.forward, partial)):
            layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *given: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*given, **options)
    project = ACTIVE_PROJECTOR.get()

    def again(*inputs: Any) -> Any:
        with using_projector(project):  # The backward pass calls this from elsewhere.
            return forward(*inputs, **options)

    return checkpoint(again, *given, use_reentrant=False)
