"""Read CoNLL files: a token and its tag on each line, and a blank line after each sentence.

Columns are divided by tabs or spaces, or two by a comma. The tag is in the last column that holds tags. The token is in
the first column or, if that holds numbers or the tags, in the second.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import IO, NamedTuple

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import Record, limited_lines

CONLL = (".conll", ".iob", ".iob2", ".bio")
"""The suffixes of this format. A .txt, .tsv or .csv file is read as it too, if its lines show that."""

_SAMPLE_CHARS = 2**16
_PREFIXED_TAG = re.compile(r"[BIESLUM][-_].+")
_TWO_CELLS = re.compile(r"(\S+)[,;](\S+)")
_HEADER = re.compile(r"(token|word)s?[\s,;](.*\s)?((ner_?)?(tag|label)s?|ner)", re.IGNORECASE)
# A comment, as in `# text = Hello`, or the start of a document. A token may be `#` too.
_NO_TOKEN = re.compile(r"# [\w.]+ ?=.*|# newdoc.*|-DOCSTART-.*")
# A column holds tags if this share of its cells are tags. The rest are reported line by line.
_SHARE_OF_TAGS = 0.9


class _Columns(NamedTuple):
    token: int
    tag: int
    width: int
    has_prefixes: bool


def is_conll(sample: str) -> bool:
    """Return whether the start of a text file has a token and a tag on each line."""
    return _find_columns(sample) is not None


def read_conll(file: IO[str], name: str) -> Iterator[Record]:
    """Yield a record of `tokens` and `ner_tags` for each sentence."""
    columns = _find_columns(file.read(_SAMPLE_CHARS))
    file.seek(0)
    if columns is None:
        raise TiltyardError(
            f"{name} has no column of tags, such as O and B-PER. Give a token and its tag on each line."
        )
    lines = enumerate(limited_lines(file, name), start=1)
    for is_blank, sentence in groupby(lines, key=lambda numbered: not numbered[1].strip()):
        cells_by_line = {} if is_blank else {number: _cells(line) for number, line in sentence if _has_token(line)}
        faults = {number: fault for number, cells in cells_by_line.items() if (fault := _fault(cells, columns))}
        if faults:
            yield Record(f"{name}, line {min(faults)}", {}, fault=faults[min(faults)])
        elif cells_by_line:
            tokens = [cells[columns.token] for cells in cells_by_line.values()]
            tags = [cells[columns.tag] for cells in cells_by_line.values()]
            yield Record(f"{name}, line {min(cells_by_line)}", {"tokens": tokens, "ner_tags": tags})


def _fault(cells: list[str], columns: _Columns) -> str | None:
    if len(cells) != columns.width:
        return f"the line does not have the {columns.width} columns of the others. Give a token and its tag."
    tag = cells[columns.tag]
    if columns.has_prefixes and tag != "O" and not _PREFIXED_TAG.fullmatch(tag):
        return f"{tag[:60]!r} is no tag, such as O or B-PER. Correct or remove the line."
    return None


def _has_token(line: str) -> bool:
    line = line.strip()
    return bool(line) and not _NO_TOKEN.fullmatch(line) and not _HEADER.fullmatch(line)


def _cells(line: str) -> list[str]:
    """Return a line's cells. A token may hold a space if tabs divide them, and any other kind of white space always."""
    line = line.strip("\n ").rstrip("\t")
    two_cells = _TWO_CELLS.fullmatch(line)
    cells = two_cells.groups() if two_cells else re.split(r"\t+" if "\t" in line else " +", line)
    return [_unquoted(cell.strip(" ")) for cell in cells]


def _unquoted(cell: str) -> str:
    """Return a cell without the quotation marks that a spreadsheet puts around it."""
    is_quoted = len(cell) > 2 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _find_columns(sample: str) -> _Columns | None:
    lines = [_cells(line) for line in sample.split("\n") if _has_token(line)]
    widths = sorted(map(len, lines))
    if not lines or (width := widths[len(widths) // 2]) < 2:
        return None
    whole = [cells for cells in lines if len(cells) == width]
    is_numbered = width > 2 and all(cells[0].isdigit() for cells in whole)
    has_sentences = any(not line.strip() for line in sample.strip().split("\n"))
    for tag in reversed(range(width)):
        token = 1 if is_numbered or tag == 0 else 0
        outside = sum(cells[tag] == "O" for cells in whole)
        prefixed = sum(bool(_PREFIXED_TAG.fullmatch(cells[tag])) for cells in whole)
        are_tags = outside + prefixed >= _SHARE_OF_TAGS * len(lines)
        has_prefixes = are_tags and 2 * prefixed > len(whole) - outside
        # Tags with no prefix are known only by the many tokens that are outside.
        are_bare_tags = has_sentences and 2 * outside > len(lines)
        are_texts = 2 * sum(" " in cells[token] for cells in whole) > len(whole)
        if outside and (has_prefixes or are_bare_tags) and not are_texts:
            return _Columns(token, tag, width, has_prefixes)
    return None
