"""An image as tokens: those that the model's own processor writes for it, under the image's id."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.rows.row import Message, images_in

_MANY_TOKENS = 512


class ImageTokens:
    """`load` gives the processor, and the id of the tokens that an image's features replace."""

    def __init__(self, load: Callable[[], tuple[Any, int]]) -> None:
        self._load, self._spelt = load, dict[tuple[int, int], tuple[str, int]]()

    @cached_property
    def _loaded(self) -> tuple[Any, int]:
        return self._load()

    @property
    def processor(self) -> Any:
        return self._loaded[0]

    @property
    def soft(self) -> int:
        return self._loaded[1]

    @property
    def used(self) -> bool:
        return bool(self._spelt)

    def processed(self, rows: Sequence[Sequence[ImageRef]]) -> dict[str, Any]:
        """The stock model's inputs for rows that hold these images and nothing else."""
        processor, images = self.processor, [[one.open() for one in row] for row in rows]
        texts = [processor.image_token * len(row) for row in rows]
        try:
            return dict(processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt"))
        except Exception as error:
            raise TiltyardError(
                f"The model's processor refuses an image of {images[0][0].width} by {images[0][0].height} pixels "
                f"({first_line(error)}). Resize it, or check --image-options."
            ) from error

    def spelt(self, picture: ImageRef) -> tuple[str, int]:
        """(its text, how many features it has). Both follow from its size."""
        if picture.size not in self._spelt:
            ids = self.processed([[picture]])["input_ids"][0].tolist()
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            tiles = getattr(self.processor.image_processor, "do_image_splitting", False)
            if tiles and len(ids) > _MANY_TOKENS and not self._spelt:
                say(f"Note: an image takes {len(ids):,} tokens. --image-options.do_image_splitting false is quicker.")
            self._spelt[picture.size] = text, ids.count(self.soft)
        return self._spelt[picture.size]

    def expanded(self, text: str, messages: list[Message], where: str) -> str:
        """The template writes one token for an image."""
        pictures, pieces = images_in(messages), text.split(self.processor.image_token)
        if len(pieces) != len(pictures) + 1:
            raise TiltyardError(f"{where}: the chat template leaves out an image. Use the model's own template.")
        return pieces[0] + "".join(self.spelt(one)[0] + rest for one, rest in zip(pictures, pieces[1:], strict=True))

    def numbered(self, ids: list[int], messages: list[Message]) -> list[int]:
        if not (pictures := images_in(messages)):
            return ids
        own = chain.from_iterable(repeat(one.token, self.spelt(one)[1]) for one in pictures)
        return [next(own, token) if token == self.soft else token for token in ids]

    def found(self, ids: Sequence[int]) -> list[ImageRef]:
        """The inverse of `numbered`."""
        left, pictures = [token for token in ids if token < 0], list[ImageRef]()
        while left:
            pictures.append(ImageRef.of(left[0]))
            del left[: self.spelt(pictures[-1])[1]]
        return pictures


def parts_of(message: Message) -> list[str]:
    """Its texts and its pictures, in order."""
    pictures: dict[str, str] = {one: one for one in message.get("images", ())}
    pieces = re.split(f"({'|'.join(pictures)})", message["content"]) if pictures else [message["content"]]
    return [pictures.get(piece, piece) for piece in pieces if piece]


def for_template(message: Message) -> Message:
    if "images" not in message:
        return message
    parts = [{"type": "image"} if type(one) is ImageRef else {"type": "text", "text": one} for one in parts_of(message)]
    return {key: part for key, part in message.items() if key != "images"} | {"content": parts}


def words_of(message: Message) -> Message:
    """With its longest text alone, which any template must show in one piece."""
    if "images" not in message:
        return message
    texts = (one for one in parts_of(message) if type(one) is not ImageRef)
    return {"role": message["role"], "content": max(texts, key=len, default="")}
