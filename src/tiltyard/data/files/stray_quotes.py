"""Tell a table's cell of several lines from rows that two stray quotes have joined.

    "Big pipe,steel         "Dear Sam,
    Bolt,zinc               it came late.
    Width 2",copper         Thanks",complaint

Both are one valid CSV row, but on the left two rows would be lost. The difference is that stray quotes enclose lines
that look like the file's other rows.
"""

import re

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport

QUOTING_REMEDY = 'Put quotes around a cell that holds one, and double those inside: "say ""hi""".'
# Not every joined line need look like a row, since some rows may leave off their last cells.
_MIN_SHARE_LIKE_ROWS = 0.75
# In a cell of code or figures, this many lines may each look like a row by chance.
_MAX_LINES_BY_CHANCE = 10
_MAX_REMEMBERED_ENDINGS = 1000
_MAX_ENDING_CHARS = 100
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


class StrayQuoteCheck:
    """The check for one file. It learns what a row looks like from those that take one line."""

    def __init__(self, delimiter: str, name: str, dropped: ReadReport) -> None:
        self.delimiter = delimiter
        self.name = name
        self.dropped = dropped
        self.is_tsv = delimiter == "\t" and ".csv" not in name.lower()
        self.previous_row: list[str] = []
        """The cells of the latest row that took one line, as they were typed."""
        self.endings: set[str] = set()
        """Values seen in the last column, which often holds labels."""

    def check(self, row: list[str], lines: list[str], first_number: int) -> None:
        """Raise an error if `row`, which was read from `lines`, is several rows. If it only may be, give a note."""
        if len(lines) == 1:
            if len(row) > 1:
                self.previous_row = row if '"' in lines[0] else lines[0].split(self.delimiter)
                self._remember_ending(row[-1])
            return

        line_cells = [self._split_ignoring_quotes(line) for line in lines if line.strip()]
        if not self._look_like_rows(line_cells, len(row)):
            self._remember_ending(row[-1])
            return

        where = f"{self.name}, line {first_number}"
        finding = "a quote joins lines that each look like a row"
        # Cells often hold commas and seldom tabs, so in CSV an error takes more evidence.
        if self.is_tsv or len(line_cells) > _MAX_LINES_BY_CHANCE or self._end_like_rows(line_cells):
            last_number = first_number + len(lines) - 1
            safer_format = "CSV" if self.is_tsv else ".xlsx or JSON Lines"
            raise TiltyardError(
                f"{where}: {finding}, up to line {last_number}. {QUOTING_REMEDY} "
                f"If they are one row, save the file as {safer_format}."
            )
        self.dropped.note(f"{finding}. They are read as one, so check that the quote is not a stray.", where)

    def _split_ignoring_quotes(self, line: str) -> list[str]:
        """Split a line as if it had no quotes. The comma in 1,200 is no delimiter, unless other rows hold numbers."""
        if not any(cell[:1].isdigit() for cell in self.previous_row[1:]):
            line = _THOUSANDS_SEPARATOR.sub("", line)
        return line.split(self.delimiter)

    def _look_like_rows(self, line_cells: list[list[str]], row_width: int) -> bool:
        """Return whether the first line, the last line and most of all the lines have the shape of a row."""
        # Quotes in different columns leave the joined row short of cells, so the previous row's width counts too.
        widths = {row_width, max(row_width, len(self.previous_row))} - {1}
        like_row = [len(cells) in widths and self._is_spaced_like_row(cells) for cells in line_cells]
        return like_row[0] and like_row[-1] and sum(like_row) >= _MIN_SHARE_LIKE_ROWS * len(like_row)

    def _is_spaced_like_row(self, cells: list[str]) -> bool:
        """Return whether a line is neither code that is indented with a tab, nor a sentence with commas."""
        if self.delimiter == "\t":
            return bool(cells[0].strip())
        if any(cell[:1].strip() for cell in cells[1:]):
            return True
        # A space follows each comma, so this is a sentence, unless the other rows are typed so too.
        return _spacing(cells) == _spacing(self.previous_row)

    def _end_like_rows(self, line_cells: list[list[str]]) -> bool:
        """Return whether most of these lines end in a value that ended an earlier row, as labelled rows do."""
        # The last line ends as a row does in either case, so it is no evidence.
        endings = [cells[-1].strip() for cells in line_cells[:-1]]
        familiar = [ending for ending in endings if ending and ending in self.endings]
        return 2 * len(familiar) > len(endings)

    def _remember_ending(self, last_cell: str) -> None:
        if len(self.endings) < _MAX_REMEMBERED_ENDINGS and len(last_cell) < _MAX_ENDING_CHARS:
            self.endings.add(last_cell.strip())


def _spacing(cells: list[str]) -> list[tuple[bool, bool]]:
    """Return, for each cell after the first, whether it is filled and whether it starts with a space."""
    return [(bool(cell.strip()), cell.startswith(" ")) for cell in cells[1:]]
