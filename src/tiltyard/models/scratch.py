"""A new language model: its shape, its tokenizer's files and its random weights."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.hardware import Hardware
from tiltyard.models.stock import build_from_config

POSITIONS = 2048
_WIDTHS = (32, 64, 96, 128, 192, *range(256, 1024, 64), *range(1024, 8193, 256))
# Weights, gradients and two moments, all in fp32.
_TRAINING_BYTES = 16


def llama(width: int = 512, inner: int | None = None) -> Any:
    """The default is 512 wide, with 8 layers, 8 heads, 4 key-value heads and an MLP of 1,376. The rest scale it."""
    heads = width // (64 if width >= 256 else 32)
    return LlamaConfig(
        hidden_size=width,
        num_hidden_layers=max(2, round(8 * (width / 512) ** (2 / 3))),
        num_attention_heads=heads,
        num_key_value_heads=heads if heads % 2 else heads // 2,
        intermediate_size=inner or math.ceil(width * 8 / 3 / 32) * 32,
        max_position_embeddings=POSITIONS,
        tie_word_embeddings=True,
    )


def _count(config: Any, vocabulary: int) -> int:
    width, heads = config.hidden_size, config.num_attention_heads + config.num_key_value_heads
    layer = 2 * heads * config.head_dim + 3 * config.intermediate_size + 2
    return int(width * (config.num_hidden_layers * layer + vocabulary + 1))


def _nearest(parameters: float, vocabulary: int) -> Any:
    return min(map(llama, _WIDTHS), key=lambda config: abs(math.log(_count(config, vocabulary) / parameters)))


def vocabulary_within(parameters: int) -> int:
    """The most tokens whose embeddings leave three quarters of the parameters to the layers."""
    return int(parameters / 4 / _nearest(parameters * 3 / 4, 0).hidden_size // 256 * 256)


def llama_of_size(parameters: int, vocabulary: int) -> Any:
    """The nearest width, with the MLP stretched to make up the difference."""
    near = _nearest(parameters, vocabulary)
    missing = (parameters - _count(near, vocabulary)) / (3 * near.hidden_size * near.num_hidden_layers)
    config = llama(near.hidden_size, max(near.hidden_size, round((near.intermediate_size + missing) / 32) * 32))
    if _count(config, vocabulary) > 1.25 * parameters:
        raise TiltyardError(
            f"A vocabulary of {vocabulary:,} tokens does not fit in {parameters:,} parameters. "
            "Raise --params, or use a smaller vocabulary."
        )
    return config


@contextmanager
def _blamed(flag: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers refuses a file in many ways.
        raise TiltyardError(f"{flag} does not load: {first_line(error)[:300]}. {remedy}") from error


def read_config(source: str | Path | dict[str, Any]) -> Any:
    """From a dict, a JSON file, a model folder or a Hub id."""
    with _blamed("--config", "Give a JSON file with a model_type, a model folder or a Hub id."):
        if not isinstance(source, dict):
            path = Path(source).expanduser()
            if path.suffix.lower() != ".json" and not path.is_file():
                return AutoConfig.from_pretrained(path if path.exists() else source, trust_remote_code=False)
            source = json.loads(path.read_bytes())
        assert isinstance(source, dict) and "model_type" in source, "it names no model_type"
        return AutoConfig.for_model(**deepcopy(source))


def read_tokenizer(source: str | Path, end: str) -> Any:
    """From a tokenizer.json, a folder or a Hub id. One with no end-of-text token is given `end`."""
    path = Path(source).expanduser()
    with _blamed(f"--tokenizer {source}", "Give a tokenizer.json, a folder that holds one, or a Hub id."):
        if path.is_file() and not (path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists()):
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            where = path.parent if path.is_file() else path if path.exists() else source
            tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=False)
        assert tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids, "it has no vocabulary"
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": end})
    return tokenizer


def as_reloaded(tokenizer: Any, config: Any) -> Any:
    """Beside some configs, AutoTokenizer splits text by that family's rules. Training must see what users will."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        reloaded = AutoTokenizer.from_pretrained(folder, config=config)
    reloaded.backend_tokenizer.no_truncation()
    reloaded.backend_tokenizer.no_padding()
    return reloaded


def new_model(config: Any, tokenizer: Any, hardware: Hardware, seed: int, shares: int = 1) -> Any:
    """Random fp32 weights, with the tokenizer's vocabulary whatever the config said.

    With several `shares`, it stays in main memory until it is split.
    """
    config.vocab_size, config.quantization_config = len(tokenizer), None
    del config.quantization_config
    for name in ("bos_token_id", "eos_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    # A padding index would freeze that token's embedding, and it is often the end-of-text token.
    config.pad_token_id = None
    with _blamed("The model's config", "Check that it describes a causal language model."), torch.device("meta"):
        size = build_from_config(AutoModelForCausalLM, deepcopy(config), trust_remote_code=False).num_parameters()
    if (needed := size * _TRAINING_BYTES / shares) > hardware.free_memory():
        raise TiltyardError(
            f"Training {size:,} parameters takes at least {needed / 1e9:,.1f} GB, and "
            f"{hardware.free_memory() / 1e9:,.1f} GB are free. Choose a smaller model with --params."
        )
    torch.manual_seed(seed)
    network = build_from_config(AutoModelForCausalLM, config, dtype=torch.float32, trust_remote_code=False)
    return network.to(hardware.device if shares == 1 else "cpu").eval()
