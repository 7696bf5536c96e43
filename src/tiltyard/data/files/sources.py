"""From what the user gives as data to a stream of records.

A source is a file, a folder, a glob, a Hub id or a table in memory. `read_records` finds the files that it names, and
`read_file` hands each to the reader for its format.
"""

import glob
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, groupby, islice, takewhile
from pathlib import Path
from typing import IO, Any

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.inputs import without_outputs
from tiltyard.data.files.class_names import with_class_names
from tiltyard.data.files.conll import CONLL, is_conll, read_conll
from tiltyard.data.files.frames import numbered_records, read_arrow, read_in_memory, read_parquet, splits_of
from tiltyard.data.files.json_files import is_json_row, read_json
from tiltyard.data.files.labelled_text import (
    are_sorted_documents,
    has_labelled_lines,
    is_labelled_table,
    read_labelled_lines,
    read_sorted_documents,
)
from tiltyard.data.files.records import (
    MAX_ROW_CHARS,
    TOO_LONG,
    Record,
    clear_errors,
    numbered_lines,
    open_bytes,
    open_text,
)
from tiltyard.data.files.splits import choose_split, held_out_names, in_split, records_in_split
from tiltyard.data.files.tables import HEADER_WITHIN, has_header, read_delimited
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.settings import Source

PLAIN = (".txt", ".md")
"""The suffixes of plain text."""
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", *CONLL, *PLAIN)
"""The suffixes of every format that can be read."""

_ARCHIVES = (".tar", ".tgz", ".zip")

# Files that describe the data, hidden files, and the temporary files of editors.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|source|notice|dataset_infos?|dataset_dict|manifest)(\..*)?|[.~].*", re.IGNORECASE
)
_HUB_ID = re.compile(r"(?P<repo>[\w-]+/[\w.-]+)(:(?P<subset>[\w.-]+))?")
_MAX_PARAGRAPH_LINES = 10_000
# How much of a text file is looked at to tell what it holds, and to tell whether it is binary.
_SAMPLE_CHARS = 2**16
_BINARY_SAMPLE_CHARS = 4096


def read_records(
    source: Source,
    known_columns: Collection[str],
    split: str | None = None,
    by_line: bool = False,
    dropped: ReadReport | None = None,
    wants_labels: bool = False,
) -> Iterator[Record]:
    """Yield the records of any source.

    `known_columns` are the names that mark a header. `by_line` makes each line of plain text a record. With
    `wants_labels`, each document in a folder of folders is a record, and its folder's name is its label.
    """
    dropped = dropped or ReadReport()
    if not isinstance(source, str | Path):
        yield from read_in_memory(source, "data", known_columns, split, dropped)
        return
    name = str(source)
    if split and file_kind(Path(source)) == ".xlsx":
        # The splits of one workbook are its sheets.
        workbooks = find_files(name)
        if len(workbooks) == 1:
            yield from read_file(workbooks[0], known_columns, by_line, dropped, split)
            return
    if split and Path(source).expanduser().is_file():
        yield from records_in_split(read_file(Path(source).expanduser(), known_columns, by_line, dropped), split, name)
        return
    files = choose_files(name, split, dropped)
    if not files:
        dataset = from_hub(name, split or "train")
        yield from numbered_records(with_class_names(dataset, dataset), name, arrow=True)
    if wants_labels and are_sorted_documents(files):
        dropped.note("each file is read as one text, and its folder's name as its label.", name)
        yield from read_sorted_documents(files)
        return
    for path in files:
        yield from read_file(path, known_columns, by_line, dropped)


def choose_files(
    source: str, split: str | None, dropped: ReadReport, suffixes: Collection[str] = SUFFIXES
) -> list[Path]:
    """Return the files to read: one split of a folder that holds several, and otherwise all of `find_files`."""
    files = find_files(source, suffixes)
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if files and split:
            raise TiltyardError(f"--split is for a folder or a Hub data set, and {source} is neither. Leave it out.")
        return files

    unknown_files = [file.relative_to(folder) for file in _files_in(folder) if file_kind(file) not in suffixes]
    if unknown_files:
        dropped.note(f"these files are of no known format, and are left out: {listed(unknown_files)}.", source)

    files_by_name = {file.relative_to(folder).as_posix(): file for file in files}
    if (folder / "dataset_dict.json").is_file():
        # This is a saved DatasetDict, in which each subfolder is a split.
        subfolders = {file: name.partition("/")[0] for name, file in files_by_name.items()}
        chosen = choose_split(sorted(set(subfolders.values())), split, source, dropped, all_splits=True)
        return [file for file, subfolder in subfolders.items() if subfolder in chosen]
    return [files_by_name[name] for name in choose_split(list(files_by_name), split, source, dropped)]


def find_files(source: str, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Return the files that a path or a glob names, in a fixed order. The list is empty if it may be a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = [file for file in _files_in(path) if file_kind(file) in suffixes]
        if not files:
            raise TiltyardError(f"{source} holds no data files. Tiltyard reads {', '.join(suffixes)}.")
        return files
    if path.exists():
        return [path]

    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        may_be_hub_id = _HUB_ID.fullmatch(source) and file_kind(path) not in suffixes and not path.parent.is_dir()
        if not may_be_hub_id:
            raise TiltyardError(
                f"{source} does not exist. Give a file, a folder, a quoted glob or a Hub id (owner/name)."
            )
    files = [match for match in matches if match.is_file()]
    glob_root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    # Tiltyard's results are left out, unless the glob matches nothing else, as runs/*/holdout.jsonl does.
    return without_outputs(files, glob_root) or files


def _files_in(folder: Path) -> list[Path]:
    """Return every file under a folder, except Tiltyard's results and files that are not data."""
    files = without_outputs(sorted(file for file in folder.rglob("*") if file.is_file()), folder)
    # A folder from `save_to_disk` lists its data files, and any others there are caches.
    saved_names = {file.parent: _saved_file_names(file) for file in files if file.name == "state.json"}

    def is_data(file: Path) -> bool:
        if saved_names.get(file.parent) and file.name not in saved_names[file.parent]:
            return False
        if _NOT_DATA.fullmatch(file.name):
            return False
        # A hidden folder is passed over, but one that is only called `source` is not.
        return not any("." in part and _NOT_DATA.fullmatch(part) for part in file.relative_to(folder).parts)

    return [file for file in files if is_data(file)]


def _saved_file_names(state_file: Path) -> list[str]:
    """Return the data files that a `state.json` from `save_to_disk` lists, or none if it is some other file."""
    try:
        names = [entry["filename"] for entry in json.loads(state_file.read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    if missing := [name for name in names if not state_file.with_name(Path(name).name).is_file()]:
        raise TiltyardError(f"{state_file.parent} lacks {listed(missing)}. Save or fetch it again.")
    return names


def file_kind(path: Path) -> str:
    """Return a file's suffix in lower case, looking past .gz: "Data.JSONL.gz" gives ".jsonl"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path,
    known_columns: Collection[str],
    by_line: bool = False,
    dropped: ReadReport | None = None,
    split: str | None = None,
) -> Iterator[Record]:
    """Yield the records of one file. `split` chooses among the sheets of a workbook."""
    dropped = dropped or ReadReport()
    name = str(path)
    kind = file_kind(path)
    if kind not in SUFFIXES:
        if kind in _ARCHIVES:
            raise TiltyardError(f"{path} is an archive. Unpack it, and give its folder or one of its files as --data.")
        raise TiltyardError(f"{path} has no known format. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        with clear_errors(path):
            if kind == ".arrow":
                yield from read_arrow(name)
            elif kind == ".parquet":
                with open_bytes(path) as stream:
                    yield from read_parquet(stream, name)
            elif kind == ".xlsx":
                from tiltyard.data.files.sheets import read_sheets  # Only workbooks need openpyxl to be imported.

                with open_bytes(path) as stream:
                    yield from read_sheets(stream, name, known_columns, split, dropped)
            else:
                with open_text(path) as file:
                    kind = text_kind(file, path, known_columns, dropped)
                    if kind in PLAIN and has_labelled_lines(file):
                        yield from read_labelled_lines(file, name)
                    elif kind in PLAIN:
                        yield from _read_plain_text(file, name, by_line)
                    elif kind in CONLL:
                        yield from read_conll(file, name)
                    elif kind in (".csv", ".tsv"):
                        yield from read_delimited(file, name, known_columns, dropped)
                    else:
                        yield from read_json(file, name, known_columns, dropped)
    except (OSError, EOFError, ValueError, LookupError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
        raise TiltyardError(f"{path} cannot be read as {kind}: {first_line(error)}. Save or fetch it again.") from error


def text_kind(file: IO[str], path: Path, known_columns: Collection[str], dropped: ReadReport) -> str:
    """Return the suffix of the format that an open text file holds, and rewind the file.

    It is the file's own suffix, unless that is .txt: Excel saves a table as .txt, and Notepad adds it to any name.
    CoNLL files go by .txt, .tsv and .csv too.
    """
    sample = file.read(_SAMPLE_CHARS)
    file.seek(0)
    if "\0" in sample[:_BINARY_SAMPLE_CHARS]:
        raise TiltyardError(
            f"{path} holds NUL bytes, so it is binary or is UTF-16 without a byte-order mark. Save it as UTF-8 text."
        )
    kind = file_kind(path)
    if kind in (".txt", ".tsv", ".csv") and is_conll(sample):
        return ".conll"
    lines = [line for line in sample.split("\n") if line.strip()][:HEADER_WITHIN]
    if kind != ".txt" or not lines:
        return kind

    is_json = is_json_row(lines[0], known_columns)
    if is_json or has_header(lines, known_columns):
        dropped.note("this has named columns, so it is read as a table. Name it .md if it is plain text.", str(path))
        return ".jsonl" if is_json else ".tsv"
    if is_labelled_table(sample):
        dropped.note("its lines have tabs, so it is read as a table. Name it .md if it is plain text.", str(path))
        return ".tsv"
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[:2]):
        note = (
            "its lines have tabs, but no known column names, so it is read as plain text. "
            "If it is a table, name it .tsv and give it a header."
        )
        dropped.note(note, str(path))
    return kind


def _read_plain_text(file: IO[str], name: str, by_line: bool) -> Iterator[Record]:
    """Yield a record for each paragraph, or for each line if `by_line` or if no blank line divides the text."""
    lines = numbered_lines(file)
    first_lines = _take_lines(lines, _MAX_PARAGRAPH_LINES)
    # A line over the limit is None, and any word may stand in for it here.
    sample = "".join(line or "long\n" for _, line in first_lines).strip()
    by_line = by_line or not re.search(r"\n\s*\n", sample)
    lines_per_record = 1 if by_line else _MAX_PARAGRAPH_LINES

    for is_blank, paragraph in groupby(chain(first_lines, lines), key=_is_blank_line):
        if is_blank:
            continue
        while record_lines := _take_lines(paragraph, lines_per_record):
            first_number, _ = record_lines[0]
            _, last_line = record_lines[-1]
            where = f"{name}, line {first_number}"
            text = "".join(line or "" for _, line in record_lines).rstrip("\n")
            if last_line is None or len(text) > MAX_ROW_CHARS:
                yield Record(where, {}, fault=TOO_LONG)
                if not by_line:
                    break  # The rest of the paragraph belongs to this record.
            else:
                yield Record(where, {"text": text})


def _is_blank_line(numbered_line: tuple[int, str | None]) -> bool:
    _, line = numbered_line
    return line is not None and not line.strip()


def _take_lines(lines: Iterator[tuple[int, str | None]], count: int) -> list[tuple[int, str | None]]:
    """Take `count` numbered lines, or fewer if together they pass the row limit."""
    taken = []
    total_chars = 0
    for number, line in islice(lines, count):
        taken.append((number, line))
        total_chars += len(line or "")
        if line is None or total_chars > MAX_ROW_CHARS + 1:
            break
    return taken


def from_hub(source: str, split: str, cache: Path | None = None) -> Iterable[Any]:
    """Return one split of the Hub data set `owner/name` or `owner/name:subset`."""
    from datasets import load_dataset

    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id:
        raise TiltyardError(f"{source} matches no files.")
    try:
        return load_dataset(hub_id["repo"], hub_id["subset"], split=split, cache_dir=str(cache) if cache else None)
    except Exception as error:
        raise TiltyardError(
            f"{source} is not on disk, and did not load from the Hub ({first_line(error)}). "
            "Check the name (owner/name or owner/name:subset), the split and your connection."
        ) from error


def for_eval(settings: Any) -> Any:
    """Return the settings to read `eval_data` with, which differ only in their split.

    --split is meant for the training data. So a file or a folder of evaluation data gives its held-out split if it has
    several, and otherwise everything. A Hub data set keeps the split that was asked for.
    """
    source = settings.eval_data
    names = splits_of(source)
    if isinstance(source, str | Path):
        files = find_files(str(source))
        if not files:
            return settings
        folder = Path(source).expanduser()
        names = [file.relative_to(folder).as_posix() for file in files] if folder.is_dir() else []

    # The training split is the last choice to measure on.
    splits = [split for split in ("validation", "test", "train") if in_split(names, split)]
    held_names = held_out_names(names)
    has_several_splits = len(splits) > 1 or 0 < len(held_names) < len(names)
    if not has_several_splits:
        return settings.model_copy(update={"split": None})
    held_splits = [split for split in splits if in_split(held_names, split)]
    return settings.model_copy(update={"split": (held_splits or splits)[0]})
