"""Choose a model's `Route`. Each fast path is used only if it matches the stock model on a tiny tree.

A model that only answers is checked on its log-probabilities. One that trains is checked on its gradients too. Where
there are several ranks, they share what they measure, because they must all choose alike.

A check named `..._fault` returns the reason why a route cannot be used, or None if it can.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tiltyard.core import ranks
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.engine.attention import IMPLEMENTATION, tree_attention
from tiltyard.engine.decoder import Int8Projector, is_lean, is_plain_lora
from tiltyard.engine.fast_linear import patch_linear_layers
from tiltyard.engine.finite_differences import backward_fault
from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.gpu.sharding import Lockstep, shard
from tiltyard.engine.gradient_check import GradientCheck, trains
from tiltyard.engine.kernels.int8 import int8_is_fast, smoothing_factors
from tiltyard.engine.kernels.int16 import INT16_IS_FAST, NARROWEST_FOR_INT16
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.engine.kernels.products import limit_onednn_cache
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.route import Route
from tiltyard.engine.sampling.cuda_graphs import GraphRecorder
from tiltyard.engine.tree import build_tree, input_ids
from tiltyard.engine.windows import sliding_windows
from tiltyard.models.hardware import Hardware, gpu_predates_ampere, is_out_of_memory

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# How far log-probabilities may be from the stock model's, as a share of the largest.
_FP32_TOLERANCE = 1e-4
_16_BIT_TOLERANCE = 5e-2
# How far int8 may move log-probabilities on average, as a share of their size.
_INT8_TOLERANCE = 0.05
# How far int16 may move the log-probabilities or the gradient, as a share of their size.
_INT16_TOLERANCE = 0.02
# A narrower model has finished training before compiling has paid.
_MIN_COMPILED_WIDTH = 512
_NO_LIMIT = 2**31
# For each of `_probe_branches`, how many of its first tokens decide its place in the tree.
_PLACING_TOKENS = (4, 4, 1)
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
    branches = _probe_branches(plain)
    with torch.no_grad(), hardware.autocast():
        expected = torch.cat([_stock_logprobs(plain.transformer, plain.tensor(branch.ids)) for branch in branches])
        plain = plain.rerouted(linear_head=_head_is_linear(plain))
    if plain.route.lockstep and not plain.route.linear_head:
        raise TiltyardError(f"--fsdp needs an output layer that is one plain matrix, and {name}'s is not.")
    if not expected.isfinite().all():
        raise NotFinite("The model gives NaN on ordinary tokens. Check its weights, or use --precision fp32.")
    reference = _StockReference(plain, branches, expected)

    # The lean path, or else the tree path, or else the plain path.
    reason = _config_fault(plain)
    if reason:
        return _on_plain_path(plain, reference, reason)
    plain.transformer.set_attn_implementation(IMPLEMENTATION)
    model = plain.rerouted(path="lean", tree_limit=_NO_LIMIT, windows=sliding_windows(plain.config))
    may_be_lean = not plain.route.lockstep and is_lean(plain.transformer)
    if not may_be_lean or reference.fault(model) or _crosstalk_fault(model, branches):
        model = _with_fast_linears(model.rerouted(path="tree"), reference)
        reason = _unchecked_fault(model, reference) or _crosstalk_fault(model, branches) or _leak_fault(model, branches)
        if reason:
            return _on_plain_path(plain, reference, reason)

    limit = _tree_limit(model.config)
    if limit < getattr(model.config, "max_position_embeddings", _NO_LIMIT):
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
            gap = float((_joined_logprobs(model, self._branches) - self._logprobs).abs().max())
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
        if _rope_limit(model.config) < _NO_LIMIT:  # The longest row of a batch would choose the frequencies for all.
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
    if model.hardware.device.type != "cuda" or model.route.path != "lean" or _rope_limit(model.config) < _NO_LIMIT:
        return model
    model = model.rerouted(recorder=GraphRecorder() if model.route.linear_head else None)
    if model.config.hidden_size < _MIN_COMPILED_WIDTH or gpu_predates_ampere():
        return model
    return compiled(model, Compiler())


def compiled(model: LanguageModel, compiler: Compiler) -> LanguageModel:
    """Return the model with training compiled, if that works here and gives the same gradient."""
    if not trains(model):
        return model
    branches = _probe_branches(model)
    gradients = GradientCheck(model, partial(_loss, model, branches))
    try:
        reason = gradients.fault(partial(_loss, model.rerouted(compiler=compiler), branches))
        if reason:
            compiler.give_up(reason)
    except Exception as error:  # The backward pass is compiled when it first runs.
        compiler.give_up(first_line(error))
    return model if any(ranks.gather(compiler.failed)) else model.rerouted(compiler=compiler)


def in_int16(exact: LanguageModel) -> LanguageModel:
    """Return the model with its frozen weights in 16-bit integers, if that is allowed, faster here and close.

    Both the log-probabilities and the adapter's gradient must stay close to the exact ones.
    """
    route = exact.route
    may_round = not exact.hardware.exact and exact.hardware.device.type == "cpu" and not route.int8
    is_faster = INT16_IS_FAST and route.path == "lean" and exact.config.hidden_size >= NARROWEST_FOR_INT16
    if not (may_round and is_faster and any(map(is_plain_lora, exact.modules())) and compiles()):
        return exact
    branches = _probe_branches(exact)
    weights = [weight for weight in exact.parameters() if weight.requires_grad]

    def results(model: LanguageModel) -> list[Tensor]:
        logprobs = _joined_logprobs(model, branches)
        gradients = torch.autograd.grad(logprobs.sum(), weights, materialize_grads=True)
        return [logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    pairs = zip(results(exact.rerouted(int16=True)), results(exact.rerouted()), strict=True)
    is_close = all((actual - expected).norm() <= _INT16_TOLERANCE * expected.norm() for actual, expected in pairs)
    if not all(ranks.gather(is_close)):
        return exact
    say("The frozen weights are multiplied in 16-bit integers, which is faster. --precision fp32 is exact.")
    return exact.rerouted(int16=True)


@torch.no_grad()
def in_int8(exact: LanguageModel) -> LanguageModel:
    """Return the model with its frozen weights and its sampler in int8, if that is faster here and stays close."""
    if exact.route.path != "lean" or not int8_is_fast():
        say("int8 is not used. It is faster only for Llama and Qwen models, on a processor with VNNI.")
        return exact
    # The same tokens every time, so that a resumed run rounds as the first one did.
    rows = np.random.default_rng(0).integers(0, min(exact.config.vocab_size, 8000), size=(4, 64))
    branches = [Branch.of(prompt=[], answer=ids) for ids in rows]
    projector = Int8Projector()
    model = exact.rerouted(int8=projector)
    expected = _joined_logprobs(model, branches)  # The first pass calibrates the projector, and is exact.
    rounded = _joined_logprobs(model, branches)
    gap = float((rounded - expected).abs().mean() / expected.abs().mean())
    if not gap < _INT8_TOLERANCE:
        say(f"int8 is not used: it moves this model's log-probabilities by {gap:.0%}.")
        return exact

    # The sampler's head is in int8 too, so it is calibrated here. The loss's head stays exact.
    tree = build_tree([input_ids(branch) for branch in branches])
    tokens = model.tensor(tree.tokens)
    positions = model.tensor(tree.positions)
    hidden = model.hidden(tokens, positions, tree_attention(tree.segments), torch.arange(len(tokens)))
    head = model.transformer.lm_head
    projector.smoothing[head] = smoothing_factors(hidden, [head.weight])
    return model


# The probe's tokens, and what a model makes of them.


def _probe_branches(model: LanguageModel) -> list[Branch]:
    """Return three short branches of fixed random tokens. The first two share a prefix, and the third shares none."""
    id_limit = min(model.config.vocab_size, 1000)
    ids = np.random.default_rng(0).integers(id_limit // 2, id_limit, size=18)
    return [Branch.of(prompt=[], answer=row) for row in (ids[:8], [*ids[:3], *ids[8:13]], ids[13:])]


def _stock_logprobs(transformer: Any, ids: Tensor) -> Tensor:
    """Return the log-probability of each of a row's tokens after the first, by transformers' code alone."""
    logits = transformer(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def _joined_logprobs(model: LanguageModel, branches: list[Branch]) -> Tensor:
    return torch.cat(list(model(branches).logprobs))


def _loss(model: LanguageModel, branches: list[Branch]) -> Tensor:
    """Return the summed log-probabilities, from a copy so that the model's counts of trained tokens stay at zero."""
    return _joined_logprobs(model.rerouted(), branches).sum()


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


# Checks of what a comparison with the stock model could miss.


def _head_is_linear(model: LanguageModel) -> bool:
    """Return whether the model's logits are its hidden states times one matrix, with nothing done to them after."""
    head = model.transformer.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    # Large, so that a soft cap on the logits shows.
    hidden = torch.linspace(-1e3, 1e3, head.in_features).to(head.weight)[None]
    logits = model.logits(hidden).float()
    linear = head(hidden).float()
    if logits.shape != linear.shape:
        return False
    return torch.allclose(logits, linear, rtol=1e-4, atol=1e-4 * float(linear.abs().max()))


def _config_fault(model: LanguageModel) -> str | None:
    """Return what in the config rules out a tree. A recurrence may be too faint to show in a short probe."""
    other_layers = set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers"
    if model.transformer.config._attn_implementation not in ("sdpa", IMPLEMENTATION):
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def _crosstalk_fault(model: LanguageModel, branches: list[Branch]) -> str | None:
    """Check that changing one row of a tree does not move the others. In 16 bits, rounding could hide that it does."""
    if model.hardware.dtype == torch.float32:
        return None
    before = model(branches).logprobs
    # An expert's batch changes with the tokens, and so does its rounding.
    has_experts = any("experts" in name for name, _ in model.named_modules())
    relative_tolerance = 1e-2 if has_experts else 1e-3
    tolerance = relative_tolerance * float(torch.cat(list(before)).abs().max())

    gaps = []
    for changed, branch in enumerate(branches):
        ids = branch.ids.copy()
        ids[_PLACING_TOKENS[changed] :] -= 1
        after = model([*branches[:changed], Branch(ids, branch.trained), *branches[changed + 1 :]]).logprobs
        others = [index for index in range(len(branches)) if index != changed]
        gaps += [float((before[index] - after[index]).abs().max()) for index in others]
    return None if max(ranks.gather(max(gaps))) <= tolerance else "its rows affect one another in a tree"


@torch.no_grad()
def _leak_fault(model: LanguageModel, branches: list[Branch]) -> str | None:
    """Check that tokens meet in attention alone. With that cut off, changing one must leave the others as they were."""
    tokens = model.tensor(build_tree([input_ids(branch) for branch in branches]).tokens)
    positions = torch.arange(len(tokens), device=tokens.device)
    changed_tokens = tokens.clone()
    changed_tokens[0] -= 1
    attending_layers: list[int] = []

    def attend_to_self(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        attending_layers.append(layer)
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

    with model.hardware.autocast():
        before = model.hidden(tokens, positions, attend_to_self, positions[1:]).float()
        after = model.hidden(changed_tokens, positions, attend_to_self, positions[1:]).float()
    # The sampler keeps one set of keys for each layer, so a layer must attend once in each of those two passes.
    if len(attending_layers) > 2 * len(set(attending_layers)):
        return "a layer attends more than once"
    relative_tolerance = 1e-5 if model.hardware.dtype == torch.float32 else 2e-2
    tolerance = relative_tolerance * float(before.abs().max())
    return "its tokens meet outside attention" if float((before - after).abs().max()) > tolerance else None


def _tree_limit(config: Any) -> int:
    """Return the longest row whose attention a tree can copy, and whose rotary embedding does not depend on length."""
    limits = [getattr(config, "attention_chunk_size", None), getattr(config, "index_topk", None)]
    layer_types = getattr(config, "layer_types", None) or _ATTENTION_LAYERS
    if "sliding_attention" in layer_types and not sliding_windows(config):  # A window that `windows.py` does not copy.
        limits.append(getattr(config, "sliding_window", None))
    return min(*filter(None, limits), _rope_limit(config), _NO_LIMIT)


def _rope_limit(config: Any) -> int:
    """Return the length past which the rotary embedding's frequencies change with the row's length."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [nested for nested in parameters.values() if isinstance(nested, dict)]
    limits = [
        rope.get("original_max_position_embeddings") or config.max_position_embeddings
        for rope in (parameters, *by_layer_type)
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return int(min(limits, default=_NO_LIMIT))
