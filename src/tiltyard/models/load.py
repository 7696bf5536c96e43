"""Load a model's weights, tokenizer and config from its folder, with one clear error for whatever fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

from tiltyard.core import ranks
from tiltyard.core.console import silence_transformers
from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.models.adapters import Adapter, model_class
from tiltyard.models.hardware import Hardware
from tiltyard.models.locate import TOKENIZER_FILES, ModelRef, is_ngram_model, matching, read_json
from tiltyard.models.settings import LoadSettings
from tiltyard.models.sharing import shared
from tiltyard.models.stock import import_bitsandbytes, load_pretrained

silence_transformers()

# The context length of a model whose config states none, such as a state-space model.
_UNSTATED_CONTEXT = 2**20


@contextmanager
def explained(model: ModelRef, kind: str = "a causal language model") -> Iterator[None]:
    """Turn any error from loading `model` into a `TiltyardError`. It fails in many ways, and no traceback helps."""
    try:
        yield
    except TiltyardError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise TiltyardError(
                f"{model.name} brings its own code. If you trust it, pass --trust-remote-code."
            ) from error
        raise TiltyardError(f"{model.name} does not load as {kind}: {first_line(error)}. Check its files.") from error


def load_tokenizer(model: ModelRef, trust_remote_code: bool = False) -> Any:
    """Return a model's tokenizer. An adapter that has none uses its base's."""
    _refuse_ngram_model(model)
    folder = model.folder_with(*TOKENIZER_FILES)
    if not matching(folder, TOKENIZER_FILES):
        raise TiltyardError(f"{model.name} has no tokenizer. Save one into its folder.")
    with explained(model):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        template_file = folder / "chat_template.json"  # Older processors saved their template here.
        if not tokenizer.chat_template and template_file.exists():
            tokenizer.chat_template = read_json(template_file)["chat_template"]
    tokenizer.name_or_path = model.name
    return tokenizer


def load_config(model: ModelRef, trust_remote_code: bool = False) -> Any:
    """Return transformers' config of a model, or of an adapter's base."""
    _refuse_ngram_model(model)
    with explained(model):
        return AutoConfig.from_pretrained(model.weights.folder, trust_remote_code=trust_remote_code)


def _refuse_ngram_model(model: ModelRef) -> None:
    if (model.weights.folder / "config.json").exists() and is_ngram_model(model):
        raise TiltyardError(
            f"{model.name} is a model of n-grams, which answers rows and cannot be used in this way. "
            "To train it on other rows, run `tiltyard auto` on them."
        )


def embedding_rows(model: ModelRef, trust_remote_code: bool = False) -> int:
    """Return the number of rows in a model's embeddings. An adapter may have more than its base."""
    text_config = load_config(model, trust_remote_code).get_text_config()
    base_rows = int(getattr(text_config, "vocab_size", 0))
    with explained(model):
        return Adapter(model).rows(base_rows) if model.base else base_rows


def context_length(config: Any) -> int:
    """Return the most tokens that a model with this config can read."""
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or _UNSTATED_CONTEXT)


def stop_ids(model: ModelRef) -> list[int]:
    """Return the end-of-sequence tokens that a model's generation_config.json lists, if it has that file."""
    path = model.folder_with("generation_config.json") / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def load_model(
    model: ModelRef, settings: LoadSettings, hardware: Hardware, dtype: torch.dtype | None = None, images: bool = False
) -> Any:
    """Return a language model in evaluation mode, with any adapter attached and not merged.

    `dtype` overrides the hardware's type for the weights. With `images`, an image-text model keeps its vision tower.
    """
    dtype = dtype or hardware.dtype
    will_shard = settings.fsdp and ranks.size() > 1
    if will_shard and (settings.load_in_4bit or hardware.dtype == torch.float16):
        raise TiltyardError("--fsdp works in bf16 or fp32, and not with fp16 or 4-bit weights. Drop one of the two.")
    options: dict[str, Any] = {
        "dtype": dtype,
        "trust_remote_code": settings.trust_remote_code,
        "device_map": {"": "cpu" if will_shard else hardware.device},
    }
    if settings.load_in_4bit:
        options["quantization_config"] = _nf4_config(hardware)

    with explained(model):
        adapter = Adapter(model) if model.base else None
        auto_class = model_class(load_config(model, settings.trust_remote_code), adapter, images)
        changes_weights = will_shard or settings.load_in_4bit or (adapter and not adapter.leaves_base_alone)
        sharing_key = None if changes_weights else (model.weights.folder, auto_class, hardware.device, dtype)
        network = shared(sharing_key, partial(_load_base, model.weights, auto_class, **options))
        if getattr(network, "is_loaded_in_4bit", False):
            # On some processors bitsandbytes would repack the weights for a kernel that has no backward pass.
            for module in network.modules():
                module.support_avx512bf16_for_cpu = False
        if adapter:
            network = adapter.attach(network)
        return network.eval()


def _nf4_config(hardware: Hardware) -> Any:
    """Return QLoRA's 4-bit quantisation, or raise if bitsandbytes is not installed."""
    import_bitsandbytes()
    require("bitsandbytes", "qlora")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=hardware.dtype)


def _load_base(base: ModelRef, auto_class: Any, **options: Any) -> Any:
    """Return a whole model. transformers would leave a missing weight random, so that is an error here."""
    network, loading = load_pretrained(auto_class, base.folder, **options)
    if loading["missing_keys"]:
        raise TiltyardError(f"{base.name} has no weights for {min(loading['missing_keys'])}. Fetch or save it again.")
    return network
