"""Tags that a table joins in one cell, such as `late|damaged` or `late, damaged`.

A single label may hold a comma too. So unless the user or the column's name says that it holds tags, the cells must
show it: they have different numbers of parts, and the same part occurs in different combinations.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tiltyard.data.rows.messages import BadRow, as_text, unpack

# The first of these that occurs is the separator, since a tag between bars may have a comma in it.
_SEPARATORS = ("|", ";", ",")
# With tags joined by spaces, there are at least this many distinct cells for each distinct word.
_CELLS_PER_WORD = 2


def find_separator(texts: Collection[str], are_tags: bool) -> str | None:
    """Return what joins the tags in these distinct cells, or None if each is one label.

    `are_tags` says that the column is known to hold tags, so that no more evidence is needed.
    """
    separator = next((mark for mark in _SEPARATORS if any(mark in text for text in texts)), None)
    if separator:
        return separator if are_tags or _parts_recombine(texts, separator) else None
    words = {word for text in texts for word in text.split()}
    if are_tags and len(words) * _CELLS_PER_WORD <= len(texts):
        return " "
    return None


def split_tags(cell: Any, separator: str | None) -> list[Any]:
    """Return the tags in a cell, which is a list, a list written as text, or a text that `separator` divides."""
    items = as_list(cell)
    if items is not None:
        return items
    text = as_text(cell)
    parts = text.split(separator) if separator else [text]
    return [part.strip() for part in parts if part.strip()]


def as_list(cell: Any) -> list[Any] | None:
    """Return a cell that is a list of plain values, or that spells one as JSON or Python does. Otherwise None."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(BadRow):
            cell = unpack(cell, "a list")
    if isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell):
        return cell
    return None


def _parts_recombine(texts: Collection[str], separator: str) -> bool:
    """Return whether the cells vary in their number of parts, and most parts of the joined ones occur in others too."""
    lists = [split_tags(text, separator) for text in texts]
    cells_with = Counter(part for parts in lists for part in set(parts))
    joined_parts = [part for parts in lists if len(parts) > 1 for part in parts]
    shared_parts = sum(cells_with[part] > 1 for part in joined_parts)
    return len(set(map(len, lists))) > 1 and 2 * shared_parts > len(joined_parts)
