"""Data past memory: records in a file of the cache, read by their number. Ranks and later runs share the file."""

import json
import os
import shutil
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any, TypeVar

import numpy as np
from filelock import FileLock
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from tiltyard.core.hashing import digest, file_hash

T = TypeVar("T")
_FORMAT = 1


class View(Sequence[T]):
    """`function` of each item, computed when it is asked for."""

    def __init__(self, function: Callable[[Any], T], items: Sequence[Any] | NDArray[Any]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        return [*map(self._function, self._items[at])] if isinstance(at, slice) else self._function(self._items[at])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._items)


class Shelf:
    """Each record is a JSON value, and may own a stretch of 32-bit numbers. `about` is a JSON object on them all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.about = folder, json.loads((folder / "about.json").read_bytes())
        if any((folder / name).stat().st_size != size for name, size in self.about["sizes"].items()):
            raise ValueError("a file has changed its size")
        self._ends = np.fromfile(folder / "ends.bin", np.int64).reshape(-1, 2)
        self._numbers = np.memmap(folder / "numbers.bin", np.int32, "r") if self._ends[-1, 1] else np.empty(0, np.int32)
        # Read and not mapped, so that a pass over every row leaves none of them among this process's pages.
        self._records = (folder / "records.jsonl").open("rb")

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
    def find(cls, key: str) -> "Shelf | None":
        try:
            return cls(_home() / key)
        except (OSError, ValueError, KeyError):  # Whatever is missing or damaged is made again.
            return None


class Stocker:
    """Fills a new shelf, which nobody sees until it is whole."""

    def __init__(self) -> None:
        self.folder, self._ends = Path(mkdtemp(prefix="partial-", dir=_home())), array("q", [0, 0])
        self._records, self._numbers = ((self.folder / name).open("wb") for name in ("records.jsonl", "numbers.bin"))

    def add(self, line: bytes, numbers: bytes = b"") -> None:
        sizes = self._records.write(line + b"\n"), self._numbers.write(numbers) // 4
        self._ends.extend((self._ends[-2] + sizes[0], self._ends[-1] + sizes[1]))

    def lines(self) -> Iterator[bytes]:
        self._records.flush()
        with (self.folder / "records.jsonl").open("rb") as file:
            yield from file

    def finish(self, key: str, about: dict[str, Any], **others: bytes) -> Shelf:
        """Call it under the key's `lock`."""
        if found := Shelf.find(key):
            return found
        _close(self._records)
        _close(self._numbers)
        for name, content in {"ends": self._ends.tobytes(), **others}.items():
            (file := (self.folder / f"{name}.bin").open("wb")).write(content)
            _close(file)
        sizes = {path.name: path.stat().st_size for path in self.folder.iterdir()}
        (self.folder / "about.json").write_bytes(
            json.dumps(about | {"format_version": _FORMAT, "sizes": sizes}).encode()
        )
        shutil.rmtree(_home() / key, ignore_errors=True)
        return Shelf(self.folder.rename(_home() / key))

    def close(self) -> None:
        self._records.close()
        self._numbers.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def key_of(*parts: Any) -> str:
    """A change to the code that reads and renders rows, or to its libraries, changes every key."""
    return digest(_FORMAT, _code(), *parts)


@contextmanager
def lock(key: str) -> Iterator[None]:
    """One rank makes a shelf while the others wait for it."""
    with FileLock(_home() / f"{key}.lock"):
        yield


def _close(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()


def _home() -> Path:
    return Path(cached_assets_path("tiltyard", "rows", ""))


@cache
def _code() -> str:
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".jinja"))
    return digest([*map(file_hash, files)], [*map(version, ("transformers", "tokenizers", "jinja2", "regex"))])
