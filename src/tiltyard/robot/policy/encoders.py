"""Image and text encoders: any that transformers loads, or small built-in ones that train from scratch."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.core.console import silence_transformers
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.locate import ModelRef, locate, read_json
from tiltyard.models.stock import build_from_config, load_pretrained
from tiltyard.robot.policy.attention import sinusoid
from tiltyard.robot.settings import SCRATCH, ModelSettings

_CLIP = "openai/clip-vit-base-patch32"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGENET_SCALING = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HASH_BUCKETS = 4096
_SCRATCH_WORD_WIDTH = 32
_MAX_TOKENS = 77


class ImageEncoder(nn.Module):
    """Turns images into feature maps, with a pretrained `model` or else with two convolutions."""

    def __init__(self, model: Any = None, scaling: dict[str, list[float]] = _IMAGENET_SCALING) -> None:
        super().__init__()
        self.pretrained = model is not None
        self.scaling = scaling
        self.model: Any = model or nn.Sequential(
            nn.Conv2d(3, 24, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Conv2d(24, 48, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return maps (images, channels, rows, columns) at one scale or more, of (images, 3, H, W) from 0 to 1."""
        mean = images.new_tensor(self.scaling["image_mean"])[:, None, None]
        std = images.new_tensor(self.scaling["image_std"])[:, None, None]
        images = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        if not self.pretrained:
            return [self.model(images)]
        if not hasattr(self.model.config, "num_attention_heads"):  # A convolutional model gives its last three scales.
            return list(self.model(images, output_hidden_states=True).hidden_states[-3:])

        # A vision transformer needs whole patches. They are its last tokens, after any class or register tokens.
        patch = self.model.config.patch_size
        rows, columns = (max(1, round(side / patch)) for side in images.shape[-2:])
        images = functional.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        tokens = self.model(images, interpolate_pos_encoding=True).last_hidden_state[:, -rows * columns :]
        return [tokens.mT.unflatten(2, (rows, columns))]


class TextEncoder(nn.Module):
    """Turns a sentence into a feature for each token, with a pretrained `model` or else by embedding hashed words."""

    def __init__(self, model: Any = None, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        self.pretrained = model is not None
        self.tokenizer = tokenizer
        self.model: Any = model or nn.Embedding(_HASH_BUCKETS, _SCRATCH_WORD_WIDTH)
        if tokenizer:
            tokenizer.no_padding()
            tokenizer.enable_truncation(min(_MAX_TOKENS, getattr(model.config, "max_position_embeddings", 512)))

    def tokenize(self, sentence: str) -> Tensor:
        """Return a sentence's token ids. Hashed words begin with an empty one, so there is always at least one."""
        if self.tokenizer:
            return torch.tensor(self.tokenizer.encode(sentence).ids)
        words = ["", *re.findall(r"\w+", sentence.casefold())][:_MAX_TOKENS]
        return torch.tensor([zlib.crc32(word.encode()) % _HASH_BUCKETS for word in words])

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return features (B, length, width) of `ids` (B, length). `mask` is false for padding."""
        if self.pretrained:
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.model(ids) + sinusoid(torch.arange(ids.shape[1], device=ids.device), _SCRATCH_WORD_WIDTH)


@dataclass
class Encoders:
    """A policy's two encoders."""

    image: ImageEncoder
    text: TextEncoder

    def config(self) -> dict[str, Any]:
        """Return all that `encoders_from_config` needs but the tokenizer."""
        return {
            "image": self.image.model.config.to_dict() if self.image.pretrained else None,
            "text": self.text.model.config.to_dict() if self.text.pretrained else None,
            "scaling": self.image.scaling,
        }


def pad_with_mask(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return sequences padded into one tensor, and a mask that is false for the padding."""
    masks = [torch.ones(len(sequence), dtype=torch.bool, device=sequence.device) for sequence in sequences]
    padded = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
    return padded, nn.utils.rnn.pad_sequence(masks, batch_first=True)


def locate_encoders(settings: ModelSettings) -> tuple[ModelRef | None, ModelRef | None]:
    """Return where the pretrained image and text encoders are. None stands for one that trains from scratch."""

    def find(name: str) -> ModelRef | None:
        if name == SCRATCH:
            return None
        return locate(_CLIP if name == "clip" else name)

    image = find(settings.backbone)
    # A backbone with a text tower of its own, such as CLIP, serves as both.
    if not settings.text_encoder and image and "text_config" in read_json(image.folder / "config.json"):
        return image, image
    return image, find(settings.text_encoder or _MINILM)


def load_encoders(image: ModelRef | None, text: ModelRef | None) -> Encoders:
    """Load the encoders that `locate_encoders` found, with their pretrained weights."""
    encoders = Encoders(ImageEncoder(), TextEncoder())
    if image:
        path = image.folder / "preprocessor_config.json"
        preprocessing = read_json(path) if path.exists() else {}
        scaling = {name: preprocessing.get(name) or default for name, default in _IMAGENET_SCALING.items()}
        model = _load_tower(image, config_name="vision_config", input_name="pixel_values", flag="--backbone")
        encoders.image = ImageEncoder(model, scaling)
    if text:
        from transformers import AutoTokenizer

        model = _load_tower(text, config_name="text_config", input_name="input_ids", flag="--text_encoder")
        tokenizer = AutoTokenizer.from_pretrained(text.folder).backend_tokenizer
        encoders.text = TextEncoder(model, tokenizer)
    return encoders


def encoders_from_config(config: dict[str, Any], tokenizer: Tokenizer | None) -> Encoders:
    """Return encoders of the shape that `Encoders.config` describes, whose weights are still to be loaded."""
    image = ImageEncoder(_untrained_model(config["image"]), config["scaling"])
    text = TextEncoder(_untrained_model(config["text"]), tokenizer)
    return Encoders(image, text)


def _untrained_model(config: dict[str, Any] | None) -> Any:
    if config is None:
        return None
    from transformers import CONFIG_MAPPING, AutoModel

    return build_from_config(AutoModel, CONFIG_MAPPING[config["model_type"]].from_dict(config), dtype=torch.float32)


def _load_tower(source: ModelRef, config_name: str, input_name: str, flag: str) -> Any:
    """Load a whole model or, of one with two towers such as CLIP, the tower that `config_name` describes."""
    from transformers import AutoModel

    silence_transformers()
    try:
        model, _ = load_pretrained(AutoModel, source.folder, dtype=torch.float32, trust_remote_code=False)
        if hasattr(model.config, config_name):
            tower_name = config_name.replace("config", "model")
            tower = build_from_config(AutoModel, getattr(model.config, config_name), dtype=torch.float32)
            getattr(tower, tower_name, tower).load_state_dict(getattr(model, tower_name).state_dict())
            model = tower
    except (OSError, ValueError, ImportError, AttributeError, RuntimeError) as error:
        raise TiltyardError(f"{flag} {source.name} does not load: {first_line(error)}. Name another.") from error
    if model.main_input_name != input_name or model.config.is_encoder_decoder:
        raise TiltyardError(f"{flag} {source.name} is not an encoder of {input_name}. Name another.")
    return model
