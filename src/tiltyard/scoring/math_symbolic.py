"""Compare an answer with a reference by math-verify. `scoring/verifier.py` calls this in a child process."""

import re
from functools import lru_cache
from typing import Any

from tiltyard.core.errors import require

math_verify = require("math_verify", "math")


def equivalent(answer: str, boxed: str | None, formula: str | None, reference: str, seconds: int) -> bool | None:
    """Return whether the answer equals the reference, or None if it holds nothing to compare.

    `boxed` is the part of the answer that is marked as final. `formula` is the whole answer, if it has no words.
    """
    parsed = _parse(f"\\boxed{{{boxed or formula}}}", seconds) if boxed or formula else []
    if not boxed and all(isinstance(one, str) for one in parsed):  # The library gives back what it cannot parse.
        parsed = _parse(answer, seconds)
    if not parsed:
        return None
    return bool(math_verify.verify(_parse(f"\\boxed{{{reference}}}", seconds), parsed, timeout_seconds=seconds))


@lru_cache(maxsize=1024)
def _parse(text: str, seconds: int) -> Any:
    return math_verify.parse(re.sub(r"√(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text), parsing_timeout=seconds)
