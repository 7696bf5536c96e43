"""Thinking blocks: what follows them, and which tokens of a completion lie inside them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

OPEN, CLOSE = "<(?:think|redacted_thinking)>", "</(?:think|redacted_thinking)>"
_INSIDE = re.compile(f"{OPEN}(.*?)(?:{CLOSE}|\\Z)", re.DOTALL)


def after_thinking(text: str) -> str:
    """A block that is never closed runs to the end."""
    return re.split(OPEN, re.split(CLOSE, text)[-1])[0]


def opened_tag(prompt: str) -> str:
    """The tag, if the chat template has already opened the block."""
    found = re.search(f"({OPEN})\\s*\\Z", prompt)
    return found[1] if found else ""


def inside_thinking(ids: Sequence[int], spell: Callable[[Sequence[int]], str], opened: str = "") -> NDArray[np.bool_]:
    """A block that is never closed runs to the end. Prefixes are decoded whole, as a token may be half a letter."""
    text, inside, counts = opened + spell(ids), np.zeros(len(ids), bool), range(len(ids) + 1)
    for start, stop in (found.span(1) for found in _INSIDE.finditer(text) if found[1]):
        first = bisect_left(counts, True, key=lambda count: len(opened + spell(ids[:count])) > start)
        last = bisect_left(counts, True, key=lambda count: (opened + spell(ids[:count])).startswith(text[:stop]))
        inside[first - 1 : last] = True
    return inside
