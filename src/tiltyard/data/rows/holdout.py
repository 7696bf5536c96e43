"""Set rows aside before training, to measure the model on afterwards.

The held-out rows must be as new to the model as those that it will meet in use. So:

- rows that open with the same prompt, or nearly, stay on one side (`dedup.py`, `greetings.py`);
- so do the rows of one customer, conversation or document (`groups.py`);
- where rows have dates, the latest are held out (`dates.py`);
- where they have labels, each is held out in proportion, and none is lost from training.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.prompts import normalise_as_released
from tiltyard.core.migrations.runs import rows_fit_for_duel
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.dates import row_times
from tiltyard.data.rows.dedup import group_keys, near_duplicate_keys, trained_keys, was_trained
from tiltyard.data.rows.greetings import ALWAYS_TRAINED, keys_past_greetings
from tiltyard.data.rows.groups import group_ids
from tiltyard.data.rows.row import Row

T = TypeVar("T")

_MAX_DEFAULT_HOLDOUT = 200
# A held-out group's row is recent if it is among this many times as many of the latest rows as were held out.
_RECENT_ROWS = 1.25


@dataclass(frozen=True)
class Split:
    """How a run's rows are divided. A run stores it, and keeps it when it is resumed."""

    rule: Literal["exact", "alike", "related"] = "related"
    """`exact` joins only rows with the same first prompt, and `alike` also near-duplicates and rows that share an
    image. `related` is all that the top of this file lists."""
    size: int = 0
    """The most rows in the run's holdout."""
    group: str | None = None
    """The column whose equal values stay on one side."""
    time: str | None = None
    """The column by which the latest rows are held out."""
    labels_of: Callable[[Row], Sequence[str]] | None = field(default=None, compare=False)
    """Returns a row's labels, if the answers are labels."""
    always_trained: frozenset[str] = frozenset()
    """The `prompt_key` of each row that is never held out."""

    def duel_group(self, requested: str | None) -> str | None:
        """Return the --group of the closing duel. The holdout has too few rows to detect the column again."""
        if self.rule == "related" and self.size:
            return self.group or "none"
        return requested

    def facts(self) -> dict[str, Any]:
        """Return what run.json stores."""
        return {"split": self.rule, "holdout": {"size": self.size, "group": self.group, "time": self.time}}


BY_EXACT_PROMPT = Split("exact")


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
    rows: list[Row], size: int, seed: int, split: Split = BY_EXACT_PROMPT, include_system: bool = True
) -> tuple[list[Row], list[Row]]:
    """Return the rows to train on, and at most `size` held-out rows."""
    if not size:
        return rows, []
    return _divided(rows, held_positions(rows, unit_keys(rows, split, include_system), size, seed, split))


def unit_keys(
    rows: Sequence[Row], split: Split, include_system: bool, first_prompt_keys: Sequence[str] | None = None
) -> list[str]:
    """Return a key for each row. Rows with one key are a *unit*, which stays on one side.

    A caller that has the rows' `group_keys` may give them as `first_prompt_keys`, which saves reading every row.
    """
    if split.rule == "exact":
        return [next(row.prompt_keys()) for row in rows]
    if split.rule == "alike":
        return group_keys(rows, include_system, turn=0, normalise=normalise_as_released)
    keys = keys_past_greetings(rows, first_prompt_keys or group_keys(rows, include_system, turn=0))
    if not split.group:
        return keys
    groups = group_ids(rows, split.group)
    return [digest("group", group) if group else key for group, key in zip(groups, keys, strict=True)]


def held_positions(rows: Sequence[Row], keys: Sequence[str], size: int, seed: int, split: Split) -> list[int]:
    """Return the positions of the rows to hold out, given their `unit_keys`.

    There are at most `size`, unless every group is larger. The choice does not depend on the order of the rows.
    """
    units = _shuffled_units(keys, seed)
    if split.always_trained:
        units = [unit for unit in units if split.always_trained.isdisjoint(rows[index].prompt_key for index in unit)]
    if split.time:  # The units that began last come first.
        times = row_times(rows, split.time)
        units.sort(key=lambda unit: -min(times[index] for index in unit))
    if split.group:
        size = max(size, min((len(unit) for unit in units if 2 * len(unit) <= len(rows)), default=0))

    labels = [split.labels_of(row) for row in rows] if split.labels_of else [()] * len(rows)
    counts = Counter(label for row_labels in labels for label in row_labels)
    share = size / len(rows)
    in_proportion = {label: min(count - 1, math.ceil(share * count)) for label, count in counts.items()}
    at_most_half = {label: max(in_proportion[label], count // 2) for label, count in counts.items()}
    # Each quota caps the held-out rows of each label. A second pass, with the looser one, fills what the first left.
    # A holdout of whole groups or of the latest rows cannot be stratified, so it has the looser one alone.
    quotas = [at_most_half] if split.group or split.time else [in_proportion, at_most_half]

    held: set[int] = set()
    held_counts = Counter[str]()
    for quota in quotas:
        for unit in units:
            if unit[0] in held or not len(held) + len(unit) <= size < len(rows):
                continue
            added = Counter(label for index in unit for label in labels[index])
            if all(held_counts[label] + count <= quota[label] for label, count in added.items()):
                held.update(unit)
                held_counts += added

    if len(held) < (size / 2 if split.group else size):  # Whole groups seldom add up to the very size.
        together = f"one {split.group}" if split.group else "the same prompt or image"
        reason = f"rows with {together} stay on one side" + (", and every label is trained on" if counts else "")
        warn(f"held out {len(held)} rows, not {size}: {reason}.")
    return sorted(held)


def fold_numbers(keys: Sequence[str], count: int, seed: int) -> list[int]:
    """Return which of `count` folds each row is in, given the rows' `unit_keys`. Each unit joins the smallest fold."""
    folds = [0] * len(keys)
    sizes = [0] * count
    sizes[0] = keys.count(ALWAYS_TRAINED)
    for unit in sorted(_shuffled_units(keys, seed), key=len, reverse=True):
        fold = sizes.index(min(sizes))
        sizes[fold] += len(unit)
        for index in unit:
            folds[index] = fold
    return folds


def split_groups(
    rows: Sequence[T], keys: Iterable[str], size: int, seed: int, relation: str
) -> tuple[list[T], list[T]]:
    """Return the rest and at most `size` held-out things of any kind, keeping those with equal keys on one side.

    `relation` says what equal keys mean. It completes "rows ... stay on one side", the warning for too few.
    """
    held: list[int] = []
    for unit in _shuffled_units(keys, seed):
        if len(held) + len(unit) <= size < len(rows):
            held += unit
    if len(held) < size:
        warn(f"held out {len(held)} rows, not {size}: rows {relation} stay on one side.")
    return _divided(rows, held)


def _shuffled_units(keys: Iterable[str], seed: int) -> list[list[int]]:
    """Return the positions of the rows of each unit that may be held out, in a seeded random order."""
    units = defaultdict(list)
    for index, key in enumerate(keys):
        units[key].append(index)
    units.pop(ALWAYS_TRAINED, None)
    return [units[key] for key in sorted(units, key=lambda key: digest(seed, key))]


def _divided(rows: Sequence[T], held: Iterable[int]) -> tuple[list[T], list[T]]:
    """Return the rows at other positions than these, and those at these, both in the file's order."""
    positions = set(held)
    return [row for index, row in enumerate(rows) if index not in positions], [rows[i] for i in sorted(positions)]


def duel_rows(
    held: list[Row], trained: Sequence[Row], split: Split, include_system: bool, dropped: ReadReport
) -> list[Row]:
    """Return the held-out rows that may decide the closing duel, and count the others in `dropped`."""
    if split.group and split.time and held:
        # A customer's early rows must stay out of training, but say nothing of today.
        times = row_times([*held, *trained], split.time)
        recent_count = min(len(times), math.ceil(_RECENT_ROWS * len(held)))
        cutoff = min(sorted(times)[-recent_count], max(times[: len(held)]))
        for row, time in zip(held, times, strict=False):
            if time < cutoff:
                dropped.add(f"from the duel, as the earlier rows of a held-out {split.group}", row.where)
        held = [row for row, time in zip(held, times, strict=False) if time >= cutoff]
    if split.group:
        keys = set[str]().union(*map(trained_keys, trained))
        is_repeat = [was_trained(row, keys, include_system) for row in held]
        for row, repeats in zip(held, is_repeat, strict=True):
            if repeats:
                dropped.add(f"from the duel, since another {split.group} has the same prompt in training", row.where)
        held = [row for row, repeats in zip(held, is_repeat, strict=True) if not repeats]
    return rows_fit_for_duel(
        split.rule,
        held,
        trained,
        near_duplicate_key=lambda row: next(near_duplicate_keys(row, include_system)),
        drop=lambda reason, row: dropped.add(reason, row.where),
    )
