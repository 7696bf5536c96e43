"""Compare an answer with a reference by math-verify. `scoring/math_metric.py` calls this in a child process."""

import re
from functools import lru_cache
from typing import Any

from tiltyard.core.errors import require

math_verify = require("math_verify", "math")

_ROOT_SIGN = re.compile(r"√(\d+|\w|\([^()]*\))")


def equivalent(answer: str, boxed: str | None, formula: str | None, reference: str, seconds: int) -> bool | None:
    """Return whether the answer equals the reference, or None if it holds nothing to compare.

    `boxed` is the part of the answer that is marked as final. `formula` is the whole answer, if it has no words.
    """
    expression = boxed or formula
    candidates = _parse(_in_box(expression), seconds) if expression else []
    # The library gives back as text what it cannot parse.
    nothing_parsed = all(isinstance(candidate, str) for candidate in candidates)
    if nothing_parsed and not boxed:
        candidates = _parse(answer, seconds)
    if not candidates:
        return None
    expected = _parse(_in_box(reference), seconds)
    return bool(math_verify.verify(expected, candidates, timeout_seconds=seconds))


def _in_box(expression: str) -> str:
    """Return an expression in a LaTeX box, which makes math-verify read all of it as one formula."""
    return "\\boxed{" + expression + "}"


@lru_cache(maxsize=1024)
def _parse(text: str, seconds: int) -> Any:
    latex = _ROOT_SIGN.sub(r"\\sqrt{\1}", text)
    return math_verify.parse(latex, parsing_timeout=seconds)
