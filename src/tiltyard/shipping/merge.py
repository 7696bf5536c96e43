"""An adapter as changes to the tensors on disk.

A plain LoRA's are worked out one at a time, so that no model is loaded. PEFT merges any other kind in memory.
"""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tiltyard.core.errors import TiltyardError
from tiltyard.models.adapters import Adapter, merged, model_class
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import explained, load_config, load_model
from tiltyard.models.locate import Located
from tiltyard.models.settings import LoadSettings
from tiltyard.shipping.shards import Stored, bare_name

_WRAPPER = "base_model.model."
_NOT_PLAIN = re.compile(r"token_adapter|language_model\.model\.|experts\.\d")
_Makers = dict[str, Callable[[], Tensor]]


@dataclass
class Change:
    """`whole` is a tensor that the adapter saved outright; `delta` is added to it, or to the base's."""

    whole: Callable[[], Tensor] | None = None
    delta: Callable[[], Tensor] | None = None

    def apply(self, base: Tensor) -> Tensor:
        start = (self.whole() if self.whole else base).float()
        return start + self.delta() if self.delta else start


@dataclass
class Merge:
    """Changes by bare tensor name. `untied` names the embedding and the head, if the adapter pulled them apart."""

    changes: dict[str, Change]
    applied: int = 0
    untied: tuple[str, str] | None = None
    rows: int | None = None
    """How many tokens the embeddings hold, if the adapter resized them."""


def plan_merge(model: Located, stored: dict[str, Stored], trust_remote_code: bool) -> Merge:
    """`stored` is keyed by bare name. Fails unless every tensor of the adapter has a place there."""
    with explained(model):
        adapter, config = Adapter(model), load_config(model, trust_remote_code)
        with torch.device("meta"):
            options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
            skeleton = model_class(config, adapter).from_config(config, **options)
        shapes = {name: part.shape for name, part in skeleton.named_parameters(remove_duplicate=False)}
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        of_ends = [f"{name}.weight" for end in ends for name, module in skeleton.named_modules() if module is end]
        tied = of_ends if ends[0].weight is ends[1].weight else []
        before = config.get_text_config().vocab_size
        rows, deltas = adapter.rows(before), dict[str, Callable[[], Tensor]]()
        if rows == before and _is_plain(adapter):
            wholes, deltas = _updates(skeleton, adapter, shapes)
            apart = bool({*wholes, *deltas}.intersection(tied))
        else:
            loading = LoadSettings(trust_remote_code=trust_remote_code)
            network = merged(load_model(model, loading, choose_hardware(cpu=True)))
            apart = bool(tied) and not network.config.tie_word_embeddings
            # A tied head is left out here, since it is the embeddings.
            wholes = {name: part.detach for name, part in network.named_parameters()}

    merge = Merge({}, len(adapter.tensors), (tied[0], tied[1]) if apart else None, rows if rows != before else None)
    if tied:
        known = next(stored[bare_name(name)] for name in tied if bare_name(name) in stored)
        if not apart and tied[0] in wholes:
            wholes[tied[1]] = wholes[tied[0]]
        stored = {bare_name(name): known for name in tied} | stored
    for kind, makers in (("whole", wholes), ("delta", deltas)):
        for name, make in makers.items():
            if name not in shapes:
                raise TiltyardError(f"{model.name} adds {name}, which its base has no place for. Use it as an adapter.")
            for place, piece in _on_disk(skeleton, name, shapes[name], make, stored).items():
                setattr(merge.changes.setdefault(place, Change()), kind, piece)
    return merge


def _is_plain(adapter: Adapter) -> bool:
    """Whether each tensor is a factor of an update to the base as it is stored, or replaces one of the base's."""
    config = adapter.config
    if config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian"):
        return False
    if any(getattr(config, name, None) for name in ("use_dora", "use_qalora", "layer_replication", "lora_bias")):
        return False
    # Names in an older layout are PEFT's to translate.
    return not any(_NOT_PLAIN.search(name) for name in adapter.tensors)


def _updates(skeleton: Any, adapter: Adapter, shapes: dict[str, torch.Size]) -> tuple[_Makers, _Makers]:
    """(the tensors that it saved outright, the updates that it adds)."""
    saved, loaded = adapter.tensors, _attach(skeleton, adapter)
    wholes: _Makers = {}
    used = set()
    for key, tensor in saved.items():
        name = key.removeprefix(_WRAPPER).replace(".base_layer.", ".")
        if name in shapes:
            wholes[name] = partial(torch.clone, tensor)
            used.add(key)
    deltas: _Makers = {}
    for path, layer in loaded.named_modules():
        if isinstance(layer, LoraLayer) and not layer.lora_variant:
            name = path.removeprefix(_WRAPPER).replace(".base_layer", "")
            deltas[f"{name}.{getattr(layer, 'parameter_name', 'weight')}"] = partial(layer.get_delta_weight, "default")
            parts = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
            used.update(f"{path}.{part}" for part in parts)
    expected = get_peft_model_state_dict(loaded, save_embedding_layers=False).keys()
    adapter.require_applied([*saved.keys() - used], [key for key in expected - saved.keys() if "lora_" in key])
    return wholes, deltas


def _attach(skeleton: Any, adapter: Adapter) -> Any:
    """PEFT works out each update, so that ranks, scalings and transposes mean what they do in training."""
    with warnings.catch_warnings(action="ignore"):
        loaded = get_peft_model(skeleton, adapter.config, low_cpu_mem_usage=True)
        for name, module in loaded.named_modules():
            if "lora_" in name.rpartition(".")[2]:
                module.to_empty(device="cpu")
        lora = {key: tensor.float() for key, tensor in adapter.tensors.items()}
        set_peft_model_state_dict(loaded, lora)
        for module in loaded.modules():
            if isinstance(module, LoraLayer) and hasattr(module, "parameter_name"):
                # An update to fused experts is moved to its parameter's device, so that must be a real one.
                holder = module.get_base_layer()
                shape = getattr(holder, module.parameter_name).shape
                setattr(holder, module.parameter_name, torch.nn.Parameter(torch.zeros(()).expand(shape), False))
    return loaded


@lru_cache(maxsize=2)
def _pieces(skeleton: Any, name: str, make: Callable[[], Tensor]) -> dict[str, Tensor]:
    return dict(revert_weight_conversion(skeleton, {name: make()}))


def _on_disk(
    skeleton: Any, name: str, shape: torch.Size, make: Callable[[], Tensor], stored: dict[str, Stored]
) -> dict[str, Callable[[], Tensor]]:
    """Experts that are one tensor in memory may be many on disk."""

    def fits(key: str, size: torch.Size) -> bool:
        return bare_name(key) in stored and stored[bare_name(key)].shape == tuple(size)

    if fits(name, shape):
        return {bare_name(name): make}
    pieces = revert_weight_conversion(skeleton, {name: torch.empty(shape, device="meta")})
    if not all(fits(key, piece.shape) for key, piece in pieces.items()):
        raise TiltyardError(
            f"The adapter changes {name}, which matches no tensor of the base. Check --base and --genesis."
        )
    return {bare_name(key): partial(lambda key: _pieces(skeleton, name, make)[key], key) for key in pieces}
