"""From passages to one stream of tokens, and from that stream to training rows of equal length with no padding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.data.corpus.passages import Passage
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS, encode_in_pieces
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rendering.template import adds_bos

Tokens = NDArray[np.integer]
"""A stream of token ids, of shape (length,)."""
_BATCH_CHARS = 2**18
# Each passage counts for this many characters more, so that a batch of very short ones is bounded too.
_PASSAGE_OVERHEAD_CHARS = 16


def encode(passages: Iterable[Passage], tokenizer: Any) -> Iterator[Tokens]:
    """Yield the stream of tokens, in pieces. An end-of-text token opens it, and exactly one follows each document."""
    backend = tokenizer.backend_tokenizer
    eos_id = tokenizer.eos_token_id

    def encode_text(text: str) -> list[int]:
        ids: list[int] = backend.encode(text, add_special_tokens=False).ids
        return ids

    stream = [eos_id]
    for batch in _batches(passages):
        short_texts = [passage.text for passage in batch if len(passage.text) <= PIECE_CHARS]
        short_encodings = iter(backend.encode_batch_fast(short_texts, add_special_tokens=False))
        for passage in batch:
            if len(passage.text) <= PIECE_CHARS:
                stream += next(short_encodings).ids
            else:
                for piece in encode_in_pieces(passage.text, encode_text):
                    stream += piece
            if passage.ends and stream[-1] != eos_id:
                stream.append(eos_id)
        # The last token is kept back, so that the next batch can see whether a document has just ended.
        yield np.array(stream[:-1], np.int32)
        stream = stream[-1:]
    yield np.array(stream, np.int32)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Yield the passages in lists of about `_BATCH_CHARS` characters. The last list may be empty."""
    batch = []
    chars = 0
    for passage in passages:
        batch.append(passage)
        chars += len(passage.text) + _PASSAGE_OVERHEAD_CHARS
        if chars > _BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    yield batch


class Windows(Sequence[list[Branch]]):
    """A stream of tokens, cut into windows of `length` tokens. Each window is a training row.

    Windows overlap by one token, so that every token but the stream's first is predicted once. Each document in a
    window is a branch of its own, and never attends to its neighbours.
    """

    def __init__(self, tokens: Tokens, length: int, tokenizer: Any) -> None:
        self.tokens = tokens
        self.stride = length - 1
        self._eos_id = tokenizer.eos_token_id
        self._document_start_id = tokenizer.bos_token_id if adds_bos(tokenizer) else self._eos_id

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.stride)

    def __getitem__(self, index: Any) -> Any:
        return self.shifted(index, 0)

    def shifted(self, index: int, shift: int) -> list[Branch]:
        """Return a row as it is when every cut between windows comes `shift` tokens earlier.

        `shift` is less than the stride. The first row gets the tokens that the last one loses.
        """
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError past the end.
        start = index * self.stride - shift
        branches = self._branches(max(0, start), start + self.stride)
        if index == 0:
            branches += self._branches(len(self) * self.stride - shift, len(self.tokens))
        return branches

    def _branches(self, start: int, end: int) -> list[Branch]:
        """Return the branches that predict the tokens after position `start`, up to and with that at `end`."""
        ids = np.array(self.tokens[start : end + 1], np.int32)
        if len(ids) < 2:
            return []

        # An end-of-text token is the last token of one branch, and also stands where the next one starts.
        eos_positions = np.flatnonzero(ids == self._eos_id).tolist()
        boundaries = sorted({0, *eos_positions, len(ids) - 1})
        branches = []
        for first, last in pairwise(boundaries):
            first_id = self._document_start_id if ids[first] == self._eos_id else ids[first]
            branches.append(Branch.of(prompt=[first_id], answer=ids[first + 1 : last + 1]))
        return branches
