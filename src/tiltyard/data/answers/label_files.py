"""Read the file that --labels names: a table with a column of labels, one label a line, or a JSON list."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import read_small
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.files.sources import file_kind, read_file
from tiltyard.data.files.tables import HEADER_WITHIN, known_names, read_delimited
from tiltyard.data.read_report import ReadReport, listed

LABELS_USAGE = "--labels takes auto, none, or a file: one label a line, a table with a `label` column, or a JSON list."
# The first of these that a table has holds its labels.
_LABEL_COLUMNS = ("label_text", "label_name", "label", "labels", "category", "class", "intent", "name")
# Those that are a header even in a plain list. The others may as well be its first label.
_LIST_HEADERS = ("label_text", "label_name", "label", "labels", "category")
_HEADER_NAMES = (*_LABEL_COLUMNS, "description")
# Below a title and an empty line, a header must be among this many filled lines.
_HEADER_AFTER_TITLE_WITHIN = 3
_MAX_HEADER_CHARS = 1000
_SEPARATORS = ",;\t|"
_JSON_LIST = re.compile(r'\s*\[\s*["\d].*\]\s*\Z', re.DOTALL)
# Excel's line that names the separator, or the fence of a table that was copied from a chat.
_NOT_A_ROW = re.compile(r'("?sep=."?|```\w*)\s*', re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def labels_in_file(path: Path) -> list[Any]:
    """Return the labels in the order of the file."""
    kind = file_kind(path)
    if path.is_file() and kind in (".xlsx", ".parquet"):
        return _label_column(list(read_file(path, _HEADER_NAMES)), path)
    text = read_small(path, LABELS_USAGE)
    if kind == ".json" or _JSON_LIST.match(text):
        return _json_list(text, path)
    if kind in (".jsonl", ".ndjson") and text.lstrip().startswith("{"):
        return _label_column(list(read_file(path, _HEADER_NAMES)), path)

    # Such lines are emptied and not removed, so that errors give the file's own line numbers.
    lines = ["" if _NOT_A_ROW.fullmatch(line) else line for line in text.split("\n")]
    is_table = kind in (".csv", ".tsv")
    if _has_columns(lines, is_table):
        table = io.StringIO("\n".join(lines))
        records = list(read_delimited(table, str(path), _HEADER_NAMES, ReadReport()))
        return _label_column(records, path)
    return _plain_list(lines, path, is_table)


def _has_columns(lines: list[str], is_table: bool) -> bool:
    """Return whether a header names a column of labels beside another. In a list, "class, advanced" is one label."""
    filled_lines = [line for line in lines if line.strip()]
    for position, line in enumerate(filled_lines[:HEADER_WITHIN]):
        is_first = position == 0
        label_columns = _LABEL_COLUMNS if is_table or is_first else _LIST_HEADERS
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:_MAX_HEADER_CHARS]], delimiter=separator))
            if len(cells) < 2 or not known_names(cells, label_columns):
                continue
            is_prose = f"{separator} " in line and len(known_names(cells, _HEADER_NAMES)) < 2
            if not is_prose or (is_table and is_first):
                return True
    return False


def _label_column(records: list[Record], path: Path) -> list[Any]:
    """Return the cells of a table's column of labels, or of its only column."""
    for record in records:
        if record.fault:
            raise TiltyardError(f"{record.where}: {record.fault}")
    names = {column_key(name): name for record in records for name in record.fields}
    for key in _LABEL_COLUMNS:
        if key in names:
            return [record.fields.get(names[key]) for record in records]
    if len(names) > 1:
        raise TiltyardError(f"{path} has the columns {listed(names.values())}. Name the one with the labels `label`.")
    cells = [cell for record in records for cell in record.fields.values()]
    if file_kind(path) == ".xlsx":  # A sheet of one column needs no header, so its first cell is a label too.
        return [*names.values(), *cells]
    return cells


def _plain_list(lines: list[str], path: Path, is_table: bool) -> list[str]:
    """Return a label for each line, less what a spreadsheet adds: quotes, a title and a header."""
    lines = [line.strip() for line in lines]
    if is_table:
        lines = [line.rstrip(_SEPARATORS) for line in lines]
        for number, line in enumerate(lines, start=1):
            if line.startswith('"') and line.count('"') % 2:
                raise TiltyardError(f"{path}, line {number}: a quote is not closed. Put each label on one line.")
    cells = [_unquoted(line) for line in lines]
    filled = [index for index, cell in enumerate(cells) if cell]

    header_index = _find_header(cells, filled, is_table)
    if header_index is not None:
        return [cells[index] for index in filled if index > header_index]
    if is_table and filled and all(_has_second_cell(lines[index]) for index in filled):
        raise TiltyardError(
            f"{path}, line {filled[0] + 1}: this has several columns, and none is called `label`. "
            "Add a header or, if each line is one label, name the file .txt."
        )
    return [cells[index] for index in filled]


def _find_header(cells: list[str], filled: list[int], is_table: bool) -> int | None:
    """Return the index of the cell that heads a list, if one does. `filled` has the indices of the non-empty cells.

    A header is the first line, or follows a title: directly in a table, or else after an empty line.
    """
    headers = (*_LIST_HEADERS, "class", "intent") if is_table else _LIST_HEADERS
    candidates = filled[: HEADER_WITHIN if is_table else _HEADER_AFTER_TITLE_WITHIN]
    for position, index in enumerate(candidates):
        if column_key(cells[index].rstrip(":.")) not in headers:
            continue
        follows_empty_line = position < _HEADER_AFTER_TITLE_WITHIN and not cells[index - 1]
        heads_table = is_table and column_key(cells[index]) == "label"
        if position == 0 or follows_empty_line or heads_table:
            return index
    return None


def _unquoted(line: str) -> str:
    """Return the text of a line that is one quoted cell of CSV, and any other line unchanged."""
    quoted = _QUOTED.fullmatch(line)
    return quoted[1].replace('""', '"') if quoted else line


def _has_second_cell(line: str) -> bool:
    """Return whether a line has a separator outside quotes. One before a space is the label's, as in "late, lost"."""
    without_quoted_text = _QUOTED.sub("x", line)
    return bool(re.search(rf"[{_SEPARATORS}](?! )", without_quoted_text))


def _json_list(text: str, path: Path) -> list[Any]:
    """Return the labels in a JSON list, whose items are the labels themselves or the rows of a table."""
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltyardError(f"{path} is not valid JSON ({error}). Fix it, or give one label a line.") from error
    if isinstance(items, list) and items and all(isinstance(item, dict) for item in items):
        return _label_column([Record(str(path), item) for item in items], path)
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        raise TiltyardError(f'{path} must be a list of labels, such as ["refund", "other"].')
    return items
