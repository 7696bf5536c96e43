"""Tell a table's cell of several lines from rows that two stray quotes have joined.

Both are valid CSV. They differ in that stray quotes enclose lines that look like the other rows.
"""

import re

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport

QUOTING = 'Put quotes around a cell that holds one, and double those inside: "say ""hi""".'
# Some of the joined rows may leave off their last cells.
_SHARE_OF_LINES = 0.75
_REMEMBERED_CELLS = 1000
_SHORT_CELL = 100
# In a cell of code or figures, this many lines may each look like a row by chance.
_MAX_LINES_BY_CHANCE = 10
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


class StrayQuotes:
    """The check for one file. It learns what a row looks like from those that take one line."""

    def __init__(self, delimiter: str, name: str, dropped: ReadReport) -> None:
        self.delimiter = delimiter
        self.name = name
        self.dropped = dropped
        # Cells often hold commas, and seldom tabs.
        self.is_tsv = delimiter == "\t" and ".csv" not in name.lower()
        self.previous: list[str] = []
        """The cells of the latest row that took one line, as they were typed."""
        self.last_cells: set[str] = set()
        """Values of the last column, which often holds labels."""

    def check(self, row: list[str], lines: list[str], start: int) -> None:
        """Raise an error if `row`, which was read from `lines`, is several rows. `start` is its first line's number."""
        if len(lines) == 1:
            if len(row) > 1:
                self.previous = row if '"' in lines[0] else lines[0].split(self.delimiter)
                self._remember(row[-1])
            return
        split = [self._cells_of(line) for line in lines if line.strip()]
        # Quotes in different columns leave the row short of cells.
        widths = {len(row), max(len(row), len(self.previous))} - {1}
        alike = [len(cells) in widths and self._is_row(cells) for cells in split]
        if not (alike[0] and alike[-1] and sum(alike) >= _SHARE_OF_LINES * len(alike)):
            self._remember(row[-1])
            return
        where = f"{self.name}, line {start}"
        doubt = "a quote joins lines that each look like a row"
        if self.is_tsv or len(split) > _MAX_LINES_BY_CHANCE or self._end_like_rows(split):
            raise TiltyardError(
                f"{where}: {doubt}, up to line {start + len(lines) - 1}. {QUOTING} "
                f"If they are one row, save the file as {'CSV' if self.is_tsv else '.xlsx or JSON Lines'}."
            )
        self.dropped.note(f"{doubt}. They are read as one, so check that the quote is not a stray.", where)

    def _end_like_rows(self, line_cells: list[list[str]]) -> bool:
        """Return whether most of these lines end in a value that ended an earlier row, as labelled rows do."""
        # The last line ends as a row does in either case, so it is no evidence.
        endings = [cells[-1].strip() for cells in line_cells[:-1]]
        familiar = [ending for ending in endings if ending and ending in self.last_cells]
        return 2 * len(familiar) > len(endings)

    def _remember(self, last_cell: str) -> None:
        if len(self.last_cells) < _REMEMBERED_CELLS and len(last_cell) < _SHORT_CELL:
            self.last_cells.add(last_cell.strip())

    def _cells_of(self, line: str) -> list[str]:
        """Split a line as if it had no quotes. The comma in 1,200 parts no cells, unless other rows hold numbers."""
        if not any(cell[:1].isdigit() for cell in self.previous[1:]):
            line = _THOUSANDS.sub("", line)
        return line.split(self.delimiter)

    def _is_row(self, cells: list[str]) -> bool:
        """A line that starts with a tab is indented code. One with a space after each comma is a sentence."""
        if self.delimiter == "\t":
            return bool(cells[0].strip())
        if any(cell[:1].strip() for cell in cells[1:]):
            return True
        # Unless the other rows are typed so too.
        return _spacing(cells) == _spacing(self.previous)


def _spacing(cells: list[str]) -> list[tuple[bool, bool]]:
    """Return, for each cell after the first, whether it is filled and whether it starts with a space."""
    return [(bool(cell.strip()), cell.startswith(" ")) for cell in cells[1:]]
