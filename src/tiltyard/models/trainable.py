"""Choose which weights of a model will train: an adapter's, or all of them."""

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
from tiltyard.models.tokens import has_twin, start_rows, trainable_rows
from tiltyard.models.vision import tower

# Mamba's kernels read this layer's weight directly, and so would pass an adapter by.
_STATE_SPACE = re.compile(r"\.(mamba|mixer)\.out_proj$")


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
    """Trainable weights are fp32 whatever the compute type: small updates to bf16 weights round away.

    A new adapter also trains the rows of the `added` tokens, and the `terminator`'s if it needs that. With
    `images`, the tower is loaded too, and stays frozen.
    """
    if adapter.full and load.load_in_4bit:
        raise TiltyardError("4-bit weights cannot be trained. Train a LoRA adapter on them, or load them in full.")
    if added and model.base and not adapter.full:
        raise TiltyardError(f"--add-tokens needs a new adapter. Export {model.name}, and train on the export.")
    network = loaded or load_model(model, load, hardware, torch.float32 if adapter.full else None, images)
    network = merged(network) if adapter.full and model.base else network
    if added:
        start_rows(network, added)
    if adapter.full:
        network.requires_grad_(True)
        for part in tower(network) if images else ():
            part.requires_grad_(False)
    elif model.base:
        say(f"Continuing the adapter in {model.name}, with the rank and targets that it has.")
    else:
        rows = {*(added or ())}
        if terminator and has_twin(network, terminator[0]):
            say(f"Note: the model never learnt {terminator[1]}, which ends an answer, so that token is trained too.")
            rows.add(terminator[0])
        torch.manual_seed(seed)
        network = _add_lora(network, adapter, sorted(rows))
    if not adapter.full:
        config = network.active_peft_config
        config.base_model_name_or_path, config.revision = model.weights.repository, model.weights.commit
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return network.eval()


def _text_layers(network: Any) -> str | list[str]:
    """PEFT's `all-linear`, less an image or sound tower, and less the state-space layers that it refuses."""
    inside = {*network.get_decoder().modules()} if network.config.sub_configs else {*network.modules()}
    linear = {name: part for name, part in network.named_modules() if isinstance(part, torch.nn.Linear | Conv1D)}
    names = [name for name, part in linear.items() if part is not network.get_output_embeddings()]
    wanted = [name for name in names if linear[name] in inside and not _STATE_SPACE.search(name)]
    return "all-linear" if wanted == names else wanted


def _upper(network: Any, wanted: str | list[str], first: int) -> list[str]:
    """The full names of the `wanted` modules, from layer `first` on. A name's first number is its layer."""
    inside = {*network.get_decoder().modules()}
    return [
        name
        for name, part in network.named_modules()
        if part in inside and isinstance(part, torch.nn.Linear | Conv1D)
        if wanted == "all-linear" or any(f".{name}".endswith(f".{target}") for target in wanted)
        if (number := re.search(r"\.(\d+)\.", name)) and int(number[1]) >= first
    ]


def _add_lora(network: Any, settings: AdapterSettings, rows: list[int]) -> Any:
    targets = settings.lora_targets.replace(",", " ").split()
    modules = dict(network.named_modules())
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    for target in targets if targets != ["all-linear"] else ():
        hits = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        if not hits:
            names = {
                name.rpartition(".")[2] for name, part in modules.items() if isinstance(part, torch.nn.Linear | Conv1D)
            }
            raise TiltyardError(f"--lora-targets: the model has no module {target!r}. {suggest(target, names)}")
        if embedding.weight is head.weight and (embedding in hits or head in hits):
            raise TiltyardError(
                f"--lora-targets: {target} shares its weights between the embedding and the head, and an adapter "
                "would pull them apart. Leave it out, or use --full, which keeps them tied."
            )
    count = network.config.get_text_config().num_hidden_layers
    if (settings.lora_layers or 0) > count:
        raise TiltyardError(f"--lora-layers: the model has only {count} layers. Lower it, or leave it out.")
    wanted = _text_layers(network) if targets == ["all-linear"] else targets
    config = LoraConfig(
        r=settings.lora_r,
        lora_alpha=int(settings.lora_alpha) if settings.lora_alpha % 1 == 0 else settings.lora_alpha,
        target_modules=_upper(network, wanted, count - settings.lora_layers) if settings.lora_layers else wanted,
        trainable_token_indices=trainable_rows(network, rows) if rows else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
        task_type="CAUSAL_LM",
    )
    import_bitsandbytes()
    try:
        return get_peft_model(network, config)
    except ValueError as error:
        raise TiltyardError(f"--lora-targets: {first_line(error)[:200]}. Name linear layers.") from error
