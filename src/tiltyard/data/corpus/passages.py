"""Read a corpus as a stream of passages, in memory that does not grow with it.

A row of a table is a document, and one passage. A plain-text file is also one document, but is cut into many passages.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.files.records import clear_errors, open_text
from tiltyard.data.files.sources import PLAIN, choose_files, file_kind, find_files, text_kind
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import known_columns, stream_rows
from tiltyard.data.rows.row import Row, message_text
from tiltyard.data.settings import ReadSettings, Source

_PASSAGE_CHARS = 1024


@dataclass
class Passage:
    """A document, or a piece of one. It is the unit in which a corpus is sampled and held out."""

    text: str
    ends: bool = True
    """Whether its document ends here."""
    row: Row | None = None
    """The conversation that it was made from, if any."""

    @property
    def size(self) -> int:
        """Its length in bytes of UTF-8."""
        return len(self.text.encode())


def source_files(source: Source) -> list[Path]:
    """Return every file of a source that may be read, for a hash of the data. A source that is not on disk has none."""
    return find_files(str(source)) if isinstance(source, str | Path) else []


def read_passages(source: Source, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    """Yield the passages of a source, in order. Rows and files with no text are counted in `dropped`."""
    # In a workbook, --split names a sheet and not a file.
    if not source_files(source) or (settings.split and file_kind(Path(source)) == ".xlsx"):
        yield from _passages_of_rows(source, settings, dropped)
        return
    whole_file_settings = settings.model_copy(update={"split": None})
    for path in choose_files(str(source), settings.split, dropped):
        if file_kind(path) in PLAIN:
            yield from _passages_of_text_file(path, whole_file_settings, dropped)
        else:
            yield from _passages_of_rows(path, whole_file_settings, dropped)


def _passages_of_rows(source: Source, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    """Yield a passage for each row. A conversation gives the text of its messages, with no chat template."""
    # A first, quiet pass finds the answers that are marked bad, so that the second can leave them out.
    bad_answers = BadAnswers(stream_rows(source, settings, ReadReport(quiet=True), with_answers=False))
    rows = stream_rows(source, settings, dropped, with_answers=False)
    for row in bad_answers.without(rows, dropped):
        if row.text is None:
            texts = [message_text(message) for message in row.messages]
            passage = Passage("\n".join(text for text in texts if text), row=row)
        else:
            passage = Passage(row.text)
        if row.rejected or row.tools or any("reasoning_content" in message for message in row.messages):
            dropped.note("pretraining leaves out rejected answers, tools' schemas and reasoning.", row.where)
        if passage.text.strip():
            yield passage
        else:
            dropped.add("with no text", row.where)


def _passages_of_text_file(path: Path, settings: ReadSettings, dropped: ReadReport) -> Iterator[Passage]:
    """Yield the passages of a file that is named as plain text. If it turns out to hold rows, it is read as those."""
    try:
        with clear_errors(path), open_text(path) as file:
            if text_kind(file, path, known_columns(settings), dropped) not in PLAIN:
                yield from _passages_of_rows(path, settings, dropped)
                return
            # Each piece waits for the next, which shows that it does not end the document.
            pieces = _cut_into_pieces(file)
            latest = next(pieces, "")
            is_only_piece = True
            for piece in pieces:
                yield Passage(latest, ends=False)
                latest = piece
                is_only_piece = False
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Save it again, as UTF-8.") from error
    if is_only_piece and not latest.strip():
        dropped.add("with no text", str(path))
    else:
        yield Passage(latest)


def _cut_into_pieces(file: IO[str]) -> Iterator[str]:
    """Yield all of a file's text, in pieces of about `_PASSAGE_CHARS` characters."""
    text = file.read(_PASSAGE_CHARS)
    while more := file.read(_PASSAGE_CHARS):
        piece = _up_to_last_break(text)
        yield piece
        text = text[len(piece) :] + more
    if text:
        yield text


def _up_to_last_break(text: str) -> str:
    """Return `text` up to a break in its second half: between paragraphs if possible, or else lines, or else words.

    The cut comes before the white space, where a byte-level tokenizer cuts too. With no such break, all is returned.
    """
    for separator in ("\n\n", "\n", " "):
        piece = text[: text.rfind(separator) + 1].rstrip()
        if len(piece) > len(text) // 2:
            return piece
    return text
