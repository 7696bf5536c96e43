"""A fixed set of labels: where it comes from, and when two spellings are one label."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.label_files import LABELS_USAGE, labels_in_file
from tiltyard.data.rows.messages import BadRow, as_text

MAX_LABELS = 10_000
# What may stand between a label's words. A hyphen counts only between letters, so that A- differs from A.
_WORD_SEPARATORS = re.compile(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])")
_QUOTES_AND_EMPHASIS = "\"'`*\u201c\u201d\u2018\u2019"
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


def label_key(text: str) -> str:
    """Return the form of a label that all its spellings share.

    `card_arrival` and `"Card arrival."` are one label, and so are `1`, `1.0` and `true`. `C` and `C++` are two, and so
    are `1.5` and `15`.
    """
    folded = unicodedata.normalize("NFKC", text).casefold().strip()
    # A final full stop may stand outside the quotes or inside them.
    unquoted = folded.removesuffix(".").strip(_QUOTES_AND_EMPHASIS).removesuffix(".")
    return whole_value(unquoted) or _WORD_SEPARATORS.sub(" ", unquoted).strip() or folded


def listed_labels(answer: str) -> list[str] | None:
    """Return the labels in an answer that is a JSON list of texts or whole numbers, and None for any other answer."""
    if not answer.lstrip().startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        labels = json.loads(answer)
        if isinstance(labels, list) and all(isinstance(label, str) or whole_value(str(label)) for label in labels):
            return list(map(str, labels))
    return None


def read_labels(source: Any, answers: Iterable[str]) -> tuple[str, ...]:
    """Return the labels in `source`, which is a file, a list, or `auto` for the distinct ones among `answers`.

    Where a label has several spellings, the most common one is kept.
    """
    if isinstance(source, str) and source.strip().lower() == "auto":
        where = "--labels auto: the data"
        values = sorted(answers)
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
    label_by_key: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        label_by_key.setdefault(label_key(spelling), spelling)
    labels = []
    variants = []
    for spelling in counts:
        if label_by_key[label_key(spelling)] == spelling:
            labels.append(spelling)
        else:
            variants.append(spelling)

    if variants:
        label = label_by_key[label_key(variants[0])]
        say(f"Note: {variants[0]!r} is read as the label {label!r}, as is any such spelling.")
    if not 2 <= len(labels) <= MAX_LABELS:
        raise TiltyardError(
            f"{where} has {len(labels):,} distinct labels, and needs 2 to {MAX_LABELS:,}. "
            "Name the column of labels with --answer-column, or list them in a file."
        )
    return tuple(labels)
