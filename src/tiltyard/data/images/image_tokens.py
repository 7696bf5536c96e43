"""The tokens that stand for an image in a prompt.

A chat template writes one placeholder for an image. The model's processor expands that into many *soft tokens*, whose
embeddings the model replaces with the image's features, and perhaps some ordinary tokens around them. Soft tokens all
have the same id, whatever the image, so a prefix tree or a cache would take two images for one. Each is therefore given
its image's own negative id, `ImageRef.token`.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.rows.row import Message, images_in

# If splitting an image into tiles gives more tokens than this, the user is told how to turn it off.
_MANY_TOKENS = 512


class ImageExpansion(NamedTuple):
    """What the processor writes in place of one image's placeholder."""

    text: str
    soft_token_count: int


class ImageTokens:
    """Converts between images and their tokens, for one model.

    `load` returns the model's processor and the id of its soft token. It is called only once an image is met, and
    raises if the model reads no images.
    """

    def __init__(self, load: Callable[[], tuple[Any, int]]) -> None:
        self._load = load
        self._expansions: dict[tuple[int, int], ImageExpansion] = {}
        """By the image's width and height."""

    @cached_property
    def _loaded(self) -> tuple[Any, int]:
        return self._load()

    @property
    def processor(self) -> Any:
        """The model's processor, from transformers."""
        return self._loaded[0]

    @property
    def soft_token_id(self) -> int:
        """The model's own id for a soft token."""
        return self._loaded[1]

    @property
    def used(self) -> bool:
        """Whether any image has been turned into tokens."""
        return bool(self._expansions)

    def require_processor(self) -> None:
        """Load the processor now, which raises if the model reads no images."""
        _ = self.processor

    def run_processor(self, rows: Sequence[Sequence[ImageRef]]) -> dict[str, Any]:
        """Return the processor's tensors for a batch whose rows hold these images and nothing else."""
        processor = self.processor
        images = [[image.open() for image in row] for row in rows]
        texts = [processor.image_token * len(row) for row in rows]
        try:
            return dict(processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt"))
        except Exception as error:
            first = images[0][0]
            raise TiltyardError(
                f"The model's processor refuses an image of {first.width} by {first.height} pixels "
                f"({first_line(error)}). Resize it, or check --image-options."
            ) from error

    def expansion(self, image: ImageRef) -> ImageExpansion:
        """Return what the processor writes for an image. That follows from its size, so each size is processed once."""
        if image.size not in self._expansions:
            ids = self.run_processor([[image]])["input_ids"][0].tolist()
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            splits_into_tiles = getattr(self.processor.image_processor, "do_image_splitting", False)
            if splits_into_tiles and len(ids) > _MANY_TOKENS and not self.used:
                say(f"Note: an image takes {len(ids):,} tokens. --image-options.do_image_splitting false is quicker.")
            self._expansions[image.size] = ImageExpansion(text, ids.count(self.soft_token_id))
        return self._expansions[image.size]

    def expand_placeholders(self, text: str, messages: list[Message], where: str) -> str:
        """Return the templated `text` of `messages`, with each image's placeholder replaced by its expansion."""
        images = images_in(messages)
        expanded, *texts_after = text.split(self.processor.image_token)
        if len(texts_after) != len(images):
            raise TiltyardError(f"{where}: the chat template leaves out an image. Use the model's own template.")
        for image, text_after in zip(images, texts_after, strict=True):
            expanded += self.expansion(image).text + text_after
        return expanded

    def with_image_ids(self, ids: list[int], messages: list[Message]) -> list[int]:
        """Return `ids` with each soft token replaced by the id of its image. The messages give the images' order."""
        images = images_in(messages)
        if not images:
            return ids
        image_ids = chain.from_iterable(repeat(image.token, self.expansion(image).soft_token_count) for image in images)
        return [next(image_ids, token) if token == self.soft_token_id else token for token in ids]

    def images_of(self, ids: Sequence[int]) -> list[ImageRef]:
        """Return the images whose ids `with_image_ids` put into a sequence, in order."""
        image_ids = [token for token in ids if token < 0]
        images = []
        while image_ids:
            image = ImageRef.of(image_ids[0])
            images.append(image)
            del image_ids[: self.expansion(image).soft_token_count]
        return images


def parts_of(message: Message) -> list[str]:
    """Return a message's content as its texts and its `ImageRef`s, in order."""
    images_by_tag: dict[str, str] = {image: image for image in message.get("images", ())}
    if images_by_tag:
        any_tag = "|".join(images_by_tag)
        pieces = re.split(f"({any_tag})", message["content"])
    else:
        pieces = [message["content"]]
    return [images_by_tag.get(piece, piece) for piece in pieces if piece]


def with_content_parts(message: Message) -> Message:
    """Return a message as chat templates expect it: if it has images, its content is a list of typed parts."""
    if "images" not in message:
        return message
    content = []
    for part in parts_of(message):
        if isinstance(part, ImageRef):
            content.append({"type": "image"})
        else:
            content.append({"type": "text", "text": part})
    other_keys = {key: value for key, value in message.items() if key != "images"}
    return other_keys | {"content": content}


def with_longest_text(message: Message) -> Message:
    """Return a message with images as its longest stretch of text, which any template must show in one piece."""
    if "images" not in message:
        return message
    texts = [part for part in parts_of(message) if not isinstance(part, ImageRef)]
    return {"role": message["role"], "content": max(texts, key=len, default="")}
