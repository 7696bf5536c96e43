"""A challenge entry: its model, its parameter budget, and a folder that transformers 4.4x and 5 load alone."""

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
from tiltyard.chess.models.tokenizer import SPECIAL
from tiltyard.chess.settings import TrainSettings
from tiltyard.core import owned
from tiltyard.core.console import silence_transformers
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.storage import write_text
from tiltyard.models.locate import Located, read_json

silence_transformers()

# What an entry holds besides the files of any other run.
OWN_FILES = ("model.py", "vocab.json", "pytorch_model.bin")
_MODELS = {model.config_class.model_type: model for model in (BoardModel, SquaresModel)}
_FORMAT = 1
# The arena keeps this many tokens free for a move.
ROOM_FOR_A_MOVE = 20
_PARTS = {
    **{"memory": "square memory", "last_ply": "move and board input", "board": "move and board input"},
    **{"blocks": "blocks", "head": "move head", "ending": "promotion and check"},
    **{"cells": "move and board input", "places": "move and board input", "opacity": "blocks"},
    **{"rules": "legality head", "value": "value head"},
    **{"wte": "tokens (tied to the head)", "wpe": "positions", "h": "blocks", "ln_f": "last norm"},
}


def new_model(settings: TrainSettings, vocabulary: int) -> Any:
    torch.manual_seed(settings.seed)
    shape = {"n_embd": settings.width, "n_layer": settings.layers, "n_head": settings.heads, "n_inner": settings.mlp}
    if settings.preset == "board":
        # It has no table of positions, so a generous limit costs nothing.
        return BoardModel(BoardConfig(**shape, n_ctx=8 * max(settings.context, 256)))
    if settings.preset == "squares":  # A game cut short would lose its set-up, so the limit is past any game's length.
        return SquaresModel(SquaresConfig(**shape, n_ctx=2**16))
    # The template's architecture is GPT-2's, weight for weight, but for the exact GELU and an unscaled start.
    length = settings.context * (4 if settings.tokenizer == "spelled" else 1)
    tokens = {"vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, **tokens, n_positions=length, n_ctx=length, activation_function="gelu"))
    for name, weight in model.named_parameters():
        if name.endswith("c_proj.weight"):
            torch.nn.init.normal_(weight, std=0.02)
    return model


def budget(model: Any) -> dict[str, int]:
    """Parameters by part, counted as the arena does: tied weights once."""
    parts: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        parts[_PARTS[name.split(".")[1]]] += weight.numel()
    return dict(parts)


def code_files(model: Any) -> tuple[str, ...]:
    return ("model.py", "squares.py") if isinstance(model, SquaresModel) else ("model.py",)


def save_entry(model: Any, tokenizer: Tokenizer, folder: Path, weights: str = "safetensors") -> None:
    """Written by hand, since each major version of transformers saves some files that the other cannot load."""
    with owned.scratch(folder) as made:
        _write_entry(model, tokenizer, made, weights)
        owned.install(made, folder, [folder / name for name in (*OWN_FILES, "model.safetensors")])


def _write_entry(model: Any, tokenizer: Tokenizer, folder: Path, weights: str) -> None:
    tensors = {name: weight.detach().cpu().contiguous() for name, weight in model.named_parameters()}
    if weights == "bin":
        pickled = io.BytesIO()  # Given a path, torch reports a full disk as an "unexpected pos".
        torch.save(tensors, pickled)
        (folder / "pytorch_model.bin").write_bytes(pickled.getvalue())
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "dtype"}
    config |= {"architectures": [type(model).__name__], "tiltyard_format": _FORMAT}
    if isinstance(model, BoardModel):
        for name in code_files(model):
            shutil.copyfile(Path(__file__).with_name(name), folder / name)
        classes: dict[str, type] = {"AutoConfig": model.config_class, "AutoModelForCausalLM": type(model)}
        config["auto_map"] = {
            auto: f"{Path(code_files(model)[-1]).stem}.{one.__name__}" for auto, one in classes.items()
        }
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL, "clean_up_tokenization_spaces": False}
    options |= {"truncation_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
    vocabulary = dict(sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]))
    write_text(folder / "tokenizer.json", tokenizer.to_str(pretty=True))
    for name, content in (("vocab.json", vocabulary), ("tokenizer_config.json", options), ("config.json", config)):
        write_text(folder / name, json.dumps(content, indent=1) + "\n")


def load_entry(found: Located, trust_remote_code: bool) -> tuple[Any, Any]:
    """(model, tokenizer). One of Tiltyard's runs this package's code, never the copy in its folder."""
    config = read_json(found.folder / "config.json")
    if config.get("tiltyard_format", 0) > _FORMAT:
        raise TiltyardError(f"{found.name} was written by a newer Tiltyard. Upgrade to open it.")
    ours = _MODELS.get(str(config.get("model_type")))
    if "auto_map" in config and not ours and not trust_remote_code:
        raise TiltyardError(f"{found.name} brings its own Python code. Read it, then pass --trust-remote-code.")
    models, tokenizers = (ours, PreTrainedTokenizerFast) if ours else (AutoModelForCausalLM, AutoTokenizer)
    trust = {} if ours else {"trust_remote_code": trust_remote_code}
    try:
        model, loaded = models.from_pretrained(found.folder, dtype=torch.float32, output_loading_info=True, **trust)
        tokenizer = tokenizers.from_pretrained(found.folder, **trust)
    except Exception as error:  # An entry's own code may raise anything.
        raise TiltyardError(
            f"{found.name} does not load as a challenge entry: {first_line(error)}. "
            "It needs config.json, weights and a tokenizer that transformers' Auto classes can read."
        ) from error
    if loaded["missing_keys"]:
        raise TiltyardError(f"{found.name} lacks the weight {min(loaded['missing_keys'])}. Save or fetch it again.")
    if not tokenizer.bos_token:
        raise TiltyardError(f"{found.name} has no bos_token, which opens every prompt. Add one to its tokenizer.")
    return model.eval(), tokenizer
