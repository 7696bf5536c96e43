"""Find the number that a text gives as its answer, as an exact fraction.

The many spellings of a number (Unicode, LaTeX, separators of thousands) are first rewritten into one ASCII form, and
then one pattern reads that form. Runs of digits are limited in length, so that no answer can make the reading slow.
"""

import re
import unicodedata
from fractions import Fraction

from tiltyard.scoring.reading import final_answer

_DIGITS = (
    r"(?:\d{1,3}(?:,\d{3}(?!\d)){1,60}"  # 1,250,000
    r"|\d\d?(?:,\d\d){1,9},\d{3}(?!\d)"  # 12,50,000, as in India
    r"|\d{1,100})"  # 1250000
)
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)%.-])-)?"  # A minus counts only where it cannot be a dash or a subtraction.
    r"[$€£]?"
    rf"(?P<decimal>{_DIGITS}(?:\.\d{{1,100}})?|(?<![\w.])\.\d{{1,100}})"  # 12, 1.5 or .5
    r"(?:(?P<exponent>[eE][+-]?\d{1,2})\b"  # Then perhaps e5,
    r"|(?:/(?P<denominator>[1-9]\d{0,99})|\^(?P<power>-?\d{1,2}))(?!\.?\d))?"  # /4 or ^2.
)
# What marks a number as the answer, in order of precedence: GSM8K's ####, a LaTeX box, and words.
_ANSWER_MARKERS = (r"^####(?= *[-$€£]*\d)|(?<= )####", r"\\boxed\{", r"(?i)\banswer(?: is\b|\**:)")

# Thin and no-break spaces, apostrophes, and LaTeX's spaces and commas, between groups of digits.
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:[\u00a0\u2009\u202f'\u2019]|\\[,; ]|,\\! ?|\{,\})(?=\d{3}(?!\d))")
# With plain spaces, 100 200 may be two numbers. It is one if it is the whole answer, or a group starts with 0.
_NUMBER_WITH_SPACES = re.compile(
    r"(?:\A\s*|\\boxed\{)-?[1-9]\d{0,2}(?: \d{3})+(?=(?:\.\d*)?\s*(?:\Z|\}))"
    r"|(?<![\w.,])[1-9]\d{0,2}(?: \d{3}){0,9} 0\d\d(?: \d{3})*(?!\d)"
)
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴-⁹"
_SUPERSCRIPT = re.compile(f"⁻?[{_SUPERSCRIPT_DIGITS}ⁿ]+")
# One character such as ¾, or superscript digits over subscript ones.
_UNICODE_FRACTION = re.compile(rf"(?P<after_digit>(?<=\d))?(?:[¼-¾⅐-⅞]|[{_SUPERSCRIPT_DIGITS}]{{1,9}}[/\u2044][₀-₉]+)")
_LATEX_ARGUMENT = rf" ?(\d|\{{ ?-?{_DIGITS}(?:\.\d{{1,100}})? ?\}})"
_LATEX_FRACTION = re.compile(rf"(-?)\\[dt]?frac{_LATEX_ARGUMENT}{_LATEX_ARGUMENT}")
_MIXED_NUMBER = re.compile(
    rf"(?<![\d.^_/])(?<!\d,)({_DIGITS})"  # The whole part,
    r"(?: {1,3}(?P<plain_numerator>\d{1,9})/(\d{1,9})(?![./]?\d)"  # and then 3/4
    rf"|(?:[ ~]|\\[,;! ]){{0,3}}\\[dt]?frac{_LATEX_ARGUMENT}{_LATEX_ARGUMENT})"  # or \frac{3}{4}.
)
_BRACED_POWER = re.compile(r"\^\{(-?\d+)\}")
_TIMES_TEN_TO_THE = re.compile(r"(?<=\d) ?(?:[\u00d7x*·]|\\times|\\cdot) ?10\^(?=-?\d\d?\b)")
_POWER_OF_A_UNIT = re.compile(r"(?<=[^\W\d]|\})\^-?\d+")

_MINUS_SIGN = "\u2212"
_ARABIC_DECIMAL_POINT = "\u066b"
_FRACTION_SLASH = "\u2044"
_EN_DASH_BEFORE_DIGIT = re.compile(r"\u2013(?=\d)")

_MAX_DECIMAL_CHARS = 200
_MAX_POWER_DIGITS = 1000


def final_number(text: str) -> Fraction | None:
    """Return the number that is marked as the answer, however much text follows it, or else the last number."""
    text = normalise_numbers(text).replace("\\$", "$")
    text = _LATEX_FRACTION.sub(_latex_fraction_as_ratio, text)
    text = _BRACED_POWER.sub(r"^\1", text)
    text = _TIMES_TEN_TO_THE.sub("e", text)
    text = _POWER_OF_A_UNIT.sub(" ", text)  # The 2 of m^2 is no number of its own.

    for marker in _ANSWER_MARKERS:
        marked_number = _number_after(marker, text)
        if marked_number:
            return _evaluate(marked_number)
    numbers = list(_NUMBER.finditer(text))
    return _evaluate(numbers[-1]) if numbers else None


def _number_after(marker: str, text: str) -> re.Match[str] | None:
    """Return the first number in the sentence that follows the last marker, after that sentence's last `=`."""
    marker_ends = [match.end() for match in re.finditer(marker, text, flags=re.MULTILINE)]
    if not marker_ends:
        return None
    rest = text[marker_ends[-1] :].lstrip()
    line = rest.partition("\n")[0]
    sentence = re.split(r"\.\s|\}", line)[0]
    return _NUMBER.search(sentence.rpartition("=")[2])


def _evaluate(number: re.Match[str]) -> Fraction | None:
    """Return the value of a match of `_NUMBER`, or None if it divides by zero or is too large to compute."""
    decimal = number["decimal"].replace(",", "")[:_MAX_DECIMAL_CHARS]
    exponent = number["exponent"] or ""
    magnitude = Fraction(decimal + exponent) / int(number["denominator"] or 1)
    power = int(number["power"] or 1)
    if power < 0 and magnitude == 0:
        return None
    if abs(power) * len(str(magnitude)) > _MAX_POWER_DIGITS:
        return None
    value = magnitude**power
    return -value if number["sign"] else value


def normalise_numbers(text: str) -> str:
    """Return the final answer in a text, with its numbers in ASCII.

    Thousands are joined, a superscript becomes `^{...}`, and a mixed number becomes an improper fraction.
    """
    # Separators go first, because normalising Unicode would turn a thin space into a plain one.
    text = final_answer(_THOUSANDS_SEPARATOR.sub("", text))
    text = text.replace(_MINUS_SIGN, "-").replace(_ARABIC_DECIMAL_POINT, ".")
    text = _EN_DASH_BEFORE_DIGIT.sub("-", text)
    text = _NUMBER_WITH_SPACES.sub(lambda match: match[0].replace(" ", ""), text)
    text = _UNICODE_FRACTION.sub(_spell_out_fraction, text).replace(_FRACTION_SLASH, "/")
    text = _SUPERSCRIPT.sub(lambda match: "^{" + _plain_digits(match[0]) + "}", text)
    return _MIXED_NUMBER.sub(_as_improper_fraction, text)


def _plain_digits(text: str) -> str:
    """Return superscripts, subscripts and one-character fractions in ordinary digits."""
    return unicodedata.normalize("NFKC", text).replace(_MINUS_SIGN, "-")


def _spell_out_fraction(match: re.Match[str]) -> str:
    """Return a Unicode fraction in digits. After a digit it gets a space, so that 3½ is 3 1/2 and not 31/2."""
    space = "" if match["after_digit"] is None else " "
    return space + _plain_digits(match[0])


def _as_improper_fraction(match: re.Match[str]) -> str:
    """Return 2 3/4 as 11/4, in the notation that it had. A match whose fraction is not proper is left as it is."""
    whole, numerator, denominator = (_parse_argument(group) for group in match.groups() if group)
    are_integers = numerator % 1 == 0 and denominator % 1 == 0
    if not (are_integers and 0 < numerator < denominator):
        return match[0]
    numerator += whole * denominator
    if match["plain_numerator"]:
        return f"{numerator}/{denominator}"
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _latex_fraction_as_ratio(match: re.Match[str]) -> str:
    """Return a LaTeX fraction of two numbers as `3/4`, unless it divides by zero."""
    minus = match[1]
    numerator = _parse_argument(match[2])
    denominator = _parse_argument(match[3])
    if denominator == 0:
        return match[0]
    if minus:
        numerator = -numerator
    return f" {numerator / denominator}"


def _parse_argument(text: str) -> Fraction:
    """Return the value of digits that may have commas among them and LaTeX's braces around them."""
    return Fraction(text.strip("{ }").replace(",", ""))
