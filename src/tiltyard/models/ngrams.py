"""A linear model on the TF-IDF of a text's hashed character n-grams. It needs no download, tokenizer or torch.

Its folder has a `config.json`, which names its outputs as an encoder's does, and its arrays in `model.safetensors`. A
*combined* model also has an ordinary encoder in the folder `encoder`, and adds a share of that encoder's logits to its
own. transformers refuses the folder, since it does not know the model type, and so never answers with a part of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy.sparse import csr_array, hstack, vstack

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.storage import write_bytes

Floats = NDArray[np.float32]
Characters = Sequence[int] | NDArray[np.int32]
"""A text's Unicode code points, or those of a pair of texts with a newline between them."""

LONGEST_NGRAM = 5
BUCKETS = 2**20
# An n-gram's hash is its code points, each plus 1, read as the digits of a number in this base, modulo this prime.
HASH_BASE = 1_000_003
HASH_PRIME = 2**31 - 1

BLANK_MODEL = Path(__file__).with_name("blank_ngrams")
"""The model that n-grams start from. It has no weights, so rows can be prepared for it with nothing to download."""

_WEIGHTS_FILE = "model.safetensors"
# Texts are hashed about this many characters at a time, which bounds the memory.
_CHUNK_CHARACTERS = 2**19


@dataclass(frozen=True)
class NgramLayer:
    """A linear layer over the TF-IDF of the hash buckets that it keeps."""

    buckets: NDArray[np.int64]
    """The bucket of each feature, in rising order."""
    idf: Floats
    """Each feature's inverse document frequency."""
    weight: Floats
    """Shaped [feature, output]."""
    bias: Floats

    def logits(self, counts: csr_array) -> Floats:
        """Return the logits for what `count_ngrams` gave, shaped [text, output]."""
        return np.asarray(tf_idf(counts, self.buckets, self.idf) @ self.weight + self.bias)

    def known_shares(self, counts: csr_array) -> Floats:
        """Return the share of each text's n-grams that are features."""
        return np.asarray(_kept_columns(counts, self.buckets).sum(axis=1) / counts.sum(axis=1))

    def scaled(self, scale: Any, shift: Any = 0.0) -> Self:
        """Return the layer whose logits are `scale` times these, plus `shift`. Each may differ by output."""
        weight = (self.weight * scale).astype(np.float32)
        return replace(self, weight=weight, bias=(self.bias * scale + shift).astype(np.float32))

    def save(self, folder: Path) -> None:
        """Write the arrays into a model's folder."""
        arrays = {name: np.ascontiguousarray(array) for name, array in vars(self).items()}
        write_bytes(folder / _WEIGHTS_FILE, save(arrays, metadata={"format": "pt"}))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return the layer in a model's folder."""
        path = folder / _WEIGHTS_FILE
        try:
            arrays = load_file(path)
            return cls(*(arrays[field.name] for field in fields(cls)))
        except (OSError, KeyError, SafetensorError) as error:
            raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Restore it, or train again.") from error


def count_ngrams(texts: Sequence[Characters]) -> csr_array:
    """Return how often each text has an n-gram in each bucket, shaped [text, 3 * BUCKETS].

    The three blocks are for a pair: what both texts have, what only the first has, and what only the second has. A
    single text counts as a pair with itself, and so fills the first block alone.
    """
    return vstack([_count_pairs(chunk) for chunk in _chunks(texts)], format="csr")


def tf_idf(counts: csr_array, buckets: NDArray[np.int64], idf: Floats) -> csr_array:
    """Return the features of these buckets: (1 + log count) * idf, with each text's scaled to a length of 1."""
    features = _kept_columns(counts, buckets)
    features.data = (1 + np.log(features.data)) * idf[features.indices]
    lengths = np.sqrt(features.power(2).sum(axis=1))
    features.data /= np.repeat(lengths, np.diff(features.indptr))
    return features


def _kept_columns(counts: csr_array, buckets: NDArray[np.int64]) -> csr_array:
    """Return `counts[:, buckets]`. scipy's own indexing takes time for every column, however few the texts."""
    columns = np.searchsorted(buckets, counts.indices)
    is_kept = np.append(buckets, -1)[columns] == counts.indices
    row_starts = np.append(0, is_kept.cumsum())[counts.indptr]
    parts = (counts.data[is_kept], columns[is_kept].astype(np.int32), row_starts.astype(np.int32))
    return csr_array(parts, shape=(counts.shape[0], len(buckets)))


def _chunks(texts: Sequence[Characters]) -> Iterator[list[NDArray[np.int64]]]:
    chunk: list[NDArray[np.int64]] = []
    size = 0
    for text in texts:
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            size = 0
        chunk.append(np.asarray(text, np.int64))
        size += len(text)
    yield chunk


def _count_pairs(texts: list[NDArray[np.int64]]) -> csr_array:
    pairs = [np.split(text, np.flatnonzero(text == ord("\n"))) for text in texts]
    first = _count([pair[0] for pair in pairs])
    has_pairs = any(len(pair) > 1 for pair in pairs)
    second = _count([pair[1][1:] if len(pair) > 1 else pair[0] for pair in pairs]) if has_pairs else first
    shared = first.minimum(second)
    return hstack([shared, first - shared, second - shared], format="csr")


def _count(texts: list[NDArray[np.int64]]) -> csr_array:
    """Return the counts of single texts, shaped [text, BUCKETS]. They are laid end to end, and hashed together."""
    characters = np.concatenate(texts)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    hashes = np.zeros(len(characters) + 1, np.int64)
    rows = []
    columns = []
    for size in range(1, LONGEST_NGRAM + 1):
        # The n-gram that starts at a place is the shorter one that starts there, and one more character.
        hashes = (hashes[:-1] * HASH_BASE + characters[size - 1 :] + 1) % HASH_PRIME
        owner_of_start = owners[: len(hashes)]
        is_within_text = owner_of_start == owners[size - 1 :]
        rows.append(owner_of_start[is_within_text])
        columns.append(hashes[is_within_text] % BUCKETS)
    places = (np.concatenate(rows).astype(np.int32), np.concatenate(columns).astype(np.int32))
    return csr_array((np.ones(len(places[0]), np.float32), places), shape=(len(texts), BUCKETS))
