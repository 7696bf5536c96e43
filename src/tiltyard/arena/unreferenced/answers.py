"""Tell whether two answers are the same, and which labels an answer gives, with no reference to go by.

Two answers that are wrongly taken to be the same hide a loss, and two that are wrongly told apart cost one choice. So
only differences that never matter are ignored.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.answers.labels import cased_in_data, label_key, listed_labels
from tiltyard.scoring.reading import extract_code

_LONGEST_LABEL = 100
# Answers are labels if this share of them are short, and come up more than once.
_SHARE_REPEATED = 0.8
_SHARE_OF_ONE_LENGTH = 0.8
_SPAN_KEYS = ("start", "end", "label")


class AnswerReader:
    """Reads the answers of one duel. What kind they are is told from all of both sides' `answers`."""

    def __init__(self, answers: Sequence[str]) -> None:
        texts = [text for text in map(stated_answer, answers) if text]
        short = [text for text in texts if len(text) <= _LONGEST_LABEL and "\n" not in text and json_in(text) is None]
        tag_lists = [listed_labels(text) for text in texts]
        tags = [tag for tag_list in tag_lists for tag in tag_list or ()]
        self._cased = cased_in_data([*short, *tags])
        self.are_labels = self._count_repeated(short) > _SHARE_REPEATED * len(texts)
        # A list of numbers is a result, whose order counts.
        self._are_tags = self._count_repeated(tags) > _SHARE_REPEATED * len(tags) and not all(map(str.isdigit, tags))
        # Texts differ in their number of tags. Lists that nearly all have one length may be rankings.
        lengths = Counter(len(tag_list) for tag_list in tag_lists if tag_list is not None)
        self._may_be_rankings = any(
            length > 1 and count > _SHARE_OF_ONE_LENGTH * lengths.total() for length, count in lengths.items()
        )

        self._spellings: dict[str, str] = {}
        for text, _ in Counter([*short, *tags]).most_common():
            self._spellings.setdefault(label_key(text, self._cased), text)

    def key(self, answer: str) -> str:
        """Return a text that is equal for two answers if they say the same."""
        text = stated_answer(answer)
        value = json_in(text)
        if value is None:
            return self._label(text) if self.are_labels else "\n".join(line.rstrip() for line in text.splitlines())
        if spans := spans_in(text):
            value = spans
        elif self._are_tags and (listed := listed_labels(text)):
            value = list(map(self._label, listed)) if self._may_be_rankings else self.labels(answer)
        return json.dumps(value, sort_keys=True)

    def labels(self, answer: str) -> list[str]:
        """Return an answer's label, its tags or the kinds of its spans, each in its commonest spelling."""
        text = stated_answer(answer)
        if self.are_labels and text:
            return [self._label(text)]
        if spans := spans_in(text):
            return sorted({label for _, _, label in spans})
        return sorted(set(map(self._label, listed_labels(text) or ()))) if self._are_tags else []

    def _label(self, text: str) -> str:
        return self._spellings.get(label_key(text, self._cased), text)

    def _count_repeated(self, texts: Sequence[str]) -> int:
        counts = Counter(label_key(text, self._cased) for text in texts)
        return sum(count for count in counts.values() if count > 1)


def stated_answer(output: str) -> str:
    """Return what a side wrote, without its reasoning."""
    return after_thinking(output).strip()


def json_in(text: str) -> Any:
    """Return the object or list that a text is, bare or as one code block, or else None."""
    if text.startswith("```") and text.endswith("```") and text.count("```") == 2:
        text = extract_code(text).strip()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return None


def spans_in(text: str) -> list[tuple[int, int, str]] | None:
    """Return the start, end and label of each span, in order, if a text is a JSON list of spans."""
    value = json_in(text)
    if not isinstance(value, list):
        return None
    spans = []
    for span in value:
        if not (isinstance(span, dict) and span.keys() <= {*_SPAN_KEYS, "text", "confidence"}):
            return None
        start, end, label = map(span.get, _SPAN_KEYS)
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(label, str)):
            return None
        spans.append((start, end, label))
    return sorted(spans)
