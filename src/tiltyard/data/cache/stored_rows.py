"""A source's rows for training: in memory while they are few, and past that on a shelf."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tiltyard.core.disk import CannotWrite
from tiltyard.data.cache.entries import SourceFile, warn_unwritable
from tiltyard.data.cache.row_cache import (
    CacheWriter,
    LazyMap,
    RowCache,
    find_row_cache,
    key_of,
    open_entry,
    sweep_row_caches,
)
from tiltyard.data.corpus.corpus import sweep_corpora
from tiltyard.data.corpus.passages import source_files
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rows.layouts import UNREAD, require_rows, stream_rows
from tiltyard.data.rows.row import Row, images_in
from tiltyard.data.settings import ReadSettings, Source

# Fewer rows than this are read and tokenised in a few seconds.
_BYTES_IN_MEMORY = 2**23
_FEW_ANSWERS = 2000


@dataclass
class DataStats:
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
    survey: DataStats
    key: str | None = None
    """A hash of them all, if they are on a shelf."""
    sources: Sequence[SourceFile] = ()
    """The files that the shelf was made from."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        survey = DataStats()
        for row in rows:
            survey.add(row)
        return cls(rows, survey)


def as_record(row: Row) -> list[object]:
    """`Row(*record)` gives it back."""
    return [row.where, row.messages, row.text, row.start, row.tools, row.rejected, row.fields, row.task]


def load_rows(source: Source, settings: ReadSettings, dropped: ReadReport, accepts_images: bool) -> Rows:
    files, own = source_files(source), ReadReport()
    key = None
    sources: list[SourceFile] = []
    if files and all(file.is_file() for file in files):  # A pipe can be read only once.
        reading = (
            settings.only(ReadSettings).model_dump(),
            settings.logged_columns(),
            settings.reads_tasks,
            accepts_images,
        )
        sources = [SourceFile.of(file) for file in files]
        key = key_of(str(source), [str(file) for file in files], [one.sha256 for one in sources], reading)
    shelf = find_row_cache(key, sources) if key else None
    sweep_row_caches()
    sweep_corpora()
    if shelf is None:
        rows = stream_rows(source, settings, own, accepts_images=accepts_images)
        found = _shelved(rows, key, sources, own) if isinstance(source, str | Path) else list(rows)
        dropped.join(own.state(), quiet=True)
        if isinstance(found, list):
            require_rows(found, source, settings, dropped)
            return Rows.of(found)
        shelf = found
    else:
        dropped.join(shelf.about["dropped"])
    tools, answers = shelf.about["survey"]
    stored = LazyMap(lambda at: Row(*shelf.record(at)), range(len(shelf)))
    return Rows(stored, DataStats(tools, None if answers is None else set(answers)), shelf.folder.name, sources)


def _shelved(
    rows: Iterator[Row], key: str | None, sources: list[SourceFile], dropped: ReadReport
) -> RowCache | list[Row]:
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
        stocker = CacheWriter()
    except CannotWrite as refusal:
        warn_unwritable("the rows stay in memory", refusal)
        return [*first, *rows]
    survey = DataStats()
    content = hashlib.sha256()
    with stocker:
        for row in chain(first, rows):
            if (line := _line(row)) is None:
                return [*(Row(*json.loads(kept)) for kept in stocker.lines()), row, *rows]
            stocker.add(line)
            content.update(line)
            survey.add(row)
        about = {"dropped": dropped.state(), "survey": [survey.tools, survey.answers and sorted(survey.answers)]}
        key = None if UNREAD in dropped.counts else key  # Such a row may name an image that is there next time.
        key = key or key_of(content.hexdigest(), about)
        return stocker.finish(open_entry(key, sources), about)


def _line(row: Row) -> bytes | None:
    """None for a row that JSON cannot hold, such as one with an image or a date."""
    try:
        return None if images_in(row.messages + (row.rejected or [])) else json.dumps(as_record(row)).encode()
    except TypeError:
        return None
