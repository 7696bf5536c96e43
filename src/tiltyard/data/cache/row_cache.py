"""The row cache: records on disk that are read by their index, for data that is too large for memory.

Each record is a JSON value, and may have an array of 32-bit numbers. All the processes of a run share one cache, and so
do later runs. An entry has these files:

    records.jsonl   each record, as a line of JSON
    numbers.bin     every record's numbers, end to end, as int32
    ends.bin        int64, of shape (records + 1, 2): a row of zeros, then where each record ends in those two files
    facts.bin       a small summary of each record, in a form that the caller chooses
    about.json      the caller's metadata, and the sizes of the other files. It is written last.

Arrow files would do the same job. On 60,000 rows, memory-mapped ones were about as fast in all, and took more memory.
"""

import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiltyard.core.disk import writing
from tiltyard.core.hashing import digest
from tiltyard.data.cache import entries
from tiltyard.data.cache.entries import CacheEntry, CacheLayout, SourceFile

T = TypeVar("T")
_FORMAT = 1
_BYTES_PER_NUMBER = 4

_RECORDS = "records.jsonl"
_NUMBERS = "numbers.bin"
_ENDS = "ends.bin"
_SUMMARIES = "facts.bin"
_METADATA = "about.json"
_LAYOUT = CacheLayout(index=_METADATA, files=(_RECORDS, _NUMBERS, _ENDS, _SUMMARIES), private=True)


class LazyMap(Sequence[T]):
    """The sequence of `function(item)` for each item. An element is computed whenever it is read, and is not kept."""

    def __init__(self, function: Callable[[Any], T], items: Sequence[Any] | NDArray[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._function, self._items[index]))
        return self._function(self._items[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._items)


class RowCache:
    """Reads a finished entry of the row cache. `metadata` is the JSON object that its writer left."""

    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry  # While it lives, no sweep deletes the files.
        self.folder = entry.folder
        self.metadata = json.loads((self.folder / _METADATA).read_bytes())
        for name, size in self.metadata["sizes"].items():
            if (self.folder / name).stat().st_size != size:
                raise ValueError("a file has changed its size")
        ends = np.fromfile(self.folder / _ENDS, np.int64).reshape(-1, 2)
        self._record_ends = ends[:, 0]
        self._number_ends = ends[:, 1]
        has_numbers = self._number_ends[-1] > 0  # An empty file cannot be mapped.
        self._numbers = np.memmap(self.folder / _NUMBERS, np.int32, "r") if has_numbers else np.empty(0, np.int32)
        # Read and not mapped, so that a pass over every row leaves none of them among this process's pages.
        self._records = (self.folder / _RECORDS).open("rb")

    @classmethod
    def find(cls, entry: CacheEntry) -> "RowCache | None":
        """Return the cache that an entry holds, or None if it is missing or damaged, and must be made again."""
        try:
            return cls(entry)
        except (OSError, ValueError, KeyError):
            return None

    def record(self, index: int) -> Any:
        """Return the JSON value of one record."""
        start, stop = self._record_ends[index : index + 2].tolist()
        self._records.seek(start)
        return json.loads(self._records.read(stop - start))

    def numbers(self, index: int) -> NDArray[np.int32]:
        """Return the numbers of one record, as a read-only view of the file."""
        return np.asarray(self._numbers[self._number_ends[index] : self._number_ends[index + 1]])

    def summaries(self, dtype: DTypeLike) -> NDArray[Any]:
        """Return the summaries of all records, given the type in which they were written."""
        return np.fromfile(self.folder / _SUMMARIES, dtype)

    def __len__(self) -> int:
        return len(self._record_ends) - 1

    def __del__(self) -> None:
        if hasattr(self, "_records"):
            self._records.close()


class CacheWriter:
    """Writes a new row cache in a temporary entry, so that nobody sees it until it is whole.

    It raises `CannotWrite` if the cache cannot be written. Use it in a `with` block, whose end deletes the temporary
    entry.
    """

    def __init__(self) -> None:
        self._entry = open_entry(entries.unfinished_name())
        self.folder = self._entry.folder
        self._ends = array("q", [0, 0])
        with ExitStack() as cleanup, writing(self.folder.parent):
            cleanup.callback(self._entry.delete)
            if self._entry.write_error:
                raise self._entry.write_error
            self._records = cleanup.enter_context((self.folder / _RECORDS).open("wb"))
            self._numbers = cleanup.enter_context((self.folder / _NUMBERS).open("wb"))
            self._cleanup = cleanup.pop_all()

    def add(self, line: bytes, numbers: bytes = b"") -> None:
        """Append a record, given as a line of JSON and the bytes of its int32 numbers."""
        record_end = self._ends[-2] + self._records.write(line + b"\n")
        numbers_end = self._ends[-1] + self._numbers.write(numbers) // _BYTES_PER_NUMBER
        self._ends.extend((record_end, numbers_end))

    def lines(self) -> Iterator[bytes]:
        """Yield the JSON of each record that has been added."""
        self._records.flush()
        with (self.folder / _RECORDS).open("rb") as file:
            yield from file

    def finish(self, entry: CacheEntry, metadata: dict[str, Any], summaries: bytes = b"") -> RowCache:
        """Move the records into `entry`, unless another process has filled it meanwhile. Return the cache there."""
        with entry.locked():
            existing = RowCache.find(entry)
            if existing:
                return existing
            if entry.write_error:
                raise entry.write_error
            self._records.close()
            self._numbers.close()
            (self.folder / _ENDS).write_bytes(self._ends.tobytes())
            (self.folder / _SUMMARIES).write_bytes(summaries)
            sizes = {name: (self.folder / name).stat().st_size for name in _LAYOUT.files}
            (self.folder / _METADATA).write_text(json.dumps(metadata | {"format_version": _FORMAT, "sizes": sizes}))
            for name in (*_LAYOUT.files, _METADATA):
                with (self.folder / name).open("rb+") as file:
                    os.fsync(file.fileno())
                (self.folder / name).replace(entry.folder / name)
            return RowCache(entry)

    def __enter__(self) -> "CacheWriter":
        # A write that fails within the block is then reported as the cache's.
        self._cleanup.enter_context(writing(self.folder.parent))
        return self

    def __exit__(self, *error: Any) -> None:
        for file in (self._records, self._numbers):
            with suppress(OSError):  # Closing writes what is buffered, which is about to be deleted.
                file.close()
        self._cleanup.__exit__(*error)


def cache_key(*parts: Any) -> str:
    """Return the key for what `parts` decide. A change to the code that reads and renders rows changes every key."""
    return digest(_FORMAT, entries.reader_hash(), *parts)


def open_entry(key: str, sources: Iterable[SourceFile] = ()) -> CacheEntry:
    """Return the entry with this key, which is made if it is new. It is swept once one of its `sources` changes."""
    return CacheEntry(_home() / key, _LAYOUT, sources)


def find_row_cache(key: str, sources: Iterable[SourceFile]) -> RowCache | None:
    """Return the finished cache with this key. If there is none, return None and write nothing."""
    if not os.path.isfile(_home() / key / _METADATA):  # noqa: PTH113 (unlike Path.is_file, it never raises)
        return None
    return RowCache.find(open_entry(key, sources))


def sweep_row_caches() -> None:
    """Delete the stale entries of the row cache."""
    entries.sweep(_home(), _LAYOUT)


def _home() -> Path:
    return entries.default_cache_folder("rows")
