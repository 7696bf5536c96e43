"""A duel's result within each slice, which is the items that share a value of some column, such as a language.

Each slice gets the sign-flip test. But among 40 slices on which the models are equal, one would look worse by luck.
Holm's correction allows for that. It sorts the k slices by their one-sided p-values, and holds the smallest to
`TAIL` / k, the next to `TAIL` / (k - 1), and so on until one fails. Those that passed are marked as worse. The chance
of marking any slice falsely is then at most `TAIL`, as with Bonferroni's correction, but more real losses are found.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiltyard.arena.statistics.paired import FEWEST_ITEMS, TAIL, compare
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.row import Row

# With many more, even the smallest p-value that the sign-flip test can give would miss Holm's first threshold.
_MAX_SLICES = 300


@dataclass
class Slice:
    """The result on the items that share one `value`. The other fields are as in a `DuelResult`."""

    value: str
    n: int
    challenger: float
    king: float
    difference: float
    interval: tuple[float | None, float | None]
    """95%, for this slice alone."""
    worse: bool
    """Whether the challenger is worse here. Of duels in which no slice is worse, at most one in 40 marks any."""


def slice_names(rows: Sequence[Row], column: str) -> list[str]:
    """Return the slice of each row. Values that differ only in letter case are one slice, spelt as they first occur."""
    key = column_key(column)
    cells_by_row = [{column_key(name): cell for name, cell in row.fields.items()} for row in rows]
    if not any(key in cells for cells in cells_by_row):
        raise TiltyardError(f"--by: there is no column {column!r}. {suggest(column, map(str, rows[0].fields))}")
    names = [as_text(cells.get(key)).strip() or "(empty)" for cells in cells_by_row]
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.casefold(), name)
    if len(spellings) > _MAX_SLICES:
        raise TiltyardError(
            f"--by {column} has {len(spellings):,} values, and the limit is {_MAX_SLICES}. Group them first."
        )
    return [spellings[name.casefold()] for name in names]


def by_slice(scores: Mapping[str, tuple[float, float, Sequence[float]]]) -> list[Slice]:
    """Test each slice, and return them with the worst first.

    For each slice, `scores` has the challenger's mean, the king's mean, and the items' differences.
    """
    comparisons = {value: compare(differences) for value, (_, _, differences) in scores.items()}
    one_sided = {}
    for value, test in comparisons.items():
        _, _, differences = scores[value]
        # A slice in which fewer items differ can prove nothing, and would only weaken the others' tests.
        if sum(difference != 0 for difference in differences) >= FEWEST_ITEMS:
            one_sided[value] = test.p_value / 2 if test.difference < 0 else 1.0
    worse = worse_by_holm(one_sided)
    slices = []
    for value, (challenger, king, differences) in scores.items():
        comparison = comparisons[value]
        slices.append(
            Slice(value, len(differences), challenger, king, comparison.difference, comparison.interval, value in worse)
        )
    return sorted(slices, key=lambda data_slice: (not data_slice.worse, data_slice.difference, data_slice.value))


def worse_by_holm(p_values: Mapping[str, float]) -> set[str]:
    """Return the names whose one-sided p-values still show a loss after Holm's correction."""
    one_sided = [(p_value, value) for value, p_value in p_values.items()]
    worse = set()
    for position, (p_value, value) in enumerate(sorted(one_sided)):
        if p_value > TAIL / (len(one_sided) - position):
            break
        worse.add(value)
    return worse
