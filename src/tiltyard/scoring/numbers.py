"""Find the number that a text gives as its answer."""

import re
import unicodedata
from fractions import Fraction

from tiltyard.scoring.reading import stated

_DIGITS = r"(?:\d{1,3}(?:,\d{3}(?!\d)){1,60}|\d\d?(?:,\d\d){1,9},\d{3}(?!\d)|\d{1,100})"
# A minus counts only where it cannot be a dash or a subtraction.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)%.-])-)?[$€£]?(?P<top>{_DIGITS}(?:\.\d{{1,100}})?|(?<![\w.])\.\d{{1,100}})"
    rf"(?:(?P<tens>[eE][+-]?\d{{1,2}})\b|(?:/(?P<bottom>[1-9]\d{{0,99}})|\^(?P<power>-?\d{{1,2}}))(?!\.?\d))?"
)
_MARKS = (r"^####(?= *[-$€£]*\d)|(?<= )####", r"\\boxed\{", r"(?i)\banswer(?: is\b|\**:)")

_THOUSANDS = re.compile(r"(?<=\d)(?:[\u00a0\u2009\u202f'\u2019]|\\[,; ]|,\\! ?|\{,\})(?=\d{3}(?!\d))")
# With plain spaces, 100 200 may be two numbers. It is one if it is the whole answer, or a group starts with 0.
_SPACED = re.compile(
    r"(?:\A\s*|\\boxed\{)-?[1-9]\d{0,2}(?: \d{3})+(?=(?:\.\d*)?\s*(?:\Z|\}))"
    r"|(?<![\w.,])[1-9]\d{0,2}(?: \d{3}){0,9} 0\d\d(?: \d{3})*(?!\d)"
)
_RAISED = "⁰¹²³⁴-⁹"
_VULGAR = re.compile(rf"(?P<after>(?<=\d))?(?:[¼-¾⅐-⅞]|[{_RAISED}]{{1,9}}[/\u2044][₀-₉]+)")
_ARGUMENT = rf" ?(\d|\{{ ?-?{_DIGITS}(?:\.\d{{1,100}})? ?\}})"
_FRAC = re.compile(rf"(-?)\\[dt]?frac{_ARGUMENT}{_ARGUMENT}")
_MIXED = re.compile(
    rf"(?<![\d.^_/])(?<!\d,)({_DIGITS})"
    rf"(?: {{1,3}}(\d{{1,9}})/(\d{{1,9}})(?![./]?\d)|(?:[ ~]|\\[,;! ]){{0,3}}\\[dt]?frac{_ARGUMENT}{_ARGUMENT})"
)


def final_number(text: str) -> Fraction | None:
    """The number that is marked as the answer, however much text follows it; failing that, the last one."""
    text = _FRAC.sub(_as_ratio, plainly(text).replace("\\$", "$"))
    text = re.sub(r"\^\{(-?\d+)\}", r"^\1", text)
    text = re.sub(r"(?<=\d) ?(?:[\u00d7x*·]|\\times|\\cdot) ?10\^(?=-?\d\d?\b)", "e", text)
    text = re.sub(r"(?<=[^\W\d]|\})\^-?\d+", " ", text)  # The power of a unit is no number of its own.
    for mark in _MARKS:
        if ends := [found.end() for found in re.finditer(mark, text, re.MULTILINE)]:
            line = text[ends[-1] :].lstrip().partition("\n")[0]
            sentence = re.split(r"\.\s|\}", line)[0]
            if found := _NUMBER.search(sentence.rpartition("=")[2]):
                return _value(found)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def plainly(text: str) -> str:
    """The stated answer with its numbers in ASCII: thousands joined, powers after a ^, mixed numbers as fractions."""
    text = stated(_THOUSANDS.sub("", text)).replace("\u2212", "-").replace("\u066b", ".")
    text = re.sub(r"\u2013(?=\d)", "-", text)
    text = _SPACED.sub(lambda found: found[0].replace(" ", ""), text)
    text = _VULGAR.sub(lambda found: " " * (found["after"] is not None) + _flat(found[0]), text).replace("\u2044", "/")
    text = re.sub(f"⁻?[{_RAISED}ⁿ]+", lambda found: f"^{{{_flat(found[0])}}}", text)
    return _MIXED.sub(_improper, text)


def _flat(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def _improper(found: re.Match[str]) -> str:
    whole, top, bottom = (Fraction(part.strip("{ }").replace(",", "")) for part in found.groups() if part)
    if not 0 < top < bottom or top % 1 or bottom % 1:
        return found[0]
    return f"{whole * bottom + top}/{bottom}" if found[2] else f"\\frac{{{whole * bottom + top}}}{{{bottom}}}"


def _as_ratio(found: re.Match[str]) -> str:
    top, bottom = (Fraction(part.strip("{ }").replace(",", "")) for part in found.groups()[1:])
    return f" {(-top if found[1] else top) / bottom}" if bottom else found[0]


def _value(found: re.Match[str]) -> Fraction | None:
    size = Fraction(found["top"].replace(",", "")[:200] + (found["tens"] or "")) / int(found["bottom"] or 1)
    power = int(found["power"] or 1)
    if (power < 0 and not size) or abs(power) * len(str(size)) > 1000:
        return None
    return size**power * (-1 if found["sign"] else 1)
