"""transformers' tensors under llama.cpp's names, and in the layouts that it computes with."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tiltyard.core.errors import TiltyardError, require
from tiltyard.shipping.shards import Stored, bare_name

Load = Callable[[Stored], Tensor]
# A vision tower, a head for speculative decoding, and the rotary tables that old checkpoints store.
_UNUSED = re.compile(r"(visual|vision_tower|multi_modal_projector|mtp)\..*|.*\.inv_freq")
_EXPERT = re.compile(r"(?P<block>.*\.experts)\.(?P<number>\d+)\.(?P<part>.*)")


def converted(stored: dict[str, Stored], config: Any, architecture: str, load: Load) -> Iterator[tuple[str, Tensor]]:
    gguf = require("gguf", "gguf")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _stacked({bare_name(name): one for name, one in stored.items()}, config, load):
        if architecture in ("llama", "smollm3"):
            tensor = _paired(name, tensor, config)
        elif architecture.startswith("gemma"):
            tensor = _of_gemma(name, tensor, config)
        elif architecture.startswith("qwen35"):
            name, tensor = _hybrid(name, tensor, config)
        known = names.get_name(name if name.startswith("lm_head") else f"model.{name}", (".weight", ".bias"))
        if not known:
            raise TiltyardError(f"GGUF has no place for the tensor {name}. Export without --gguf.")
        yield known, tensor
    for length in ("long", "short") if global_rope(config)["rope_type"] == "longrope" else ():
        yield f"rope_factors_{length}.weight", torch.tensor(config.rope_parameters[f"{length}_factor"]).float()
    if global_rope(config)["rope_type"] == "llama3":  # Stored as what each frequency is divided by.
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        yield (
            "rope_freqs.weight",
            config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled,
        )


def global_rope(config: Any) -> dict[str, Any]:
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _of_gemma(name: str, tensor: Tensor, config: Any) -> Tensor:
    """A norm's scale is stored less one. llama.cpp guesses the scale of attention, so the queries make up for that."""
    tensor, second = tensor + 1 if name.endswith("norm.weight") else tensor, config.model_type == "gemma2"
    largest = config.num_hidden_layers == (46 if second else 62)
    guessed = config.hidden_size // config.num_attention_heads if largest else head_size(config)
    scaled = name.split(".")[-2] == ("q_proj" if second else "q_norm")
    return tensor * (guessed / config.query_pre_attn_scalar) ** 0.5 if scaled else tensor


def _stacked(stored: dict[str, Stored], config: Any, load: Load) -> Iterator[tuple[str, Tensor]]:
    """A layer's experts as three tensors, whether they are stored one by one or fused."""
    for name, one in stored.items():
        if _UNUSED.fullmatch(name) or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        if expert := _EXPERT.fullmatch(name):
            if expert["number"] == "0":
                parts = (stored[f"{expert['block']}.{at}.{expert['part']}"] for at in range(config.num_experts))
                yield f"{expert['block']}.{expert['part']}", torch.stack([load(part) for part in parts])
        elif name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), load(one).chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield f"{name}.weight" if name.endswith("experts.down_proj") else name, load(one)


def _paired(name: str, tensor: Tensor, config: Any) -> Tensor:
    """transformers rotates each half of a head against the other, and llama.cpp's Llama rotates neighbours."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(name.split(".")[-2])
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else tensor


def _hybrid(name: str, tensor: Tensor, config: Any) -> tuple[str, Tensor]:
    """Qwen3.5 stores a norm's scale less one, and groups value heads by key head where llama.cpp deals them out."""
    if ".linear_attn." not in name:
        return name, tensor + 1 if name.endswith("norm.weight") else tensor
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def dealt(part: Tensor, axis: int = 0) -> Tensor:
        return part.unflatten(axis, (keys, values // keys, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)

    match name.partition(".linear_attn.")[2]:
        case "in_proj_qkv.weight" | "conv1d.weight":
            start = 2 * keys * config.linear_key_head_dim
            return name, torch.cat([tensor[:start], dealt(tensor[start:])]).flatten(1)
        case "out_proj.weight":
            return name, dealt(tensor, 1)
        case "A_log":
            return name, -dealt(tensor).exp()
        case "norm.weight":
            return name, tensor
    return name.replace("dt_bias", "dt_proj.bias"), dealt(tensor)
