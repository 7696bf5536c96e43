"""The two parts that an image-text model has beyond a language model: its processor and its vision tower."""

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
    """Return the processor with `--image-options` set, and the id of the token that an image's features replace."""
    if not is_image_text_model(model):
        raise TiltyardError(f"{model.name} reads no images. Name an image-text model, or leave the images out.")
    require("PIL", "vision")
    with explained(model, "an image-text model"):
        config = load_config(model, trust_remote_code)
        processor_class: Any = AutoProcessor
        if type(config) in PROCESSOR_MAPPING:
            processor_class = without_video(PROCESSOR_MAPPING[type(config)])
        arguments: dict[str, Any] = {"backend": "pil", "trust_remote_code": trust_remote_code}
        if "video_processor" in signature(processor_class.__init__).parameters:
            arguments["video_processor"] = None
        processor = processor_class.from_pretrained(model.folder_with(*PROCESSOR_FILES), **arguments)
        image_token_id = int(config.image_token_id)
    _set_options(processor.image_processor, options)
    return processor, image_token_id


def without_video(processor_class: Any) -> Any:
    """Return a subclass of a processor that has no video processor. That needs torchvision, and no video is read."""
    attributes = [name for name in processor_class.get_attributes() if name != "video_processor"]

    def get_attributes(_: type) -> list[str]:
        return attributes

    # The name is kept, because it is saved with the processor.
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(get_attributes)})


def vision_parameters(network: Any) -> Iterator[Tensor]:
    """Return the weights of the vision tower and its projector, which are all that no text passes through."""
    text_parameters = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return (parameter for parameter in network.parameters() if parameter not in text_parameters)


def _set_options(image_processor: Any, options: Mapping[str, Any]) -> None:
    known = image_processor.to_dict().keys() | image_processor.valid_kwargs.__annotations__.keys()
    for name, value in options.items():
        if name not in known:
            raise TiltyardError(f"--image-options: the processor has no setting {name!r}. {suggest(name, known)}")
        setattr(image_processor, name, _parsed(value))


def _parsed(value: Any) -> Any:
    """Return an option's value with numbers and booleans parsed, since the command line gives each as a text."""
    if isinstance(value, dict):
        return {key: _parsed(inner) for key, inner in value.items()}
    with suppress(ValueError, AttributeError):
        return json.loads(value.lower())
    return value
