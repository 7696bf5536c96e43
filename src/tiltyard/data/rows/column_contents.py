"""What a column holds, as a sample of its cells shows: prose, labels, numbers, indicators or lists.

An *indicator* column says yes or no of one tag, as 1 and 0 do. A multi-hot table has one for each tag.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

from tiltyard.data.answers.labels import label_key, whole_value
from tiltyard.data.answers.scores import read_score
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.rows.column_names import is_label_name, is_score_name
from tiltyard.data.rows.joined_tags import as_list, find_separator, split_tags
from tiltyard.data.rows.messages import BadRow, as_text, is_nan

MISSING_VALUES = {"n/a", "#n/a", "na", "<na>", "nan", "null", "\\n"}
"""What spreadsheets, databases, R and pandas write in a cell that has no value, in lower case."""

# How a table says that a row has a tag, or has not, in a column for that tag.
_INDICATOR_VALUES = {"1": True, "yes": True, "y": True, "x": True, "0": False, "no": False, "n": False, "": False}
# In fewer cells than this, labels need not repeat.
_CELLS_TO_EXPECT_REPEATS = 20
_MAX_LABEL_CHARS = 100
_MAX_TAGS_IN_ROW = 10
# A phrase that is no longer than this, and has this many rows on average, is a label and no prose.
_MAX_PHRASE_CHARS = 40
_ROWS_PER_PHRASE = 4
_MIN_PROSE_WORDS = 2.5
# Words are counted in the start of this many distinct cells.
_CELLS_FOR_WORDS = 200
_CHARS_FOR_WORDS = 400
_LETTER = re.compile(r"[^\W\d_]")
# Two characters of a script that is written without spaces, such as Thai, Japanese or Chinese, count as a word.
_UNSPACED_WORD = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")


@dataclass(eq=False)
class Column:
    """One column of a sample of records."""

    name: Any
    """As the file spells it."""
    cells: list[Any]
    """Its value in each record, which is None where the record lacks it."""

    @property
    def key(self) -> str:
        """The name as `column_key` spells it."""
        return column_key(self.name)

    @cached_property
    def texts(self) -> list[str]:
        """Each cell as text. A blank or broken one is empty, and so is one of `missing_values`."""
        return ["" if text.casefold() in self.missing_values else text for text in self._written_texts]

    @cached_property
    def missing_values(self) -> set[str]:
        """The words, such as `nan`, that stand for a missing number here. There are none unless the rest are numbers.

        Where the numbers may be classes, `N/A` may be one more class, so only `nan` is missing.
        """
        numbers = {text for text in set(self._written_texts) if text and text.casefold() not in MISSING_VALUES}
        if not numbers or any(read_score(text) is None for text in numbers):
            return set()
        may_be_classes = is_label_name(self.name) or all(map(whole_value, numbers))
        return {"nan"} if may_be_classes and not is_score_name(self.name) else MISSING_VALUES

    @cached_property
    def _written_texts(self) -> list[str]:
        return [_cell_text(cell) for cell in self.cells]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs that is not blank."""
        return Counter(filter(None, self.texts))

    @cached_property
    def keys(self) -> set[str]:
        """The distinct texts, each in the form that all spellings of a label share."""
        return {label_key(text[:_MAX_LABEL_CHARS]) for text in self.counts}

    @cached_property
    def mean_chars(self) -> float:
        """The mean length of a cell that is not blank."""
        return sum(len(text) * count for text, count in self.counts.items()) / max(self.counts.total(), 1)

    @cached_property
    def lists(self) -> list[list[Any]]:
        """The cells that are lists of plain values, or are such lists written as text."""
        return [items for cell in self.cells if (items := as_list(cell)) is not None]

    @cached_property
    def is_nested(self) -> bool:
        """Whether it holds objects, or lists of more than plain values, as messages, spans and images are."""
        return any(isinstance(cell, dict | bytes | list) and as_list(cell) is None for cell in self.cells)

    @cached_property
    def is_lists(self) -> bool:
        """Whether most of its filled cells are lists."""
        return 2 * len(self.lists) > self.counts.total()

    @cached_property
    def is_numbers(self) -> bool:
        """Whether every filled cell is a number."""
        return bool(self.counts) and all(read_score(text) is not None for text in self.counts)

    @cached_property
    def is_whole_numbers(self) -> bool:
        """Whether every filled cell is a whole number."""
        return self.is_numbers and all(map(whole_value, self.counts))

    @cached_property
    def is_indicator(self) -> bool:
        """Whether every cell says yes or no, as 1 and 0 do."""
        return bool(self.counts) and all(read_indicator(text) is not None for text in set(self._written_texts))

    @property
    def is_strings(self) -> bool:
        """Whether it holds texts, and not numbers, indicators, lists or objects."""
        return bool(self.counts) and not (self.is_nested or self.is_numbers or self.is_indicator or self.is_lists)

    @cached_property
    def is_joined_tags(self) -> bool:
        """Whether its cells join a few short tags, though no two cells need be the same."""
        is_short = self.is_strings and self.mean_chars <= _MAX_LABEL_CHARS
        separator = find_separator(self.counts, are_tags=False) if is_short else None
        if not separator:
            return False
        tags = {tag for text in self.counts for tag in split_tags(text, separator)}
        return 2 * len(tags) <= self.counts.total() and fmean(map(_count_words, tags)) < _MIN_PROSE_WORDS

    @cached_property
    def is_prose(self) -> bool:
        """Whether it holds texts of several words, which are not a few phrases over and over."""
        if not self.is_strings or self.is_joined_tags:
            return False
        repeats = len(self.counts) * _ROWS_PER_PHRASE <= self.counts.total()
        words = fmean(map(_count_words, islice(self.counts, _CELLS_FOR_WORDS)))
        return words >= _MIN_PROSE_WORDS and not (repeats and self.mean_chars <= _MAX_PHRASE_CHARS)

    @cached_property
    def could_be_answers(self) -> bool:
        """Whether it could hold labels, tags or scores. Ids, and a value that never varies, could not."""
        if self.is_nested or len(self.counts) < 2:
            return False
        if self.is_lists:
            return fmean(map(len, self.lists)) <= _MAX_TAGS_IN_ROW
        if self.is_joined_tags or (self.is_numbers and not self.is_whole_numbers):
            return True
        filled = self.counts.total()
        if filled < _CELLS_TO_EXPECT_REPEATS:
            return not self.is_prose
        return 2 * len(self.counts) <= filled and self.mean_chars <= _MAX_LABEL_CHARS

    def recognise_labels(self, labels: "Column") -> bool:
        """Return whether most of its cells are among these labels. If so, it could be answers, however few they are."""
        matches = sum(count for text, count in self.counts.items() if label_key(text[:_MAX_LABEL_CHARS]) in labels.keys)
        holds_labels = 2 * matches > self.counts.total()
        if holds_labels:
            self.could_be_answers = True
        return holds_labels

    def names_of(self, numbers: "Column") -> dict[str, str]:
        """Return this column's text for each value of `numbers`, if the two number and name the same labels."""
        if not (numbers.is_whole_numbers and self.is_strings and len(self.counts) > 1):
            return {}
        pairs = {(whole_value(number), name) for number, name in zip(numbers.texts, self.texts, strict=True) if number}
        names = {str(number): name for number, name in pairs}
        is_one_to_one = len(pairs) == len(names) == len(set(names.values())) and all(names.values())
        # Where no value repeats, any two columns would match.
        return names if is_one_to_one and len(pairs) < numbers.counts.total() else {}


def columns_of(records: Sequence[Record]) -> list[Column]:
    """Return the columns that any of these records has, in the order of the file."""
    names = {column_key(name): name for record in reversed(records) for name in record.fields}
    keyed = [{column_key(name): cell for name, cell in record.fields.items()} for record in records]
    keys = dict.fromkeys(key for fields in keyed for key in fields)
    return [Column(names[key], [fields.get(key) for fields in keyed]) for key in keys]


def find_column(columns: Iterable[Column], keys: Collection[str]) -> Column | None:
    """Return the column that has the first of these keys, or None."""
    by_key = {column.key: column for column in columns}
    return next((by_key[key] for key in keys if key in by_key), None)


def read_indicator(cell: Any) -> bool | None:
    """Return whether a cell says yes, or None if it says neither yes nor no. A blank says no."""
    text = _cell_text(cell)
    return _INDICATOR_VALUES.get(whole_value(text) or text.casefold())


def _cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or is_nan(cell) or isinstance(cell, dict | bytes):
        return ""
    with suppress(BadRow):
        return as_text(cell)
    return ""


def _count_words(text: str) -> int:
    start = text[:_CHARS_FOR_WORDS]
    return sum(bool(_LETTER.search(word)) for word in start.split()) + len(_UNSPACED_WORD.findall(start))
