"""A list of names (a gazetteer) as a contestant. It is the cheapest way to find spans, and needs no model.

It keeps every span of its worked examples, and marks each again wherever it occurs, taking the longest first. Letter
case does not count, and all digits count as one, so that one telephone number stands for any of its shape.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property

from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.reader import SpanReader
from tiltyard.data.spans.span import Span, as_answer, text_of, without_overlaps
from tiltyard.data.spans.tags import UNSPACED
from tiltyard.targets.target import FREE_TEXT, Target

NAME_LIST = "names"
"""The name of this contestant, as in `--king names`."""

_WORD = re.compile(rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})\w)+|\S")
_DIGIT = re.compile(r"\d")

Name = tuple[str, ...]


class NameList(Contestant):
    """Marks the names that its examples mark. One that they mostly leave unmarked, such as "may", is left out."""

    name = NAME_LIST
    kind = "list"

    def __init__(self, examples: Sequence[Row], target: Target | None) -> None:
        if not examples:
            raise TiltyardError(f"`{NAME_LIST}` lists the spans of other rows. In a duel, give them with --shots-data.")
        self.examples = examples
        self.target = target or FREE_TEXT
        self._prefixes: set[Name] = set()

    @cached_property
    def _labels(self) -> dict[Name, str]:
        """The commonest type of each name."""
        reader = SpanReader()
        marked: dict[Name, Counter[str]] = defaultdict(Counter)
        for row in self.examples:
            text = text_of(row)
            located = reader.read(row.answer, text)
            for span in located.spans if located else ():
                marked[tuple(map(_key, _WORD.findall(text[span.start : span.end])))][span.label] += 1

        self._prefixes = {name[:length] for name in marked for length in range(1, len(name) + 1)}
        found = Counter(name for row in self.examples for name, _ in self._find(text_of(row), marked))
        return {name: types.most_common(1)[0][0] for name, types in marked.items() if 2 * types.total() >= found[name]}

    def load(self) -> None:
        _ = self._labels

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, row in enumerate(rows):
            text = text_of(row)
            spans = [span._replace(label=self._labels[name]) for name, span in self._find(text, self._labels)]
            yield Answer(index, as_answer(spans, text))

    def _find(self, text: str, names: Container[Name]) -> list[tuple[Name, Span]]:
        """Return each of these names that a text holds, with its place. Of two that overlap, the longer is kept."""
        words = list(_WORD.finditer(text))
        keys = [_key(word[0]) for word in words]
        found = {}
        for first in range(len(words)):
            last = first
            while last < len(words) and (name := tuple(keys[first : last + 1])) in self._prefixes:
                if name in names:
                    found[Span(words[first].start(), words[last].end(), label="")] = name
                last += 1
        return [(found[span], span) for span in without_overlaps(found)]


def _key(word: str) -> str:
    return _DIGIT.sub("0", word.casefold())
