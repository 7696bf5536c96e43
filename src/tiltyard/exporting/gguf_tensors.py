"""Convert transformers' tensors to llama.cpp's names, and to the layouts that it computes with.

Most tensors are only renamed. The exceptions are experts, which are stacked, and a few conventions of each family.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tiltyard.core.errors import TiltyardError, require
from tiltyard.exporting.shards import StoredTensor, by_bare_name

TensorLoader = Callable[[StoredTensor], Tensor]

# A vision tower, a head for speculative decoding, and the rotary tables that old checkpoints store.
_UNUSED = re.compile(r"(visual|vision_tower|multi_modal_projector|mtp)\..*|.*\.inv_freq")
_SINGLE_EXPERT = re.compile(r"(?P<block>.*\.experts)\.(?P<number>\d+)\.(?P<weight>.*)")
# llama.cpp recognises the 27B models by their depth.
_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62


def convert_tensors(
    stored: dict[str, StoredTensor], config: Any, architecture: str, load: TensorLoader
) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of the GGUF file with its name, reading the stored ones through `load` as they are needed."""
    gguf = require("gguf", "gguf")
    architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers)
    for name, tensor in _load_with_stacked_experts(by_bare_name(stored), config, load):
        if architecture in ("llama", "smollm3"):
            tensor = _convert_llama(name, tensor, config)
        elif architecture.startswith("gemma"):
            tensor = _convert_gemma(name, tensor, config)
        elif architecture.startswith("qwen35"):
            name, tensor = _convert_qwen35(name, tensor, config)
        full_name = name if name.startswith("lm_head") else f"model.{name}"
        gguf_name = name_map.get_name(full_name, try_suffixes=(".weight", ".bias"))
        if not gguf_name:
            raise TiltyardError(f"GGUF has no place for the tensor {name}. Export without --gguf.")
        yield gguf_name, tensor
    yield from _rope_scaling_tensors(config)


def full_attention_rope(config: Any) -> dict[str, Any]:
    """Return the rotary parameters of the layers with full attention. In most models, all layers share them."""
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def head_size(config: Any) -> int:
    """Return the number of dimensions in one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _load_with_stacked_experts(
    stored: dict[str, StoredTensor], config: Any, load: TensorLoader
) -> Iterator[tuple[str, Tensor]]:
    """Yield the text model's tensors by bare name.

    A layer's experts become three tensors (gate, up and down) of shape (experts, out, in), whether they are stored one
    by one or fused.
    """
    for name, stored_tensor in stored.items():
        is_tied_head = name == "lm_head.weight" and config.tie_word_embeddings
        if is_tied_head or _UNUSED.fullmatch(name):
            continue
        expert = _SINGLE_EXPERT.fullmatch(name)
        if expert:
            if expert["number"] == "0":  # The first expert brings all the others with it.
                block, weight = expert.group("block", "weight")
                experts = [stored[f"{block}.{number}.{weight}"] for number in range(config.num_experts)]
                yield f"{block}.{weight}", torch.stack([load(each_expert) for each_expert in experts])
        elif name.endswith("experts.gate_up_proj"):
            for projection, half in zip(("gate", "up"), load(stored_tensor).chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{projection}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", load(stored_tensor)
        else:
            yield name, load(stored_tensor)


def _rope_scaling_tensors(config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the rotary scalings that GGUF stores as tensors, each of shape (rotary dimensions / 2,)."""
    rope_type = full_attention_rope(config)["rope_type"]
    if rope_type == "longrope":
        for length in ("long", "short"):
            factors = config.rope_parameters[f"{length}_factor"]
            yield f"rope_factors_{length}.weight", torch.tensor(factors).float()
    elif rope_type == "llama3":
        # This scaling is stored as what each frequency is divided by.
        scaled_frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        count = len(scaled_frequencies)
        frequencies = config.rope_parameters["rope_theta"] ** -(torch.arange(count) / count)
        yield "rope_freqs.weight", frequencies / scaled_frequencies


def _module_name(tensor_name: str) -> str:
    """Return `q_proj` for `layers.0.self_attn.q_proj.weight`."""
    return tensor_name.split(".")[-2]


def _convert_llama(name: str, tensor: Tensor, config: Any) -> Tensor:
    """Interleave the two halves of each query head and key head, along the tensor's first dimension.

    transformers rotates each half of a head against the other, and llama.cpp's Llama rotates neighbours.
    """
    head_counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    heads = head_counts.get(_module_name(name))
    if not heads:
        return tensor
    halves = tensor.unflatten(0, (heads, 2, -1))  # (heads, 2, head size / 2, ...)
    return halves.transpose(1, 2).flatten(0, 2)


def _convert_gemma(name: str, tensor: Tensor, config: Any) -> Tensor:
    """Add one to a norm's scale, which Gemma stores less one, and rescale the queries.

    llama.cpp guesses the scale of attention from the model's size, so the queries make up for a wrong guess.
    """
    if name.endswith("norm.weight"):
        tensor = tensor + 1
    is_gemma2 = config.model_type == "gemma2"
    # Gemma 3 normalises its queries after the projection, which would undo a scale that was put there.
    last_query_module = "q_proj" if is_gemma2 else "q_norm"
    if _module_name(name) != last_query_module:
        return tensor
    is_27b = config.num_hidden_layers == (_GEMMA2_27B_LAYERS if is_gemma2 else _GEMMA3_27B_LAYERS)
    guessed_scalar = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return tensor * (guessed_scalar / config.query_pre_attn_scalar) ** 0.5


def _convert_qwen35(name: str, tensor: Tensor, config: Any) -> tuple[str, Tensor]:
    """Return a Qwen3.5 tensor's name and values as llama.cpp wants them.

    A norm's scale is stored less one, except inside linear attention. There, transformers groups the value heads by
    their key head, and llama.cpp takes one from each group in turn.
    """
    if ".linear_attn." not in name:
        if name.endswith("norm.weight"):
            tensor = tensor + 1
        return name, tensor

    key_heads = config.linear_num_key_heads
    values_per_key = config.linear_num_value_heads // key_heads

    def reorder_value_heads(values: Tensor, dim: int = 0) -> Tensor:
        grouped = values.unflatten(dim, (key_heads, values_per_key, -1))
        return grouped.transpose(dim, dim + 1).flatten(dim, dim + 2)

    match name.partition(".linear_attn.")[2]:
        case "in_proj_qkv.weight" | "conv1d.weight":
            values_start = 2 * key_heads * config.linear_key_head_dim  # The queries and the keys come first.
            reordered = torch.cat([tensor[:values_start], reorder_value_heads(tensor[values_start:])])
            return name, reordered.flatten(start_dim=1)
        case "out_proj.weight":
            return name, reorder_value_heads(tensor, dim=1)
        case "A_log":
            return name, -reorder_value_heads(tensor).exp()
        case "norm.weight":
            return name, tensor
    return name.replace("dt_bias", "dt_proj.bias"), reorder_value_heads(tensor)
