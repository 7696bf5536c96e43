"""CSV and TSV, and the header of any table. Cells stay as typed."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, limited_lines
from tiltyard.data.files.stray_quotes import QUOTING, StrayQuotes
from tiltyard.data.read_report import ReadReport

HEADER_WITHIN = 30
Line = tuple[int, list[str]]
Lines = Iterable[Line]
_NAME = re.compile(r"\s*([^\W\d][\w.-]*( [\w()-]+){0,2})?\s*")
_HEADER_CHARS = 2**20


class NoValue(str):
    """A spreadsheet's error, such as #REF!, or a formula that was never calculated."""


def read_delimited(
    file: IO[str], name: str, known: Collection[str], dropped: ReadReport | None = None
) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARS)
    dropped = dropped or ReadReport()
    lines = limited_lines(file, name)
    first_lines = list(islice(lines, HEADER_WITHIN))
    head = [line[:_HEADER_CHARS] for line in first_lines]

    def fit(delimiter: str) -> tuple[int, int]:
        with suppress(csv.Error):
            rows = [next(csv.reader([line], delimiter=delimiter), []) for line in head]
            named = [(len(names), len(row)) for row in rows if (names := known_names(row, known))]
            return max(named, default=(0, len(rows[0]) if rows else 0))
        return 0, 0

    delimiter = max("\t,;|" if re.search(r"\.(tsv|txt)", name.lower()) else ",;\t|", key=fit)
    # Typed by hand as "prompt, answer", the space belongs to the separator. Elsewhere it belongs to the cell.
    header = max((line.split(delimiter) for line in head), key=lambda row: len(known_names(row, known)), default=[])
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    yield from table_records(_split(chain(first_lines, lines), delimiter, spaced, name, dropped), name, known, dropped)


def has_header(head: list[str], known: Collection[str]) -> bool:
    """Whether a text file's first lines are a table's. A line that may be prose needs two known names."""
    for at, line in enumerate([line for line in head if line.strip()][:4]):
        for delimiter in "\t,;|" if at == 0 else "\t":
            row = [cell.strip('"\n') for cell in line.split(delimiter)]
            least = 1 if at == 0 and (delimiter == "\t" or " " not in line) else 2
            if sum(map(bool, row)) > 1 and len(known_names(row, known)) >= least and all(map(_NAME.fullmatch, row)):
                return True
    return False


def known_names(row: list[str], known: Collection[str]) -> set[str]:
    return {column_key(cell.strip(' "\n')) for cell in row if len(cell) < 200}.intersection(known)


def find_header(head: list[Line], known: Collection[str]) -> int:
    """The row with the most known names, unless it is a row of data under a header that has fewer."""
    filled = [[column for column, cell in enumerate(row) if cell.strip()] for _, row in head]
    names = [known_names(row, known) for _, row in head]
    # A title may be a known word too ("Questions", "Text").
    at = max(range(len(head)), key=lambda index: (count := len(names[index]), count and filled[index] != [0]))
    sure = len(names[at]) > 1
    for above, (number, row) in enumerate(head[:at]):
        # A title is narrower than its table. One of a single column shows only by standing alone.
        wide = filled[above][-1] >= filled[at][-1] and len(filled[above]) >= max(len(filled[at]) - 1, 2)
        wide = wide or (len(filled[at]) == 1 and at - above > 1)
        joined, named = head[at][0] - number == at - above, all(map(_NAME.fullmatch, row))
        apart = head[at][0] - head[at - 1][0] > 1 and not any("\n" in cell for cell in head[at - 1][1])
        if wide and ((joined and named) or not (sure or apart)):
            return above
    return at


def table_records(lines: Lines, name: str, known: Collection[str], dropped: ReadReport) -> Iterator[Record]:
    filled = ((number, row) for number, row in lines if any(cell.strip() for cell in row))
    head = list(islice(filled, HEADER_WITHIN))
    if not head:
        return
    at = find_header(head, known)
    header, top = [cell.strip() for cell in head[at][1]], f"{name}, line {head[at][0]}"
    keys, mine = [column_key(cell) for cell in header], known_names(header, known)
    if at:
        dropped.note("this is taken as the header, and the lines above it as a title.", top)
    for key in filter(None, keys):
        if keys.count(key) > 1 and key in mine:
            raise TiltyardError(f"{top}: two columns are called {key!r}. Rename one.")
    # With one known name, any other column may hold the labels.
    needed = [key in mine or (bool(key) and len(mine) < 2) for key in keys]
    for number, row in chain(head[at + 1 :], filled):
        where = f"{name}, line {number}"
        if fault := _fault(row, needed):
            yield Record(where, {}, fault)
        elif [column_key(cell[:200]) for cell in row] != keys:  # Files joined end to end repeat their header.
            cells = ["" if isinstance(cell, NoValue) and cell[:1] == "=" else str(cell) for cell in row]
            named = list(zip(header, cells + [""] * len(header), strict=False))
            for column in (column for column, (key, cell) in enumerate(named, 1) if cell.strip() and not key):
                dropped.note(f"column {column} has no name, and is left out.", where)
            yield Record(where, {key: cell for key, cell in named if key})


def _fault(row: list[str], needed: list[bool]) -> str | None:
    if sum(map(len, row)) > MAX_ROW_CHARS:  # A sheet stores a text once, however many cells show it.
        return TOO_LONG
    if any(cell.strip() for cell in row[len(needed) :]):
        return f"the row has {len(row)} cells and the header {len(needed)}. Quote cells that hold the separator."
    if len(row) == 1 < len(needed):  # Trailing separators may be left off, but this is a stray line.
        return "the row has no separator. Quote a cell that holds a line break, or remove the row."
    for cell, used in zip(row, needed, strict=False):
        if used and isinstance(cell, NoValue):
            if cell[:1] == "=":
                return f"the formula {cell[:40]} has no stored value. Open the file in a spreadsheet, and save it."
            return f"a cell holds the error {cell}. Fix or remove the row."
    return None


def _split(lines: Iterable[str], delimiter: str, spaced: bool, name: str, dropped: ReadReport) -> Lines:
    """Yield each row's cells, with the line on which it starts."""
    taken: list[str] = []
    start = 1

    def recorded() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if taken else 0)
            if size > MAX_ROW_CHARS:
                raise TiltyardError(f"{name}, line {start}: {TOO_LONG} If it is not, a quote is never closed.")
            taken.append(line)
            yield line

    # Strict, because a stray quote would otherwise swallow the rows after it in silence.
    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    quotes = StrayQuotes(delimiter, name, dropped)
    try:
        for row in reader:
            quotes.check(row, taken, start)
            yield start, row
            start = reader.line_num + 1
            taken.clear()
    except csv.Error as error:
        raise TiltyardError(f"{name}, line {start}: the row cannot be split into cells ({error}). {QUOTING}") from error
