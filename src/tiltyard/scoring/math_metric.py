"""The `math` metric: is an answer mathematically equal to a reference?

Plain numbers are compared here, exactly. Anything else goes to math-verify, in `math_symbolic.py`.
"""

import re

from tiltyard.contestants.thinking import after_thinking
from tiltyard.scoring.numbers import final_number, normalise_numbers
from tiltyard.scoring.reading import final_answer, inside_answer_tags
from tiltyard.scoring.subprocesses import SubprocessFailed, call_with_limits

TIMEOUT_SECONDS = 5

_PLAIN_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_MATH_MARKUP = re.compile(r"\\[a-zA-Z(\[]|[\^√]")
# A word, a second line, delimiters around a formula, or Markdown's bold: each shows that a text is not all formula.
_PROSE = re.compile(r"(?<![\\{\w])[^\W\d]{2}(?:[^\W\d]|:| \w)|[\n$]|\\[(\[]|\*\*")
_WORD = re.compile(r"(?<![\\{])\b[A-Za-z]{3,} ")
_SUM_OR_TUPLE = re.compile(r"\w ?\+|^[(\[].*[)\]]$")
_HASHES_ON_LAST_LINE = re.compile(r"####[ \t]*\S[^\n]*\s*$")


def math_matches(answer: str, reference: str, seconds: int = TIMEOUT_SECONDS) -> float | None:
    """Return 1 if the answer equals the reference, 0 if it does not, or None if it holds nothing to compare.

    math-verify gives up on a parse or a comparison after `seconds`. It cannot interrupt arithmetic on a number such as
    1E999999999, so it runs in a child process, which is ended after twice that time.
    """
    # This is read before the numbers are normalised, which writes a superscript as markup.
    has_markup = bool(_MATH_MARKUP.search(final_answer(answer)))
    expected = math_reference(normalise_numbers(reference)) or ""
    answer = normalise_numbers(answer)
    boxed = last_boxed(answer)
    formula = _as_formula(answer)

    if boxed:
        is_plain_number = bool(_PLAIN_NUMBER.fullmatch(boxed))
    else:
        is_plain_number = not has_markup and not _is_sum_or_tuple(formula)
    if is_plain_number and _PLAIN_NUMBER.fullmatch(expected):
        value = final_number(boxed or answer)
        return None if value is None else float(value == final_number(expected))

    if not boxed and _HASHES_ON_LAST_LINE.search(answer):
        boxed = _without_dollars(_after_hashes(answer))
    if _without_dollars(boxed or answer) == expected:
        return 1.0
    function = "tiltyard.scoring.math_symbolic:equivalent"
    try:
        equal = call_with_limits(function, answer, boxed, formula, expected, seconds, seconds=2 * seconds)
    except SubprocessFailed:
        return 0.0
    return None if equal is None else float(equal)


def math_reference(solution: str) -> str | None:
    """Return the answer within a reference: MATH's last box, what follows GSM8K's ####, or else all of it.

    It keeps its spelling, since the built-in providers put it in rows that stored runs have hashed.
    """
    solution = inside_answer_tags(after_thinking(solution))
    answer = _without_dollars(last_boxed(solution) or _after_hashes(solution))
    is_unmarked = answer == _without_dollars(solution)
    if is_unmarked and len(_WORD.findall(answer)) > 1:
        # The solution is in words, so its final number is its answer.
        number = final_number(answer)
        return None if number is None else str(number)
    return answer or None


def last_boxed(text: str) -> str | None:
    """Return what the last LaTeX box in a text holds, or None if there is no box or it is never closed."""
    _, command, rest = text.rpartition("\\boxed")
    if not command:
        return None
    rest = rest.lstrip()
    if not rest.startswith("{"):  # As in `\boxed 5`.
        return re.split(r"[$\s]", rest)[0] or None
    depth = 0
    # An escaped character is matched too, so that `\{` is not counted as a brace.
    for match in re.finditer(r"\\.|[{}]", rest):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[1 : match.start()]
    return None


def _after_hashes(text: str) -> str:
    """Return what follows the last ####, or all of a text that has none."""
    return text.rpartition("####")[2]


def _without_dollars(text: str) -> str:
    return text.strip().strip("$")


def _as_formula(answer: str) -> str | None:
    """Return an answer with no words as a formula, or else None. math-verify finds LaTeX only between delimiters."""
    formula = answer.strip().removesuffix(".").strip("$")
    return None if _PROSE.search(formula) else formula


def _is_sum_or_tuple(formula: str | None) -> bool:
    """Return whether a formula is one whose last number is not its value."""
    if not formula or "=" in formula:
        return False
    return bool(_SUM_OR_TUPLE.search(formula))
