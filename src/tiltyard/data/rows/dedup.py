"""Find rows that ask the same question, though their prompts differ in letter case, spacing or punctuation.

Such near-duplicates are not independent. So they count as one item in a duel, fall on one side of a holdout, and are
not used to judge a model that was trained on one of them. Rows that share an image are treated in the same way.

A prompt has two hashes: its exact key (`Row.prompt_keys`), and its near-duplicate key, which is coarser.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from tiltyard.core.hashing import digest
from tiltyard.core.migrations.prompts import HAS_RELEASED_KEYS, normalise_as_released
from tiltyard.data.rows.row import Row, images_in, message_text

# Letters, digits, emoji and the signs that change a sum or a program: 2+3 is not 2-3, and a != b is not a = b.
_SIGNIFICANT_CHARACTERS = regex.compile(
    r"[\p{L}\p{M}\p{N}\p{Sm}\p{Sc}\p{So}^%&\[\]{}]+"  # Letters, accents, digits, symbols and emoji.
    r"|(?<=[\d)] ?)-(?= ?[\d(])"  # A minus between two numbers,
    r"|(?<=\b\w ?)-(?= ?\w\b)"  # or between two variables. Any other hyphen is only spelling.
    r"|(?<![\p{L}\d])-(?=\d)"  # The sign of a number.
    r"|(?<=\w)(?:--|-(?![\w-]))(?! \w)|-(?=[=>])"  # As in i--, the grade A- and x -= 1.
    r"|(?<=[\w)] ?)[*/](?= ?[\w(])|(?<=[\w)])(?:\*\*|//)(?=[\w(])|(?<=[\w)] )(?:\*\*|//)(?= [\w(])|[*/](?==)"
    r"|(?<=[\w)] ?[*/^] ?|[\d)] ?- ?)\(|\)(?= ?[*/^] ?[\w(])"  # Brackets that decide the order of those operators.
    r"|!(?==)|(?<=^|[ (])!(?=[\w(])"  # A negation.
    r"|(?<=\p{L})#"  # As in C#.
    r"|(?<=\d)[.,: ](?=\d)"  # A separator between two digits.
    r"|[:;]-?[()]"  # A smile or a frown.
)
# Unicode files this among the accents, but it only asks for an emoji to be drawn in colour.
_EMOJI_SELECTOR = "\ufe0f"
# Larger groups would leave a training step with too few different images.
_MAX_ROWS_PER_IMAGE_GROUP = 16


def normalise(text: str) -> str:
    """Return a text without its letter case, spacing, punctuation or differences of Unicode form.

    A text that has nothing else keeps its punctuation.
    """
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    significant = "".join(_SIGNIFICANT_CHARACTERS.findall(folded))
    return significant.replace(_EMOJI_SELECTOR, "") or folded


def near_duplicate_keys(
    row: Row, include_system: bool = True, normalise: Callable[[str], str] = normalise
) -> Iterator[str]:
    """Yield a hash of the normalised messages before each answer. The last is of the row's whole prompt.

    `include_system` is false where --system replaces the row's system prompt, which then tells no rows apart.
    """
    messages = row.prompt
    prompt_lengths = {*row.answer_indices, len(messages)}
    key = row.task
    for length, message in enumerate(messages, start=1):
        text = message_text(message)
        is_replaced = length == 1 and not include_system
        is_ignored = message["role"] == "system" and (is_replaced or not text.strip())
        if not is_ignored:
            key = digest(key, message["role"], normalise(text))
        if length in prompt_lengths:
            yield key
    if not messages:
        yield key


def image_keys(row: Row) -> list[str]:
    """Return a hash of each of a row's images."""
    return [digest(image) for image in images_in(row.messages)]


def group_keys(
    rows: Sequence[Row], include_system: bool, turn: int, normalise: Callable[[str], str] = normalise
) -> list[str]:
    """Return a key for each row, which is the same for rows that are near-duplicates or that share an image.

    `turn` chooses the prompt to compare: 0 for the one before the first answer, and -1 for the last. A group's key is
    the least of its exact keys, so a row with no near-duplicate keeps its exact key.
    """
    from scipy.cluster.hierarchy import DisjointSet  # It takes a third of a second to import.

    near_keys = np.array([list(near_duplicate_keys(row, include_system, normalise))[turn] for row in rows], dtype=str)
    exact_keys = np.array([list(row.prompt_keys())[turn] for row in rows], dtype=str)
    text_keys = least_keys(near_keys, exact_keys).tolist()

    # Join the groups that are connected through an image.
    images = [image for row in rows for image in images_in(row.messages)]
    connected = DisjointSet([*text_keys, *images])
    for row, key in zip(rows, text_keys, strict=True):
        for image in images_in(row.messages):
            connected.merge(key, image)

    group_key_of: dict[Any, str] = {}
    for group in connected.subsets():
        group_key_of.update(dict.fromkeys(group, str(min(group))))
    return [group_key_of[key] for key in text_keys]


def least_keys(near_keys: NDArray[Any], exact_keys: NDArray[Any]) -> NDArray[Any]:
    """Return, for each row, the least exact key among the rows with its near-duplicate key. All are shaped [row]."""
    order = exact_keys.argsort()
    # In this order, the first row with each near-duplicate key has the least exact key.
    distinct_near_keys, first_positions = np.unique(near_keys[order], return_index=True)
    least_of_group = exact_keys[order[first_positions]]
    return least_of_group[distinct_near_keys.searchsorted(near_keys)]


def trained_keys(row: Row) -> set[str]:
    """Return the keys that a model's lineage stores for a row that it was trained on."""
    return {*near_duplicate_keys(row), *near_duplicate_keys(row, include_system=False), *image_keys(row)}


def was_trained(row: Row, keys: set[str], include_system: bool) -> bool:
    """Return whether a lineage's `keys` hold this row's prompt, nearly or exactly, or one of its images."""
    forms = [normalise, normalise_as_released] if HAS_RELEASED_KEYS in keys else [normalise]
    near_keys = [list(near_duplicate_keys(row, include_system, form))[-1] for form in forms]
    return not keys.isdisjoint([*near_keys, row.prompt_key, *image_keys(row)])


def image_groups(rows: Sequence[Row]) -> tuple[int, ...]:
    """Put rows that have the same images into small groups, and return the index of each row's first group member.

    A training step that holds a whole group encodes its images once. The result is empty if no rows share images.
    """
    indices_by_images: dict[tuple[str, ...], list[int]] = defaultdict(list)
    first_members = []
    for index, row in enumerate(rows):
        # A row without images is a group by itself.
        key = tuple(images_in(row.messages)) or (str(index),)
        indices = indices_by_images[key]
        group_start = len(indices) - len(indices) % _MAX_ROWS_PER_IMAGE_GROUP
        indices.append(index)
        first_members.append(indices[group_start])
    return tuple(first_members) if len(indices_by_images) < len(rows) else ()
