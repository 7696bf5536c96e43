"""Read scores, which are numbers on any scale, as spreadsheets store them and as models write them.

One spelling has two meanings: `1,250` is 1250 in English and 1.25 in German. A column's other cells settle which.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import regex

_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")
# Spaces and apostrophes between groups of three digits.
_GROUP_GAP = re.compile(r"(?<=\d)[ \u00a0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
_UNITS = regex.compile(r"\s*[\p{Sc}%]\s*")
_WITH_POINT = re.compile(r"[+-]?(?:(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d+)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
_WITH_COMMA = re.compile(r"[+-]?(?:(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?|,\d+)(?:[eE][+-]?\d+)?")

_NUMBER = r"(?:(?<![\w.,-])-)?[$€£]?(?<![\w.,])(?:\d[\d.,]{0,40}\d|\d|\.\d{1,40})(?:[eE][+-]?\d{1,3})?"
# Numbers that are no answer: the scale, as in "4/5" or "4 on a scale of 1 to 5", and names, such as a pair's texts'.
_NOT_AN_ANSWER = re.compile(
    rf"(?:/ ?|\bout of ){_NUMBER}|{_NUMBER} ?(?:-|\bto\b) ?{_NUMBER}|\bbetween {_NUMBER} and {_NUMBER}|"
    r"\btext [12]\b|\bGPT-[\d.]+",
    re.IGNORECASE,
)
_MARKED_NUMBER = re.compile(rf"\b(?:score|rating|answer)[\"*]{{0,2}}(?: is|:)[ *\"]{{0,4}}({_NUMBER})", re.IGNORECASE)
_NUMBER_ON_FIRST_LINE = re.compile(rf"[\s*]*({_NUMBER})[ *.]*\n")


def read_score(text: str, decimal_comma: bool = False) -> float | None:
    """Return the number that a text consists of, or None. A currency or percent sign is ignored.

    `decimal_comma` decides only a spelling that could be either, such as `1,250` or `1.250`.
    """
    with_point, with_comma = _readings(text)
    if with_point is None or (decimal_comma and with_comma is not None):
        return with_comma
    return with_point


def read_scores(cells: Sequence[str]) -> list[float | None]:
    """Return the number in each cell of a column, or None for a cell that holds none."""
    decimal_comma = has_decimal_commas(cells)
    return [read_score(cell, decimal_comma) for cell in cells]


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Return whether more cells of a column can be read only with a decimal comma than only with a decimal point."""
    readings = [_readings(cell) for cell in cells]
    return sum(with_point is None for with_point, _ in readings) > sum(with_comma is None for _, with_comma in readings)


def score_in_answer(answer: str) -> float | None:
    """Return the score that an answer gives, or None if it gives none or several.

    A model that is not bound to a number often dresses it, as in `Score: 4/5` or `{"score": 4, "reason": "..."}`.
    """
    answer = answer.rpartition("</think>")[2]
    bare = read_score(answer)
    if bare is not None:
        return bare
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return read_score(str(json.loads(answer)["score"]))
    text = _NOT_AN_ANSWER.sub("", answer.translate(_MINUS_SIGNS))
    spellings = _MARKED_NUMBER.findall(text)[-1:]
    if not spellings:
        first_line = _NUMBER_ON_FIRST_LINE.match(text)
        spellings = [first_line[1]] if first_line else re.findall(_NUMBER, text)
    scores = set(map(read_score, spellings))
    return scores.pop() if len(scores) == 1 else None


def spell_score(score: float, digits: int = 12) -> str:
    """Return a score as a JSON number with at most that many significant digits. A whole number has no point."""
    return repr(float(f"{score:.{digits}g}") + 0.0).removesuffix(".0")


def unambiguous(spelling: str) -> str:
    """Return 1.2340 for 1.234, which a reader of decimal commas would take for 1234, and any other number as it is."""
    return spelling if read_score(spelling, decimal_comma=True) == float(spelling) else f"{spelling}0"


def _readings(text: str) -> tuple[float | None, float | None]:
    """Return a text's value with a decimal point and with a decimal comma. Each is None if it is not so spelt."""
    digits = _GROUP_GAP.sub("", _UNITS.sub("", text.strip().translate(_MINUS_SIGNS)))
    with_point = _finite(digits.replace(",", "")) if _WITH_POINT.fullmatch(digits) else None
    with_comma = _finite(digits.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(digits) else None
    return with_point, with_comma


def _finite(digits: str) -> float | None:
    value = float(digits)
    return value if math.isfinite(value) else None
