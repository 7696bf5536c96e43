"""The one place where a transformers model is built, always from stock layers: those that transformers defines.

By default, recent transformers replaces layers with kernels that it downloads from the Hub: as a model loads on a GPU,
and again at every `train()` and `eval()`. Those kernels cannot be loaded offline, and in evaluation mode some have no
backward pass, so gradients would be wrong without any error. A model that is loaded here is never given them.
"""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from tiltyard.models.locate import read_json


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model in `folder`, and transformers' record of the weights that were missing or did not fit."""
    attention = read_json(folder / "config.json").get("attn_implementation")
    return model_class.from_pretrained(
        folder, use_kernels=False, output_loading_info=True, **_stock_implementations(attention), **options
    )


def build_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """Return a model with random weights."""
    return model_class.from_config(config, **_stock_implementations(config._attn_implementation), **options)


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without the kernel that it would download and run as it loads.

    It does that on processors with bf16 instructions, and PEFT imports it for any adapter. So call this before PEFT.
    """
    if "bitsandbytes" in sys.modules:
        return
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # This makes importing it fail, as if it were absent.
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def _stock_implementations(attention: Any) -> dict[str, str | None]:
    """Return the options that overrule a config which names kernels. None stands for transformers' own default.

    A config may name a repository for its attention or its experts. `flash_attention_2` is fetched from the Hub too,
    wherever the package of that name is not installed.
    """
    return {"attn_implementation": "eager" if attention == "eager" else None, "experts_implementation": None}
