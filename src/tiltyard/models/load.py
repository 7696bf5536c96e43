"""Load a model and its tokenizer."""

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
from tiltyard.models.locate import TOKENIZER_FILES, ModelRef, matching, read_json
from tiltyard.models.settings import LoadSettings
from tiltyard.models.sharing import shared
from tiltyard.models.stock import import_bitsandbytes, load_pretrained

silence_transformers()


@contextmanager
def explained(model: ModelRef, kind: str = "a causal language model") -> Iterator[None]:
    """Loading fails in many ways, and none of them is helped by a traceback."""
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
    folder = model.holder(*TOKENIZER_FILES)
    if not matching(folder, TOKENIZER_FILES):
        raise TiltyardError(f"{model.name} has no tokenizer. Save one into its folder.")
    with explained(model):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():  # A processor's, as once saved.
            tokenizer.chat_template = read_json(folder / "chat_template.json")["chat_template"]
    tokenizer.name_or_path = model.name
    return tokenizer


def load_config(model: ModelRef, trust_remote_code: bool = False) -> Any:
    with explained(model):
        return AutoConfig.from_pretrained(model.weights.folder, trust_remote_code=trust_remote_code)


def embedding_rows(model: ModelRef, trust_remote_code: bool = False) -> int:
    """An adapter may have more than its base."""
    rows = int(getattr(load_config(model, trust_remote_code).get_text_config(), "vocab_size", 0))
    with explained(model):
        return Adapter(model).rows(rows) if model.base else rows


def context_length(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20)


def stop_ids(model: ModelRef) -> list[int]:
    path = model.holder("generation_config.json") / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def load_model(
    model: ModelRef, settings: LoadSettings, hardware: Hardware, dtype: torch.dtype | None = None, images: bool = False
) -> Any:
    """Frozen and in evaluation mode, with an adapter left unmerged."""
    options: dict[str, Any] = {"dtype": dtype or hardware.dtype, "trust_remote_code": settings.trust_remote_code}
    if (split := settings.fsdp and ranks.size() > 1) and (settings.load_in_4bit or hardware.dtype == torch.float16):
        raise TiltyardError("--fsdp works in bf16 or fp32, and not with fp16 or 4-bit weights. Drop one of the two.")
    if settings.load_in_4bit:
        import_bitsandbytes()
        require("bitsandbytes", "qlora")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=hardware.dtype
        )
    with explained(model):
        adapter = Adapter(model) if model.base else None
        kind = model_class(load_config(model, settings.trust_remote_code), adapter, images)
        load = partial(_load_base, model.weights, kind, device_map={"": "cpu" if split else hardware.device}, **options)
        own = split or settings.load_in_4bit or (adapter and not adapter.leaves_base_alone)
        network = shared(None if own else (model.weights.folder, kind, hardware.device, options["dtype"]), load)
        for module in network.modules() if getattr(network, "is_loaded_in_4bit", False) else ():
            # On some processors bitsandbytes would repack the weights for a kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False
        return (adapter.attach(network) if adapter else network).eval()


def _load_base(weights: ModelRef, kind: Any, **options: Any) -> Any:
    network, loading = load_pretrained(kind, weights.folder, **options)
    if missing := sorted(loading["missing_keys"]):
        raise TiltyardError(f"{weights.name} has no weights for {missing[0]}. Fetch or save it again.")
    return network
