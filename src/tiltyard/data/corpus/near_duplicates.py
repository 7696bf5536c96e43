"""Keep held-out passages and their near-duplicates on one side, so that the held-out loss is not one of memory.

Passages are compared by their *shingles*: hashes of every 32 bytes in a row, without letter case, spacing or
punctuation. That finds an edited copy, and a copy that is cut into passages at other places. Only the shingles of the
held-out passages are kept, so the corpus may be of any size.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from tiltyard.data.corpus.passages import Passage
from tiltyard.data.rows.dedup import near_duplicate_keys, normalise

_SHINGLE_BYTES = 32
_IGNORED_BYTES = (string.whitespace + string.punctuation).encode()
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Only shingles with a lower hash are used. That is a quarter of them, and the same ones in every passage.
_HASH_LIMIT = 2**62
# A passage is a near-duplicate of a held-out one if it has this share of the latter's shingles.
_SHARED_SHINGLES = 0.1
# A shingle that is in more passages than this is boilerplate, such as a licence or a system prompt.
_MAX_PASSAGES_PER_SHINGLE = 10
# A shorter text has few shingles, so it is also compared whole.
_SHORT_CHARS = 256


def separate(candidates: dict[int, Passage], corpus: Iterable[Passage]) -> tuple[set[int], set[int]]:
    """Return the indices of the `candidates` to hold out, and of their near-duplicates, which must not be trained on.

    The near-duplicates are not scored either, since they may overlap other passages in turn. They never outnumber the
    candidates: a candidate that has too many is trained on instead, as is one that is mostly boilerplate.
    """
    shingles = {index: _shingles(passage) for index, passage in candidates.items()}
    with_shingle: dict[int, list[int]] = {shingle: [] for own in shingles.values() for shingle in own}
    keys = {index: _key(passage) for index, passage in candidates.items()}
    wanted_keys = set(keys.values()) - {None}
    with_key = defaultdict(list)

    # One pass finds the passages that have each of those shingles and keys.
    total = 0
    for index, passage in enumerate(corpus):
        total += 1
        for shingle in with_shingle.keys() & _shingles(passage):
            if len(with_shingle[shingle]) <= _MAX_PASSAGES_PER_SHINGLE:
                with_shingle[shingle].append(index)
        key = _key(passage)
        if key in wanted_keys:
            with_key[key].append(index)

    near_duplicates = {}
    mostly_boilerplate = set()
    for index, own in shingles.items():
        rare = [shingle for shingle in own if len(with_shingle[shingle]) <= _MAX_PASSAGES_PER_SHINGLE]
        shared = Counter(other for shingle in rare for other in with_shingle[shingle])
        overlapping = {other for other, count in shared.items() if count >= _SHARED_SHINGLES * len(own)}
        near_duplicates[index] = overlapping.union(with_key[keys[index]])
        if 2 * len(rare) < len(own):
            mostly_boilerplate.add(index)
    # Where most passages follow a template, new text will too, so those are fair to score.
    if 2 * len(mostly_boilerplate) > len(candidates):
        mostly_boilerplate.clear()

    room = min(len(candidates), (total - len(candidates)) // 2)
    held: set[int] = set()
    unused: set[int] = set()
    # The order is that of the text's hash, so that no part of the corpus is preferred when the room runs out.
    for index in sorted(candidates.keys() - mostly_boilerplate, key=lambda index: min(shingles[index], default=0)):
        added = near_duplicates[index] - unused - candidates.keys()
        if len(added) <= room:
            room -= len(added)
            held.add(index)
            unused |= near_duplicates[index]
    return held, unused - held


def _key(passage: Passage) -> str | None:
    """Return what makes two passages near-duplicates outright: a conversation's first prompt, or a short text."""
    if passage.row:
        return next(near_duplicate_keys(passage.row))
    return normalise(passage.text) if len(passage.text) < _SHORT_CHARS else None


def _shingles(passage: Passage) -> set[int]:
    """Return the passage's shingles."""
    text = passage.text.casefold().encode().translate(None, _IGNORED_BYTES)
    count = len(text) - _SHINGLE_BYTES + 1
    if count < 1:
        return set()
    hashes = np.zeros(count, np.uint64)
    for offset in range(0, _SHINGLE_BYTES, 8):
        # The eight bytes that start at each position, as one number.
        hashes ^= np.ndarray(count, "<u8", text, offset, strides=1)
        hashes *= _HASH_MULTIPLIER
    return set(hashes[hashes < _HASH_LIMIT].tolist())
