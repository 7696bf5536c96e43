"""Read tables that people save: find the header, and make a record of each row below it. Cells stay as typed.

`read_delimited` splits CSV and TSV into rows of cells. `table_records` does the rest, for Excel's sheets too.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import IO

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.headers import first_row_after_title, is_data_row
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, limited_lines
from tiltyard.data.files.stray_quotes import QUOTING_REMEDY, StrayQuoteCheck
from tiltyard.data.read_report import ReadReport

HEADER_WITHIN = 30
"""The header is looked for among this many rows at the top."""
NumberedRow = tuple[int, list[str]]
"""The number of the line on which a row starts, and the row's cells."""

# What could be a column's name: up to three words, or nothing.
_COLUMN_NAME = re.compile(r"\s*([^\W\d][\w.-]*( [\w()-]+){0,2})?\s*")
_MAX_NAME_CHARS = 200
_MAX_HEADER_CHARS = 2**20
_TEXT_FILE_HEADER_WITHIN = 4
_SAMPLE_ROWS = 2000
_SAMPLE_CHARS = 2**20


class NoValue(str):
    """A spreadsheet's cell that has no usable value: an error such as #REF!, or a formula that was never calculated."""

    @property
    def is_formula(self) -> bool:
        """Whether it is a formula, and not an error."""
        return self.startswith("=")


def read_delimited(
    file: IO[str], name: str, known_columns: Collection[str], dropped: ReadReport | None = None
) -> Iterator[Record]:
    """Yield the records of an open CSV or TSV file, whose delimiter is found from its first lines."""
    csv.field_size_limit(MAX_ROW_CHARS)
    dropped = dropped or ReadReport()
    lines = limited_lines(file, name)
    first_lines = list(islice(lines, HEADER_WITHIN))
    sample = [line[:_MAX_HEADER_CHARS] for line in first_lines]

    # A tie goes to the delimiter that the file's name suggests.
    candidates = "\t,;|" if re.search(r"\.(tsv|txt)", name.lower()) else ",;\t|"
    delimiter = max(candidates, key=lambda candidate: _score_delimiter(candidate, sample, known_columns))

    # Under a header that was typed as "prompt, answer", the space belongs to the delimiter, and not to the cell.
    sample_rows = (line.split(delimiter) for line in sample)
    header = max(sample_rows, key=lambda row: len(known_names(row, known_columns)), default=[])
    skip_spaces = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    rows = _split_rows(chain(first_lines, lines), delimiter, skip_spaces, name, dropped)
    yield from table_records(filled_rows(rows), name, known_columns, dropped)


def _score_delimiter(delimiter: str, lines: list[str], known_columns: Collection[str]) -> tuple[int, int, int]:
    """Return a delimiter's rank: (known columns, agreeing lines, cells). The highest wins.

    The first is the most known columns that it finds in one line. The second counts only if it finds none: the lines
    that it splits into equally many cells. The last is the number of cells in such a line.
    """
    try:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
    except csv.Error:
        return 0, 0, 0
    scores = [(len(known_names(row, known_columns)), len(row)) for row in rows]
    known, width = max(((known, width) for known, width in scores if known), default=(0, 0))
    if known:
        return known, 0, width
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width, agreeing_lines = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    if 2 * agreeing_lines > sum(1 for row in rows if row):
        # A comma within a sentence has a space after it.
        unspaced_lines = sum(len(row) == width and not row[1].startswith(" ") for row in rows)
        return 0, agreeing_lines + unspaced_lines, width
    return 0, 0, len(rows[0]) if rows else 0


def _split_rows(
    lines: Iterable[str], delimiter: str, skip_spaces: bool, name: str, dropped: ReadReport
) -> Iterator[NumberedRow]:
    """Yield the rows in these lines. A row takes several lines if a quoted cell holds a line break."""
    row_lines: list[str] = []
    row_start = 1

    def tracked_lines() -> Iterator[str]:
        """Feed the csv module, keeping the lines of the row that it is reading, and stop at a row that is too long."""
        row_chars = 0
        for line in lines:
            row_chars = len(line) + (row_chars if row_lines else 0)
            if row_chars > MAX_ROW_CHARS:
                raise TiltyardError(f"{name}, line {row_start}: {TOO_LONG} If it is not, a quote is never closed.")
            row_lines.append(line)
            yield line

    # Strict, because a stray quote would otherwise swallow the rows after it in silence.
    reader = csv.reader(tracked_lines(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    stray_quotes = StrayQuoteCheck(delimiter, name, dropped)
    try:
        for row in reader:
            stray_quotes.check(row, row_lines, row_start)
            yield row_start, row
            row_start = reader.line_num + 1
            row_lines.clear()
    except csv.Error as error:
        raise TiltyardError(
            f"{name}, line {row_start}: the row cannot be split into cells ({error}). {QUOTING_REMEDY}"
        ) from error


def filled_rows(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank."""
    return ((number, cells) for number, cells in rows if any(cell.strip() for cell in cells))


def table_records(
    rows: Iterator[NumberedRow], name: str, known_columns: Collection[str], dropped: ReadReport
) -> Iterator[Record]:
    """Yield a record for each row below the header. None of `rows` may be blank."""
    first_rows = _take_sample(rows)
    if not first_rows:
        return

    header_index = find_header(first_rows[:HEADER_WITHIN], known_columns)
    header_number, header_cells = first_rows[header_index]
    header_where = f"{name}, line {header_number}"
    below = [cells for _, cells in first_rows[header_index + 1 :]]
    body_index = header_index + 1
    if is_data_row(header_cells, below, known_names(header_cells, known_columns)):
        header_cells = [f"column_{number}" for number in range(1, len(header_cells) + 1)]
        body_index = header_index
        dropped.note("this is a row and no header, so the columns are called column_1 and so on.", header_where)
        for number, _ in first_rows[:header_index]:
            dropped.add("above the first row of a table with no header", f"{name}, line {number}")
    elif header_index > 0:
        dropped.note("this is taken as the header, and the lines above it as a title.", header_where)
    header = [cell.strip() for cell in header_cells]
    keys = [column_key(column) for column in header]
    known_keys = known_names(header, known_columns)
    for key in keys:
        if key and key in known_keys and keys.count(key) > 1:
            raise TiltyardError(f"{header_where}: two columns are called {key!r}. Rename one.")
    # With only one known column, any other that has a name may hold the labels.
    is_needed = [key in known_keys or (bool(key) and len(known_keys) < 2) for key in keys]

    for number, cells in chain(first_rows[body_index:], rows):
        where = f"{name}, line {number}"
        if fault := _row_fault(cells, is_needed):
            yield Record(where, {}, fault=fault)
            continue
        # Files that were joined end to end repeat their header.
        repeats_header = [column_key(cell[:_MAX_NAME_CHARS]) for cell in cells] == keys
        if not repeats_header:
            yield Record(where, _row_fields(cells, header, where, dropped))


def _take_sample(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    """Take enough rows to find the header, and to tell it from a row of data."""
    sample = list(islice(rows, HEADER_WITHIN))
    chars = 0
    while len(sample) < _SAMPLE_ROWS and chars < _SAMPLE_CHARS and (row := next(rows, None)):
        sample.append(row)
        chars += sum(map(len, row[1]))
    return sample


def _row_fields(cells: list[str], header: list[str], where: str, dropped: ReadReport) -> dict[str, str]:
    """Return a row's cells by column name. Those that the row leaves off at its end are empty."""
    texts = ["" if isinstance(cell, NoValue) and cell.is_formula else str(cell) for cell in cells]
    padding = [""] * len(header)
    fields = {}
    for number, (column, text) in enumerate(zip(header, texts + padding, strict=False), start=1):
        if column:
            fields[column] = text
        elif text.strip():
            dropped.note(f"column {number} has no name, and is left out.", where)
    return fields


def _row_fault(cells: list[str], is_needed: list[bool]) -> str | None:
    """Return why a row cannot be read, or None. `is_needed` says for each column whether it must have a value."""
    header_width = len(is_needed)
    if sum(map(len, cells)) > MAX_ROW_CHARS:  # A sheet stores a text once, however many cells show it.
        return TOO_LONG
    if any(cell.strip() for cell in cells[header_width:]):
        return f"the row has {len(cells)} cells and the header {header_width}. Quote cells that hold the separator."
    if len(cells) == 1 and header_width > 1:  # Trailing separators may be left off, but this is a stray line.
        return "the row has no separator. Quote a cell that holds a line break, or remove the row."
    for cell, needed in zip(cells, is_needed, strict=False):
        if needed and isinstance(cell, NoValue):
            if cell.is_formula:
                return f"the formula {cell[:40]} has no stored value. Open the file in a spreadsheet, and save it."
            return f"a cell holds the error {cell}. Fix or remove the row."
    return None


def known_names(cells: list[str], known_columns: Collection[str]) -> set[str]:
    """Return the known columns that these cells name."""
    keys = {column_key(cell.strip(' "\n')) for cell in cells if len(cell) < _MAX_NAME_CHARS}
    return keys.intersection(known_columns)


def find_header(rows: list[NumberedRow], known_columns: Collection[str]) -> int:
    """Return the index of the header among a table's first rows, none of which may be blank.

    It is the row that names the most known columns. But a row of data may hold a known word, such as "answer", under
    a header that has none. So a row further up wins if it looks like a header, and not like a title.
    """
    filled_columns = [[column for column, cell in enumerate(cells) if cell.strip()] for _, cells in rows]
    known_counts = [len(known_names(cells, known_columns)) for _, cells in rows]

    def rank(index: int) -> tuple[int, bool]:
        # A title may be a known word too ("Questions", "Text"), so a row that fills only its first cell loses a tie.
        return known_counts[index], known_counts[index] > 0 and filled_columns[index] != [0]

    best = max(range(len(rows)), key=rank)
    if not known_counts[best]:
        return first_row_after_title([cells for _, cells in rows])
    if best == 0:
        return best
    best_number, _ = rows[best]
    best_columns = filled_columns[best]
    previous_number, previous_cells = rows[best - 1]
    follows_blank_line = best_number - previous_number > 1 and not any("\n" in cell for cell in previous_cells)
    is_likely_header = known_counts[best] > 1 or follows_blank_line

    for index, (number, cells) in enumerate(rows[:best]):
        # A title is narrower than its table. Above a table of one column, it shows only by being a single row.
        columns = filled_columns[index]
        is_as_wide = columns[-1] >= best_columns[-1] and len(columns) >= max(len(best_columns) - 1, 2)
        starts_single_column = len(best_columns) == 1 and best - index > 1
        if not (is_as_wide or starts_single_column):
            continue
        has_no_gap_below = best_number - number == best - index
        if not is_likely_header or (has_no_gap_below and _are_column_names(cells)):
            return index
    return best


def has_header(lines: list[str], known_columns: Collection[str]) -> bool:
    """Return whether the first lines of a .txt file hold a table's header, and so are not plain text."""
    filled_lines = [line for line in lines if line.strip()]
    for index, line in enumerate(filled_lines[:_TEXT_FILE_HEADER_WITHIN]):
        is_first = index == 0
        delimiters = "\t,;|" if is_first else "\t"
        for delimiter in delimiters:
            cells = [cell.strip('"\n') for cell in line.split(delimiter)]
            # A line that may be prose needs two known columns.
            cannot_be_prose = is_first and (delimiter == "\t" or " " not in line)
            min_known = 1 if cannot_be_prose else 2
            has_several_cells = sum(1 for cell in cells if cell) > 1
            if has_several_cells and len(known_names(cells, known_columns)) >= min_known and _are_column_names(cells):
                return True
    return False


def _are_column_names(cells: list[str]) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell) for cell in cells)
