"""The rows to train on. They stay in memory while they are few, and otherwise go to the row cache.

A later run on the same files finds them there, and does not parse the files again.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain
from pathlib import Path

from tiltyard.core.disk import CannotWrite
from tiltyard.data.cache.entries import SourceFile, warn_unwritable
from tiltyard.data.cache.row_cache import (
    CacheWriter,
    LazyMap,
    RowCache,
    cache_key,
    find_row_cache,
    open_entry,
    sweep_row_caches,
)
from tiltyard.data.corpus.corpus import sweep_corpora
from tiltyard.data.corpus.passages import source_files
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rows.blank_answers import has_blank_answer
from tiltyard.data.rows.layouts import UNREAD, require_rows, stream_rows
from tiltyard.data.rows.row import Row, images_in
from tiltyard.data.rows.span_rows import SpanOptions
from tiltyard.data.settings import ReadSettings, Source

# Rows that take fewer bytes than this as JSON are read and tokenised in a few seconds.
_BYTES_IN_MEMORY = 2**23


@dataclass
class DataStats:
    """What must be known of all the rows before the first is rendered."""

    tools: bool = False
    """Whether any row uses tools, which decides the chat template."""
    blank_answers: int = 0
    first_blank: str = ""
    """The location of the first row whose answer is blank."""

    def add(self, row: Row) -> None:
        """Take one more row into account."""
        self.tools = self.tools or uses_tools([row])
        if has_blank_answer(row):
            self.blank_answers += 1
            self.first_blank = self.first_blank or row.where


@dataclass
class Rows:
    """All the rows of a source, in memory or in the row cache, with their statistics."""

    rows: Sequence[Row]
    stats: DataStats
    key: str | None = None
    """Their key in the row cache, which is a hash of all that decides them. It is None for rows in memory."""
    sources: Sequence[SourceFile] = ()
    """The files that cached rows were read from."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        """Return rows that are in memory, with their statistics."""
        stats = DataStats()
        for row in rows:
            stats.add(row)
        return cls(rows, stats)


def load_rows(source: Source, settings: ReadSettings, dropped: ReadReport, accepts_images: bool) -> Rows:
    """Return the rows of a source, from the row cache if it has them. `dropped` gets the same report either way."""
    key = None
    sources: list[SourceFile] = []
    files = source_files(source)
    if files and all(file.is_file() for file in files):  # A pipe can be read only once, so it cannot be hashed first.
        sources = [SourceFile.of(file) for file in files]
        key = _key_of_files(source, files, sources, settings, accepts_images)

    # The cache is opened before the sweep, which then leaves it alone.
    cache = find_row_cache(key, sources) if key else None
    sweep_row_caches()
    sweep_corpora()
    if cache is not None:
        dropped.join(cache.metadata["dropped"])
        return _from_cache(cache, sources)

    report = ReadReport()  # It holds this reading alone, since it is stored with the rows.
    stream = stream_rows(source, settings, report, accepts_images=accepts_images)
    stored = _store(stream, key, sources, report) if isinstance(source, str | Path) else list(stream)
    dropped.join(report.state(), quiet=True)
    if isinstance(stored, RowCache):
        return _from_cache(stored, sources)
    require_rows(stored, source, settings, dropped)
    return Rows.of(stored)


def as_record(row: Row) -> list[object]:
    """Return a row as a list for JSON, from which `Row(*record)` makes it again."""
    content = [row.messages, row.text, row.start, row.tools, row.rejected]
    return [row.where, *content, row.fields, row.task, row.answer_column]


def _key_of_files(
    source: Source, files: list[Path], sources: list[SourceFile], settings: ReadSettings, accepts_images: bool
) -> str:
    """Return the cache key of the rows that these files give. Their names count, since each row records its place."""
    names = [str(file) for file in files]
    hashes = [source_file.sha256 for source_file in sources]
    read_settings = settings.only(ReadSettings).model_dump()
    how_read = (read_settings, settings.logged_columns(), settings.reads_tasks, accepts_images)
    answers_wanted = repr([getattr(settings, name, None) for name in ("task", "labels", "by")])
    return cache_key(str(source), names, hashes, how_read, answers_wanted, SpanOptions.of(settings))


def _store(rows: Iterator[Row], key: str | None, sources: list[SourceFile], report: ReadReport) -> RowCache | list[Row]:
    """Write the rows to the row cache and return it, or return them as a list if they are few or cannot be cached.

    With no `key`, the cache's key is a hash of what it holds.
    """
    # Read until it is clear that the rows are many.
    first_rows: list[Row] = []
    size = 0
    while size <= _BYTES_IN_MEMORY:
        row = next(rows, None)
        if row is None:
            return first_rows
        first_rows.append(row)
        line = _as_json(row)
        if line is None:
            return [*first_rows, *rows]
        size += len(line)

    try:
        writer = CacheWriter()
    except CannotWrite as error:
        warn_unwritable("the rows stay in memory", error)
        return [*first_rows, *rows]

    stats = DataStats()
    content_hash = hashlib.sha256()
    with writer:
        for row in chain(first_rows, rows):
            line = _as_json(row)
            if line is None:
                written_rows = [Row(*json.loads(written)) for written in writer.lines()]
                return [*written_rows, row, *rows]
            writer.add(line)
            content_hash.update(line)
            stats.add(row)
        metadata = {"dropped": report.state(), "stats": astuple(stats)}
        # A row that could not be read may name an image that is there next time, so the files do not decide the rows.
        if key is None or UNREAD in report.counts:
            key = cache_key(content_hash.hexdigest(), metadata)
        return writer.finish(open_entry(key, sources), metadata)


def _from_cache(cache: RowCache, sources: list[SourceFile]) -> Rows:
    """Return a cache's rows, each of which is read from disk when it is asked for."""
    stats = DataStats(*cache.metadata["stats"])
    rows = LazyMap(lambda index: Row(*cache.record(index)), range(len(cache)))
    return Rows(rows, stats, key=cache.folder.name, sources=sources)


def _as_json(row: Row) -> bytes | None:
    """Return a row as a line of JSON, or None for a row that JSON cannot hold, such as one with an image or a date."""
    try:
        if images_in(row.messages + (row.rejected or [])):
            return None
        return json.dumps(as_record(row)).encode()
    except TypeError:
        return None
