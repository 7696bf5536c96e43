"""Find the column that holds the text to read, or the two that hold a pair, by what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from tiltyard.data.files.records import column_key
from tiltyard.data.rows import column_names
from tiltyard.data.rows.column_contents import Column, find_column
from tiltyard.data.rows.text_pairs import PAIR_COLUMNS
from tiltyard.data.settings import ReadSettings

_PASSAGES = ("sentence", "passage", "paragraph", "document", "text")
_TITLES = ("subject", "title", "headline")
# The words by which the names of a pair's columns differ, as `sentence_A_en` and `sentence_B_en` do.
_PAIR_WORDS = (("1", "2"), ("a", "b"), ("left", "right"), ("first", "second"))
# These have a part of their own in a row.
_RESERVED = (*column_names.ANSWER, *column_names.SYSTEM, "context", "history", "tools", "functions")


@dataclass
class TextColumns:
    """The columns that a model reads."""

    first: Column
    second: Column | None = None
    """The second text of a pair."""
    title: Column | None = None
    """A subject line, which is put above the first text."""

    def all(self) -> list[Column]:
        """Return those that there are."""
        return [column for column in (self.title, self.first, self.second) if column]


def find_texts(columns: Sequence[Column], settings: ReadSettings) -> TextColumns | None:
    """Return the columns to read, or None if they cannot be told. Flags go first, then usual names, then contents."""
    requested = settings.prompt_column or settings.text_column
    taken = {column_key(name) for name in (settings.answer_column, settings.pair_column) if name}
    free = [column for column in columns if column.key not in taken]
    candidates = text_candidates(free)
    pairs = [] if settings.pair_column else _named_pairs(free, candidates)

    first = find_column(columns, [column_key(requested)]) if requested else None
    if requested and not first:
        return None
    # A column of 0 and 1 that is called `question` marks a tag.
    first = first or find_column([column for column in free if not column.is_indicator], (*column_names.PROMPT, "text"))
    if first:
        return TextColumns(first, next((second for one, second in pairs if one is first), None))
    if len(pairs) == 1:
        return TextColumns(*pairs[0])
    if pairs:
        return None

    title = find_column(candidates, _TITLES) if len(candidates) > 1 else None
    candidates = [column for column in candidates if column is not title]
    named = [column for column in candidates if column_names.is_text_name(column.name)]
    if len(named) == 1 or len(candidates) == 1:
        return TextColumns((named or candidates)[0], title=title)
    return None


def with_passage(texts: TextColumns, columns: Sequence[Column]) -> TextColumns:
    """Return a labelled question as a pair with the one passage among `columns`, if there is one."""
    passages = [column for column in text_candidates(columns) if column.is_prose and column.key in _PASSAGES]
    if texts.first.key in ("question", "query") and not texts.second and len(passages) == 1:
        return TextColumns(texts.first, passages[0])
    return texts


def text_candidates(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that could hold the text: those of prose or named for texts, or else those of any words."""
    possible = [column for column in columns if column.is_strings and not _is_ruled_out_by_name(column)]
    likely = [column for column in possible if column.is_prose or column_names.ends_in_text_word(column.name)]
    return likely or [column for column in possible if 2 * len(column.counts) > column.counts.total()]


def _is_ruled_out_by_name(column: Column) -> bool:
    name = column.name
    is_answer = column_names.is_label_name(name) or column_names.is_tags_name(name) or column.key in column_names.LABEL
    is_about_row = column_names.is_metadata_name(name) or column_names.is_explanation_name(name)
    return is_answer or is_about_row or column_names.is_logged_answer_name(name) or column.key in _RESERVED


def _named_pairs(columns: Sequence[Column], candidates: Sequence[Column]) -> list[tuple[Column, Column]]:
    """Return each two columns whose names make them a pair."""
    by_key = {column.key: column for column in columns}
    for first, second in PAIR_COLUMNS:
        if first in by_key and second in by_key:
            return [(by_key[first], by_key[second])]
    return [(first, second) for first, second in combinations(candidates, 2) if _are_numbered(first, second)]


def _are_numbered(first: Column, second: Column) -> bool:
    first_words = column_names.words_in(first.name)
    second_words = column_names.words_in(second.name)
    if len(first_words) != len(second_words) or first_words[:1] == ["column"]:
        return False
    differences = [words for words in zip(first_words, second_words, strict=True) if words[0] != words[1]]
    return len(differences) == 1 and differences[0] in _PAIR_WORDS
