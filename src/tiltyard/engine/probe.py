"""Choose a model's `Route`. Each fast path is used only if it matches the stock model on a tiny tree.

A model that only answers is checked on its log-probabilities. One that trains is checked on its gradients too. Where
there are several ranks, they share what they measure, because they must all choose alike.

A check named `..._fault` returns the reason why a route cannot be used, or None if it can.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.engine.attention import IMPLEMENTATION
from tiltyard.engine.families import is_lean
from tiltyard.engine.fast_linear import patch_linear_layers
from tiltyard.engine.finite_differences import backward_fault
from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.gpu.sharding import Lockstep, shard
from tiltyard.engine.gradient_check import GradientCheck, trains
from tiltyard.engine.kernels.products import limit_onednn_cache
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe_checks import (
    NO_LIMIT,
    config_fault,
    crosstalk_fault,
    head_is_linear,
    joined_logprobs,
    leak_fault,
    probe_branches,
    rope_limit,
    tree_limit,
)
from tiltyard.engine.rounding import with_bf16_kernels
from tiltyard.engine.route import Route
from tiltyard.engine.sampling.cuda_graphs import GraphRecorder
from tiltyard.engine.windows import sliding_windows
from tiltyard.models.hardware import Hardware, gpu_predates_ampere, is_out_of_memory

# How far log-probabilities may be from the stock model's, as a share of the largest.
_FP32_TOLERANCE = 1e-4
_16_BIT_TOLERANCE = 5e-2
# A narrower model has finished training before compiling has paid.
_MIN_COMPILED_WIDTH = 512
_Result = TypeVar("_Result")


class NotFinite(TiltyardError):
    """The model's output holds NaN or an infinity."""


def probed(network: Any, hardware: Hardware, renderer: Renderer | None = None, fsdp: bool = False) -> LanguageModel:
    """Return the network as a language model, on the fastest route that gives the stock model's numbers."""
    try:
        return _fastest_route(network, hardware, renderer, fsdp)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TiltyardError(
            "The device ran out of memory on a few tokens. Use a smaller model, --load-in-4bit, or --fsdp on more GPUs."
        ) from error


def _fastest_route(network: Any, hardware: Hardware, renderer: Renderer | None, fsdp: bool) -> LanguageModel:
    limit_onednn_cache()
    plain = LanguageModel(network, hardware, Route(), renderer)
    name = plain.config.model_type
    if fsdp and ranks.size() > 1:
        shard(plain.transformer, hardware)
        plain = plain.rerouted(lockstep=Lockstep(plain.transformer))

    # What the stock model gives, which every route must match.
    branches = probe_branches(plain)
    with torch.no_grad(), hardware.autocast():
        expected = torch.cat([_stock_logprobs(plain.transformer, plain.tensor(branch.ids)) for branch in branches])
        plain = plain.rerouted(linear_head=head_is_linear(plain))
    if plain.route.lockstep and not plain.route.linear_head:
        raise TiltyardError(f"--fsdp needs an output layer that is one plain matrix, and {name}'s is not.")
    if not expected.isfinite().all():
        raise NotFinite("The model gives NaN on ordinary tokens. Check its weights, or use --precision fp32.")
    reference = _StockReference(plain, branches, expected)

    # The lean path, or else the tree path, or else the plain path.
    reason = config_fault(plain)
    if reason:
        return _on_plain_path(plain, reference, reason)
    plain.transformer.set_attn_implementation(IMPLEMENTATION)
    model = plain.rerouted(path="lean", tree_limit=NO_LIMIT, windows=sliding_windows(plain.config))
    may_be_lean = not plain.route.lockstep and is_lean(plain.transformer)
    lean = with_bf16_kernels(model) if may_be_lean else None
    if lean and not (reference.fault(lean) or crosstalk_fault(lean, branches)):
        model = lean
    else:
        model = _with_fast_linears(model.rerouted(path="tree"), reference)
        reason = _unchecked_fault(model, reference) or crosstalk_fault(model, branches) or leak_fault(model, branches)
        if reason:
            return _on_plain_path(plain, reference, reason)

    limit = tree_limit(model.config)
    if limit < getattr(model.config, "max_position_embeddings", NO_LIMIT):
        say(f"{name} attends differently past {limit:,} tokens, so longer rows take the plain path.")
        model = model.rerouted(allows_padding=reference.ignores_padding(model))
    return _with_gpu_paths(model.rerouted(tree_limit=limit))


class _StockReference:
    """The stock model's log-probabilities of the probe's branches and, if it trains, their gradient."""

    def __init__(self, plain: LanguageModel, branches: list[Branch], logprobs: Tensor) -> None:
        self._branches = branches
        self._logprobs = logprobs
        relative_tolerance = _FP32_TOLERANCE if plain.hardware.dtype == torch.float32 else _16_BIT_TOLERANCE
        self._tolerance = relative_tolerance * float(logprobs.abs().max())
        self._gradients = _if_memory_allows(partial(_stock_gradients, plain, branches)) if trains(plain) else None

    @torch.no_grad()
    def fault(self, model: LanguageModel) -> str | None:
        """Return how the model on its route differs from the stock model, or None if it does not."""
        try:
            gap = float((joined_logprobs(model, self._branches) - self._logprobs).abs().max())
            gap = max(ranks.gather(gap))
            if not gap <= self._tolerance:  # NaN fails too.
                return f"a check against transformers was off by {gap:.2g}"
            if not self._gradients:
                return None
            loss = partial(_loss, model, self._branches)
            return _if_memory_allows(partial(self._gradients.fault, loss))
        except Exception as error:  # A model may reject a fast path in any way at all.
            if is_out_of_memory(error):
                raise
            return first_line(error)

    @torch.no_grad()
    def ignores_padding(self, model: LanguageModel) -> bool:
        """Return whether the stock model computes a left-padded row as it does the row alone, whatever the padding."""
        if rope_limit(model.config) < NO_LIMIT:  # The longest row of a batch would choose the frequencies for all.
            return False
        # The first branch twice, behind different tokens.
        padding = 3
        row = self._branches[0].ids
        ids = model.tensor([[*row[start : start + padding], *row] for start in (0, padding)])
        mask = (torch.arange(ids.shape[1], device=ids.device) >= padding).long().expand_as(ids)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        try:
            with model.hardware.autocast():
                output = model.transformer(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
                logits = output.logits[:, padding:-1]
        except Exception:  # A model may take no mask, or no positions.
            return False
        first, second = logits.float().log_softmax(-1).gather(-1, ids[:, padding + 1 :, None])[..., 0]
        matches_unpadded = (first - self._logprobs[: len(first)]).abs().max() <= self._tolerance
        is_unaffected = matches_unpadded and (first - second).abs().max() <= self._tolerance / 10
        return all(ranks.gather(bool(is_unaffected)))


# Each of these adds to a route.


def _on_plain_path(plain: LanguageModel, reference: _StockReference, reason: str) -> LanguageModel:
    """Return the model on the plain path, and tell the user the `reason` why it can use no tree."""
    name = plain.config.model_type
    if plain.transformer.config._attn_implementation == IMPLEMENTATION:
        plain.transformer.set_attn_implementation("sdpa")
    say(f"{name} takes the plain path, which shares no tokens between rows: {reason}.")
    plain = _with_fast_linears(plain, reference)
    fault = _unchecked_fault(plain, reference)
    if fault:
        raise TiltyardError(f"Tiltyard cannot compute {name} as transformers does: {fault}.")
    return plain.rerouted(allows_padding=reference.ignores_padding(plain))


def _with_fast_linears(model: LanguageModel, reference: _StockReference) -> LanguageModel:
    """Return the model with its stock linear layers on our products if it then matches, and otherwise as it is."""
    if model.route.lockstep:  # FSDP gathers a layer's weights only while it runs.
        return model
    patch_linear_layers(model.transformer)
    faster = model.rerouted(fast_linears=True)
    return model if reference.fault(faster) else faster


def _unchecked_fault(model: LanguageModel, reference: _StockReference) -> str | None:
    """Compare what `_with_fast_linears` returned with the stock model, unless it has passed that check already."""
    return None if model.route.fast_linears else reference.fault(model)


def _with_gpu_paths(model: LanguageModel) -> LanguageModel:
    """Return the model with CUDA graphs for sampling and with training compiled, where those apply."""
    if model.hardware.device.type != "cuda" or model.route.path != "lean" or rope_limit(model.config) < NO_LIMIT:
        return model
    model = model.rerouted(recorder=GraphRecorder() if model.route.linear_head else None)
    if model.config.hidden_size < _MIN_COMPILED_WIDTH or gpu_predates_ampere():
        return model
    return compiled(model, Compiler())


def compiled(model: LanguageModel, compiler: Compiler) -> LanguageModel:
    """Return the model with training compiled, if that works here and gives the same gradient."""
    if not trains(model):
        return model
    branches = probe_branches(model)
    gradients = GradientCheck(model, partial(_loss, model, branches))
    try:
        reason = gradients.fault(partial(_loss, model.rerouted(compiler=compiler), branches))
        if reason:
            compiler.give_up(reason)
    except Exception as error:  # The backward pass is compiled when it first runs.
        compiler.give_up(first_line(error))
    return model if any(ranks.gather(compiler.failed)) else model.rerouted(compiler=compiler)


# What a model makes of the probe's tokens.


def _stock_logprobs(transformer: Any, ids: Tensor) -> Tensor:
    """Return the log-probability of each of a row's tokens after the first, by transformers' code alone."""
    logits = transformer(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def _loss(model: LanguageModel, branches: list[Branch]) -> Tensor:
    """Return the summed log-probabilities, from a copy so that the model's counts of trained tokens stay at zero."""
    return joined_logprobs(model.rerouted(), branches).sum()


def _stock_gradients(model: LanguageModel, branches: list[Branch]) -> GradientCheck:
    """Return the check against the stock model's gradient, once that is shown to be right itself."""
    rows = [model.tensor(branch.ids) for branch in branches]
    reason = backward_fault(model, rows[-1])
    if reason:
        raise TiltyardError(
            f"{model.config.model_type} would train on wrong gradients: {reason}. "
            "Uninstall any package that replaces its layers with kernels, or check the model's own code."
        )

    def stock_loss() -> Tensor:
        with model.hardware.autocast():
            return torch.cat([_stock_logprobs(model.transformer, ids) for ids in rows]).sum()

    return GradientCheck(model, stock_loss)


def _if_memory_allows(check: Callable[[], _Result]) -> _Result | None:
    """Return the result of a check of gradients, or None if it does not fit. Training has ways to need less."""
    try:
        return check()
    except RuntimeError as error:
        if not is_out_of_memory(error) or ranks.size() > 1:  # The other ranks would wait for this one.
            raise
        warn("out of memory, so the model's gradients were not checked.")
        return None
