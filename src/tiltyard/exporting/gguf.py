"""Write a model as one GGUF file, which llama.cpp and Ollama serve.

A GGUF file is a header of metadata followed by the tensors. This module refuses the models that llama.cpp would compute
differently, and writes the architecture's metadata and the file. `gguf_vocabulary.py` adds the tokenizer, and
`gguf_tensors.py` converts the tensors. Throughout, `config` is the transformers config of the text model.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError, require
from tiltyard.exporting.gguf_tensors import convert_tensors, full_attention_rope, head_size
from tiltyard.exporting.gguf_vocabulary import PromptFormat, add_vocabulary
from tiltyard.exporting.shards import StoredTensor, stored_tensors

# transformers' model types, and llama.cpp's names for them.
_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "smollm3": "smollm3",
}
# YaRN scaling is written only if it has no parameters but these.
_PLAIN_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
# In Gemma, every nth layer has full attention. In SmolLM3, every nth layer has no rotary embedding.
_GEMMA_FULL_ATTENTION_INTERVALS = {"gemma2": 2, "gemma3_text": 6}
_SMOLLM3_NO_ROPE_INTERVAL = 4
# Routers and convolutions are small, and llama.cpp wants them exact.
_FP32_TENSORS = ("ffn_gate_inp", "ssm_conv1d")
# Q8_0 quantises a row in blocks of this many values.
_QUANTISATION_BLOCK = 32
# llama.cpp always caps Gemma 2's logits, so no cap is written as one that is never reached.
_NO_SOFTCAP = 1e4
_DEFAULT_MROPE_SECTIONS = [11, 11, 10]


def require_convertible(config: Any) -> None:
    """Fail if llama.cpp would compute this model in another way than transformers does."""
    require("gguf", "gguf")
    if config.model_type not in _ARCHITECTURES:
        raise TiltyardError(
            "--gguf writes Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 2 and 3, Phi-3 and 4, and SmolLM3, and this "
            f"one is {config.model_type}. Export without it, and give the folder to llama.cpp's convert_hf_to_gguf.py."
        )
    if config.model_type.startswith("gemma"):
        has_usual_activation = config.hidden_activation == "gelu_pytorch_tanh"
    else:
        has_usual_activation = config.hidden_act == "silu"
    has_dense_layers = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1
    unsupported_features = {
        "its kind of rotary scaling": not _has_supported_rope(config),
        "another activation than its family has": not has_usual_activation,
        "attention in both directions": getattr(config, "use_bidirectional_attention", False),
        "quantised weights": getattr(config, "quantization_config", None),
        "expert weights that are not normalised": not getattr(config, "norm_topk_prob", True),
        "dense layers among its experts": has_dense_layers,
        "biases in Qwen3's attention": config.model_type.startswith("qwen3") and config.attention_bias,
        "an irregular order of layers": _has_irregular_layers(config),
    }
    for feature, is_present in unsupported_features.items():
        if is_present:
            raise TiltyardError(f"--gguf cannot write a model with {feature}. Export without it.")


def _has_supported_rope(config: Any) -> bool:
    rope = full_attention_rope(config)
    if rope["rope_type"] == "yarn":
        return rope.keys() <= _PLAIN_YARN_KEYS
    if config.model_type == "phi3":
        return rope["rope_type"] in ("default", "longrope")
    return rope["rope_type"] in ("default", "linear", "llama3")


def _has_irregular_layers(config: Any) -> bool:
    """Return whether the kinds of layer come in another order than is usual in the family.

    llama.cpp knows at which layers each family differs, and reads no list of them.
    """
    layer_count = config.num_hidden_layers
    if config.model_type in _GEMMA_FULL_ATTENTION_INTERVALS:
        interval = _GEMMA_FULL_ATTENTION_INTERVALS[config.model_type]
        return _full_attention_mask(config) != _every_nth(interval, layer_count)
    if config.model_type == "smollm3":
        # Despite its name, `no_rope_layers` holds 1 for a layer that has the rotary embedding.
        without_rope = [not has_rope for has_rope in config.no_rope_layers]
        return without_rope != _every_nth(_SMOLLM3_NO_ROPE_INTERVAL, layer_count)
    return "linear_attention" in _layer_types(config) and not _full_attention_interval(config)


def _layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def _full_attention_mask(config: Any) -> list[bool]:
    return [layer_type == "full_attention" for layer_type in _layer_types(config)]


def _every_nth(interval: int, layer_count: int) -> list[bool]:
    """Return a mask over the layers that is true at the end of each interval."""
    return [number % interval == 0 for number in range(1, layer_count + 1)]


def _full_attention_interval(config: Any) -> int | None:
    """Return n if exactly every nth layer has full attention, and otherwise None."""
    mask = _full_attention_mask(config)
    first = mask.index(True) if any(mask) else len(mask)
    interval = first + 1
    return interval if mask == _every_nth(interval, len(mask)) else None


def served_context(config: Any) -> int:
    """Return the longest context in which llama.cpp computes what transformers does."""
    limits = [config.max_position_embeddings]

    # llama.cpp gives only Gemma a sliding window. A config with no list of layers has its window in all of them.
    layer_types = _layer_types(config)
    has_sliding_layers = not layer_types or "sliding_attention" in layer_types
    window = getattr(config, "sliding_window", None)
    if window and has_sliding_layers and "gemma" not in config.model_type:
        limits.append(window)

    # llama.cpp chooses between Phi's short and long rotary factors by the size of the context, and not of the text.
    rope = full_attention_rope(config)
    if rope["rope_type"] == "longrope" and rope["original_max_position_embeddings"]:
        limits.append(rope["original_max_position_embeddings"])
    return int(min(limits))


def write_gguf(folder: Path, config: Any, prompt_format: PromptFormat, gguf_type: str, model_name: str) -> Path:
    """Convert the safetensors in `folder`, a tensor at a time, and return the new file. `gguf_type` is F16 or Q8_0."""
    gguf = require("gguf", "gguf")
    architecture = _ARCHITECTURES[config.model_type]
    path = folder / f"model-{gguf_type}.gguf"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(model_name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config)
    _add_rope(writer, config, gguf)
    add_vocabulary(writer, prompt_format, config.vocab_size)

    # The header lists every tensor, so a first pass finds their shapes without reading them.
    stored = stored_tensors(folder)
    storage_types = {}
    for name, tensor in convert_tensors(stored, config, architecture, load=_load_shape_only):
        storage_types[name] = gguf.GGMLQuantizationType[_storage_type(name, tensor, gguf_type)]
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, storage_types[name])
        byte_count = int(np.prod(byte_shape))
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), byte_count, storage_types[name])

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("gguf", len(storage_types)) as advance:
            for name, tensor in convert_tensors(stored, config, architecture, load=_load_in_fp16_range):
                _write_tensor(writer, gguf.quantize(tensor.contiguous().numpy(), storage_types[name]))
                advance()
    finally:
        writer.close()
    return path


def _storage_type(name: str, tensor: Tensor, gguf_type: str) -> str:
    """Return the type in which one tensor of a `gguf_type` file is stored."""
    if tensor.ndim == 1 or any(part in name for part in _FP32_TENSORS):
        return "F32"
    if tensor.shape[-1] % _QUANTISATION_BLOCK:
        return "F16"
    return gguf_type


def _load_shape_only(stored: StoredTensor) -> Tensor:
    return torch.empty(stored.shape, device="meta")


def _load_in_fp16_range(stored: StoredTensor) -> Tensor:
    """Return a tensor in fp32, and fail if F16 could not hold its values."""
    tensor = stored.load().float()
    in_range = tensor.abs().max() <= torch.finfo(torch.float16).max  # This is false for NaN too.
    if not in_range:
        raise TiltyardError(f"{stored.name} holds NaN, or numbers too large for F16. Train again at a lower rate.")
    return tensor


def _write_tensor(writer: Any, data: np.ndarray) -> None:
    """Write a tensor's bytes at the next aligned place.

    The writer's own method uses numpy's `tofile`, which reports nothing when its last few kilobytes do not fit on the
    disk. That would ship a damaged model.
    """
    (file,) = writer.fout
    writer.write_padding(file, file.tell())
    file.write(np.ascontiguousarray(data).data)
    writer.write_padding(file, data.nbytes)


def _add_architecture(writer: Any, config: Any) -> None:
    """Add the model's dimensions to the header, and then those that only some families have."""
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(served_context(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if hasattr(config, "intermediate_size"):
        writer.add_feed_forward_length(config.intermediate_size)

    if config.model_type.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
    final_softcap = getattr(config, "final_logit_softcapping", None)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_SOFTCAP)
        writer.add_final_logit_softcapping(final_softcap or _NO_SOFTCAP)
    elif final_softcap:
        writer.add_final_logit_softcapping(final_softcap)

    if "moe" in config.model_type:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)

    if config.model_type.startswith("qwen3_5"):
        # llama.cpp describes linear attention with the keys of a state-space model.
        writer.add_full_attention_interval(_full_attention_interval(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)


def _add_rope(writer: Any, config: Any, gguf: Any) -> None:
    """Add the rotary embedding's parameters to the header."""
    rope = full_attention_rope(config)
    rotary_dimensions = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotary_dimensions)
    if config.model_type.startswith("qwen3_5"):
        # llama.cpp wants four sections. For text, every section holds the same position.
        sections = rope.get("mrope_section", _DEFAULT_MROPE_SECTIONS)
        writer.add_rope_dimension_sections([*sections, 0][:4])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type == "gemma3_text":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if rope["rope_type"] == "longrope":
        _, attention_factor = ROPE_INIT_FUNCTIONS["longrope"](config)
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(attention_factor)
