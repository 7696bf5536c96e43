"""Excel workbooks: the visible sheets that hold the table, with each cell as it is stored."""

import datetime
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record
from tiltyard.data.files.splits import choose_split
from tiltyard.data.files.tables import HEADER_WITHIN, Lines, NoValue, find_header, known_names, table_records
from tiltyard.data.read_report import ReadReport

_NOTES = re.compile(r"notes?|read ?me|about|legend|guide(lines)?|help|info|cover", re.IGNORECASE)
_EMPTY_FILL = re.compile(rb"<((?:\w+:)?)fill\s*(?:/>|>\s*</\1fill>)")
_ROW_END = re.compile(rb"</(?:\w+:)?(?:row|si|xf)>|<(?:\w+:)?(?:row|xf) [^<>]*/>")
_MAX_ROW_XML = 2 * MAX_ROW_CHARS


class _Archive(ZipFile):
    """A workbook's zip file. openpyxl holds a whole row in memory, so each part is measured before it is read."""

    def __init__(self, file: Any, name: str) -> None:
        super().__init__(file)
        self.shown_name = name
        self.measured: set[str] = set()

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        if name not in self.measured and self.getinfo(name).file_size > _MAX_ROW_XML:
            with super().open(name) as part:
                if _has_long_row(part):
                    raise TiltyardError(f"{self.shown_name}, in {name}: {TOO_LONG}")
            self.measured.add(name)
        return super().open(name, *args, **kwargs)

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        """Excel allows a fill with nothing in it, and openpyxl does not."""
        data = super().read(name, pwd)
        return _EMPTY_FILL.sub(rb"<\1fill><\1patternFill/></\1fill>", data) if name == "xl/styles.xml" else data


def _has_long_row(part: IO[bytes]) -> bool:
    """Whether the XML runs on past the limit without ending a row, a shared text or a cell's style."""
    run = 0
    while run <= _MAX_ROW_XML and (block := part.read(2**20)):
        run = 0 if _ROW_END.search(block) else run + len(block)
    return run > _MAX_ROW_XML


class _Reader(ExcelReader):
    def read_chartsheet(self, sheet: Any, rel: Any) -> None:
        """A chart holds no rows."""


def read_sheets(
    file: Any, name: str, known: Collection[str], split: str | None, dropped: ReadReport
) -> Iterator[Record]:
    # A formula and its stored value come from separate readings.
    pairs = zip(_open(file, name, data_only=True), _open(file, name, data_only=False), strict=True)
    sheets = {values.title: (values, formulas) for values, formulas in pairs}
    headers = {title: _header(_lines(*pair), known) for title, pair in sheets.items()}
    visible = [title for title in sheets if sheets[title][0].sheet_state == "visible" and headers[title]]
    visible = [title for title in visible if not _NOTES.fullmatch(title.strip())] or visible
    names = {title: known_names(headers[title], known) for title in visible}
    # Notes may use a known word too, so a sheet with only one must have the columns of the best sheet.
    best = max(names.values(), key=len, default=set())
    tables = [title for title in visible if len(names[title]) > 1 or names[title] == best] if best else visible[:1]
    chosen = choose_split(tables, split, name, dropped)
    for title, pair in sheets.items():
        where = f"{name}, sheet {title}"
        if title in chosen:
            yield from table_records(_lines(*pair), where, known, dropped)
        elif title not in tables:
            why = "that is hidden" if pair[0].sheet_state != "visible" else "that is not part of the table"
            for number, row in _lines(*pair):
                if any(cell.strip() for cell in row):
                    dropped.add(f"in a sheet {why}", f"{where}, line {number}")


def _open(file: Any, name: str, data_only: bool) -> list[Any]:
    reader = _Reader(file, read_only=True, data_only=data_only, keep_links=False)
    reader.archive = _Archive(file, name)
    try:
        reader.read()
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"it has a part that openpyxl cannot read ({error})") from error
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # Some programs record too small a size, and rows past it would be lost.
    return list(reader.wb.worksheets)


def _header(lines: Lines, known: Collection[str]) -> list[str]:
    head = list(islice((line for line in lines if any(cell.strip() for cell in line[1])), HEADER_WITHIN))
    return head[find_header(head, known)][1] if head else []


def _lines(values: Any, formulas: Any) -> Lines:
    for number, rows in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        yield number, [*map(_shown, *rows), ""]


def _shown(cell: Any, written: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return NoValue(value)
    if value is None and written.data_type == "f" and cell.data_type != "str":  # "str" is a stored empty text.
        return NoValue(written.value if isinstance(written.value, str) else "=")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value).replace("_x000D_\n", "\n")  # How Excel stores a pasted CRLF.
