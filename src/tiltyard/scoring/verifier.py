"""Is an answer mathematically equal to a reference? Plain numbers are compared here; math-verify does the rest."""

import re

from tiltyard.generation.thinking import after_thinking
from tiltyard.scoring.numbers import final_number, plainly
from tiltyard.scoring.reading import stated, within_tags
from tiltyard.scoring.subprocesses import CallFailed, call_with_limits

SECONDS = 5
_PLAIN = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_MARKED_UP = re.compile(r"\\[a-zA-Z(\[]|[\^√]")
_PROSE = re.compile(r"(?<![\\{\w])[^\W\d]{2}(?:[^\W\d]|:| \w)|[\n$]|\\[(\[]|\*\*")


def last_boxed(text: str) -> str | None:
    start = text.rfind("\\boxed")
    if start < 0:
        return None
    rest = text[start + len("\\boxed") :].lstrip()
    if not rest.startswith("{"):
        return re.split(r"[$\s]", rest)[0] or None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()]
    return None


def math_reference(solution: str) -> str | None:
    """The answer within a reference: what follows GSM8K's ####, MATH's last box, or else all of it.

    It keeps its spelling, since the built-in providers put it in rows that stored runs have hashed.
    """
    solution = within_tags(after_thinking(solution))
    answer = (last_boxed(solution) or solution.rpartition("####")[2]).strip().strip("$")
    if len(re.findall(r"(?<![\\{])\b[A-Za-z]{3,} ", answer)) > 1 and answer == solution.strip().strip("$"):
        number = final_number(answer)  # A solution in words, with no mark on its answer.
        return None if number is None else str(number)
    return answer or None


def math_matches(answer: str, reference: str, seconds: int = SECONDS) -> float | None:
    """1 or 0, or None if the answer holds nothing to compare.

    math-verify gives up on a parse or a comparison after `seconds`. It cannot interrupt arithmetic on a number such as
    1E999999999, so it runs in a child process, which is ended after twice that time.
    """
    marked_up = _MARKED_UP.search(stated(answer))
    gold, answer = math_reference(plainly(reference)) or "", plainly(answer)
    boxed, formula = last_boxed(answer), _formula(answer)
    # The last number of a tuple or a sum is not its value.
    compound = formula and "=" not in formula and re.search(r"\w ?\+|^[(\[].*[)\]]$", formula)
    if _PLAIN.fullmatch(gold) and (_PLAIN.fullmatch(boxed) if boxed else not (marked_up or compound)):
        found = final_number(boxed or answer)
        return None if found is None else float(found == final_number(gold))
    if not boxed and re.search(r"####[ \t]*\S[^\n]*\s*$", answer):
        boxed = answer.rpartition("####")[2].strip().strip("$")
    if (boxed or answer).strip().strip("$") == gold:
        return 1.0
    function = "tiltyard.scoring.math_symbolic:equivalent"
    try:
        equal = call_with_limits(function, answer, boxed, formula, gold, seconds, seconds=2 * seconds)
    except CallFailed:
        return 0.0
    return None if equal is None else float(equal)


def _formula(answer: str) -> str | None:
    """An answer with no words is all formula. math-verify would look only for LaTeX between delimiters."""
    bare = answer.strip().removesuffix(".").strip("$")
    return None if _PROSE.search(bare) else bare
