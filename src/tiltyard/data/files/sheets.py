"""Read an Excel workbook: the visible sheets that hold the table, with each cell as it is stored.

A workbook often has other sheets too, such as notes, charts and old versions. Their rows are counted and left out.
"""

import datetime
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record
from tiltyard.data.files.splits import choose_split
from tiltyard.data.files.tables import (
    HEADER_WITHIN,
    NoValue,
    NumberedRow,
    filled_rows,
    find_header,
    known_names,
    table_records,
)
from tiltyard.data.read_report import ReadReport

_NOTES_TITLE = re.compile(r"notes?|read ?me|about|legend|guide(lines)?|help|info|cover", re.IGNORECASE)
_EMPTY_FILL = re.compile(rb"<((?:\w+:)?)fill\s*(?:/>|>\s*</\1fill>)")
# The end of a row, a shared string or a cell's style.
_ROW_END = re.compile(rb"</(?:\w+:)?(?:row|si|xf)>|<(?:\w+:)?(?:row|xf) [^<>]*/>")
_MAX_ROW_XML = 2 * MAX_ROW_CHARS
_BLOCK_BYTES = 2**20


@dataclass
class _Sheet:
    """One worksheet, opened twice, because openpyxl gives either formulas or their stored values."""

    values: Any
    formulas: Any

    @property
    def is_visible(self) -> bool:
        return bool(self.values.sheet_state == "visible")

    def rows(self) -> Iterator[NumberedRow]:
        """Yield the rows that are not blank, with their cells as text."""
        pairs = zip(self.values.rows, self.formulas.rows, strict=True)
        # The extra empty cell keeps a row of one cell from being taken for a CSV line that lacks its separator.
        texts = ([*map(_cell_text, values, formulas), ""] for values, formulas in pairs)
        return filled_rows(enumerate(texts, start=1))

    def header(self, known_columns: Collection[str]) -> list[str]:
        """Return the cells of the header, or none if the sheet is empty."""
        first_rows = list(islice(self.rows(), HEADER_WITHIN))
        if not first_rows:
            return []
        _, cells = first_rows[find_header(first_rows, known_columns)]
        return cells


def read_sheets(
    file: Any, name: str, known_columns: Collection[str], split: str | None, dropped: ReadReport
) -> Iterator[Record]:
    """Yield the records of an open workbook. Where its sheets are named for splits, only one split is read."""
    value_sheets = _open_worksheets(file, name, data_only=True)
    formula_sheets = _open_worksheets(file, name, data_only=False)
    pairs = zip(value_sheets, formula_sheets, strict=True)
    sheets = {values.title: _Sheet(values, formulas) for values, formulas in pairs}

    table_titles = _find_tables(sheets, known_columns)
    chosen_titles = choose_split(table_titles, split, name, dropped)
    for title, sheet in sheets.items():
        where = f"{name}, sheet {title}"
        if title in chosen_titles:
            yield from table_records(sheet.rows(), where, known_columns, dropped)
        elif title not in table_titles:
            reason = "in a sheet that is not part of the table" if sheet.is_visible else "in a sheet that is hidden"
            for number, _ in sheet.rows():
                dropped.add(reason, f"{where}, line {number}")


def _find_tables(sheets: dict[str, _Sheet], known_columns: Collection[str]) -> list[str]:
    """Return the titles of the sheets that hold data. If none has a known column, that is the first visible one."""
    headers = {title: sheet.header(known_columns) for title, sheet in sheets.items()}
    visible = [title for title, sheet in sheets.items() if sheet.is_visible and headers[title]]
    candidates = [title for title in visible if not _NOTES_TITLE.fullmatch(title.strip())] or visible
    columns = {title: known_names(headers[title], known_columns) for title in candidates}
    most_columns = max(columns.values(), key=len, default=set())
    if not most_columns:
        return candidates[:1]
    # Notes may use a known word too, so a sheet with only one must have the columns of the best sheet.
    return [title for title in candidates if len(columns[title]) > 1 or columns[title] == most_columns]


def _cell_text(cell: Any, formula_cell: Any) -> str:
    """Return a cell's stored value as text, or a `NoValue` for an error or a formula that was never calculated."""
    value = cell.value
    if cell.data_type == "e":  # An error, such as #REF!.
        return NoValue(value)
    if value is None:
        # The type "str" marks a formula whose stored value is an empty text.
        if formula_cell.data_type == "f" and cell.data_type != "str":
            return NoValue(formula_cell.value if isinstance(formula_cell.value, str) else "=")
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("_x000D_\n", "\n")  # This is how Excel stores a pasted CRLF.


def _open_worksheets(file: Any, name: str, data_only: bool) -> list[Any]:
    """Return openpyxl's worksheets. With `data_only` they give stored values, and otherwise formulas."""
    reader = _WorkbookReader(file, read_only=True, data_only=data_only, keep_links=False)
    reader.archive = _CheckedArchive(file, name)
    try:
        reader.read()
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"it has a part that openpyxl cannot read ({error})") from error
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # Some programs record too small a size, and rows past it would be lost.
    return list(reader.wb.worksheets)


class _WorkbookReader(ExcelReader):
    """openpyxl's reader, without its reading of charts."""

    def read_chartsheet(self, sheet: Any, rel: Any) -> None:
        """Skip a chart, which holds no rows."""


class _CheckedArchive(ZipFile):
    """A workbook's zip file. openpyxl holds a whole row in memory, so each part is checked before it is read."""

    def __init__(self, file: Any, workbook_name: str) -> None:
        super().__init__(file)
        self.workbook_name = workbook_name
        self.checked_parts: set[str] = set()

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        """Open a part, unless a row in it is over the limit."""
        if name not in self.checked_parts and self.getinfo(name).file_size > _MAX_ROW_XML:
            with super().open(name) as part:
                if _has_long_row(part):
                    raise TiltyardError(f"{self.workbook_name}, in {name}: {TOO_LONG}")
            self.checked_parts.add(name)
        return super().open(name, *args, **kwargs)

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        """Return a part's bytes, with any empty fill style completed. Excel allows one, and openpyxl does not."""
        data = super().read(name, pwd)
        if name == "xl/styles.xml":
            return _EMPTY_FILL.sub(rb"<\1fill><\1patternFill/></\1fill>", data)
        return data


def _has_long_row(part: IO[bytes]) -> bool:
    """Return whether the XML runs on past the limit without ending a row, a shared string or a cell's style."""
    bytes_since_row_end = 0
    while block := part.read(_BLOCK_BYTES):
        bytes_since_row_end = 0 if _ROW_END.search(block) else bytes_since_row_end + len(block)
        if bytes_since_row_end > _MAX_ROW_XML:
            return True
    return False
