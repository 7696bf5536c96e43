"""Read labels that come in plain text files: fastText's lines, and documents that are sorted into folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, clear_errors, numbered_lines, open_text

# fastText marks each label, wherever in the line it stands.
_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_SAMPLE_CHARS = 2**16
_DOCUMENT = re.compile(r".*\.(txt|md)(\.gz)?", re.IGNORECASE)
_MAX_LABEL_CHARS = 60
# It takes this many lines to see that a label comes back.
_FEWEST_TABLE_LINES = 4


def has_labelled_lines(file: IO[str]) -> bool:
    """Return whether most of an open file's first lines have a label in fastText's spelling, and rewind the file."""
    lines = [line for line in file.read(_SAMPLE_CHARS).split("\n") if line.strip()]
    file.seek(0)
    return 2 * sum(1 for line in lines if _LABEL.search(line)) > len(lines)


def read_labelled_lines(file: IO[str], name: str) -> Iterator[Record]:
    """Yield a record for each line, with a `label` or, if any line has several, with a list of `tags`."""
    has_several = any(len(_LABEL.findall(line or "")) > 1 for _, line in numbered_lines(file))
    file.seek(0)
    for number, line in numbered_lines(file):
        where = f"{name}, line {number}"
        if line is None:
            yield Record(where, {}, fault=TOO_LONG)
        elif line.strip():
            labels = _LABEL.findall(line)
            answer = {"tags": labels} if has_several else {"label": "".join(labels)}
            yield Record(where, {"text": _LABEL.sub("", line).strip()} | answer)


def is_labelled_table(sample: str) -> bool:
    """Return whether the start of a text file is a table with tabs, with a column of sentences and one of labels."""
    rows = [line.split("\t") for line in sample.split("\n")[:-1] if line.strip()]
    rows = [cells for cells in rows if len(cells) > 1] if len(rows) >= _FEWEST_TABLE_LINES else []
    if not rows or len(set(map(len, rows))) > 1 or len(rows) < sample.strip().count("\n") * 0.9:
        return False
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    has_sentences = any(sum(cell.count(" ") for cell in column) >= 2 * len(column) for column in columns)
    return has_sentences and any(map(_are_labels, columns))


def _are_labels(cells: list[str]) -> bool:
    return all(cells) and 2 * len(set(cells)) <= len(cells) and max(map(len, cells)) <= _MAX_LABEL_CHARS


def are_sorted_documents(files: Sequence[Path]) -> bool:
    """Return whether these are text files in several folders, with several in a folder, and no lines of fastText."""
    folders = {file.parent.name for file in files}
    if not 2 <= len(folders) < len(files) or not all(_DOCUMENT.fullmatch(file.name) for file in files):
        return False
    with clear_errors(files[0]), open_text(files[0]) as first:
        return not has_labelled_lines(first) and not is_labelled_table(first.read(_SAMPLE_CHARS))


def read_sorted_documents(files: Sequence[Path]) -> Iterator[Record]:
    """Yield a record for each file, whose label is the name of its folder."""
    for path in files:
        with clear_errors(path), open_text(path) as file:
            text = file.read(MAX_ROW_CHARS + 1)
        if len(text) > MAX_ROW_CHARS:
            yield Record(str(path), {}, fault=TOO_LONG)
        else:
            yield Record(str(path), {"text": text.strip(), "label": path.parent.name})
