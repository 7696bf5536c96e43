"""A corpus as a stream of passages, in memory that does not grow with it.

A row of a table is a document. So is a whole plain-text file, which is read a passage at a time.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.files.records import clear_errors, open_text
from tiltyard.data.files.sources import PLAIN, choose_files, file_kind, find_files, text_kind
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import ReadReport, known_columns, stream_rows
from tiltyard.data.rows.row import Row, message_text
from tiltyard.data.settings import ReadSettings, Source

_PASSAGE_CHARS = 1024


@dataclass
class Passage:
    text: str
    ends: bool = True
    """Whether its document ends here."""
    row: Row | None = None
    """The conversation that it was made from, if any."""

    @property
    def size(self) -> int:
        return len(self.text.encode())


def source_files(source: Source) -> list[Path]:
    """Every file that may be read, for a hash of the data."""
    return find_files(str(source)) if isinstance(source, str | Path) else []


def read_passages(source: Source, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    on_disk = source_files(source) and not (settings.split and file_kind(Path(source)) == ".xlsx")
    if not on_disk:
        yield from _rows(source, settings, dropped)
        return
    whole = settings.model_copy(update={"split": None})
    for path in choose_files(str(source), settings.split, dropped):
        yield from (_plain if file_kind(path) in PLAIN else _rows)(path, whole, dropped)


def _rows(source: Source, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    bad_answers = BadAnswers(stream_rows(source, settings, ReadReport(quiet=True), labels=False))
    for row in bad_answers.without(stream_rows(source, settings, dropped, labels=False), dropped):
        text = "\n".join(filter(None, map(message_text, row.messages))) if row.text is None else row.text
        if row.rejected or row.tools or any("reasoning_content" in message for message in row.messages):
            dropped.note("pretraining leaves out rejected answers, tools' schemas and reasoning.", row.where)
        if text.strip():
            yield Passage(text, row=row if row.text is None else None)
        else:
            dropped.add("with no text", row.where)


def _plain(path: Path, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    try:
        with clear_errors(path), open_text(path) as file:
            if text_kind(file, path, known_columns(settings), dropped) not in PLAIN:
                yield from _rows(path, settings, dropped)
                return
            pieces = _pieces(file)
            text, first = next(pieces, ""), True
            for following in pieces:
                yield Passage(text, ends=False)
                text, first = following, False
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Save it again, as UTF-8.") from error
    if first and not text.strip():
        dropped.add("with no text", str(path))
    else:
        yield Passage(text)


def _pieces(file: IO[str]) -> Iterator[str]:
    """Cut before a run of white space, where a byte-level tokenizer cuts too, and at a paragraph if there is one."""
    text = file.read(_PASSAGE_CHARS)
    while more := file.read(_PASSAGE_CHARS):
        heads = (text[: text.rfind(gap) + 1].rstrip() for gap in ("\n\n", "\n", " "))
        head = next((head for head in heads if len(head) > len(text) // 2), text)
        yield head
        text = text[len(head) :] + more
    if text:
        yield text
