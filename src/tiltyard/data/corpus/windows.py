"""From passages to one stream of tokens, and from that stream to rows of equal length with no padding."""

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
_BATCH_CHARS = 2**18


def encode(passages: Iterable[Passage], tokenizer: Any) -> Iterator[Tokens]:
    """The stream, in pieces. An end-of-text token opens it, and exactly one follows each document."""
    core, end = tokenizer.backend_tokenizer, tokenizer.eos_token_id
    ids = [end]
    for batch in _batches(passages):
        short = [passage.text for passage in batch if len(passage.text) <= PIECE_CHARS]
        encodings = iter(core.encode_batch_fast(short, add_special_tokens=False))
        for passage in batch:
            if len(passage.text) <= PIECE_CHARS:
                ids += next(encodings).ids
            else:
                for piece in encode_in_pieces(
                    passage.text, lambda text: core.encode(text, add_special_tokens=False).ids
                ):
                    ids += piece
            if passage.ends and ids[-1] != end:
                ids.append(end)
        yield np.array(ids[:-1], np.int32)
        ids = ids[-1:]
    yield np.array(ids, np.int32)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, chars = [], 0
    for passage in passages:
        batch.append(passage)
        chars += len(passage.text) + 16
        if chars > _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    yield batch


class Windows(Sequence[list[Branch]]):
    """Rows of `length` tokens. They overlap by one, so that every token but the stream's first is predicted once.

    Each document in a row is a branch of its own, and never attends to its neighbours.
    """

    def __init__(self, tokens: Tokens, length: int, tokenizer: Any) -> None:
        self.tokens, self.stride, self.end = tokens, length - 1, tokenizer.eos_token_id
        self.start = tokenizer.bos_token_id if adds_bos(tokenizer) else self.end

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.stride)

    def __getitem__(self, row: Any) -> Any:
        at = range(len(self))[row] * self.stride
        ids = np.array(self.tokens[at : at + self.stride + 1], np.int32)
        cuts = sorted({0, *np.flatnonzero(ids == self.end).tolist(), len(ids) - 1})
        return [
            Branch.of([self.start if ids[start] == self.end else ids[start]], ids[start + 1 : stop + 1])
            for start, stop in pairwise(cuts)
        ]
