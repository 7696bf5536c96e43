"""The renderer for an n-gram model, which has no tokenizer. A text's tokens are its Unicode code points."""

import sys
from typing import Any

from tiltyard.core.hashing import digest
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer


class _CodePoints:
    """As much of a tokenizer as the server asks for, to read a prompt that came as token ids."""

    def __len__(self) -> int:
        return sys.maxunicode + 1

    def decode(self, ids: list[int], **_options: Any) -> str:
        return "".join(map(chr, ids))


class CharacterRenderer(EncoderRenderer):
    """Gives a text in lower case, with one space between its words and at each end. Two texts become two lines."""

    def __init__(self) -> None:
        super().__init__(_CodePoints(), limit=PIECE_CHARS, text_limit=PIECE_CHARS)

    def truncates(self, texts: list[str]) -> bool:
        return any(len(text) > PIECE_CHARS for text in texts)

    @property
    def identity(self) -> str:
        return digest("characters", self.limit)

    def _encode_texts(self, texts: list[str]) -> tuple[list[int], bool]:
        lines = [f" {' '.join(text[:PIECE_CHARS].lower().split())} " for text in texts]
        return list(map(ord, "\n".join(lines))), self.truncates(texts)
