"""Every family in use, as the sizes of a tiny model for its real config class."""

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WINDOW = {"sliding_window": 12}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = tiny.ARCHITECTURES["hybrid"][1]
ROUTED = tiny.EXPERTS | {"norm_topk_prob": True}
PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", WINDOW),
    "Ministral 3": ("ministral3", WINDOW),
    "Qwen 2": ("qwen2", MIXED | {"use_sliding_window": True}),
    "Qwen 2 mixture": ("qwen2_moe", ROUTED | {"shared_expert_intermediate_size": 16}),
    "Qwen 3": ("qwen3", MIXED | {"use_sliding_window": True}),
    "Qwen 3 mixture": ("qwen3_moe", ROUTED),
    "Qwen 3.5": ("qwen3_5_text", HYBRID),
    "Qwen 3.5 mixture": ("qwen3_5_moe_text", HYBRID | tiny.EXPERTS | {"shared_expert_intermediate_size": 16}),
    "Gemma 2": ("gemma2", WINDOW),
    "Gemma 3": ("gemma3_text", WINDOW | {"num_hidden_layers": 6}),
    "Gemma 4": ("gemma4_text", WINDOW | PER_LAYER | SHARED_KEYS),
    "Phi-3 and 4": ("phi3", WINDOW | {"partial_rotary_factor": 0.75}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4}),
    "OLMo 2": ("olmo2", {}),
    "OLMo 3": ("olmo3", MIXED),
    "Granite": ("granite", {"logits_scaling": 3.0}),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "Falcon-H1": ("falcon_h1", MAMBA),
    "gpt-oss": ("gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "GPT-2": ("gpt2", tiny.ARCHITECTURES["gpt2"][1]),
}
TOWER = tiny.SMALL | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}


def text_config(name, tokenizer):
    kind, sizes = FAMILIES[name]
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    sizes = ({} if kind == "gpt2" else tiny.GROUPED) | ids | {"pad_token_id": 0, "initializer_range": 0.2} | sizes
    return AutoConfig.for_model(kind, **sizes)


def save_family(name, folder):
    """Ministral 3 is published with an image tower around it."""
    tokenizer = tiny.make_tokenizer()
    config, kind = text_config(name, tokenizer), AutoModelForCausalLM
    if name == "Ministral 3":
        parts = {"text_config": config, "vision_config": TOWER | {"head_dim": 8}, "tie_word_embeddings": False}
        config, kind = AutoConfig.for_model("mistral3", **parts, image_token_index=3), AutoModelForImageTextToText
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return kind
