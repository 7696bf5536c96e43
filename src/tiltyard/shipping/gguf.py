"""Write a model as one GGUF file, which llama.cpp and Ollama serve."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError, require
from tiltyard.shipping.gguf_tensors import converted, global_rope, head_size
from tiltyard.shipping.gguf_vocabulary import Serving, add_vocabulary
from tiltyard.shipping.shards import Stored, stored_tensors

# transformers' model types, and llama.cpp's names for them.
_ARCHITECTURES = {
    **{"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"},
    **{"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"},
    **{"gemma2": "gemma2", "gemma3_text": "gemma3", "phi3": "phi3", "smollm3": "smollm3"},
}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
# Routers and convolutions are small, and llama.cpp wants them exact.
_EXACT = ("ffn_gate_inp", "ssm_conv1d")


def require_convertible(config: Any) -> None:
    """Refuse what llama.cpp would compute in another way. `config` is the text model's."""
    require("gguf", "gguf")
    if config.model_type not in _ARCHITECTURES:
        raise TiltyardError(
            "--gguf writes Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 2 and 3, Phi-3 and 4, and SmolLM3, and this "
            f"one is {config.model_type}. Export without it, and give the folder to llama.cpp's convert_hf_to_gguf.py."
        )
    rope, gemma = global_rope(config), config.model_type.startswith("gemma")
    plain_yarn = rope["rope_type"] == "yarn" and rope.keys() <= _ROPE_KEYS
    scalings = ("default", "longrope") if config.model_type == "phi3" else ("default", "linear", "llama3")
    activation = config.hidden_activation if gemma else config.hidden_act
    oddities = {
        "its kind of rotary scaling": rope["rope_type"] not in scalings and not plain_yarn,
        "another activation than its family has": activation != ("gelu_pytorch_tanh" if gemma else "silu"),
        "attention in both directions": getattr(config, "use_bidirectional_attention", False),
        "quantised weights": getattr(config, "quantization_config", None),
        "expert weights that are not normalised": not getattr(config, "norm_topk_prob", True),
        "dense layers among its experts": getattr(config, "mlp_only_layers", None)
        or getattr(config, "decoder_sparse_step", 1) != 1,
        "biases in Qwen3's attention": config.model_type.startswith("qwen3") and config.attention_bias,
        "an irregular order of layers": _is_irregular(config),
    }
    if found := [name for name, present in oddities.items() if present]:
        raise TiltyardError(f"--gguf cannot write a model with {found[0]}. Export without it.")


def _is_irregular(config: Any) -> bool:
    """llama.cpp knows at which layers each family differs, and reads no list of them."""
    layers = range(1, config.num_hidden_layers + 1)
    if period := {"gemma2": 2, "gemma3_text": 6}.get(config.model_type):
        return [kind == "full_attention" for kind in _kinds(config)] != [at % period == 0 for at in layers]
    if config.model_type == "smollm3":
        return [not rotates for rotates in config.no_rope_layers] != [at % 4 == 0 for at in layers]
    return "linear_attention" in _kinds(config) and not _attention_interval(config)


def write_gguf(folder: Path, config: Any, serving: Serving, kind: str, name: str) -> Path:
    """Convert the safetensors in `folder`, a tensor at a time. `kind` is F16 or Q8_0."""
    gguf = require("gguf", "gguf")
    architecture, path = _ARCHITECTURES[config.model_type], folder / f"model-{kind}.gguf"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_rope(writer, config, gguf)
    add_vocabulary(writer, serving, config.vocab_size)

    # The header lists every tensor, so a first pass finds their shapes without reading them.
    stored, types = stored_tensors(folder), {}
    for key, tensor in converted(stored, config, architecture, lambda one: torch.empty(one.shape, device="meta")):
        exact = tensor.ndim == 1 or any(part in key for part in _EXACT)
        types[key] = gguf.GGMLQuantizationType["F32" if exact else "F16" if tensor.shape[-1] % 32 else kind]
        size = gguf.quant_shape_to_byte_shape(tensor.shape, types[key])
        writer.add_tensor_info(key, size, np.dtype(np.uint8), int(np.prod(size)), types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("gguf", len(types)) as advance:
            for key, tensor in converted(stored, config, architecture, _load):
                _write_tensor(writer, gguf.quantize(tensor.contiguous().numpy(), types[key]))
                advance()
    finally:
        writer.close()
    return path


def _write_tensor(writer: Any, data: np.ndarray) -> None:
    """Write a tensor's bytes at the next aligned place.

    The writer's own method uses numpy's `tofile`, which reports nothing when its last few kilobytes do not fit on the
    disk. That would ship a damaged model.
    """
    (file,) = writer.fout
    writer.write_padding(file, file.tell())
    file.write(np.ascontiguousarray(data).data)
    writer.write_padding(file, data.nbytes)


def _load(stored: Stored) -> Tensor:
    tensor = stored.load().float()
    if not tensor.abs().max() <= torch.finfo(torch.float16).max:
        raise TiltyardError(f"{stored.name} holds NaN, or numbers too large for F16. Train again at a lower rate.")
    return tensor


def served_context(config: Any) -> int:
    """llama.cpp gives only Gemma a sliding window, and picks Phi's rotary codes by the context and not the text."""
    slides = "sliding_attention" in (_kinds(config) or ["sliding_attention"]) and "gemma" not in config.model_type
    window, rope = getattr(config, "sliding_window", None) if slides else None, global_rope(config)
    short = rope["rope_type"] == "longrope" and rope["original_max_position_embeddings"]
    return int(min(config.max_position_embeddings, window or 2**31, short or 2**31))


def _kinds(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def _attention_interval(config: Any) -> int | None:
    """n, if exactly every nth layer has full attention."""
    full = [kind == "full_attention" for kind in _kinds(config)]
    interval = [*full, True].index(True) + 1
    return interval if full == [(at + 1) % interval == 0 for at in range(len(full))] else None


def _add_shape(writer: Any, config: Any) -> None:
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
    if config.model_type == "gemma2":  # llama.cpp always caps these, so no cap is written as a far one.
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 1e4)
    if cap := getattr(config, "final_logit_softcapping", None) or (config.model_type == "gemma2" and 1e4):
        writer.add_final_logit_softcapping(cap)
    if "moe" in config.model_type:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if config.model_type.startswith("qwen3_5"):
        writer.add_full_attention_interval(_attention_interval(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)


def _add_rope(writer: Any, config: Any, gguf: Any) -> None:
    rope = global_rope(config)
    rotated = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotated)
    if config.model_type.startswith("qwen3_5"):  # For text, every section holds the same position.
        writer.add_rope_dimension_sections([*rope.get("mrope_section", [11, 11, 10]), 0][:4])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type == "gemma3_text":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
