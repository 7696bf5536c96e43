"""Set rows aside before training, keeping rows that open with the same prompt, or nearly, on one side."""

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


def holdout_size(holdout: float | None, rows: int, noun: str = "rows") -> int:
    if holdout is None:
        return min(rows // 10, 200)
    size = max(1, round(holdout * rows)) if 0 < holdout < 1 else int(holdout)
    if size >= rows:
        raise TiltyardError(f"--holdout {holdout:g} leaves none of the {rows} {noun} to train on. Lower it, or pass 0.")
    return size


def set_aside(
    rows: list[Row], size: int, seed: int, split: Split = "exact", include_system: bool = True
) -> tuple[list[Row], list[Row]]:
    if not size:
        return rows, []
    prompts = [next(row.prompt_keys()) for row in rows] if split == "exact" else group_keys(rows, include_system, 0)
    kin = "about one image" if any(map(image_keys, rows)) else "that open with the same prompt"
    return split_groups(rows, prompts, size, seed, kin)


def duel_rows(
    held: list[Row], trained: Iterable[Row], split: Split, include_system: bool, dropped: ReadReport
) -> list[Row]:
    """Return the held-out rows that may decide the closing duel, and count the others."""
    return rows_fit_for_duel(
        split,
        held,
        trained,
        near_duplicate_key=lambda row: next(near_duplicate_keys(row, include_system)),
        drop=lambda reason, row: dropped.add(reason, row.where),
    )


def split_groups(rows: Sequence[T], keys: Iterable[str], size: int, seed: int, kin: str) -> tuple[list[T], list[T]]:
    """(kept, held out), each in file order. The choice depends on the rows' keys and the seed, not on the order."""
    if not size:
        return list(rows), []
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    held: set[int] = set()
    for key in sorted(groups, key=lambda key: digest(seed, key)):
        if len(held) + len(groups[key]) <= size < len(rows):
            held.update(groups[key])
    if len(held) < size:
        warn(f"held out {len(held)} rows, not {size}: rows {kin} stay on one side.")
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]
