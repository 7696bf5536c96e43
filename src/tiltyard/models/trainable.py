"""Load a language model for training, and choose which weights will train: a LoRA adapter's, or all of them."""

import re
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line, suggest
from tiltyard.models.adapters import merged
from tiltyard.models.hardware import Hardware
from tiltyard.models.load import load_model
from tiltyard.models.locate import ModelRef
from tiltyard.models.settings import AdapterSettings, LoadSettings
from tiltyard.models.stock import import_bitsandbytes
from tiltyard.models.tokens import initialise_rows, is_untrained, trainable_token_indices
from tiltyard.models.vision import vision_parameters

# PEFT's name for every linear layer but the head.
_ALL_LINEAR = "all-linear"
# Mamba's kernels read this layer's weight directly, and so would bypass an adapter.
_STATE_SPACE = re.compile(r"\.(mamba|mixer)\.out_proj$")
# The first number in a module's name is its layer.
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def load_trainable(
    model: ModelRef,
    load: LoadSettings,
    adapter: AdapterSettings,
    hardware: Hardware,
    seed: int,
    loaded: Any = None,
    added: dict[int, list[int]] | None = None,
    terminator: tuple[int, str] | None = None,
    images: bool = False,
) -> Any:
    """Return a model in evaluation mode, in which just the weights to train require gradients.

    Those are fp32 whatever the compute type, because small updates to bf16 weights round away. `loaded` is the model if
    it is in memory already. A new adapter also trains the rows of the `added` tokens and, if the model never learnt it,
    of the `terminator`, which is an id and its text. With `images`, the vision tower is loaded too, and stays frozen.
    """
    if adapter.full and load.load_in_4bit:
        raise TiltyardError("4-bit weights cannot be trained. Train a LoRA adapter on them, or load them in full.")
    if added and model.base and not adapter.full:
        raise TiltyardError(f"--add-tokens needs a new adapter. Export {model.name}, and train on the export.")

    dtype = torch.float32 if adapter.full else None
    network = loaded or load_model(model, load, hardware, dtype, images)
    if adapter.full and model.base:
        network = merged(network)
    if added:
        initialise_rows(network, added)

    if adapter.full:
        network.requires_grad_(True)
        if images:
            for parameter in vision_parameters(network):
                parameter.requires_grad_(False)
    else:
        if model.base:
            say(f"Continuing the adapter in {model.name}, with the rank and targets that it has.")
        else:
            tokens = _tokens_to_train(network, added, terminator)
            torch.manual_seed(seed)
            network = _add_lora(network, adapter, tokens)
        network.active_peft_config.base_model_name_or_path = model.weights.repository
        network.active_peft_config.revision = model.weights.commit

    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return network.eval()


def _tokens_to_train(network: Any, added: dict[int, list[int]] | None, terminator: tuple[int, str] | None) -> list[int]:
    tokens = set(added or ())
    if terminator:
        terminator_id, terminator_text = terminator
        if is_untrained(network, terminator_id):
            say(f"Note: the model never learnt {terminator_text}, which ends an answer, so that token is trained too.")
            tokens.add(terminator_id)
    return sorted(tokens)


def _add_lora(network: Any, settings: AdapterSettings, tokens: list[int]) -> Any:
    """Return `network` with a new LoRA adapter, which also trains the rows of `tokens`."""
    alpha = settings.lora_alpha
    config = LoraConfig(
        r=settings.lora_r,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        target_modules=_target_modules(network, settings),
        trainable_token_indices=trainable_token_indices(network, tokens) if tokens else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        task_type="CAUSAL_LM",
    )
    import_bitsandbytes()
    try:
        return get_peft_model(network, config)
    except ValueError as error:
        raise TiltyardError(f"--lora-targets: {first_line(error)[:200]}. Name linear layers.") from error


def _target_modules(network: Any, settings: AdapterSettings) -> str | list[str]:
    """Return PEFT's setting of that name, from `--lora-targets` and `--lora-layers`."""
    names = settings.lora_targets.replace(",", " ").split()
    targets: str | list[str]
    if names == [_ALL_LINEAR]:
        targets = _all_text_layers(network)
    else:
        for name in names:
            _require_adaptable(network, name)
        targets = names
    if not settings.lora_layers:
        return targets

    layer_count = network.config.get_text_config().num_hidden_layers
    if settings.lora_layers > layer_count:
        raise TiltyardError(f"--lora-layers: the model has only {layer_count} layers. Lower it, or leave it out.")
    return _in_upper_layers(network, targets, first_layer=layer_count - settings.lora_layers)


def _require_adaptable(network: Any, target: str) -> None:
    """Raise if `target` names no module, or one whose weights are tied."""
    matches = [module for name, module in network.named_modules() if _is_named(name, target)]
    if not matches:
        known = {name.rpartition(".")[2] for name in _linear_layers(network)}
        raise TiltyardError(f"--lora-targets: the model has no module {target!r}. {suggest(target, known)}")
    embedding = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if embedding.weight is head.weight and (embedding in matches or head in matches):
        raise TiltyardError(
            f"--lora-targets: {target} shares its weights between the embedding and the head, and an adapter "
            "would pull them apart. Leave it out, or use --full, which keeps them tied."
        )


def _all_text_layers(network: Any) -> str | list[str]:
    """Return PEFT's `all-linear`, less any image or sound tower, and less the state-space layers that PEFT refuses."""
    text_model = network.get_decoder() if network.config.sub_configs else network
    text_modules = set(text_model.modules())
    head = network.get_output_embeddings()
    layers = {name: module for name, module in _linear_layers(network).items() if module is not head}
    wanted = [name for name, module in layers.items() if module in text_modules and not _STATE_SPACE.search(name)]
    return _ALL_LINEAR if len(wanted) == len(layers) else wanted


def _in_upper_layers(network: Any, targets: str | list[str], first_layer: int) -> list[str]:
    """Return the full names of the decoder's linear layers that `targets` names, from `first_layer` up."""
    decoder_modules = set(network.get_decoder().modules())
    names = []
    for name, module in _linear_layers(network).items():
        is_target = targets == _ALL_LINEAR or any(_is_named(name, target) for target in targets)
        layer = _LAYER_NUMBER.search(name)
        if module in decoder_modules and is_target and layer and int(layer[1]) >= first_layer:
            names.append(name)
    return names


def _linear_layers(network: Any) -> dict[str, Any]:
    """Return the linear layers by name. GPT-2's `Conv1D` is one, with its weight transposed."""
    return {name: module for name, module in network.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}


def _is_named(full_name: str, target: str) -> bool:
    """Return whether `target` is the last part, or parts, of a module's dotted name."""
    return f".{full_name}".endswith(f".{target}")
