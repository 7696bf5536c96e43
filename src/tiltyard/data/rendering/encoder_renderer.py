"""An encoder's rows as tokens: the text alone, with no chat template."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rendering.template_check import TemplateCheck
from tiltyard.data.rows.row import Message, Row, images_in, message_text


class EncoderRenderer(Renderer):
    """Renders a row's prompt alone, since a head learns the answer. A text over `limit` tokens keeps its start."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.template = ""
        self._shown = TemplateCheck(tokenizer)
        self._folding = ""

    @property
    def identity(self) -> str:
        return digest(self._spelling(), self.limit)

    def prefetch(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        return ([row] for row in rows)

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        if images_in(messages):
            raise TiltyardError(f"{where or 'A prompt'}: an encoder reads no images. Name an image-text model.")
        return self._fitted(where, "\n".join(message_text(one) for one in messages if one["role"] != "system"))

    def whole(self, row: Row, answer: list[Message]) -> list[int]:
        """The prompt and the answer, as a cross-encoder's two texts."""
        sides = (row.messages[: row.start], answer) if row.text is None else (answer,)
        return self._fitted(row.where, *("\n".join(map(message_text, side)) for side in sides))

    def _fitted(self, where: str, *texts: str) -> list[int]:
        enormous = any(len(text) > PIECE_CHARS for text in texts)
        # No encoder reads this far, and tokenising the rest could take gigabytes.
        keeps_end = self.tokenizer.truncation_side == "left"
        texts = tuple(text[-PIECE_CHARS:] if keeps_end else text[:PIECE_CHARS] for text in texts)
        ids: list[int] = self.tokenizer.encode(*texts, split_special_tokens=True, verbose=False)
        if len(ids) <= self.limit and not enormous:
            return ids
        if not self._shown.notes.warnings:
            self._shown.notes.warn(
                f"the encoder reads {self.limit:,} tokens, so longer texts lose their end (first: {where or 'a text'})."
            )
        return list(self.tokenizer.encode(*texts, split_special_tokens=True, truncation=True, max_length=self.limit))

    def branches(self, row: Row, limit: float = 0) -> list[Branch]:
        if not row.turns:
            return []
        ids = np.array(self.prompt(row.prompt, where=row.where), np.int32)
        return [Branch(ids, np.ones(len(ids), bool))]
