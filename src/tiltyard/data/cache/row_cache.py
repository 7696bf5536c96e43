"""The row cache, for data past memory: records in a file, read by their number. Ranks and later runs share it."""

import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.disk import writing
from tiltyard.core.hashing import digest
from tiltyard.data.cache import entries as cache
from tiltyard.data.cache.entries import Entry, Layout, SourceFile

T = TypeVar("T")
_FORMAT = 1
_ABOUT = "about.json"


class LazyMap(Sequence[T]):
    """`function` of each item, computed when it is asked for."""

    def __init__(self, function: Callable[[Any], T], items: Sequence[Any] | NDArray[Any]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        return [*map(self._function, self._items[at])] if isinstance(at, slice) else self._function(self._items[at])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._items)


class RowCache:
    """A finished entry of the row cache.

    Each record is a JSON value, and may own a stretch of 32-bit numbers. `about` is a JSON object on them all.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry = entry  # It keeps the files from being swept.
        self.folder = entry.folder
        self.about = json.loads((self.folder / _ABOUT).read_bytes())
        if any((self.folder / name).stat().st_size != size for name, size in self.about["sizes"].items()):
            raise ValueError("a file has changed its size")
        self._ends = np.fromfile(self.folder / "ends.bin", np.int64).reshape(-1, 2)
        has_numbers = self._ends[-1, 1] > 0  # An empty file cannot be mapped.
        self._numbers = np.memmap(self.folder / "numbers.bin", np.int32, "r") if has_numbers else np.empty(0, np.int32)
        # Read and not mapped, so that a pass over every row leaves none of them among this process's pages.
        self._records = (self.folder / "records.jsonl").open("rb")

    def __del__(self) -> None:
        if hasattr(self, "_records"):
            self._records.close()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def record(self, at: int) -> Any:
        start, stop = self._ends[at : at + 2, 0].tolist()
        self._records.seek(start)
        return json.loads(self._records.read(stop - start))

    def numbers(self, at: int) -> NDArray[np.int32]:
        return np.asarray(self._numbers[self._ends[at, 1] : self._ends[at + 1, 1]])

    @classmethod
    def find(cls, entry: Entry) -> "RowCache | None":
        """Return the shelf that an entry holds, or None if it is missing or damaged, and must be made again."""
        try:
            return cls(entry)
        except (OSError, ValueError, KeyError):
            return None


class CacheWriter:
    """Fills a new shelf, which nobody sees until it is whole. Raises `CannotWrite` if the cache cannot be written."""

    def __init__(self) -> None:
        self._entry = open_entry(cache.unfinished_name())
        self.folder = self._entry.folder
        self._ends = array("q", [0, 0])
        with ExitStack() as cleanup, writing(self.folder.parent):
            cleanup.callback(self._entry.delete)
            if self._entry.refusal:
                raise self._entry.refusal
            self._records = cleanup.enter_context((self.folder / "records.jsonl").open("wb"))
            self._numbers = cleanup.enter_context((self.folder / "numbers.bin").open("wb"))
            self._cleanup = cleanup.pop_all()

    def add(self, line: bytes, numbers: bytes = b"") -> None:
        line_end = self._ends[-2] + self._records.write(line + b"\n")
        numbers_end = self._ends[-1] + self._numbers.write(numbers) // 4
        self._ends.extend((line_end, numbers_end))

    def lines(self) -> Iterator[bytes]:
        self._records.flush()
        with (self.folder / "records.jsonl").open("rb") as file:
            yield from file

    def finish(self, entry: Entry, about: dict[str, Any], facts: bytes = b"") -> RowCache:
        """Move what was added into `entry`, unless another process has filled that meanwhile."""
        with entry.locked():
            if found := RowCache.find(entry):
                return found
            if entry.refusal:
                raise entry.refusal
            self._records.close()
            self._numbers.close()
            (self.folder / "ends.bin").write_bytes(self._ends.tobytes())
            (self.folder / "facts.bin").write_bytes(facts)
            sizes = {name: (self.folder / name).stat().st_size for name in _LAYOUT.files}
            (self.folder / _ABOUT).write_text(json.dumps(about | {"format_version": _FORMAT, "sizes": sizes}))
            for name in (*_LAYOUT.files, _ABOUT):
                with (self.folder / name).open("rb+") as file:
                    os.fsync(file.fileno())
                (self.folder / name).replace(entry.folder / name)
            return RowCache(entry)

    def __enter__(self) -> "CacheWriter":
        # A write that is refused within the block is then said to be the cache's.
        self._cleanup.enter_context(writing(self.folder.parent))
        return self

    def __exit__(self, *error: Any) -> None:
        for file in (self._records, self._numbers):
            with suppress(OSError):  # Closing writes what is buffered, which is about to be deleted.
                file.close()
        self._cleanup.__exit__(*error)


def key_of(*parts: Any) -> str:
    """Return the key for what `parts` decide. A change to the code that reads and renders rows changes every key."""
    return digest(_FORMAT, cache.reader_hash(), *parts)


def open_entry(key: str, sources: Iterable[SourceFile] = ()) -> Entry:
    """Return the entry with this key, which is made if it is new. It is swept once one of its `sources` changes."""
    return Entry(_home() / key, _LAYOUT, sources)


def find_row_cache(key: str, sources: Iterable[SourceFile]) -> RowCache | None:
    """Return the shelf with this key. If there is none, nothing is written."""
    return RowCache.find(open_entry(key, sources)) if os.path.isfile(_home() / key / _ABOUT) else None  # noqa: PTH113 (it never raises)


def sweep_row_caches() -> None:
    """Delete the stale entries of the row cache."""
    cache.sweep(_home(), _LAYOUT)


def _home() -> Path:
    return cache.home("rows")


_LAYOUT = Layout(
    index=_ABOUT,
    files=("records.jsonl", "numbers.bin", "ends.bin", "facts.bin"),
    private=True,
)
