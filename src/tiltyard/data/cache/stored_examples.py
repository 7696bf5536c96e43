"""The examples to train on. Rows in memory are tokenised in memory, and cached rows once, into a second row cache."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.console import say
from tiltyard.core.hashing import digest, file_hash
from tiltyard.data.cache.entries import warn_unwritable
from tiltyard.data.cache.row_cache import CacheWriter, LazyMap, RowCache, cache_key, open_entry
from tiltyard.data.cache.stored_rows import Rows, as_record
from tiltyard.data.images.image_ref import any_images
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, RowEncoder, stream_examples
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.dedup import least_keys, near_duplicate_keys
from tiltyard.data.rows.holdout import Split, fold_numbers, held_positions, unit_keys
from tiltyard.data.rows.row import Row

RowFilter = Callable[[Iterable[Row], ReadReport], Iterable[Row]]
"""Changes or drops rows before they are tokenised, and counts those that it drops in the report."""


class _Summary(NamedTuple):
    """An example's sizes and keys. With these, a resumed run reads only the examples that it trains on."""

    near_duplicate_key: str
    exact_key: str
    trained_tokens: int
    longest: int
    """The most tokens that the model reads for one branch, which are those before its last trained token."""
    branch_count: int


_SUMMARY_DTYPE = np.dtype(
    [
        ("near_duplicate_key", "S16"),
        ("exact_key", "S16"),
        ("trained_tokens", "i8"),
        ("longest", "i8"),
        ("branch_count", "i8"),
    ]
)


@dataclass
class Examples(Sequence[Example]):
    """A selection from a source's examples, which may be in memory or on disk. Selecting copies no example."""

    all_examples: Sequence[Example]
    all_rows: Sequence[Row]
    """The row of each of `all_examples`, which is quicker to read without its tokens."""
    summaries: NDArray[Any]
    """The `_Summary` of each of `all_examples`."""
    indices: NDArray[np.int64]
    """Which of `all_examples` are selected, in order."""
    include_system: bool
    """Whether a row's own system message counts when near-duplicates are looked for."""

    @staticmethod
    def of(examples: list[Example], include_system: bool) -> "Examples":
        """Return a selection of all these examples."""
        return Examples(
            all_examples=examples,
            all_rows=[example.row for example in examples],
            summaries=np.array([_summarise(example, include_system) for example in examples], _SUMMARY_DTYPE),
            indices=np.arange(len(examples)),
            include_system=include_system,
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return LazyMap(self.all_examples.__getitem__, self.indices)[index]

    def __iter__(self) -> Iterator[Example]:
        return iter(LazyMap(self.all_examples.__getitem__, self.indices))

    @property
    def rows(self) -> Sequence[Row]:
        """The row of each example."""
        return LazyMap(self.all_rows.__getitem__, self.indices)

    @property
    def trained_tokens(self) -> int:
        """The number of trained tokens in all the examples."""
        return int(self._column("trained_tokens").sum())

    @property
    def longest(self) -> int:
        """The most tokens that the model reads for one branch."""
        return int(self._column("longest").max())

    def with_several_branches(self) -> Iterator[Example]:
        """Yield the examples that have more than one branch."""
        return iter(replace(self, indices=self.indices[self._column("branch_count") > 1]))

    def hold_out(self, size: int, seed: int, split: Split) -> tuple["Examples", list[Example]]:
        """Hold out `size` examples, the same ones as `set_aside` would. Return the rest, and those held out."""
        held = held_positions(self.rows, self._unit_keys(split), size, seed, split) if size else []
        rest = replace(self, indices=np.delete(self.indices, held))
        return rest, [self[position] for position in held]

    def folds(self, count: int, seed: int, split: Split) -> list[NDArray[np.int64]]:
        """Return the positions of the examples in each of `count` folds. Rows that stay together share a fold."""
        folds = np.array(fold_numbers(self._unit_keys(split), count, seed))
        return [np.flatnonzero(folds == fold) for fold in range(count)]

    def _unit_keys(self, split: Split) -> list[str]:
        if any_images():  # Rows about one image stay together, and the summaries do not show which those are.
            return unit_keys(self.rows, split, self.include_system)
        keys = least_keys(self._column("near_duplicate_key"), self._column("exact_key"))
        return unit_keys(self.rows, split, self.include_system, [key.decode() for key in keys])

    def select(self, positions: Sequence[int] | NDArray[np.int64]) -> "Examples":
        """Return the examples at these positions."""
        return replace(self, indices=self.indices[np.asarray(positions, dtype=np.int64)])

    def _column(self, name: str) -> NDArray[Any]:
        """Return one field of `_Summary` for each selected example."""
        return self.summaries[name][self.indices]


def tokenised(
    source: Rows,
    row_filter: RowFilter,
    filter_identity: Any,
    renderer: Renderer,
    limit: int,
    dropped: ReadReport,
    encode_row: RowEncoder,
    include_system: bool,
) -> tuple[Examples, str]:
    """Return the examples of the rows that pass `row_filter`, and a hash of those rows.

    `filter_identity` goes into the cache key, so it must hold all that the filter depends on. `dropped` gets the same
    report whether the tokens are made now or reused.
    """
    report = ReadReport()  # It holds this step alone, since it is stored with the tokens.
    row_hashes: list[str] = []

    def filtered_rows() -> Iterator[Row]:
        for row in row_filter(source.rows, report):
            row_hashes.append(digest(row.content))
            yield row

    # This is lazy: nothing is tokenised if the cache already has the tokens.
    stream = stream_examples(filtered_rows(), len(source.rows), renderer, limit, report, encode_row)

    def tokenise_in_memory() -> tuple[Examples, str]:
        examples = list(stream)
        dropped.join(report.state(), quiet=True)
        return Examples.of(examples, include_system), digest(row_hashes)

    if source.key is None:
        return tokenise_in_memory()

    encoder_identity = (encode_row.__name__, file_hash(Path(inspect.getfile(encode_row))))
    key = cache_key(source.key, filter_identity, renderer.identity, limit, encoder_identity, include_system)
    entry = open_entry(key, source.sources)
    with entry.locked():  # One process tokenises, and the others wait and then reuse its work.
        cache = RowCache.find(entry)
        if cache:
            say(f"Reusing the tokens in {cache.folder}.")
            dropped.join(cache.metadata["dropped"])
            renderer.load_state(cache.metadata["renderer"])
        elif entry.write_error:
            warn_unwritable("the tokens stay in memory", entry.write_error)
            return tokenise_in_memory()
        else:
            summaries = np.empty(len(source.rows), _SUMMARY_DTYPE)
            count = 0
            with CacheWriter() as writer:
                for example in stream:
                    writer.add(*_serialise(example))
                    summaries[count] = _summarise(example, include_system)
                    count += 1
                metadata = {"dropped": report.state(), "renderer": renderer.state(), "content": digest(row_hashes)}
                cache = writer.finish(entry, metadata, summaries=summaries[:count].tobytes())
            dropped.join(report.state(), quiet=True)
    return _from_cache(cache, include_system), cache.metadata["content"]


def _from_cache(cache: RowCache, include_system: bool) -> Examples:
    """Return a selection of all of a cache's examples, each of which is read from disk when it is asked for."""

    def read_example(index: int) -> Example:
        return _deserialise(cache.record(index), cache.numbers(index))

    def read_row(index: int) -> Row:
        row_record, _, _ = cache.record(index)
        return Row(*row_record)

    return Examples(
        all_examples=LazyMap(read_example, range(len(cache))),
        all_rows=LazyMap(read_row, range(len(cache))),
        summaries=cache.summaries(_SUMMARY_DTYPE),
        indices=np.arange(len(cache)),
        include_system=include_system,
    )


def _summarise(example: Example, include_system: bool) -> _Summary:
    """Return an example's summary. Its keys are those of its first prompt."""
    trained_positions = [branch.trained.nonzero()[0] for branch in example.branches]
    return _Summary(
        near_duplicate_key=next(near_duplicate_keys(example.row, include_system)),
        exact_key=next(example.row.prompt_keys()),
        trained_tokens=sum(map(len, trained_positions)),
        longest=max(int(positions[-1]) if len(positions) else 0 for positions in trained_positions),
        branch_count=len(trained_positions),
    )


def _serialise(example: Example) -> tuple[bytes, bytes]:
    """Return an example as a record of the row cache: its line of JSON, and its numbers.

    The numbers are the tokens of all its branches. Each is twice the token's id, plus 1 if the token is trained.
    """
    branch_lengths = [list(map(len, side)) for side in example.sides]
    record = [as_record(example.row), branch_lengths, example.shortened]
    numbers = b"".join((2 * branch.ids + branch.trained).tobytes() for branch in example.branches)
    return json.dumps(record).encode(), numbers


def _deserialise(record: Any, numbers: NDArray[np.int32]) -> Example:
    """Return the example that `_serialise` wrote."""
    row_record, branch_lengths, shortened = record
    sides = []
    start = 0
    for lengths in branch_lengths:
        side = []
        for length in lengths:
            tokens = numbers[start : start + length]
            side.append(Branch(ids=tokens >> 1, trained=tokens % 2 == 1))
            start += length
        sides.append(side)
    return Example(Row(*row_record), sides, shortened)
