"""Fast paths prove themselves: each is used only if it matches the stock model on a tiny tree.

A model that only answers is checked on its log-probabilities. One that trains is checked on its gradients too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from tiltyard.core import ranks
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.engine.attention import IMPLEMENTATION, tree_attention
from tiltyard.engine.decoder import Int8Projector, is_lean
from tiltyard.engine.fast_linear import patch_linear_layers
from tiltyard.engine.finite_differences import backward_fault
from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.gpu.sharding import Lockstep, shard
from tiltyard.engine.gradient_check import GradientCheck, trains
from tiltyard.engine.kernels.int8 import int8_is_fast, smoothing_factors
from tiltyard.engine.kernels.products import limit_onednn_cache
from tiltyard.engine.model import LanguageModel, Route
from tiltyard.engine.sampling.cuda_graphs import GraphRecorder
from tiltyard.engine.tree import build_tree, input_ids
from tiltyard.engine.windows import sliding_windows
from tiltyard.models.hardware import Hardware, gpu_predates_ampere, is_out_of_memory

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_INT8_TOLERANCE = 0.05
# A narrower model has finished training before compiling has paid.
_COMPILED_WIDTH = 512
_NO_LIMIT = 2**31
_Result = TypeVar("_Result")


class NotFinite(TiltyardError):
    pass


def probed(network: Any, hardware: Hardware, renderer: Renderer | None = None, fsdp: bool = False) -> LanguageModel:
    """The network as a language model, on the fastest route that gives the stock model's numbers."""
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
    transformer, name = plain.transformer, plain.config.model_type
    if fsdp and ranks.size() > 1:
        shard(transformer, hardware)
        plain = plain.rerouted(lockstep=Lockstep(transformer))
    branches = _probe_branches(min(plain.config.vocab_size, 1000))
    with torch.no_grad(), hardware.autocast():
        expected = torch.cat([_stock_logprobs(transformer, plain.tensor(branch.ids)) for branch in branches])
        plain = plain.rerouted(linear_head=_head_is_linear(plain))
    if plain.route.lockstep and not plain.route.linear_head:
        raise TiltyardError(f"--fsdp needs an output layer that is one plain matrix, and {name}'s is not.")
    if not expected.isfinite().all():
        raise NotFinite("The model gives NaN on ordinary tokens. Check its weights, or use --precision fp32.")
    tolerance = (1e-4 if hardware.dtype == torch.float32 else 5e-2) * float(expected.abs().max())
    gradients = _if_memory_allows(partial(_stock_gradients, plain, branches)) if trains(plain) else None

    @torch.no_grad()
    def fault(model: LanguageModel) -> str | None:
        try:
            gap = float((torch.cat(list(model(branches).logprobs)) - expected).abs().max())
            gap = max(ranks.gather(gap))  # Ranks must choose alike.
            if not gap <= tolerance:
                return f"a check against transformers was off by {gap:.2g}"
            return _if_memory_allows(partial(gradients.fault, partial(_loss, model, branches))) if gradients else None
        except Exception as error:  # A model may reject a fast path in any way at all.
            if is_out_of_memory(error):
                raise
            return first_line(error)

    def sound(model: LanguageModel) -> str | None:
        return fault(model) or _crosstalk(model, branches)

    def projected(model: LanguageModel) -> LanguageModel:
        if model.route.lockstep:  # FSDP gathers a layer's weights only while it runs.
            return model
        patch_linear_layers(transformer)
        return model if fault(faster := model.rerouted(fast_linears=True)) else faster

    if not (reason := _tree_obstacle(plain)):
        transformer.set_attn_implementation(IMPLEMENTATION)
        model = plain.rerouted(path="lean", tree_limit=_NO_LIMIT, windows=sliding_windows(plain.config))
        if plain.route.lockstep or not is_lean(transformer) or sound(model):
            model = projected(model.rerouted(path="tree"))
            reason = (fault(model) if not model.route.fast_linears else None) or _crosstalk(model, branches)
            reason = reason or _leak(model, branches)
    if reason:
        if transformer.config._attn_implementation == IMPLEMENTATION:
            transformer.set_attn_implementation("sdpa")
        say(f"{name} takes the plain path, which shares no tokens between rows: {reason}.")
        if not (plain := projected(plain)).route.fast_linears and (reason := fault(plain)):
            raise TiltyardError(f"Tiltyard cannot compute {name} as transformers does: {reason}.")
        return plain.rerouted(allows_padding=_ignores_padding(plain, branches[0], expected, tolerance))
    if (limit := _tree_limit(model.config)) < getattr(model.config, "max_position_embeddings", _NO_LIMIT):
        say(f"{name} attends differently past {limit:,} tokens, so longer rows take the plain path.")
        model = model.rerouted(allows_padding=_ignores_padding(model, branches[0], expected, tolerance))
    model = model.rerouted(tree_limit=limit)
    if hardware.device.type != "cuda" or model.route.path != "lean" or _rope_limit(model.config) < _NO_LIMIT:
        return model
    model = model.rerouted(recorder=GraphRecorder() if model.route.linear_head else None)
    if model.config.hidden_size < _COMPILED_WIDTH or gpu_predates_ampere():
        return model
    return compiled(model, Compiler())


def _stock_gradients(model: LanguageModel, branches: list[Branch]) -> GradientCheck:
    """Return the check against the stock model's gradient, once that is shown to be right itself."""
    rows = [model.tensor(branch.ids) for branch in branches]
    if reason := backward_fault(model, rows[-1]):
        raise TiltyardError(
            f"{model.config.model_type} would train on wrong gradients: {reason}. "
            "Uninstall any package that replaces its layers with kernels, or check the model's own code."
        )

    def stock_loss() -> torch.Tensor:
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


def _loss(model: LanguageModel, branches: list[Branch]) -> torch.Tensor:
    """The summed log-probabilities, computed on a copy so that the model's counts of trained tokens stay at zero."""
    return torch.cat(list(model.rerouted()(branches).logprobs)).sum()


def compiled(model: LanguageModel, compiler: Compiler) -> LanguageModel:
    """With training compiled, if that works here and gives the same gradient."""
    if not trains(model):
        return model
    branches = _probe_branches(min(model.config.vocab_size, 1000))
    gradients = GradientCheck(model, partial(_loss, model, branches))
    try:
        if reason := gradients.fault(partial(_loss, model.rerouted(compiler=compiler), branches)):
            compiler.give_up(reason)
    except Exception as error:  # The backward pass is compiled when it first runs.
        compiler.give_up(first_line(error))
    return model if any(ranks.gather(compiler.failed)) else model.rerouted(compiler=compiler)


@torch.no_grad()
def in_int8(exact: LanguageModel) -> LanguageModel:
    """With the frozen weights and the sampler in int8, if that is faster here and stays close on a probe."""
    if exact.route.path != "lean" or not int8_is_fast():
        say("int8 is not used. It is faster only for Llama and Qwen models, on a processor with VNNI.")
        return exact
    # The same tokens every time, so that a resumed run rounds as the first one did.
    ids = np.random.default_rng(0).integers(0, min(exact.config.vocab_size, 8000), (4, 64))
    branches, model = [Branch.of([], row) for row in ids], exact.rerouted(int8=(int8 := Int8Projector()))
    calibrating, rounded = (torch.cat(list(model(branches).logprobs)) for _ in range(2))
    if not (gap := float((rounded - calibrating).abs().mean() / calibrating.abs().mean())) < _INT8_TOLERANCE:
        say(f"int8 is not used: it moves this model's log-probabilities by {gap:.0%}.")
        return exact
    # The sampler's head is in int8 too. The loss's stays exact.
    tree, head = build_tree([input_ids(branch) for branch in branches]), model.transformer.lm_head
    tokens, positions = model.tensor(tree.tokens), model.tensor(tree.positions)
    hidden = model.hidden(tokens, positions, tree_attention(tree.segments), torch.arange(len(tokens)))
    int8.balances[head] = smoothing_factors(hidden, [head.weight])
    return model


def _stock_logprobs(transformer: Any, ids: torch.Tensor) -> torch.Tensor:
    logits = transformer(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


# How many first tokens decide the place of each of these branches in the tree.
_KEPT = 4, 4, 1


def _probe_branches(vocabulary: int) -> list[Branch]:
    ids = np.random.default_rng(0).integers(vocabulary // 2, vocabulary, 18)
    return [Branch.of([], ids[:8]), Branch.of([], [*ids[:3], *ids[8:13]]), Branch.of([], ids[13:])]


def _head_is_linear(model: LanguageModel) -> bool:
    head = model.transformer.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    # Large, so that a soft cap on the logits shows.
    hidden = torch.linspace(-1e3, 1e3, head.in_features).to(head.weight)[None]
    own, plain = model.logits(hidden).float(), head(hidden).float()
    return own.shape == plain.shape and torch.allclose(own, plain, rtol=1e-4, atol=1e-4 * float(plain.abs().max()))


def _tree_obstacle(model: LanguageModel) -> str | None:
    """What the config rules out. A recurrence may be too faint in a short probe."""
    if others := set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if model.transformer.config._attn_implementation not in ("sdpa", IMPLEMENTATION):
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def _crosstalk(model: LanguageModel, branches: list[Branch]) -> str | None:
    """Rounding can hide a leak from the comparison with transformers. Changing one row must not move the others."""
    if model.hardware.dtype == torch.float32:
        return None
    before = model(branches).logprobs
    # An expert's batch changes with the tokens, and so does its rounding.
    routed = any("experts" in name for name, _ in model.named_modules())
    bound, gaps = (1e-2 if routed else 1e-3) * float(torch.cat(list(before)).abs().max()), []
    for at, branch in enumerate(branches):
        ids = branch.ids.copy()
        ids[_KEPT[at] :] -= 1
        after = model([*branches[:at], Branch(ids, branch.trained), *branches[at + 1 :]]).logprobs
        gaps += [float((before[other] - after[other]).abs().max()) for other in range(len(branches)) if other != at]
    return None if max(ranks.gather(max(gaps))) <= bound else "its rows affect one another in a tree"


@torch.no_grad()
def _ignores_padding(model: LanguageModel, branch: Branch, expected: torch.Tensor, tolerance: float) -> bool:
    """A row must be as it is alone, whatever it is padded with. `expected` starts with its log-probabilities."""
    if _rope_limit(model.config) < _NO_LIMIT:  # The longest row of a batch would choose the codes for all.
        return False
    ids = model.tensor([[*branch.ids[at : at + 3], *branch.ids] for at in (0, 3)])
    mask = (torch.arange(ids.shape[1], device=ids.device) >= 3).long().expand_as(ids)
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    try:
        with model.hardware.autocast():
            logits = model.transformer(**given, use_cache=False).logits[:, 3:-1]
    except Exception:  # A model may take no mask, or no positions.
        return False
    one, other = logits.float().log_softmax(-1).gather(-1, ids[:, 4:, None])[..., 0]
    alike = (one - expected[: len(one)]).abs().max() <= tolerance and (one - other).abs().max() <= tolerance / 10
    return all(ranks.gather(bool(alike)))


@torch.no_grad()
def _leak(model: LanguageModel, branches: list[Branch]) -> str | None:
    """Tokens must meet in attention alone. With that cut off, changing one must leave the others as they were."""
    tokens = model.tensor(build_tree([input_ids(branch) for branch in branches]).tokens)
    positions, changed = torch.arange(len(tokens), device=tokens.device), tokens.clone()
    changed[0] -= 1
    layers: list[int] = []

    def alone(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
        layers.append(layer)
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    with model.hardware.autocast():
        one, other = (model.hidden(ids, positions, alone, positions[1:]).float() for ids in (tokens, changed))
    if len(layers) > 2 * len(set(layers)):  # The sampler keeps one set of keys for each layer.
        return "a layer attends more than once"
    bound = (1e-5 if model.hardware.dtype == torch.float32 else 2e-2) * float(one.abs().max())
    return "its tokens meet outside attention" if float((one - other).abs().max()) > bound else None


def _tree_limit(config: Any) -> int:
    """The longest row whose attention a tree can copy, and whose rotary codes do not depend on its length."""
    kinds = set(getattr(config, "layer_types", None) or _ATTENTION_LAYERS)
    limits = [
        getattr(config, "sliding_window", None)
        if "sliding_attention" in kinds and not sliding_windows(config)
        else None,
        getattr(config, "attention_chunk_size", None),
        getattr(config, "index_topk", None),
    ]
    return min(*filter(None, limits), _rope_limit(config), _NO_LIMIT)


def _rope_limit(config: Any) -> int:
    ropes = getattr(config, "rope_parameters", None) or {}
    limits = [
        rope.get("original_max_position_embeddings") or config.max_position_embeddings
        for rope in (ropes, *(inner for inner in ropes.values() if isinstance(inner, dict)))
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return int(min(limits, default=_NO_LIMIT))
