"""Plan how an adapter changes each tensor of its base model on disk.

The plan holds functions that compute tensors on demand. A plain LoRA's updates are computed one at a time from a
skeleton, a model on the meta device that has shapes and no weights, so the base is never loaded whole. PEFT merges
any other kind of adapter in memory.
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
from tiltyard.exporting.shards import StoredTensor, bare_name
from tiltyard.models.adapters import Adapter, merged, model_class
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import explained, load_config, load_model
from tiltyard.models.locate import ModelRef
from tiltyard.models.settings import LoadSettings
from tiltyard.models.stock import build_from_config, import_bitsandbytes

LazyTensor = Callable[[], Tensor]

_PEFT_PREFIX = "base_model.model."
_LORA_FACTORS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
_LORA_VARIANTS = ("use_dora", "use_qalora", "layer_replication", "lora_bias")
# The tensors of trainable tokens, and names in an older layout, which only PEFT can translate.
_NEEDS_PEFT = re.compile(r"token_adapter|language_model\.model\.|experts\.\d")


@dataclass
class TensorChange:
    """What an adapter does to one tensor of the base."""

    replacement: LazyTensor | None = None
    """A tensor that the adapter saved whole, which takes the place of the base's."""
    delta: LazyTensor | None = None
    """An update that is added to the replacement, or else to the base's tensor."""

    def apply(self, base: Tensor) -> Tensor:
        """Return the changed tensor, in fp32."""
        start = self.replacement() if self.replacement else base
        start = start.float()
        return start + self.delta() if self.delta else start


@dataclass
class MergePlan:
    """Everything that an adapter changes in its base."""

    changes: dict[str, TensorChange]
    """By bare tensor name."""
    applied: int = 0
    """How many tensors the adapter holds."""
    untied: tuple[str, str] | None = None
    """The names of the embedding and the head, if the base ties them and the adapter trained them apart."""
    resized_vocab: int | None = None
    """How many tokens the embeddings hold, if the adapter resized them."""


def plan_merge(model: ModelRef, stored: dict[str, StoredTensor], trust_remote_code: bool) -> MergePlan:
    """Return the changes that the adapter `model` makes to `stored`, the base's tensors by bare name.

    Fails unless every tensor of the adapter has a place there.
    """
    with explained(model):
        adapter = Adapter(model)
        config = load_config(model, trust_remote_code)
        with torch.device("meta"):
            options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
            skeleton = build_from_config(model_class(config, adapter), config, **options)
        shapes = {name: parameter.shape for name, parameter in skeleton.named_parameters(remove_duplicate=False)}
        tied_names = _tied_weight_names(skeleton)
        base_vocab = config.get_text_config().vocab_size
        adapter_vocab = adapter.rows(base_vocab)

        if adapter_vocab == base_vocab and _is_plain_lora(adapter):
            replacements, deltas = _lora_changes(skeleton, adapter, shapes)
            untied = any(name in replacements or name in deltas for name in tied_names)
        else:
            load_settings = LoadSettings(trust_remote_code=trust_remote_code)
            network = merged(load_model(model, load_settings, choose_hardware(cpu=True)))
            untied = bool(tied_names) and not network.config.tie_word_embeddings
            # A tied head is left out here, since it is the embeddings.
            replacements = {name: parameter.detach for name, parameter in network.named_parameters()}
            deltas = {}

    plan = MergePlan(changes={}, applied=len(adapter.tensors))
    if adapter_vocab != base_vocab:
        plan.resized_vocab = adapter_vocab
    if tied_names:
        embedding_name, head_name = tied_names[:2]
        if untied:
            plan.untied = (embedding_name, head_name)
        elif embedding_name in replacements:
            replacements[head_name] = replacements[embedding_name]
        # The base may store only one of a tied pair, which then stands for both.
        shared = next(stored[bare_name(name)] for name in tied_names if bare_name(name) in stored)
        stored = {bare_name(name): shared for name in tied_names} | stored

    def stored_pieces(name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name not in shapes:
            raise TiltyardError(f"{model.name} adds {name}, which its base has no place for. Use it as an adapter.")
        return _split_as_stored(skeleton, name, shapes[name], tensor, stored)

    for name, replacement in replacements.items():
        for stored_name, piece in stored_pieces(name, replacement).items():
            plan.changes.setdefault(stored_name, TensorChange()).replacement = piece
    for name, delta in deltas.items():
        for stored_name, piece in stored_pieces(name, delta).items():
            plan.changes.setdefault(stored_name, TensorChange()).delta = piece
    return plan


def _tied_weight_names(skeleton: Any) -> list[str]:
    """Return the names of the embedding's weight and the head's, in that order, or none if they are not tied."""
    embedding = skeleton.get_input_embeddings()
    head = skeleton.get_output_embeddings()
    if embedding.weight is not head.weight:
        return []
    names = []
    for layer in (embedding, head):
        names += [f"{name}.weight" for name, module in skeleton.named_modules() if module is layer]
    return names


def _is_plain_lora(adapter: Adapter) -> bool:
    """Return whether each tensor is a factor of an update to the base as stored, or replaces one of the base's."""
    config = adapter.config
    # Other initialisations, such as PiSSA, also change the base's weights.
    if config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian"):
        return False
    if any(getattr(config, option, None) for option in _LORA_VARIANTS):
        return False
    return not any(_NEEDS_PEFT.search(name) for name in adapter.tensors)


def _lora_changes(
    skeleton: Any, adapter: Adapter, shapes: dict[str, torch.Size]
) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    """Return the tensors that a plain LoRA saved whole, and the updates that it adds, each by parameter name."""
    saved = adapter.tensors
    peft_model = _attach_adapter(skeleton, adapter)
    used_keys = set()

    replacements: dict[str, LazyTensor] = {}
    for key, tensor in saved.items():
        name = key.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")
        if name in shapes:
            replacements[name] = partial(torch.clone, tensor)
            used_keys.add(key)

    deltas: dict[str, LazyTensor] = {}
    for path, layer in peft_model.named_modules():
        if isinstance(layer, LoraLayer) and not layer.lora_variant:
            module_name = path.removeprefix(_PEFT_PREFIX).replace(".base_layer", "")
            parameter_name = getattr(layer, "parameter_name", "weight")
            deltas[f"{module_name}.{parameter_name}"] = partial(layer.get_delta_weight, "default")
            used_keys.update(f"{path}.{factor}" for factor in _LORA_FACTORS)

    expected_keys = get_peft_model_state_dict(peft_model, save_embedding_layers=False).keys()
    unused_keys = list(saved.keys() - used_keys)
    missing_keys = [key for key in expected_keys - saved.keys() if "lora_" in key]
    adapter.require_applied(unused_keys, missing_keys)
    return replacements, deltas


def _attach_adapter(skeleton: Any, adapter: Adapter) -> Any:
    """Return the skeleton as a PEFT model, in which only the adapter's tensors hold real values.

    PEFT then computes each update, so that ranks, scalings and transposes mean what they do in training.
    """
    with warnings.catch_warnings(action="ignore"):
        import_bitsandbytes()
        peft_model = get_peft_model(skeleton, adapter.config, low_cpu_mem_usage=True)
        for name, module in peft_model.named_modules():
            if "lora_" in name.rpartition(".")[2]:
                module.to_empty(device="cpu")
        fp32_tensors = {key: tensor.float() for key, tensor in adapter.tensors.items()}
        set_peft_model_state_dict(peft_model, fp32_tensors)
        for module in peft_model.modules():
            if isinstance(module, LoraLayer) and hasattr(module, "parameter_name"):
                # An update to fused experts is moved to its parameter's device, so that must be a real one.
                # An expanded zero has the right shape, and takes no memory.
                experts = module.get_base_layer()
                shape = getattr(experts, module.parameter_name).shape
                placeholder = torch.nn.Parameter(torch.zeros(()).expand(shape), requires_grad=False)
                setattr(experts, module.parameter_name, placeholder)
    return peft_model


def _split_as_stored(
    skeleton: Any, name: str, shape: torch.Size, tensor: LazyTensor, stored: dict[str, StoredTensor]
) -> dict[str, LazyTensor]:
    """Return a parameter as the pieces in which the base stores it, by bare name.

    Most parameters are one piece, but experts that are one tensor in memory may be many on disk.
    """

    def is_stored(key: str, size: torch.Size) -> bool:
        return bare_name(key) in stored and stored[bare_name(key)].shape == tuple(size)

    def compute_piece(key: str) -> Tensor:
        return _compute_pieces(skeleton, name, tensor)[key]

    if is_stored(name, shape):
        return {bare_name(name): tensor}
    empty_pieces = revert_weight_conversion(skeleton, {name: torch.empty(shape, device="meta")})
    if not all(is_stored(key, piece.shape) for key, piece in empty_pieces.items()):
        raise TiltyardError(
            f"The adapter changes {name}, which matches no tensor of the base. Check --base and --genesis."
        )
    return {bare_name(key): partial(compute_piece, key) for key in empty_pieces}


@lru_cache(maxsize=2)
def _compute_pieces(skeleton: Any, name: str, tensor: LazyTensor) -> dict[str, Tensor]:
    """Compute a fused parameter and split it. A layer's experts have two, whose pieces are asked for in turn."""
    return dict(revert_weight_conversion(skeleton, {name: tensor()}))
