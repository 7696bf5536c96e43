"""Image and text encoders: any that transformers loads, or small built-in ones that train from nothing."""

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
from tiltyard.models.locate import Located, locate, read_json
from tiltyard.robot.policy.attention import sinusoid
from tiltyard.robot.settings import SCRATCH, ModelSettings

_CLIP, _MINILM = "openai/clip-vit-base-patch32", "sentence-transformers/all-MiniLM-L6-v2"
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_BUCKETS, _WORD_WIDTH, _MOST_TOKENS = 4096, 32, 77


class ImageEncoder(nn.Module):
    """Images (N, 3, H, W) from 0 to 1, to feature maps. With no `model`, two convolutions."""

    def __init__(self, model: Any = None, scaling: dict[str, list[float]] = _IMAGENET) -> None:
        super().__init__()
        self.pretrained, self.scaling = model is not None, scaling
        self.model: Any = model or nn.Sequential(
            nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, 48, 3, 2, 1), nn.ReLU()
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        mean, std = (images.new_tensor(self.scaling[name])[:, None, None] for name in _IMAGENET)
        images = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        if not self.pretrained:
            return [self.model(images)]
        if not hasattr(self.model.config, "num_attention_heads"):  # Convolutional: the last three scales.
            return list(self.model(images, output_hidden_states=True).hidden_states[-3:])
        patch = self.model.config.patch_size
        down, across = (max(1, round(side / patch)) for side in images.shape[-2:])
        images = functional.interpolate(images, (down * patch, across * patch), mode="bilinear")
        tokens = self.model(images, interpolate_pos_encoding=True).last_hidden_state[:, -down * across :]
        return [tokens.mT.unflatten(2, (down, across))]


class TextEncoder(nn.Module):
    """Token ids and their mask to features. With no `model`, an embedding of hashed words."""

    def __init__(self, model: Any = None, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        self.pretrained, self.tokenizer = model is not None, tokenizer
        self.model = model or nn.Embedding(_BUCKETS, _WORD_WIDTH)
        if tokenizer:
            tokenizer.no_padding()
            tokenizer.enable_truncation(min(_MOST_TOKENS, getattr(model.config, "max_position_embeddings", 512)))

    def tokenize(self, sentence: str) -> Tensor:
        if self.tokenizer:
            return torch.tensor(self.tokenizer.encode(sentence).ids)
        words = ["", *re.findall(r"\w+", sentence.casefold())][:_MOST_TOKENS]
        return torch.tensor([zlib.crc32(word.encode()) % _BUCKETS for word in words])

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        if self.pretrained:
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.model(ids) + sinusoid(torch.arange(ids.shape[1], device=ids.device), _WORD_WIDTH)


@dataclass
class Encoders:
    image: ImageEncoder
    text: TextEncoder

    def describe(self) -> dict[str, Any]:
        """All that `rebuild` needs but the weights and the tokenizer."""
        towers: dict[str, Any] = {"image": self.image, "text": self.text}
        configs = {name: tower.model.config.to_dict() if tower.pretrained else None for name, tower in towers.items()}
        return configs | {"scaling": self.image.scaling}


def padded(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """One tensor, and the mask of what is not padding."""
    masks = [torch.ones(len(one), dtype=torch.bool, device=one.device) for one in sequences]
    return nn.utils.rnn.pad_sequence(list(sequences), True), nn.utils.rnn.pad_sequence(masks, True)


def find_sources(settings: ModelSettings) -> tuple[Located | None, Located | None]:
    """The folders of the pretrained image and text encoders."""

    def find(name: str) -> Located | None:
        return None if name == SCRATCH else locate(_CLIP if name == "clip" else name)

    image = find(settings.backbone)
    if not settings.text_encoder and image and "text_config" in read_json(image.folder / "config.json"):
        return image, image
    return image, find(settings.text_encoder or _MINILM)


def load_encoders(image: Located | None, text: Located | None) -> Encoders:
    encoders = Encoders(ImageEncoder(), TextEncoder())
    if image:
        path = image.folder / "preprocessor_config.json"
        given = read_json(path) if path.exists() else {}
        scaling = {name: given.get(name) or default for name, default in _IMAGENET.items()}
        encoders.image = ImageEncoder(_tower(image, "vision_config", "pixel_values", "--backbone"), scaling)
    if text:
        from transformers import AutoTokenizer

        model = _tower(text, "text_config", "input_ids", "--text_encoder")
        tokenizer = AutoTokenizer.from_pretrained(text.folder).backend_tokenizer
        encoders.text = TextEncoder(model, tokenizer)
    return encoders


def rebuild(described: dict[str, Any], tokenizer: Tokenizer | None) -> Encoders:
    """Encoders of the right shape, whose weights are still to be loaded."""

    def tower(config: dict[str, Any] | None) -> Any:
        if config is None:
            return None
        from transformers import CONFIG_MAPPING, AutoModel

        return AutoModel.from_config(CONFIG_MAPPING[config["model_type"]].from_dict(config), dtype=torch.float32)

    image = ImageEncoder(tower(described["image"]), described["scaling"])
    return Encoders(image, TextEncoder(tower(described["text"]), tokenizer))


def _tower(source: Located, part: str, reads: str, flag: str) -> Any:
    """A whole model or, of one with two towers such as CLIP, the `part`."""
    from transformers import AutoModel

    silence_transformers()
    try:
        model = AutoModel.from_pretrained(source.folder, dtype=torch.float32, trust_remote_code=False)
        if hasattr(model.config, part):
            whole, model = model, AutoModel.from_config(getattr(model.config, part), dtype=torch.float32)
            name = part.replace("config", "model")
            getattr(model, name, model).load_state_dict(getattr(whole, name).state_dict())
    except (OSError, ValueError, ImportError, AttributeError, RuntimeError) as error:
        raise TiltyardError(f"{flag} {source.name} does not load: {first_line(error)}. Name another.") from error
    if model.main_input_name != reads or model.config.is_encoder_decoder:
        raise TiltyardError(f"{flag} {source.name} is not an encoder of {reads}. Name another.")
    return model
