"""A fixed set of labels: where it comes from, and when two spellings are one label."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.label_files import LABELS_USAGE, labels_in_file
from tiltyard.data.answers.unicode_forms import normalise_unicode
from tiltyard.data.rows.messages import BadRow, as_text

MAX_LABELS = 10_000
# What may stand between a label's words. A hyphen counts only between letters, so that A- differs from A.
_WORD_SEPARATORS = re.compile(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])")
# Quotes and emphasis, each with the mark that closes it. They count only in pairs, so that A* differs from A.
_CLOSING_MARKS = {'"': '"', "'": "'", "`": "`", "*": "*", "\u201c": "\u201d", "\u2018": "\u2019"}
# A spelling is frequent if it occurs this often, and has a share of the count of its label's commonest spelling. The
# share is higher for a word, in which another capital is more likely a slip than it is in a symbol.
_FREQUENT_COUNT = 3
_FREQUENT_SHARE_OF_SYMBOL = 0.02
_FREQUENT_SHARE_OF_WORD = 0.2
_MAX_SYMBOL_CHARS = 2
# A whole number, perhaps written as a float. One with leading zeros, such as 007, is a code and no number.
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)(?:\.0+)?")
_TRUTH_VALUES = {"true": "1", "false": "0"}


def whole_value(text: str) -> str | None:
    """Return the one spelling of a text that is a whole number or a truth value: `1.0` and `True` both give `1`.

    Tables change these spellings unasked, as pandas does once a cell is blank. Any other text gives None, so the
    sections `2.1` and `2.10` stay apart.
    """
    text = text.strip()
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else _TRUTH_VALUES.get(text.lower())


def label_key(text: str, cased: Collection[str] = ()) -> str:
    """Return the form of a label that all its spellings share.

    `card_arrival` and `"Card arrival."` are one label, and so are `1`, `1.0` and `true`. `C` and `C++` are two, and so
    are `1.5` and `15`. Letter case counts only for the keys in `cased`, such as `mw` where `mW` and `MW` are labels.
    """
    spelling = _plain_spelling(text)
    key = spelling.casefold()
    return spelling if key in cased else key


def _plain_spelling(text: str) -> str:
    """Return a label in its own letter case, without the marks that never tell two labels apart."""
    text = normalise_unicode(text).strip()
    # A final full stop may stand outside the quotes or inside them.
    quoted = text.removesuffix(".")
    pairs = 0
    while 2 * pairs + 2 < len(quoted) and _CLOSING_MARKS.get(quoted[pairs]) == quoted[-1 - pairs]:
        pairs += 1
    unquoted = quoted[pairs : len(quoted) - pairs].removesuffix(".")
    return whole_value(unquoted) or _WORD_SEPARATORS.sub(" ", unquoted).strip() or text


def cased_in_list(labels: Iterable[str]) -> set[str]:
    """Return the keys that a list of distinct labels has in several letter cases."""
    return {key for key, counts in _counts_by_key(labels).items() if len(counts) > 1}


def cased_in_data(answers: Iterable[str]) -> set[str]:
    """Return the keys that are frequent among `answers` in several letter cases, each of which is then a label.

    Where most labels vary as `Yes` and `yes` do, that is the habit of those who wrote them, and means nothing.
    """
    counts_by_key = _counts_by_key(answers)
    ordinary = {key for key, counts in counts_by_key.items() if len(counts) > 1 and all(map(_has_usual_case, counts))}
    words = ordinary & _words_in_usual_cases(counts_by_key)
    is_habit = bool(words) and len(ordinary) > max(1, len(counts_by_key) / 2)

    cased = set()
    for key, counts in counts_by_key.items():
        if is_habit and key in ordinary:
            continue
        share = _FREQUENT_SHARE_OF_WORD if key in words else _FREQUENT_SHARE_OF_SYMBOL
        least = max(_FREQUENT_COUNT, share * max(counts.values()))
        if sum(count >= least for count in counts.values()) > 1:
            cased.add(key)
    return cased


def _counts_by_key(texts: Iterable[str]) -> dict[str, Counter[str]]:
    """Return, for each label's key, how often it is written in each letter case."""
    counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in Counter(texts).items():
        if spelling := _plain_spelling(text):
            counts_by_key[spelling.casefold()][spelling] += count
    return counts_by_key


def _words_in_usual_cases(counts_by_key: dict[str, Counter[str]]) -> set[str]:
    """Return the keys of the labels that are no symbols. `Mm` is one by its length, and `mPa` by its capital."""
    return {
        key
        for key, counts in counts_by_key.items()
        if len(key) > _MAX_SYMBOL_CHARS and all(map(_has_usual_case, counts))
    }


def _has_usual_case(spelling: str) -> bool:
    return spelling in (spelling.lower(), spelling.upper(), spelling.capitalize(), spelling.title())


def listed_labels(answer: str) -> list[str] | None:
    """Return the labels in an answer that is a JSON list of texts or whole numbers, and None for any other answer."""
    if not answer.lstrip().startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        labels = json.loads(answer)
        if isinstance(labels, list) and all(isinstance(label, str) or whole_value(str(label)) for label in labels):
            return list(map(str, labels))
    return None


def read_labels(source: Any, answers: Iterable[str], fewest: int = 2) -> tuple[str, ...]:
    """Return the labels in `source`, which is a file, a list, or `auto` for the distinct ones among `answers`.

    Where a label has several spellings, the most common one is kept.
    """
    answers = sorted(answers)
    if isinstance(source, str) and source.strip().lower() == "auto":
        where = "--labels auto: the data"
        values = answers
    elif isinstance(source, str | Path):
        where = str(source)
        values = labels_in_file(Path(source).expanduser())
    elif isinstance(source, list | tuple) and not any(isinstance(value, list | dict) for value in source):
        where = "labels"
        values = list(source)
    else:
        raise TiltyardError(LABELS_USAGE)
    try:
        spellings = [as_text(value).strip() for value in values]
    except BadRow as error:
        raise TiltyardError(f"{where}: {error}") from error

    counts = Counter(spelling for spelling in spellings if spelling)
    cased = cased_in_data(answers)
    if isinstance(source, list | tuple):
        cased |= cased_in_list(counts)
    elif values is not answers:
        # A file that is kept by hand may repeat a word with another capital. Only the data can show that it is meant.
        cased |= cased_in_list(counts) - _words_in_usual_cases(_counts_by_key(counts))
    label_by_key: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        label_by_key.setdefault(label_key(spelling, cased), spelling)
    labels = []
    variants = []
    for spelling in counts:
        if label_by_key[label_key(spelling, cased)] == spelling:
            labels.append(spelling)
        else:
            variants.append(spelling)

    if variants:
        label = label_by_key[label_key(variants[0], cased)]
        say(f"Note: {variants[0]!r} is read as the label {label!r}, as is any such spelling.")
    if values is answers and cased:
        first, second, *_ = (label for label in labels if label_key(label) == min(cased))
        say(f"Note: {first!r} and {second!r} are both frequent, so they are two labels. If not, spell them alike.")
    if not fewest <= len(labels) <= MAX_LABELS:
        raise TiltyardError(
            f"{where} has {len(labels):,} distinct labels, and needs {fewest} to {MAX_LABELS:,}. "
            "Name the column of labels with --answer-column, or list them in a file."
        )
    return tuple(labels)
