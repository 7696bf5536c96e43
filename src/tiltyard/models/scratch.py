"""Build a language model from scratch, for pretraining: its config, its tokenizer and its random weights.

The default architecture is a Llama whose depth, heads and MLP all follow from its width. So one number, `--params`,
chooses a model.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3Config,
)

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.hardware import Hardware
from tiltyard.models.stock import build_from_config

POSITIONS = 2048
_LARGE_WIDTHS = (*range(256, 1024, 64), *range(1024, 8193, 256))
_WIDTHS = {"llama": (32, 64, 96, 128, 192, *_LARGE_WIDTHS), "qwen3": (*range(32, 256, 32), *_LARGE_WIDTHS)}
# The MLP's width and the vocabulary's size are multiples of these.
_MLP_MULTIPLE = 32
_VOCABULARY_MULTIPLE = 256
# A model may have this many times the parameters that were asked for.
_MAX_OVERSHOOT = 1.25
# For each parameter: its weight, its gradient and the optimizer's two moments, all in fp32.
_TRAINING_BYTES = 16

Shape = Callable[..., Any]
"""A family of configs, such as `llama`: a function of a width and, optionally, of the MLP's width."""


def llama(width: int = 512, mlp_width: int | None = None) -> Any:
    """Return the config of a Llama of this width.

    The default is 512 wide, with 8 layers, 8 heads, 4 key-value heads and an MLP of 1,376. Other widths scale that.
    """
    head_width = 64 if width >= 256 else 32
    heads = width // head_width
    return LlamaConfig(
        hidden_size=width,
        num_hidden_layers=max(2, round(8 * (width / 512) ** (2 / 3))),
        num_attention_heads=heads,
        num_key_value_heads=heads if heads % 2 else heads // 2,
        intermediate_size=mlp_width or math.ceil(width * 8 / 3 / _MLP_MULTIPLE) * _MLP_MULTIPLE,
        max_position_embeddings=POSITIONS,
        tie_word_embeddings=True,
    )


def qwen3(width: int = 512, mlp_width: int | None = None) -> Any:
    """Return the config of a Qwen3 of this width, which is a Llama that normalises its queries and keys.

    Every head has keys of its own, and its slow rotary frequencies are slower than usual, as `induction.py` needs.
    """
    head_width = 64 if width >= 256 else 32
    return Qwen3Config(
        hidden_size=width,
        num_hidden_layers=max(2, round(8 * (width / 512) ** 0.45)),
        num_attention_heads=width // head_width,
        num_key_value_heads=width // head_width,
        head_dim=head_width,
        intermediate_size=mlp_width or math.ceil(width * 8 / 3 / _MLP_MULTIPLE) * _MLP_MULTIPLE,
        max_position_embeddings=POSITIONS,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        tie_word_embeddings=True,
    )


def config_of_size(parameters: int, vocabulary: int, shape: Shape = llama) -> Any:
    """Return a config with about so many parameters: that of the nearest width, with its MLP resized to fit."""
    nearest = _nearest_config(parameters, vocabulary, shape)
    width = nearest.hidden_size
    missing_parameters = parameters - _parameter_count(nearest, vocabulary)
    # Each unit of the MLP has a row in three matrices of every layer.
    missing_units = missing_parameters / (3 * width * nearest.num_hidden_layers)
    mlp_width = round((nearest.intermediate_size + missing_units) / _MLP_MULTIPLE) * _MLP_MULTIPLE
    config = shape(width, mlp_width=max(width, mlp_width))
    if _parameter_count(config, vocabulary) > _MAX_OVERSHOOT * parameters:
        raise TiltyardError(
            f"A vocabulary of {vocabulary:,} tokens does not fit in {parameters:,} parameters. "
            "Raise --params, or use a smaller vocabulary."
        )
    return config


def vocabulary_within(parameters: int, shape: Shape = llama, share: float = 0.25) -> int:
    """Return the largest vocabulary whose embeddings take no more than this `share` of the parameters."""
    width = _nearest_config(parameters * (1 - share), 0, shape).hidden_size
    tokens = parameters * share / width
    return int(tokens // _VOCABULARY_MULTIPLE * _VOCABULARY_MULTIPLE)


def _nearest_config(parameters: float, vocabulary: int, shape: Shape) -> Any:
    def log_distance(config: Any) -> float:
        return abs(math.log(_parameter_count(config, vocabulary) / parameters))

    return min(map(shape, _WIDTHS[shape.__name__]), key=log_distance)


def _parameter_count(config: Any, vocabulary: int) -> int:
    """Return the size of a Llama with tied embeddings. Every weight is counted in rows as wide as the model."""
    attention_rows = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    mlp_rows = 3 * config.intermediate_size
    layer_rows = attention_rows + mlp_rows + 2  # A layer has two norms, and one more follows the last.
    return int(config.hidden_size * (config.num_hidden_layers * layer_rows + vocabulary + 1))


def read_config(source: str | Path | dict[str, Any]) -> Any:
    """Return the config that `--config` names: a dict, a JSON file, a model folder or a Hub id."""
    with _explained("--config", remedy="Give a JSON file with a model_type, a model folder or a Hub id."):
        if not isinstance(source, dict):
            path = Path(source).expanduser()
            if path.suffix.lower() != ".json" and not path.is_file():
                return AutoConfig.from_pretrained(path if path.exists() else source, trust_remote_code=False)
            source = json.loads(path.read_bytes())
        assert isinstance(source, dict) and "model_type" in source, "it names no model_type"
        return AutoConfig.for_model(**deepcopy(source))


def read_tokenizer(source: str | Path, end: str) -> Any:
    """Return the tokenizer that `--tokenizer` names: a tokenizer.json, a folder or a Hub id.

    One that has no end-of-text token is given `end`.
    """
    path = Path(source).expanduser()
    with _explained(f"--tokenizer {source}", remedy="Give a tokenizer.json, a folder that holds one, or a Hub id."):
        if not path.is_file():
            tokenizer = AutoTokenizer.from_pretrained(path if path.exists() else source, trust_remote_code=False)
        elif path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        else:
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        assert tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids, "it has no vocabulary"
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": end})
    return tokenizer


def as_reloaded(tokenizer: Any, config: Any) -> Any:
    """Return the tokenizer as it will load from the saved model, so that training sees the tokens that users will.

    Beside some configs, AutoTokenizer splits text by that family's rules and not by those in the file.
    """
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        reloaded = AutoTokenizer.from_pretrained(folder, config=config)
    reloaded.backend_tokenizer.no_truncation()
    reloaded.backend_tokenizer.no_padding()
    return reloaded


def set_special_tokens(config: Any, tokenizer: Any) -> None:
    """Give a config the tokenizer's vocabulary and special tokens, whatever it said before."""
    config.vocab_size = len(tokenizer)
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id


def new_model(config: Any, hardware: Hardware, seed: int, shares: int = 1) -> Any:
    """Return a model with random fp32 weights.

    `shares` is the number of ranks that it will be sharded among. With several, it stays in main memory until then.
    """
    # A padding index would freeze that token's embedding, and it is often the end-of-text token.
    config.pad_token_id = None
    vars(config).pop("quantization_config", None)

    _require_room_to_train(config, hardware, shares)
    torch.manual_seed(seed)
    network = build_from_config(AutoModelForCausalLM, config, dtype=torch.float32, trust_remote_code=False)
    return network.to(hardware.device if shares == 1 else "cpu").eval()


def _require_room_to_train(config: Any, hardware: Hardware, shares: int) -> None:
    """Raise before any weight is allocated if the weights and the optimizer's state cannot fit."""
    remedy = "Check that it describes a causal language model."
    with _explained("The model's config", remedy), torch.device("meta"):
        size = build_from_config(AutoModelForCausalLM, deepcopy(config), trust_remote_code=False).num_parameters()
    needed_bytes = size * _TRAINING_BYTES / shares
    if needed_bytes > hardware.free_memory():
        raise TiltyardError(
            f"Training {size:,} parameters takes at least {needed_bytes / 1e9:,.1f} GB, and "
            f"{hardware.free_memory() / 1e9:,.1f} GB are free. Choose a smaller model with --params."
        )


@contextmanager
def _explained(subject: str, remedy: str) -> Iterator[None]:
    """Turn any error into a `TiltyardError` about `subject`, since transformers refuses a file in many ways."""
    try:
        yield
    except Exception as error:
        raise TiltyardError(f"{subject} does not load: {first_line(error)[:300]}. {remedy}") from error
