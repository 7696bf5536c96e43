"""When two prompts are the same question. Such prompts are one item in a duel, and fall on one side of a holdout."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from tiltyard.core.hashing import digest
from tiltyard.data.rows.row import Row, images_in, message_text

# Letters, digits and the signs that change a sum: 2+3 is not 2-3, and 1.5 is neither 15 nor -1.5.
_TELLING = regex.compile(
    r"[\p{L}\p{M}\p{N}\p{Sm}\p{Sc}^]+"
    r"|(?<=[\d)] ?)[-*/%](?= ?[\d(])|(?<=\d)[.,: ](?=\d)|(?<![\p{L}\d])-(?=\d)"
)
# More would leave a step with too few images.
_TOGETHER = 16


def gist(text: str) -> str:
    """A text without its letter case, spacing, punctuation, emoji or Unicode forms, unless nothing else is in it."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "".join(_TELLING.findall(plain)).replace("\ufe0f", "") or plain


def near_duplicate_keys(row: Row, include_system: bool = True) -> Iterator[str]:
    """A hash of the gist of each answer's prompt. `own_system` is false where --system replaces the row's."""
    key, messages = row.task, row.prompt
    asked = {*row.turns, len(messages)}
    for count, message in enumerate(messages, 1):
        if message["role"] != "system" or (message_text(message).strip() and (include_system or count > 1)):
            key = digest(key, message["role"], gist(message_text(message)))
        if count in asked:
            yield key
    if not messages:
        yield key


def group_keys(rows: Sequence[Row], include_system: bool, turn: int) -> list[str]:
    """One key for all the rows whose prompt number `turn` has the same gist, or that share an image.

    It is the least of their exact keys, so a row with no near-duplicate keeps its own.
    """
    from scipy.cluster.hierarchy import DisjointSet  # It takes a third of a second to import.

    gists = np.array([list(near_duplicate_keys(row, include_system))[turn] for row in rows], str)
    least = least_keys(gists, np.array([list(row.prompt_keys())[turn] for row in rows], str)).tolist()
    joined = DisjointSet([*least, *(mark for row in rows for mark in images_in(row.messages))])
    for row, key in zip(rows, least, strict=True):
        for mark in images_in(row.messages):
            joined.merge(key, mark)
    firsts = {one: first for group in joined.subsets() for first in [str(min(group))] for one in group}
    return [firsts[key] for key in least]


def least_keys(gists: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """For each row, the least exact key among the rows with its gist."""
    order = exact.argsort()
    distinct, firsts = np.unique(gists[order], return_index=True)
    return exact[order[firsts]][distinct.searchsorted(gists)]


def trained_keys(row: Row) -> set[str]:
    """What a model's lineage remembers of a row."""
    return {*near_duplicate_keys(row), *near_duplicate_keys(row, include_system=False), *image_keys(row)}


def was_trained(row: Row, keys: set[str], include_system: bool) -> bool:
    """Tell whether a lineage's `keys` hold this row's prompt, nearly or exactly, or one of its images."""
    return not keys.isdisjoint([list(near_duplicate_keys(row, include_system))[-1], row.prompt_key, *image_keys(row)])


def image_keys(row: Row) -> list[str]:
    return [*map(digest, images_in(row.messages))]


def by_image(rows: Sequence[Row]) -> tuple[int, ...]:
    """For each row, the first of a few about the same images. A step that holds them all reads those images once."""
    members, firsts = defaultdict[tuple[str, ...], list[int]](list), []
    for at, row in enumerate(rows):
        (own := members[(*images_in(row.messages),) or (str(at),)]).append(at)
        firsts.append(own[(len(own) - 1) // _TOGETHER * _TOGETHER])
    return tuple(firsts) if len(members) < len(rows) else ()
