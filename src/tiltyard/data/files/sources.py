"""From a file, folder, glob, Hub id or table in memory to a stream of records."""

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
from tiltyard.data.files.frames import numbered, read_arrow, read_parquet, read_values, splits_of
from tiltyard.data.files.json_files import is_json_row, read_json
from tiltyard.data.files.records import (
    HOLDS_NUL,
    MAX_ROW_CHARS,
    TOO_LONG,
    Record,
    clear_errors,
    numbered_lines,
    open_bytes,
    open_text,
)
from tiltyard.data.files.splits import choose_split, held_out, in_split
from tiltyard.data.files.tables import HEADER_WITHIN, has_header, read_delimited
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.settings import Source

_STRUCTURED = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
PLAIN = (".txt", ".md")
SUFFIXES = _STRUCTURED + PLAIN
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|source|notice|dataset_infos?|dataset_dict|manifest)(\..*)?|[.~].*", re.IGNORECASE
)
_HUB_ID = re.compile(r"(?P<repo>[\w-]+/[\w.-]+)(:(?P<subset>[\w.-]+))?")
_PARAGRAPH_LINES, _HEAD_CHARS = 10_000, 2**16


def read_records(
    source: Source,
    known: Collection[str],
    split: str | None = None,
    by_line: bool = False,
    dropped: ReadReport | None = None,
) -> Iterator[Record]:
    """`known` holds the column names that mark a header. `by_line` makes each line of plain text a row."""
    dropped = dropped or ReadReport()
    if not isinstance(source, str | Path):
        yield from read_values(source, "data", known, split, dropped)
    elif split and file_kind(Path(source)) == ".xlsx" and len(files := find_files(str(source))) == 1:
        yield from read_file(files[0], known, by_line, dropped, split)
    elif files := choose_files(str(source), split, dropped):
        for path in files:
            yield from read_file(path, known, by_line, dropped)
    else:
        yield from numbered(from_hub(str(source), split or "train"), str(source), arrow=True)


def choose_files(
    source: str, split: str | None, dropped: ReadReport, suffixes: Collection[str] = SUFFIXES
) -> list[Path]:
    """Those of `find_files` that are read: of a folder that holds splits, one. A glob means all that it matches."""
    files, root = find_files(source, suffixes), Path(source).expanduser()
    if not root.is_dir():
        if files and split:
            raise TiltyardError(f"--split is for a folder or a Hub data set, and {source} is neither. Leave it out.")
        return files
    names = {file.relative_to(root).as_posix(): file for file in files}
    if unread := [file.relative_to(root) for file in _inside(root) if file_kind(file) not in suffixes]:
        dropped.note(f"these files are of no known format, and are left out: {listed(unread)}.", source)
    if (root / "dataset_dict.json").is_file():
        chosen = choose_split(sorted({name.partition("/")[0] for name in names}), split, source, dropped, True)
        return [file for name, file in names.items() if name.partition("/")[0] in chosen]
    return [names[name] for name in choose_split(list(names), split, source, dropped)]


def find_files(source: str, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """The files that `source` names, in a fixed order; none if it may be a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        inside = [file for file in _inside(path) if file_kind(file) in suffixes]
        if not inside:
            raise TiltyardError(f"{source} holds no data files. Tiltyard reads {', '.join(suffixes)}.")
        return inside
    if path.exists():
        return [path]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches and (not _HUB_ID.fullmatch(source) or file_kind(path) in suffixes or path.parent.is_dir()):
        raise TiltyardError(f"{source} does not exist. Give a file, a folder, a quoted glob or a Hub id (owner/name).")
    files = [match for match in matches if match.is_file()]
    # A glob that matches results alone, such as runs/*/holdout.jsonl, means them.
    return without_outputs(files, Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))) or files


def _inside(folder: Path) -> list[Path]:
    """Every file but Tiltyard's results and those about the data. A folder from `save_to_disk` lists its own."""
    files = without_outputs(sorted(file for file in folder.rglob("*") if file.is_file()), folder)
    saved = {file.parent: _saved_files(file) for file in files if file.name == "state.json"}
    return [
        file
        for file in files
        if not saved.get(file.parent) or file.name in saved[file.parent]
        if not _ABOUT_THE_DATA.fullmatch(file.name)
        if not any("." in part and _ABOUT_THE_DATA.fullmatch(part) for part in file.relative_to(folder).parts)
    ]


def _saved_files(state: Path) -> list[str]:
    try:
        names = [entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    if missing := [name for name in names if not state.with_name(Path(name).name).is_file()]:
        raise TiltyardError(f"{state.parent} lacks {listed(missing)}. Save or fetch it again.")
    return names


def file_kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path,
    known: Collection[str],
    by_line: bool = False,
    dropped: ReadReport | None = None,
    split: str | None = None,
) -> Iterator[Record]:
    kind, name, dropped = file_kind(path), str(path), dropped or ReadReport()
    if kind not in SUFFIXES:
        raise TiltyardError(f"{path} has no known format. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        with clear_errors(path):
            if kind == ".arrow":
                yield from read_arrow(name)
            elif kind == ".parquet":
                with open_bytes(path) as stream:
                    yield from read_parquet(stream, name)
            elif kind == ".xlsx":
                from tiltyard.data.files.sheets import read_sheets

                with open_bytes(path) as stream:
                    yield from read_sheets(stream, name, known, split, dropped)
            else:
                with open_text(path) as file:
                    kind = text_kind(file, path, known, dropped)
                    if kind in PLAIN:
                        yield from _read_plain(file, name, by_line)
                    elif kind in (".csv", ".tsv"):
                        yield from read_delimited(file, name, known, dropped)
                    else:
                        yield from read_json(file, name, known, dropped)
    except (OSError, EOFError, ValueError, LookupError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
        raise TiltyardError(f"{path} cannot be read as {kind}: {first_line(error)}. Save or fetch it again.") from error


def text_kind(file: IO[str], path: Path, known: Collection[str], dropped: ReadReport) -> str:
    """What an open file holds. Excel saves a table as .txt, and Notepad adds that to any name."""
    head, kind = file.read(_HEAD_CHARS), file_kind(path)
    file.seek(0)
    if "\0" in head[:4096]:
        raise TiltyardError(f"{path} {HOLDS_NUL}")
    lines = [line for line in head.split("\n") if line.strip()][:HEADER_WITHIN]
    if kind != ".txt" or not lines:
        return kind
    if (is_json := is_json_row(lines[0], known)) or has_header(lines, known):
        dropped.note("this has named columns, so it is read as a table. Name it .md if it is plain text.", str(path))
        return ".jsonl" if is_json else ".tsv"
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[:2]):
        remedy = "If it is a table, name it .tsv and give it a header."
        dropped.note(
            f"its lines have tabs, but no known column names, so it is read as plain text. {remedy}", str(path)
        )
    return kind


def _read_plain(file: IO[str], name: str, by_line: bool) -> Iterator[Record]:
    """A row is a paragraph or, where no blank line parts the text, a line."""
    lines = numbered_lines(file)
    head = _first_lines(lines, _PARAGRAPH_LINES)
    by_line = by_line or not re.search(r"\n\s*\n", "".join(text or "long\n" for _, text in head).strip())
    for filled, run in groupby(chain(head, lines), key=lambda line: line[1] is None or bool(line[1].strip())):
        while filled and (row := _first_lines(run, 1 if by_line else _PARAGRAPH_LINES)):
            where = f"{name}, line {row[0][0]}"
            text = "".join(text or "" for _, text in row).rstrip("\n")
            if row[-1][1] is None or len(text) > MAX_ROW_CHARS:
                yield Record(where, {}, TOO_LONG)
                if not by_line:
                    break  # The rest of the paragraph belongs to this row.
            else:
                yield Record(where, {"text": text})


def _first_lines(lines: Iterator[tuple[int, str | None]], count: int) -> list[tuple[int, str | None]]:
    """Take `count` lines, or fewer if together they pass the row limit."""
    taken = []
    size = 0
    for number, text in islice(lines, count):
        taken.append((number, text))
        size += len(text or "")
        if text is None or size > MAX_ROW_CHARS + 1:
            break
    return taken


def from_hub(source: str, split: str, cache: Path | None = None) -> Iterable[Any]:
    from datasets import load_dataset

    found = _HUB_ID.fullmatch(source)
    if not found:
        raise TiltyardError(f"{source} matches no files.")
    try:
        return load_dataset(found["repo"], found["subset"], split=split, cache_dir=cache and str(cache))
    except Exception as error:
        raise TiltyardError(
            f"{source} is not on disk, and did not load from the Hub ({first_line(error)}). "
            "Check the name (owner/name or owner/name:subset), the split and your connection."
        ) from error


def for_eval(settings: Any) -> Any:
    """The settings that `eval_data` is read with. A split that is meant for the training data skips a file."""
    source, names = settings.eval_data, splits_of(settings.eval_data)
    if isinstance(source, str | Path):
        if not (files := find_files(str(source))):
            return settings
        root = Path(source).expanduser()
        names = [file.relative_to(root).as_posix() for file in files] if root.is_dir() else []
    # Of several splits, the training one is the last to measure on.
    held = held_out(names)
    found = [split for split in ("validation", "test", "train") if in_split(names, split)]
    several = len(found) > 1 or 0 < len(held) < len(names)
    found = [split for split in found if in_split(held, split)] or found
    return settings.model_copy(update={"split": found[0] if several else None})
