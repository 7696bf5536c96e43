"""A duel's result for each value of a column. Holm's rule allows for the slices that look worse by luck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiltyard.arena.statistics.paired import TAIL, compare
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.row import Row

# The test's smallest p-value must stay below Holm's first threshold.
_MOST = 300


@dataclass
class Slice:
    value: str
    n: int
    challenger: float
    king: float
    difference: float
    interval: tuple[float | None, float | None]
    """95%, for this slice alone."""
    worse: bool
    """Of duels in which no slice is worse, at most one in 40 has any slice marked."""


def slice_names(rows: Sequence[Row], column: str) -> list[str]:
    cells = [{column_key(name): cell for name, cell in row.fields.items()} for row in rows]
    if not any(column_key(column) in one for one in cells):
        raise TiltyardError(f"--by: there is no column {column!r}. {suggest(column, map(str, rows[0].fields))}")
    names = [as_text(one.get(column_key(column))).strip() or "(empty)" for one in cells]
    usual = {name.casefold(): name for name in reversed(names)}
    if len(usual) > _MOST:
        raise TiltyardError(f"--by {column} has {len(usual):,} values, and the limit is {_MOST}. Group them first.")
    return [usual[name.casefold()] for name in names]


def by_slice(scores: Mapping[str, tuple[float, float, Sequence[float]]]) -> list[Slice]:
    """`scores` holds each slice's two means and its items' differences. The worst slice comes first."""
    tests = {value: compare(differences) for value, (_, _, differences) in scores.items()}
    chances = sorted((one.p_value / 2 if one.difference < 0 else 1.0, value) for value, one in tests.items())
    worse = set()
    for rank, (chance, value) in enumerate(chances):
        if chance > TAIL / (len(chances) - rank):
            break
        worse.add(value)
    slices = [
        Slice(value, len(differences), ours, theirs, tests[value].difference, tests[value].interval, value in worse)
        for value, (ours, theirs, differences) in scores.items()
    ]
    return sorted(slices, key=lambda one: (not one.worse, one.difference, one.value))
