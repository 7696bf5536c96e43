"""The file that --labels names: a table with a column of labels, one label a line, or a JSON list."""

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
# The first that a table has holds its labels.
_COLUMNS = ("label_text", "label_name", "label", "labels", "category", "class", "intent", "name")
# The others may as well be the first label of a plain list.
_LIST_HEADERS = ("label_text", "label_name", "label", "labels", "category")
_HEADER_NAMES = (*_COLUMNS, "description")
_SEPARATORS = ",;\t|"
_JSON_LIST = re.compile(r'\s*\[\s*["\d].*\]\s*\Z', re.DOTALL)
# Excel's line that names the separator, or the fence of a table that was copied from a chat.
_NO_ROW = re.compile(r'("?sep=."?|```\w*)\s*', re.IGNORECASE)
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
    lines = text.split("\n")
    lines = ["" if _NO_ROW.fullmatch(line) else line for line in lines]
    is_table = kind in (".csv", ".tsv")
    if _has_columns(lines, is_table):
        return _label_column(
            list(read_delimited(io.StringIO("\n".join(lines)), str(path), _HEADER_NAMES, ReadReport())), path
        )
    return _plain_list(lines, path, is_table)


def _has_columns(lines: list[str], is_table: bool) -> bool:
    """Whether a header names a column of labels beside another. In a list, "class, advanced" is one label."""
    for number, line in enumerate([line for line in lines if line.strip()][:HEADER_WITHIN]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:1000]], delimiter=separator))
            is_prose = f"{separator} " in line and len(known_names(cells, _HEADER_NAMES)) < 2
            names = known_names(cells, _COLUMNS if is_table or number == 0 else _LIST_HEADERS)
            if len(cells) > 1 and names and (not is_prose or (is_table and number == 0)):
                return True
    return False


def _label_column(records: list[Record], path: Path) -> list[Any]:
    for record in records:
        if record.fault:
            raise TiltyardError(f"{record.where}: {record.fault}")
    names = {column_key(name): name for record in records for name in record.fields}
    column = next((names[key] for key in _COLUMNS if key in names), None)
    if column is not None:
        return [record.fields.get(column) for record in records]
    if len(names) > 1:
        raise TiltyardError(f"{path} has the columns {listed(names.values())}. Name the one with the labels `label`.")
    # A sheet of one column needs no header, so its first cell is a label too.
    first = list(names.values()) if file_kind(path) == ".xlsx" else []
    return [*first, *(cell for record in records for cell in record.fields.values())]


def _plain_list(lines: list[str], path: Path, is_table: bool) -> list[str]:
    """Return a label for each line, less what a spreadsheet adds: quotes, a title and a header."""
    lines = [line.strip() for line in lines]
    if is_table:
        lines = [line.rstrip(_SEPARATORS) for line in lines]
        for number, line in enumerate(lines, 1):
            if line.startswith('"') and line.count('"') % 2:
                raise TiltyardError(f"{path}, line {number}: a quote is not closed. Put each label on one line.")
    cells = [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(line)) else line for line in lines]
    filled = [at for at, cell in enumerate(cells) if cell]
    headers = (*_LIST_HEADERS, "class", "intent") if is_table else _LIST_HEADERS
    for place, at in enumerate(filled[: HEADER_WITHIN if is_table else 3]):
        # A header is the first line, or follows a title: directly in a table, or else after an empty line.
        below_title = (place < 3 and not cells[at - 1]) or (is_table and column_key(cells[at]) == "label")
        if column_key(cells[at].rstrip(":.")) in headers and (place == 0 or below_title):
            filled = filled[place + 1 :]
            break
    else:
        if is_table and filled and all(_has_second_cell(lines[at]) for at in filled):
            raise TiltyardError(
                f"{path}, line {filled[0] + 1}: this has several columns, and none is called `label`. "
                "Add a header or, if each line is one label, name the file .txt."
            )
    return [cells[at] for at in filled]


def _has_second_cell(line: str) -> bool:
    """A separator with a space after it belongs to the label, as in "late, damaged"."""
    return bool(re.search(rf"[{_SEPARATORS}](?! )", _QUOTED.sub("x", line)))


def _json_list(text: str, path: Path) -> list[Any]:
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltyardError(f"{path} is not valid JSON ({error}). Fix it, or give one label a line.") from error
    if isinstance(labels, list) and labels and all(isinstance(one, dict) for one in labels):
        return _label_column([Record(str(path), one) for one in labels], path)
    if not isinstance(labels, list) or any(isinstance(one, list | dict) for one in labels):
        raise TiltyardError(f'{path} must be a list of labels, such as ["refund", "other"].')
    return labels
