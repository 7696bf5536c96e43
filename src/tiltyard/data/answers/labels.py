"""A closed set of answers: where it comes from, and when two spellings are one label."""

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
# A hyphen or a full stop tells labels apart only beside a digit, or at an end: A- is not A, nor 1.5 15.
_GAPS = re.compile(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])")


def label_key(text: str) -> str:
    """`card_arrival` and `"Card arrival."` are one label. `C` and `C++` are two."""
    plain = unicodedata.normalize("NFKC", text).casefold().strip()
    bare = plain.removesuffix(".").strip("\"'`*\u201c\u201d\u2018\u2019").removesuffix(".")
    return _GAPS.sub(" ", bare).strip() or plain


def listed_labels(answer: str) -> list[str] | None:
    """Return the labels in an answer that is a JSON list of texts or whole numbers, and None for any other answer."""
    with suppress(ValueError, RecursionError):
        listed = json.loads(answer) if answer.lstrip().startswith("[") else None
        if isinstance(listed, list) and all(isinstance(label, str | int) for label in listed):
            return list(map(str, listed))
    return None


def read_labels(given: Any, answers: Iterable[str]) -> tuple[str, ...]:
    """Return the labels in `given`, which is a file, a list, or `auto` for the distinct ones among `answers`."""
    if isinstance(given, str) and given.strip().lower() == "auto":
        where, spelt = "--labels auto: the data", sorted(answers)
    elif isinstance(given, str | Path):
        where, spelt = str(given), labels_in_file(Path(given).expanduser())
    elif isinstance(given, list | tuple) and not any(isinstance(one, list | dict) for one in given):
        where, spelt = "labels", list(given)
    else:
        raise TiltyardError(LABELS_USAGE)
    try:
        counts = Counter(filter(None, (as_text(one).strip() for one in spelt)))
    except BadRow as error:
        raise TiltyardError(f"{where}: {error}") from error
    usual = {label_key(label): label for label, _ in reversed(counts.most_common())}
    if merged := [label for label in counts if usual[label_key(label)] != label]:
        say(f"Note: {merged[0]!r} is read as the label {usual[label_key(merged[0])]!r}, as is any such spelling.")
    if not 2 <= len(usual) <= MAX_LABELS:
        raise TiltyardError(
            f"{where} has {len(usual):,} distinct labels, and needs 2 to {MAX_LABELS:,}. "
            "Name the column of labels with --answer-column, or list them in a file."
        )
    return tuple(label for label in counts if label not in merged)
