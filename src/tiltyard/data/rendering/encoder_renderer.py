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

# A character has at most four bytes, and each may be a token.
_MOST_TOKENS_A_CHARACTER = 4


class EncoderRenderer(Renderer):
    """Renders a row's prompt alone, since a head learns the answer.

    One text keeps `text_limit` tokens, since the encoder reads it in windows. Two texts must meet in one window, so
    they keep `limit` tokens together.

    An encoder writes no text, so the parts of `Renderer` for templates, answers and stop tokens are not set up.
    """

    def __init__(self, tokenizer: Any, limit: int, text_limit: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.text_limit = text_limit
        self._check = TemplateCheck(tokenizer)

    @property
    def template(self) -> str:
        """Empty, since an encoder has no chat template."""
        return ""

    def branches(self, row: Row, limit: float = 0) -> list[Branch]:
        """Return one branch of the prompt's tokens, which all count as trained, or none if the row has no answer."""
        if not row.has_answer:
            return []
        ids = np.array(self.prompt(row.prompt, where=row.where), np.int32)
        return [Branch(ids, np.ones(len(ids), bool))]

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        """Return the tokens of the messages' text, without any system message. Two texts become two segments."""
        if images_in(messages):
            raise TiltyardError(f"{where or 'A prompt'}: an encoder reads no images. Name an image-text model.")
        return self._encode_with_warning(prompt_texts(messages), where)

    def truncates(self, texts: list[str]) -> bool:
        """Return whether a part of a text, or of a pair of texts, is left out."""
        characters = sum(map(len, texts))
        most_tokens = characters * _MOST_TOKENS_A_CHARACTER + self.tokenizer.num_special_tokens_to_add(pair=True)
        surely_fits = characters <= PIECE_CHARS and most_tokens <= self._limit_of(texts)
        return not surely_fits and self._encode_texts(texts)[1]

    def conversation_ids(self, row: Row, answer: list[Message]) -> list[int]:
        """Return the tokens of the prompt and the answer, as a cross-encoder's pair. A plain text has no prompt."""
        return self._encode_with_warning(conversation_texts(row, answer), row.where)

    def prefetch(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Yield each row as a chunk of its own. Nothing is encoded in advance."""
        return ([row] for row in rows)

    @property
    def identity(self) -> str:
        """A hash of all that decides a row's tokens."""
        return digest(self._tokenizer_identity(), self.limit, self.text_limit)

    def _shows_system_messages(self) -> bool:
        return True  # There is no template to switch to.

    def _limit_of(self, texts: list[str]) -> int:
        return self.text_limit if len(texts) == 1 else self.limit

    def _encode_with_warning(self, texts: list[str], where: str) -> list[int]:
        """Return the tokens of a text or a pair of texts. The first truncation gives a warning."""
        ids, is_truncated = self._encode_texts(texts)
        if is_truncated and not self._check.report.warnings:
            self._check.report.warn(
                f"the encoder reads {len(ids):,} tokens, so longer texts lose their end (first: {where or 'a text'})."
            )
        return ids

    def _encode_texts(self, texts: list[str]) -> tuple[list[int], bool]:
        """Return the tokens of a text or a pair of texts, and whether they were truncated."""
        is_enormous = any(len(text) > PIECE_CHARS for text in texts)
        # That is about a hundred pages, and tokenising more could take gigabytes.
        if self.tokenizer.truncation_side == "left":
            texts = [text[-PIECE_CHARS:] for text in texts]
        else:
            texts = [text[:PIECE_CHARS] for text in texts]
        ids: list[int] = self.tokenizer.encode(*texts, split_special_tokens=True, verbose=False)
        limit = self._limit_of(texts)
        if len(ids) <= limit:
            return ids, is_enormous
        return self.tokenizer.encode(*texts, split_special_tokens=True, truncation=True, max_length=limit), True


def prompt_texts(messages: list[Message]) -> list[str]:
    """Return the one text or the two that an encoder reads of a prompt. It reads no system message."""
    text = _joined_text(message for message in messages if message["role"] != "system")
    return list(split_pair(text) or [text])


def are_pairs(rows: Iterable[Row]) -> bool:
    """Return whether every row's prompt is two texts."""
    return all(len(prompt_texts(row.prompt)) == 2 for row in rows)


def conversation_texts(row: Row, answer: list[Message]) -> list[str]:
    """Return the texts that a reward model reads: the row's prompt, unless it is a plain text, and the answer."""
    if row.text is not None:
        return [_joined_text(answer)]
    return [_joined_text(row.messages[: row.start]), _joined_text(answer)]


def _joined_text(messages: Iterable[Message]) -> str:
    return "\n".join(map(message_text, messages))
