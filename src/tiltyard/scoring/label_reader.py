"""Tell which label an answer gives, for `label` and the metrics of a whole set.

A model that is not bound to the labels often dresses its answer, as in `Label: refund`. That is read. Labels are never
searched for in free text, where `not spam` or `spam or ham` would score.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tiltyard.data.answers.labels import cased_in_data, cased_in_list, label_key
from tiltyard.data.files.class_names import names_by_number
from tiltyard.data.rows.row import Row
from tiltyard.scoring.json_metrics import without_prose
from tiltyard.scoring.reading import extract_code, final_answer
from tiltyard.scoring.references import listed_tags

# What a label may be called by the answer that gives it.
_FIELD = (
    r"(?:(?:the|my|final|predicted|correct|best)[ _]){0,3}"
    r"(?:labels?|tags?|answer|category|class|classification|intent|sentiment|topic|type|prediction|output|result"
    r"|verdict|decision|grade|rating)"
)
_FIELD_NAME = re.compile(_FIELD, re.IGNORECASE)
# The start of a line such as `Label: a`, `**Final answer:** a` or `The category is a`.
_LEAD_IN = re.compile(rf"[-#* ]{{0,6}}{_FIELD}\*{{0,2}}(?:(?: is| are)? ?:(?:\*\*(?=\s))?| is | are )", re.IGNORECASE)
_TAG_SEPARATORS = re.compile(r"[,;|\n]")
_NO_TAGS = ("", "none", "no tags", "no labels")
_NOT_WORDS = re.compile(r"[\W_]+")


class LabelReader:
    """Reads answers in the light of the labels that are known: the references of `rows`, and any further `labels`."""

    def __init__(self, rows: Sequence[Row] = (), labels: Iterable[str] = ()) -> None:
        references = [final_answer(row.answer) for row in rows]
        labels = [final_answer(label) for label in labels]
        true_labels = [tag for reference in references for tag in listed_tags(reference) or [reference]]
        self._cased = cased_in_data(true_labels) | cased_in_list(labels)
        self._known = {self._key(label) for label in {*references, *labels}}
        self._tags = {self._key(tag) for label in {*references, *labels} for tag in listed_tags(label) or ()}
        self._words_of_known = {key: _words(key) for key in self._known | self._tags}
        self._tag_spellings = {self._key(tag): tag.strip() for tag in reversed(true_labels)}
        self.has_tags = any(listed_tags(reference) is not None for reference in references)
        self._class_names = names_by_number(rows[0].fields, rows[0].answer) if rows else {}

    def matches(self, answer: str, reference: str) -> float:
        """Return 1 if the answer gives the reference's label."""
        return float(self.read(answer) == self.read(reference))

    def read(self, answer: str) -> str:
        """Return a key for the label that an answer gives. Two answers give one label if their keys are equal."""
        text = final_answer(answer)
        key = self._read_bare(text)
        if key in self._known:
            return key
        stated, rest = _stated_label(text)
        stated_key = self._read_bare(stated)
        if rest and self._may_hedge(rest, stated_key):
            return key
        return stated_key

    def read_tags(self, answer: str) -> set[str] | None:
        """Return the tags that an answer gives, as the references spell them, or None if it is no list of tags."""
        text = final_answer(answer)
        stated, _ = _stated_label(text)
        tags = listed_tags(stated)
        if tags is None:
            tags = listed_tags(without_prose(text))
        if tags is None:
            tags = [tag for tag in _TAG_SEPARATORS.split(stated) if tag.strip()]
            if not any(self._key(tag) in self._tag_spellings for tag in tags):
                return set() if self._key(stated) in _NO_TAGS else None
        keys = [self._key(tag) for tag in tags]
        # A list such as [0, 1, 0] marks each tag by its place.
        if self._tags <= {"0", "1"} and set(keys) <= {"0", "1"}:
            return {str(place) for place, key in enumerate(keys) if key == "1"}
        return {self._tag_spellings.get(key, key) for key in keys}

    def _read_bare(self, text: str) -> str:
        """Return the key of a text that holds a label and nothing else."""
        key = self._key(text)
        if key in self._known:
            return key
        if key in self._class_names:
            return self._key(final_answer(self._class_names[key]))
        if self._tags:
            tags = text.split(",")
            if self._tags.issuperset(map(self._key, tags)):
                return self._key(json.dumps(tags))
        return key

    def _may_hedge(self, rest: str, stated_key: str) -> bool:
        """Return whether the rest of an answer names another label, or may do so because no other is known."""
        others = [words for key, words in self._words_of_known.items() if key != stated_key]
        rest_words = _words(rest)
        return not others or any(words in rest_words for words in others)

    def _key(self, text: str) -> str:
        """Return the key of a label or of a list of tags. A list is a set, and a list of one is that label."""
        tags = listed_tags(text)
        if tags is None:
            return label_key(text, self._cased)
        keys = [label_key(tag, self._cased) for tag in tags]
        # A list such as [0, 1, 0] marks each tag by its place, so its order counts.
        if not set(keys) <= {"0", "1"}:
            keys = sorted(set(keys))
        return keys[0] if len(keys) == 1 else json.dumps(keys, ensure_ascii=False)


def _stated_label(text: str) -> tuple[str, str]:
    """Return the part of an answer that states its label, and the rest. With no such part, it is the whole text."""
    with suppress(ValueError, RecursionError):
        record = json.loads(extract_code(text))
        fields = [name for name in record if _FIELD_NAME.fullmatch(name)] if isinstance(record, dict) else []
        if len(fields) == 1:
            value = record.pop(fields[0])
            stated = value if isinstance(value, str) else json.dumps(value)
            # A number beside the label is a confidence, and names no label.
            return stated, " ".join(str(other) for other in record.values() if not isinstance(other, int | float))

    lines = [line.strip() for line in text.splitlines() if line.strip()]
    for index, line in enumerate(lines):
        lead_in = _LEAD_IN.match(line)
        if not lead_in:
            continue
        after = lines[index + 1 :]
        stated = line[lead_in.end() :]
        if line.startswith("**") and lead_in[0].count("**") == 1:  # The whole line is bold.
            stated = stated.removesuffix("**")
        if not stated.strip("* ") and after:  # The label has the next line to itself.
            stated = after.pop(0)
        return stated, " ".join([*lines[:index], *after])
    return text, ""


def _words(text: str) -> str:
    """Return a text's words with a space around each, so that `in` finds only whole words."""
    return f" {_NOT_WORDS.sub(' ', text.casefold()).strip()} "
