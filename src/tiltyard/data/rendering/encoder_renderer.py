"""The renderer for an encoder, such as BERT. A row's tokens are its text alone, with no chat template."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rendering.template_check import TemplateCheck
from tiltyard.data.rows.row import Message, Row, images_in, message_text
from tiltyard.data.rows.text_pairs import split_pair


class EncoderRenderer(Renderer):
    """Renders a row's prompt alone, since a head learns the answer. A text over `limit` tokens is truncated.

    An encoder writes no text, so the parts of `Renderer` for templates, answers and stop tokens are not set up.
    """

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.template = ""
        self._template_with_system = ""
        self._check = TemplateCheck(tokenizer)

    def branches(self, row: Row, limit: float = 0) -> list[Branch]:
        """Return one branch of the prompt's tokens, which all count as trained, or none if the row has no answer."""
        if not row.turns:
            return []
        ids = np.array(self.prompt(row.prompt, where=row.where), np.int32)
        return [Branch(ids, np.ones(len(ids), bool))]

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        """Return the tokens of the messages' text, without any system message. Two texts become two segments."""
        if images_in(messages):
            raise TiltyardError(f"{where or 'A prompt'}: an encoder reads no images. Name an image-text model.")
        text = _joined_text(message for message in messages if message["role"] != "system")
        return self._encode_truncated(list(split_pair(text) or [text]), where)

    def whole(self, row: Row, answer: list[Message]) -> list[int]:
        """Return the tokens of the prompt and the answer, as a cross-encoder's pair. A plain text has no prompt."""
        if row.text is not None:
            return self._encode_truncated([_joined_text(answer)], row.where)
        prompt = row.messages[: row.start]
        return self._encode_truncated([_joined_text(prompt), _joined_text(answer)], row.where)

    def prefetch(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Yield each row as a chunk of its own. Nothing is encoded in advance."""
        return ([row] for row in rows)

    @property
    def identity(self) -> str:
        """A hash of all that decides a row's tokens."""
        return digest(self._tokenizer_identity(), self.limit)

    def _encode_truncated(self, texts: list[str], where: str) -> list[int]:
        """Return at most `limit` tokens for a text or a pair of texts. The first truncation gives a warning."""
        is_enormous = any(len(text) > PIECE_CHARS for text in texts)
        # No encoder reads this far, and tokenising the rest could take gigabytes.
        if self.tokenizer.truncation_side == "left":
            texts = [text[-PIECE_CHARS:] for text in texts]
        else:
            texts = [text[:PIECE_CHARS] for text in texts]
        ids: list[int] = self.tokenizer.encode(*texts, split_special_tokens=True, verbose=False)
        if len(ids) <= self.limit and not is_enormous:
            return ids
        if not self._check.report.warnings:
            self._check.report.warn(
                f"the encoder reads {self.limit:,} tokens, so longer texts lose their end (first: {where or 'a text'})."
            )
        return list(self.tokenizer.encode(*texts, split_special_tokens=True, truncation=True, max_length=self.limit))


def _joined_text(messages: Iterable[Message]) -> str:
    return "\n".join(map(message_text, messages))
