"""Text to token ids. Texts that are named in advance are encoded together, on every core, while Python goes on."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

Batch = dict[str, Any]
# A tokenizer takes some hundreds of bytes for each character, so it is never given more than this at once.
PIECE_CHARS = 2**18
CONTEXT_CHARS = 64
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_in_pieces(text: str, encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """Yield the tokens of a text of any length, a piece at a time.

    Each piece is encoded after the end of the one before, and cut where no token spans the cut. So together they are
    the tokens of the whole text, unless a single word runs on for thousands of characters.
    """
    start = 0
    while start < len(text):
        end = _piece_end(text, start + PIECE_CHARS, encode)
        context = text[max(start - CONTEXT_CHARS, 0) : start]
        ids = _following(context, text[start:end], encode)
        yield encode(text[start:end]) if ids is None else ids
        start = end


def _piece_end(text: str, latest: int, encode: Callable[[str], list[int]]) -> int:
    if latest >= len(text):
        return len(text)
    word_ends = [found.start() for found in _WORD_END.finditer(text, latest - PIECE_CHARS // 64, latest)]
    for at in reversed(word_ends):
        if _following(text[at - CONTEXT_CHARS : at], text[at : at + CONTEXT_CHARS], encode) is not None:
            return at
    return latest


def _following(context: str, text: str, encode: Callable[[str], list[int]]) -> list[int] | None:
    """Return the tokens of `text` as it follows `context`, or None if a token spans the two."""
    head = encode(context)
    both = encode(context + text)
    return both[len(head) :] if both[: len(head)] == head else None


class BatchTokenizer:
    """Encodes texts with one tokenizer, and adds no special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._known = tokenizer, Batch()
        self("a")  # This turns off any padding or truncation that the tokenizer's core was saved with.

    def __call__(self, text: str) -> list[int]:
        if len(text) > PIECE_CHARS:
            return list(chain.from_iterable(encode_in_pieces(text, self._at_once)))
        if known := self._known.get(text):
            return list(known.ids)
        return self._at_once(text)

    def overflow(self, text: str, limit: float) -> list[int] | None:
        """Return the first tokens of an enormous text as soon as they pass `limit`, without encoding the rest.

        Return None for a text that fits, or that is short enough to be encoded whole.
        """
        if len(text) <= PIECE_CHARS or limit == math.inf:
            return None
        ids: list[int] = []
        for piece in encode_in_pieces(text, self._at_once):
            ids += piece
            if len(ids) > limit:
                return ids
        return None

    def _at_once(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def start(self, texts: Iterable[str], pool: ThreadPoolExecutor) -> Future[Batch]:
        distinct = [text for text in dict.fromkeys(texts) if len(text) <= PIECE_CHARS]
        core = getattr(self.tokenizer, "backend_tokenizer", None)

        def encode() -> Batch:
            found = core.encode_batch_fast(distinct, add_special_tokens=False) if core else []
            return dict(zip(distinct, found, strict=False))

        return pool.submit(encode)

    def use(self, batch: Future[Batch] | None) -> None:
        """A tokenizer's class may add to what its core does, so two texts are encoded both ways."""
        self._known = {}
        known = batch.result() if batch and not batch.exception() else {}
        samples = [pick(known, key=len) for pick in (min, max) if known]
        self._known = known if all(known[text].ids == self(text) for text in samples) else {}
