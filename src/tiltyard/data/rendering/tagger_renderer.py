"""The renderer for an encoder that tags tokens. It knows where in the text each token lies."""

from typing import Any, NamedTuple

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer
from tiltyard.data.rows.row import Message, images_in
from tiltyard.data.spans.span import trimmed


class Tokens(NamedTuple):
    """A text's tokens. Those in `inside` are the text's own, and the rest are markers such as [CLS]."""

    ids: list[int]
    inside: slice
    offsets: list[tuple[int, int]]
    """The characters of each token in `inside`, without white space. Bytes of one character all have its offsets."""


def tokens_of(text: str, tokenizer: Any) -> Tokens:
    """Return all the tokens of a text, however long it is."""
    encoded = tokenizer(
        text, return_offsets_mapping=True, return_special_tokens_mask=True, split_special_tokens=True, verbose=False
    )
    if "offset_mapping" not in encoded:
        raise TiltyardError("This encoder's tokenizer gives no offsets, which spans need. Name another encoder.")
    own = [index for index, is_marker in enumerate(encoded["special_tokens_mask"]) if not is_marker]
    inside = slice(own[0], own[-1] + 1) if own else slice(0, 0)
    offsets = [trimmed(start, end, text) for start, end in encoded["offset_mapping"][inside]]
    return Tokens(encoded["input_ids"], inside, offsets)


class TaggerRenderer(EncoderRenderer):
    """Renders the last message of a prompt, whole and exactly as it is, since offsets refer to it."""

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        if images_in(messages):
            raise TiltyardError(f"{where or 'A prompt'}: an encoder reads no images. Name an image-text model.")
        return tokens_of(messages[-1]["content"] if messages else "", self.tokenizer).ids

    @property
    def identity(self) -> str:
        return digest(super().identity, "tagger")
