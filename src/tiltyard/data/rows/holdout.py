"""Set rows aside before training, to measure the model on afterwards.

Rows that open with the same prompt, or nearly, stay on one side. Otherwise a model would be measured on a question
that it was trained on.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import rows_fit_for_duel
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.dedup import group_keys, image_keys, near_duplicate_keys
from tiltyard.data.rows.row import Row

T = TypeVar("T")
Split = Literal["exact", "alike"]
"""Which rows stay on one side of the holdout.

`exact` joins those with the same first prompt. `alike` also joins near-duplicates, and rows that share an image.
"""

_MAX_DEFAULT_HOLDOUT = 200


def holdout_size(holdout: float | None, rows: int, noun: str = "rows") -> int:
    """Return how many of `rows` to hold out. `holdout` is a count, a fraction, or None for a tenth up to 200."""
    if holdout is None:
        return min(rows // 10, _MAX_DEFAULT_HOLDOUT)
    is_fraction = 0 < holdout < 1
    size = max(1, round(holdout * rows)) if is_fraction else int(holdout)
    if size >= rows:
        raise TiltyardError(f"--holdout {holdout:g} leaves none of the {rows} {noun} to train on. Lower it, or pass 0.")
    return size


def set_aside(
    rows: list[Row], size: int, seed: int, split: Split = "exact", include_system: bool = True
) -> tuple[list[Row], list[Row]]:
    """Return the rows to train on, and at most `size` held-out rows."""
    if not size:
        return rows, []
    keys = [next(row.prompt_keys()) for row in rows] if split == "exact" else group_keys(rows, include_system, turn=0)
    has_images = any(map(image_keys, rows))
    relation = "about one image" if has_images else "that open with the same prompt"
    return split_groups(rows, keys, size, seed, relation)


def split_groups(
    rows: Sequence[T], keys: Iterable[str], size: int, seed: int, relation: str
) -> tuple[list[T], list[T]]:
    """Return the rows to train on and at most `size` held-out rows, keeping rows with equal keys on one side.

    Both lists are in the file's order, but the choice depends only on the keys and the seed. `relation` says what equal
    keys mean. It completes "rows ... stay on one side", the warning for a holdout that comes out too small.
    """
    if not size:
        return list(rows), []
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)

    # Take the groups in a seeded random order, passing over any that does not fit.
    held_indices: set[int] = set()
    for key in sorted(groups, key=lambda key: digest(seed, key)):
        if len(held_indices) + len(groups[key]) <= size < len(rows):
            held_indices.update(groups[key])
    if len(held_indices) < size:
        warn(f"held out {len(held_indices)} rows, not {size}: rows {relation} stay on one side.")

    training_rows = [row for index, row in enumerate(rows) if index not in held_indices]
    held_rows = [rows[index] for index in sorted(held_indices)]
    return training_rows, held_rows


def duel_rows(
    held: list[Row], trained: Iterable[Row], split: Split, include_system: bool, dropped: ReadReport
) -> list[Row]:
    """Return the held-out rows that may decide the closing duel, and count the others in `dropped`."""
    return rows_fit_for_duel(
        split,
        held,
        trained,
        near_duplicate_key=lambda row: next(near_duplicate_keys(row, include_system)),
        drop=lambda reason, row: dropped.add(reason, row.where),
    )
