"""Rows as tokens, for training. Those of a shelf are tokenised once, onto another."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.console import say
from tiltyard.core.hashing import digest, file_hash
from tiltyard.data.cache.entries import warn_unwritable
from tiltyard.data.cache.row_cache import CacheWriter, LazyMap, RowCache, key_of, open_entry
from tiltyard.data.cache.stored_rows import Rows, as_record
from tiltyard.data.images.image_ref import any_images
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, RowEncoder, rendered
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.dedup import least_keys, near_duplicate_keys
from tiltyard.data.rows.holdout import Split, set_aside, split_groups
from tiltyard.data.rows.row import Row

Conform = Callable[[Iterable[Row], ReadReport], Iterable[Row]]
# All that a run asks of every example, so that a resumed one reads only those that it trains on.
_FACTS = np.dtype([("gist", "S16"), ("exact", "S16"), ("trained", "i8"), ("longest", "i8"), ("branches", "i8")])


@dataclass
class Examples(Sequence[Example]):
    """Some of `stored`, in order."""

    stored: Sequence[Example]
    stored_rows: Sequence[Row]
    facts: NDArray[Any]
    chosen: NDArray[np.int64]
    include_system: bool

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, at: Any) -> Any:
        return LazyMap(self.stored.__getitem__, self.chosen)[at]

    def __iter__(self) -> Iterator[Example]:
        return iter(LazyMap(self.stored.__getitem__, self.chosen))

    @property
    def rows(self) -> Sequence[Row]:
        return LazyMap(self.stored_rows.__getitem__, self.chosen)

    @property
    def trained_tokens(self) -> int:
        return int(self.facts["trained"][self.chosen].sum())

    @property
    def longest(self) -> int:
        """The most tokens that a model reads for one branch."""
        return int(self.facts["longest"][self.chosen].max())

    def forked(self) -> Iterator[Example]:
        """Those of several branches."""
        return iter(replace(self, chosen=self.chosen[self.facts["branches"][self.chosen] > 1]))

    def divide(self, size: int, seed: int, split: Split) -> tuple["Examples", list[Example]]:
        """(kept, held out), as `set_aside` chooses."""
        if any_images():
            rows = list(self.rows)
            aside = {*map(id, set_aside(rows, size, seed, split, self.include_system)[1])}
            held = [at for at, row in enumerate(rows) if id(row) in aside]
        else:
            gists, exact = (self.facts[name][self.chosen] for name in ("gist", "exact"))
            keys = LazyMap(bytes.decode, exact if split == "exact" else least_keys(gists, exact))
            held = split_groups(range(len(self)), keys, size, seed, "that open with the same prompt")[1]
        return replace(self, chosen=np.delete(self.chosen, held)), [self[at] for at in held]


def tokenised(
    source: Rows,
    conform: Conform,
    bound: Any,
    renderer: Renderer,
    limit: int,
    dropped: ReadReport,
    fit: RowEncoder,
    include_system: bool,
) -> tuple[Examples, str]:
    """The examples, and a hash of the rows as `conform` gave them. `bound` holds all that `conform` depends on."""
    contents, own = list[str](), ReadReport()

    def hashed() -> Iterator[Row]:
        for row in conform(source.rows, own):
            contents.append(digest(row.content))
            yield row

    made = rendered(hashed(), len(source.rows), renderer, limit, own, fit)

    def in_memory() -> tuple[Examples, str]:
        examples = list(made)
        dropped.join(own.state(), quiet=True)
        facts = np.array([_facts(one, include_system) for one in examples], _FACTS)
        rest = facts, np.arange(len(facts)), include_system
        return Examples(examples, [one.row for one in examples], *rest), digest(contents)

    if source.key is None:
        return in_memory()
    fit_code = fit.__name__, file_hash(Path(inspect.getfile(fit)))
    entry = open_entry(key_of(source.key, bound, renderer.identity, limit, fit_code, include_system), source.sources)
    with entry.locked():
        if shelf := RowCache.find(entry):
            say(f"Reusing the tokens in {shelf.folder}.")
            dropped.join(shelf.about["dropped"])
            renderer.recall(shelf.about["renderer"])
        elif entry.refusal:
            warn_unwritable("the tokens stay in memory", entry.refusal)
            return in_memory()
        else:
            facts = np.empty(len(source.rows), _FACTS)
            count = 0
            with CacheWriter() as stocker:
                for count, one in enumerate(made, 1):
                    stocker.add(*_packed(one))
                    facts[count - 1] = _facts(one, include_system)
                about = {"dropped": own.state(), "renderer": renderer.met(), "content": digest(contents)}
                shelf = stocker.finish(entry, about, facts[:count].tobytes())
            dropped.join(own.state(), quiet=True)
    return _from_shelf(shelf, include_system), shelf.about["content"]


def _facts(example: Example, include_system: bool) -> tuple[str, str, int, int, int]:
    row, branches = example.row, example.branches
    trained = [branch.trained.nonzero()[0] for branch in branches]
    longest = max(int(places[-1]) if len(places) else 0 for places in trained)
    return (
        next(near_duplicate_keys(row, include_system)),
        next(row.prompt_keys()),
        sum(map(len, trained)),
        longest,
        len(branches),
    )


def _packed(example: Example) -> tuple[bytes, bytes]:
    """A token's lowest bit says whether it is trained."""
    record = [as_record(example.row), [[*map(len, side)] for side in example.sides], example.shortened]
    return json.dumps(record).encode(), b"".join((2 * one.ids + one.trained).tobytes() for one in example.branches)


def _from_shelf(shelf: RowCache, include_system: bool) -> Examples:
    def example(at: int) -> Example:
        row, sides, shortened = shelf.record(at)
        parts = iter(np.split(shelf.numbers(at), [*accumulate(size for side in sides for size in side)]))
        branches = [[Branch(part >> 1, part % 2 == 1) for _, part in zip(side, parts, strict=False)] for side in sides]
        return Example(Row(*row), branches, shortened)

    every, facts = range(len(shelf)), np.fromfile(shelf.folder / "facts.bin", _FACTS)
    rows = LazyMap(lambda at: Row(*shelf.record(at)[0]), every)
    return Examples(LazyMap(example, every), rows, facts, np.arange(len(shelf)), include_system)
