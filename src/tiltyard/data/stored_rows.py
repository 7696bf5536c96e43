"""A source's rows for training: in memory while they are few, and past that on a shelf."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tiltyard.core.console import warn
from tiltyard.core.hashing import file_hash
from tiltyard.data.dropped import Dropped
from tiltyard.data.examples import uses_tools
from tiltyard.data.layouts import UNREAD, require_rows, stream_rows
from tiltyard.data.passages import source_files
from tiltyard.data.rows import Row, pictures_in
from tiltyard.data.settings import ReadSettings, Source
from tiltyard.data.shelves import Shelf, Stocker, View, key_of, lock

# Fewer rows than this are read and tokenised in a few seconds.
_BYTES_IN_MEMORY = 2**23
_FEW_ANSWERS = 2000


@dataclass
class Survey:
    """What must be known of all the rows before the first is rendered."""

    tools: bool = False
    answers: set[str] | None = field(default_factory=set)
    """The distinct ones, unless they are too many or too long to be labels."""

    def add(self, row: Row) -> None:
        self.tools = self.tools or uses_tools([row])
        if self.answers is not None:
            self.answers.add(answer := row.answer)
            self.answers = self.answers if len(answer) < 60 and len(self.answers) <= _FEW_ANSWERS else None


@dataclass
class Rows:
    rows: Sequence[Row]
    survey: Survey
    key: str | None = None
    """A hash of them all, if they are on a shelf."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        survey = Survey()
        for row in rows:
            survey.add(row)
        return cls(rows, survey)


def as_record(row: Row) -> list[object]:
    """`Row(*record)` gives it back."""
    return [row.where, row.messages, row.text, row.start, row.tools, row.rejected, row.fields, row.task]


def load_rows(source: Source, settings: ReadSettings, dropped: Dropped, sees: bool) -> Rows:
    files, own = source_files(source), Dropped()
    key = None
    if files and all(file.is_file() for file in files):  # A pipe can be read only once.
        reading = settings.only(ReadSettings).model_dump(), settings.logged_columns(), settings.reads_tasks, sees
        key = key_of(str(source), [(str(file), file_hash(file)) for file in files], reading)
    shelf = Shelf.find(key) if key else None
    if shelf is None:
        rows = stream_rows(source, settings, own, sees=sees)
        found = _shelved(rows, key, own) if isinstance(source, str | Path) else list(rows)
        dropped.join(own.state(), quiet=True)
        if isinstance(found, list):
            require_rows(found, source, settings, dropped)
            return Rows.of(found)
        shelf = found
    else:
        dropped.join(shelf.about["dropped"])
    tools, answers = shelf.about["survey"]
    stored = View(lambda at: Row(*shelf.record(at)), range(len(shelf)))
    return Rows(stored, Survey(tools, None if answers is None else set(answers)), shelf.folder.name)


def _shelved(rows: Iterator[Row], key: str | None, dropped: Dropped) -> Shelf | list[Row]:
    """With no `key`, the shelf is known by what it holds."""
    first, size = list[Row](), 0
    for row in rows:
        first.append(row)
        if (line := _line(row)) is None:
            return [*first, *rows]
        if (size := size + len(line)) > _BYTES_IN_MEMORY:
            break
    else:
        return first
    try:
        survey, content, stocker = Survey(), hashlib.sha256(), Stocker()
    except OSError as error:
        warn(f"the rows stay in memory, since the cache cannot be written: {error}. HF_ASSETS_CACHE moves it.")
        return [*first, *rows]
    with closing(stocker):
        for row in chain(first, rows):
            if (line := _line(row)) is None:
                return [*(Row(*json.loads(kept)) for kept in stocker.lines()), row, *rows]
            stocker.add(line)
            content.update(line)
            survey.add(row)
        about = {"dropped": dropped.state(), "survey": [survey.tools, survey.answers and sorted(survey.answers)]}
        key = None if UNREAD in dropped.counts else key  # Such a row may name an image that is there next time.
        with lock(key := key or key_of(content.hexdigest(), about)):
            return stocker.finish(key, about)


def _line(row: Row) -> bytes | None:
    """None for a row that JSON cannot hold, such as one with an image or a date."""
    try:
        return None if pictures_in(row.messages + (row.rejected or [])) else json.dumps(as_record(row)).encode()
    except TypeError:
        return None
