"""Tiny models and rows, built on the spot, and plain references to compare with."""

import json

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.probe import probed
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate
from tiltyard.models.settings import AdapterSettings, LoadSettings
from tiltyard.models.trainable import load_trainable

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = "user\nassistant\nsystem\nWhat is the sum of one and two? The answer is three. Say the word yes or no.\n\n\n"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 2048}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
ARCHITECTURES = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}),
    "sliding": ("mistral", GROUPED | {"sliding_window": 12}),
    "experts": ("qwen3_moe", GROUPED | EXPERTS),
    "hybrid": ("qwen3_5_text", GROUPED | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
    "scaled": ("granite", GROUPED | {"logits_scaling": 3.0}),
}


def make_tokenizer(template=CHATML, bos=False, corpus=CORPUS, special=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", *special]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=marks, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([corpus], trainer)
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    end = "<|im_end|>" if template else "<|endoftext|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token=end, bos_token="<s>" if bos else None, chat_template=template
    )


def save_model(folder, architecture="llama", tokenizer=None, dtype=torch.float32, seed=0, shard="1GB", **changes):
    tokenizer = tokenizer or make_tokenizer()
    kind, sizes = ARCHITECTURES[architecture]
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    # Weights this large make the output depend on the context, so that a leak between rows shows.
    config = AutoConfig.for_model(kind, **(sizes | ids | {"initializer_range": 0.2} | changes))
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def save_encoder(folder, kind="bert", auto_class=AutoModel, **changes):
    """Save an encoder whose tokenizer marks texts and pairs as BERT's does. `auto_class` may give it a head."""
    core = make_tokenizer(None, special=["[CLS]", "[SEP]"]).backend_tokenizer
    marks = [("[CLS]", 4), ("[SEP]", 5)]
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    tokens = {"pad_token": "<|im_start|>", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **tokens)
    sizes = SMALL | {"vocab_size": len(tokenizer), "max_position_embeddings": 130, "initializer_range": 0.2}
    sizes |= {"pad_token_id": 0 if "bert" in kind and "roberta" not in kind else 1}
    sizes |= {"hidden_dim": 48} if kind == "distilbert" else {}
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(kind, **(sizes | changes))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_model(folder, full=False, precision="fp32", cpu=True, **adapter):
    """An adapter starts as no change at all, which would hide half of its gradients, so it is nudged."""
    hardware = choose_hardware(cpu, precision)
    network = load_trainable(
        locate(folder), LoadSettings(), AdapterSettings(full=full, lora_r=4, **adapter), hardware, 0
    )
    for name, part in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(part, std=0.02)
    return probed(network, hardware)


def forest(seed=0, length=30):
    """Branches that fork at several depths, with a duplicate, a prefix of another, and an untrained stretch."""
    draw = np.random.default_rng(seed)
    trunk, limb = draw.integers(4, 256, length // 3), draw.integers(4, 256, length // 3)
    tails = [draw.integers(4, 256, size) for size in (length // 3, 3, 1, 7)]
    branches = [Branch.of(trunk, [*limb, *tails[0]]), Branch.of([*trunk, *limb], tails[1]), Branch.of(trunk, tails[2])]
    branches += [Branch.of([], tails[3]), branches[1], Branch.of(trunk[:2], trunk[2:])]
    branches[0].trained[len(trunk) + 2 : len(trunk) + 5] = False
    return branches


def plain_logprobs(model, branch, temperature=1.0):
    """One row through the stock forward pass."""
    ids = torch.tensor(branch.ids, dtype=torch.long, device=model.device)
    logprobs = (model(input_ids=ids[None]).logits[0, :-1].float() / temperature).log_softmax(-1)
    return logprobs.gather(-1, ids[1:, None])[:, 0][torch.tensor(branch.trained[1:])]


def gradients(module, loss):
    named = {name: part for name, part in module.named_parameters() if part.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))


def sums(count=24):
    return [
        {"prompt": f"What is {at} and {at % 5}?", "answer": f"{'The answer is ' * (at % 3)}{at + at % 5}"}
        for at in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def column(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def grpo_config(model, out):
    trainer = {"learning_rate": 1e-2, "warmup_steps": 0, "report_to": "none", "bf16": False, "cpu": True}
    return {
        "model": {"name": str(model), "use_lora_adapters": True, "lora_r": 4},
        "trainer": trainer | {"output_dir": str(out), "logging_steps": 0, "sanity_log_examples": 1},
        "data": {"provider": sums(40), "holdout": 0},
        "generation": {"max_completion_length": 6},
        "rewards": {"functions": ["tiny:low_tokens"]},
    }


def sampled(model, prompts, seeds, sampling, rows=None):
    """The token ids of each prompt's answer, in order."""
    requests = [Request(prompt, seed, sampling) for prompt, seed in zip(prompts, seeds, strict=True)]
    return [[token.id for token in tokens] for _, tokens in sorted(complete(Sampler(model, rows), requests))]
