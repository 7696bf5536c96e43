"""The probe's tokens, and the checks of what a comparison with the stock model on them could miss.

A check named `..._fault` returns the reason why a route cannot be used, or None if it can.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tiltyard.core import ranks
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.attention import IMPLEMENTATION
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.tree import build_tree, input_ids
from tiltyard.engine.windows import sliding_windows

NO_LIMIT = 2**31
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# For each of `probe_branches`, how many of its first tokens decide its place in the tree.
_PLACING_TOKENS = (4, 4, 1)


def probe_branches(model: LanguageModel) -> list[Branch]:
    """Return three short branches of fixed random tokens. The first two share a prefix, and the third shares none."""
    id_limit = min(model.config.vocab_size, 1000)
    ids = np.random.default_rng(0).integers(id_limit // 2, id_limit, size=18)
    return [Branch.of(prompt=[], answer=row) for row in (ids[:8], [*ids[:3], *ids[8:13]], ids[13:])]


def joined_logprobs(model: LanguageModel, branches: list[Branch]) -> Tensor:
    """Return the log-probabilities of all the branches, one after another."""
    return torch.cat(list(model(branches).logprobs))


def head_is_linear(model: LanguageModel) -> bool:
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


def config_fault(model: LanguageModel) -> str | None:
    """Return what in the config rules out a tree. A recurrence may be too faint to show in a short probe."""
    other_layers = set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers"
    if model.transformer.config._attn_implementation not in ("sdpa", IMPLEMENTATION):
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def crosstalk_fault(model: LanguageModel, branches: list[Branch]) -> str | None:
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
def leak_fault(model: LanguageModel, branches: list[Branch]) -> str | None:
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


def tree_limit(config: Any) -> int:
    """Return the longest row whose attention a tree can copy, and whose rotary embedding does not depend on length."""
    limits = [getattr(config, "attention_chunk_size", None), getattr(config, "index_topk", None)]
    layer_types = getattr(config, "layer_types", None) or _ATTENTION_LAYERS
    if "sliding_attention" in layer_types and not sliding_windows(config):  # A window that `windows.py` does not copy.
        limits.append(getattr(config, "sliding_window", None))
    return min(*filter(None, limits), rope_limit(config), NO_LIMIT)


def rope_limit(config: Any) -> int:
    """Return the length past which the rotary embedding's frequencies change with the row's length."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [nested for nested in parameters.values() if isinstance(nested, dict)]
    limits = [
        rope.get("original_max_position_embeddings") or config.max_position_embeddings
        for rope in (parameters, *by_layer_type)
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return int(min(limits, default=NO_LIMIT))
