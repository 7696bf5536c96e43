"""What makes a model an image-text one: its processor, and its tower."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoProcessor

from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.models.load import explained, load_config
from tiltyard.models.locate import PROCESSOR_FILES, ModelRef, is_image_text_model


def load_processor(model: ModelRef, options: Mapping[str, Any], trust_remote_code: bool) -> tuple[Any, int]:
    """(the processor, the id of the tokens that an image's features replace)."""
    if not is_image_text_model(model):
        raise TiltyardError(f"{model.name} reads no images. Name an image-text model, or leave the images out.")
    require("PIL", "vision")
    with explained(model, "an image-text model"):
        config, folder = load_config(model, trust_remote_code), model.holder(*PROCESSOR_FILES)
        kind = without_video(PROCESSOR_MAPPING[type(config)]) if type(config) in PROCESSOR_MAPPING else AutoProcessor
        none = {"video_processor": None} if "video_processor" in signature(kind.__init__).parameters else {}
        processor = kind.from_pretrained(folder, backend="pil", trust_remote_code=trust_remote_code, **none)
        soft = int(config.image_token_id)
    known = processor.image_processor.to_dict().keys() | processor.image_processor.valid_kwargs.__annotations__.keys()
    for name, value in options.items():
        if name not in known:
            raise TiltyardError(f"--image-options: the processor has no setting {name!r}. {suggest(name, known)}")
        setattr(processor.image_processor, name, _typed(value))
    return processor, soft


def without_video(kind: Any) -> Any:
    """A processor's part for videos needs torchvision, and Tiltyard reads none."""
    kept = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: kept)})


def tower(network: Any) -> Iterator[Tensor]:
    """Every weight that no text passes through."""
    of_text = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return (part for part in network.parameters() if part not in of_text)


def _typed(value: Any) -> Any:
    """A flag's value is always a text."""
    with suppress(ValueError, AttributeError):
        return json.loads(value.lower())
    return {key: _typed(part) for key, part in value.items()} if isinstance(value, dict) else value
