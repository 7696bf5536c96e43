"""The built-in metrics that compare an answer with a reference.

Each is a function of two texts. It returns a score from 0 to 1, where higher is better, or None for an answer that it
cannot parse. To add one, write the function and give it a line in `METRICS`, at the end of this file.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import regex

from tiltyard.data.answers.labels import label_key, listed_labels, whole_value
from tiltyard.scoring.json_metrics import fields, parse_json, same_json, without_prose
from tiltyard.scoring.label_reader import LabelReader
from tiltyard.scoring.math_metric import math_matches, math_reference
from tiltyard.scoring.numbers import final_number
from tiltyard.scoring.reading import final_answer, fold_case

Metric = Callable[[str, str], float | None]

# A combining mark, such as a vowel sign, is part of its word. The `re` module takes it for a gap.
_LETTER = r"\p{L}\p{M}\p{N}_"
_CHINESE_OR_JAPANESE = r"\u3040-\u9fff\U00020000-\U0003ffff"
# A word is one Chinese or Japanese character, or a run of other letters.
_WORD = regex.compile(rf"(?V1)[{_CHINESE_OR_JAPANESE}]\p{{M}}*|[[{_LETTER}]--[{_CHINESE_OR_JAPANESE}]]+")
# A letter of a script that puts spaces around its words. Chinese, Japanese, Thai, Lao, Tibetan, Burmese and Khmer have
# none, and Korean joins particles to its words.
_SPACED_LETTER = rf"[[{_LETTER}]--[{_CHINESE_OR_JAPANESE}\u0e00-\u109f\u1780-\u17ff\uac00-\ud7af]]"
_INSIDE_A_WORD = regex.compile(
    rf"(?V1)(?<={_SPACED_LETTER}){_SPACED_LETTER}"  # Between two letters,
    r"|(?<=\S)\p{M}"  # before a combining mark,
    r"|(?<=\d)[.,]\d|(?<=\d[.,])\d"  # or on either side of a number's point or comma.
)


def exact(answer: str, reference: str) -> float:
    """Return 1 if the answer is the reference, apart from spacing."""
    return float(final_answer(answer).split() == final_answer(reference).split() or _same_value(answer, reference))


def _same_value(answer: str, reference: str) -> bool:
    """Return whether both are one whole number or truth value and nothing else, as `1.0` and `1` are."""
    value = whole_value(final_answer(answer))
    return value is not None and value == whole_value(final_answer(reference))


def contains(answer: str, reference: str) -> float:
    """Return 1 if the answer holds the reference, in any case. Only whole words count, so 120 does not contain 12."""
    if _same_value(answer, reference):
        return 1.0
    text = _searchable(answer)
    phrase = _searchable(reference)
    if not phrase:
        return 0.0
    start = text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        if not _INSIDE_A_WORD.match(text, start) and not _INSIDE_A_WORD.match(text, end):
            return 1.0
        start = text.find(phrase, start + 1)
    return 0.0


def _searchable(text: str) -> str:
    """Return the final answer with its case folded, and single spaces between its words."""
    return " ".join(fold_case(final_answer(text)).split())


def f1(answer: str, reference: str) -> float:
    """Return the F1 score of the two texts' words, in any case. Two texts with no words are compared exactly."""
    if _same_value(answer, reference):
        return 1.0
    answer_words = _count_words(answer)
    reference_words = _count_words(reference)
    total = answer_words.total() + reference_words.total()
    if not total:
        return exact(answer, reference)
    shared = (answer_words & reference_words).total()
    return 2 * shared / total


def _count_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(fold_case(final_answer(text))))


def number(answer: str, reference: str) -> float | None:
    """Return 1 if the final numbers are equal, or None if the answer has no number."""
    value = final_number(answer)
    if value is None:
        return None
    return float(value == final_number(reference))


def label(answer: str, reference: str) -> float:
    """Return 1 if the two name the same label. A duel knows all its labels, and reads with those: see `for_rows`."""
    return LabelReader(labels=[reference]).matches(answer, reference)


def set_f1(answer: str, reference: str) -> float | None:
    """Return the F1 between two JSON lists of labels, in any order. Two empty lists score 1."""
    given = _label_set(without_prose(final_answer(answer)))
    true = _label_set(reference)
    if given is None or true is None:
        return None
    return 2 * len(given & true) / (len(given) + len(true)) if given or true else 1.0


def _label_set(text: str) -> set[str] | None:
    listed = listed_labels(final_answer(text))
    return None if listed is None else set(map(label_key, listed))


def answered(answer: str, reference: str) -> float:
    """Return 1 if there is any answer at all. The reference is not read."""
    return float(_nonempty(answer) is not None)


def _nonempty(text: str) -> str | None:
    """Return the final answer in a text, or None if that is blank."""
    return final_answer(text).strip() or None


def best_of(metric: Metric, answer: str, reference: str, alternatives: list[str]) -> float | None:
    """Return the best score over the reference and the alternatives that it lists, or None if there is no score.

    An answer that is the very list is right too.
    """
    if alternatives and parse_json(answer) is not None and same_json(answer, reference):
        return 1.0
    if alternatives and metric is f1:
        # The words of all the alternatives together are no answer, though f1 could not tell them from the list.
        reference_score: float | None = exact(answer, reference)
    else:
        reference_score = metric(answer, reference)
    scores = [reference_score, *(metric(answer, alternative) for alternative in alternatives)]
    return max((score for score in scores if score is not None), default=None)


# Each entry is (the metric, a parser of references). The parser gives None for a reference that the metric cannot use,
# and such a row is dropped and counted.
METRICS: dict[str, tuple[Metric, Callable[[str], Any]]] = {
    "exact": (exact, _nonempty),
    "contains": (contains, _nonempty),
    "f1": (f1, _nonempty),
    "number": (number, final_number),
    "math": (math_matches, math_reference),
    "label": (label, _nonempty),
    "set-f1": (set_f1, _label_set),
    "json": (same_json, parse_json),
    "fields": (fields, parse_json),
    "answered": (answered, str),
}
