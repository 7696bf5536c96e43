"""Create, count, save and load an entry: the model folder that the challenge takes.

An entry must load without Tiltyard, under transformers 4.4x and 5, so the model's code is copied into it.
"""

import io
import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tiltyard.chess.models.model import BoardConfig, BoardModel
from tiltyard.chess.models.squares import SquaresConfig, SquaresModel
from tiltyard.chess.models.tokenizer import SPECIAL_TOKENS
from tiltyard.chess.settings import TrainSettings
from tiltyard.core import safe_files
from tiltyard.core.console import silence_transformers
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.migrations.chess import is_added_weight
from tiltyard.core.storage import write_text
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.stock import load_pretrained

silence_transformers()

# What an entry holds besides the files of any other run.
ENTRY_FILES = ("model.py", "vocab.json", "pytorch_model.bin")
_FORMAT = 2
_MODEL_CLASSES = {model.config_class.model_type: model for model in (BoardModel, SquaresModel)}
# The line of the printed budget under which each top-level module is counted.
_BUDGET_LINES = {
    # The board and squares models.
    "memory": "square memory",
    "last_ply": "move and board input",
    "board": "move and board input",
    "cells": "move and board input",
    "places": "move and board input",
    "piece_squares": "move and board input",
    "blocks": "blocks",
    "opacity": "blocks",
    "head": "move head",
    "repetition": "move head",
    "ending": "promotion and check",
    "promotion": "promotion and check",
    "rules": "legality head",
    "value": "value head",
    # The template.
    "wte": "tokens (tied to the head)",
    "wpe": "positions",
    "h": "blocks",
    "ln_f": "last norm",
}


def new_model(settings: TrainSettings, vocab_size: int) -> Any:
    """Return the preset's model, with seeded random weights. Only the template reads `vocab_size`."""
    torch.manual_seed(settings.seed)
    shape = {"n_embd": settings.width, "n_layer": settings.layers, "n_head": settings.heads, "n_inner": settings.mlp}
    if settings.preset == "board":
        # It has no table of positions, so a generous limit costs nothing.
        return BoardModel(BoardConfig(**shape, n_ctx=8 * max(settings.context, 256)))
    if settings.preset == "squares":
        # A game cut short would lose its set-up, so the limit is past any game's length.
        return SquaresModel(SquaresConfig(**shape, n_ctx=2**16))

    # The template's architecture is GPT-2's, weight for weight, but for the exact GELU and an unscaled initialisation.
    tokens_per_move = 4 if settings.tokenizer == "spelled" else 1
    length = settings.context * tokens_per_move
    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, **tokens, n_positions=length, n_ctx=length, activation_function="gelu"))
    for name, weight in model.named_parameters():
        if name.endswith("c_proj.weight"):
            torch.nn.init.normal_(weight, std=0.02)
    return model


def parameter_budget(model: Any) -> dict[str, int]:
    """Return the number of parameters in each part of a model. Tied weights count once, as they do in the arena."""
    counts: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        module_name = name.split(".")[1]
        counts[_BUDGET_LINES[module_name]] += weight.numel()
    return dict(counts)


def code_files(model: Any) -> tuple[str, ...]:
    """Return the names of the source files that a board or squares model needs. The last defines its class."""
    return ("model.py", "squares.py") if isinstance(model, SquaresModel) else ("model.py",)


def save_entry(model: Any, tokenizer: Tokenizer, folder: Path, weights: str = "safetensors") -> None:
    """Write an entry into `folder`, with its weights as "safetensors" or "bin".

    The files are written by hand, since each major version of transformers saves some that the other cannot load.
    """
    with safe_files.scratch(folder) as staging:
        _write_weights(model, staging, weights)
        _write_config_and_code(model, staging)
        _write_tokenizer(tokenizer, staging)
        safe_files.install(staging, folder, [folder / name for name in (*ENTRY_FILES, "model.safetensors")])


def _write_weights(model: Any, folder: Path, weights: str) -> None:
    tensors = {name: weight.detach().cpu().contiguous() for name, weight in model.named_parameters()}
    if weights == "bin":
        pickled = io.BytesIO()  # Given a path, torch reports a full disk as an "unexpected pos".
        torch.save(tensors, pickled)
        (folder / "pytorch_model.bin").write_bytes(pickled.getvalue())
    else:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _write_config_and_code(model: Any, folder: Path) -> None:
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "dtype"}
    config["architectures"] = [type(model).__name__]
    config["tiltyard_format"] = _FORMAT
    if isinstance(model, BoardModel):
        for name in code_files(model):
            shutil.copyfile(Path(__file__).with_name(name), folder / name)
        module = Path(code_files(model)[-1]).stem
        config["auto_map"] = {
            "AutoConfig": f"{module}.{model.config_class.__name__}",
            "AutoModelForCausalLM": f"{module}.{type(model).__name__}",
        }
    _write_json(folder / "config.json", config)


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    vocabulary = dict(sorted(tokenizer.get_vocab().items(), key=lambda token_and_id: token_and_id[1]))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **SPECIAL_TOKENS,
        "clean_up_tokenization_spaces": False,
        "truncation_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_text(folder / "tokenizer.json", tokenizer.to_str(pretty=True))
    _write_json(folder / "vocab.json", vocabulary)
    _write_json(folder / "tokenizer_config.json", config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def load_entry(entry: ModelRef, trust_remote_code: bool) -> tuple[Any, Any]:
    """Return an entry's model and tokenizer. Tiltyard's own entries run this package's code, never their copy of it."""
    config = read_json(entry.folder / "config.json")
    if config.get("tiltyard_format", 0) > _FORMAT:
        raise TiltyardError(f"{entry.name} was written by a newer Tiltyard. Upgrade to open it.")

    model_class: Any = _MODEL_CLASSES.get(str(config.get("model_type")))
    tokenizer_class: Any = PreTrainedTokenizerFast
    trust = {}
    if model_class is None:
        if "auto_map" in config and not trust_remote_code:
            raise TiltyardError(f"{entry.name} brings its own Python code. Read it, then pass --trust-remote-code.")
        model_class = AutoModelForCausalLM
        tokenizer_class = AutoTokenizer
        trust = {"trust_remote_code": trust_remote_code}

    try:
        model, report = load_pretrained(model_class, entry.folder, dtype=torch.float32, **trust)
        tokenizer = tokenizer_class.from_pretrained(entry.folder, **trust)
    except Exception as error:  # An entry's own code may raise anything.
        raise TiltyardError(
            f"{entry.name} does not load as a challenge entry: {first_line(error)}. "
            "It needs config.json, weights and a tokenizer that transformers' Auto classes can read."
        ) from error
    for name in sorted(report["missing_keys"]):
        if not is_added_weight(name, config.get("tiltyard_format", _FORMAT)):
            raise TiltyardError(f"{entry.name} lacks the weight {name}. Save or fetch it again.")
        torch.nn.init.zeros_(model.get_parameter(name))
    if not tokenizer.bos_token:
        raise TiltyardError(f"{entry.name} has no bos_token, which opens every prompt. Add one to its tokenizer.")
    return model.eval(), tokenizer
