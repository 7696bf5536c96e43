"""Text to token ids, quickly and in bounded memory.

Texts that are known in advance are encoded as one batch, on every core, while Python goes on. An enormous text is
encoded a piece at a time.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

Encode = Callable[[str], list[int]]
Encodings = dict[str, Any]
"""Texts, each with its `tokenizers.Encoding`."""

PIECE_CHARS = 2**18
"""The most that a tokenizer is given at once, since it takes some hundreds of bytes of memory for each character."""
CONTEXT_CHARS = 64
"""How much of the text before a boundary is taken to decide the tokens after it."""
_WORD_END = re.compile(r"(?<=\w)\W")


class BatchTokenizer:
    """Encodes texts with one tokenizer, and adds no special tokens.

    Call it with a text. To make many calls quick, pass their texts to `start_batch`, and its result to `use_batch`.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._batch: Encodings = {}
        self("a")  # This turns off any padding or truncation that the tokenizer's backend was saved with.

    def __call__(self, text: str) -> list[int]:
        """Return a new list of the token ids of `text`."""
        if len(text) > PIECE_CHARS:
            return list(chain.from_iterable(encode_in_pieces(text, self._encode_whole)))
        encoding = self._batch.get(text)
        if encoding:
            return list(encoding.ids)
        return self._encode_whole(text)

    def overflow(self, text: str, limit: float) -> list[int] | None:
        """Return the first tokens of an enormous text as soon as they pass `limit`, without encoding the rest.

        Return None for a text that fits, or that is short enough to be encoded whole.
        """
        if len(text) <= PIECE_CHARS or limit == math.inf:
            return None
        ids: list[int] = []
        for piece in encode_in_pieces(text, self._encode_whole):
            ids += piece
            if len(ids) > limit:
                return ids
        return None

    def start_batch(self, texts: Iterable[str], pool: ThreadPoolExecutor) -> Future[Encodings]:
        """Start encoding texts on a thread of `pool`. A tokenizer with no Rust backend encodes none of them."""
        distinct = [text for text in dict.fromkeys(texts) if len(text) <= PIECE_CHARS]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)

        def encode_batch() -> Encodings:
            if not backend:
                return {}
            encodings = backend.encode_batch_fast(distinct, add_special_tokens=False)
            return dict(zip(distinct, encodings, strict=True))

        return pool.submit(encode_batch)

    def use_batch(self, batch: Future[Encodings] | None) -> None:
        """Wait for a batch, and look texts up in it from now on. None, or a batch that failed, ends the look-ups."""
        self._batch = {}
        if batch is None or batch.exception():
            return
        encodings = batch.result()
        if not encodings:
            return
        # A tokenizer's Python class may add to what its backend does, so two texts are encoded both ways.
        samples = (min(encodings, key=len), max(encodings, key=len))
        if all(encodings[text].ids == self(text) for text in samples):
            self._batch = encodings

    def _encode_whole(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode_after(context: str, text: str, encode: Encode) -> list[int] | None:
    """Return the tokens of `text` as it follows `context`, or None if a token spans the two."""
    context_ids = encode(context)
    joined_ids = encode(context + text)
    if joined_ids[: len(context_ids)] != context_ids:
        return None
    return joined_ids[len(context_ids) :]


def encode_in_pieces(text: str, encode: Encode) -> Iterator[list[int]]:
    """Yield the tokens of a text of any length, a piece at a time.

    Each piece is encoded after the end of the one before, and cut where no token spans the cut. So together they are
    the tokens of the whole text, unless a single word runs on for thousands of characters.
    """
    start = 0
    while start < len(text):
        end = _piece_end(text, start + PIECE_CHARS, encode)
        context = text[max(start - CONTEXT_CHARS, 0) : start]
        ids = encode_after(context, text[start:end], encode)
        yield encode(text[start:end]) if ids is None else ids
        start = end


def _piece_end(text: str, latest: int, encode: Encode) -> int:
    """Return the last end of a word shortly before `latest` that no token spans, or else `latest` itself."""
    if latest >= len(text):
        return len(text)
    earliest = latest - PIECE_CHARS // 64
    word_ends = [match.start() for match in _WORD_END.finditer(text, earliest, latest)]
    for cut in reversed(word_ends):
        before = text[cut - CONTEXT_CHARS : cut]
        after = text[cut : cut + CONTEXT_CHARS]
        if encode_after(before, after, encode) is not None:
            return cut
    return latest
