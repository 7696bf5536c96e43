"""Thinking blocks, in which a reasoning model writes before it answers: `<think>...</think>`.

A block that is never closed runs to the end of the text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

# Patterns for the tags of a block.
OPEN = "<(?:think|redacted_thinking)>"
CLOSE = "</(?:think|redacted_thinking)>"
_BLOCK = re.compile(f"{OPEN}(?P<thinking>.*?)(?:{CLOSE}|\\Z)", re.DOTALL)


def after_thinking(text: str) -> str:
    """Return the answer proper: what follows the last closed block, up to any block that is left open."""
    after_last_block = re.split(CLOSE, text)[-1]
    return re.split(OPEN, after_last_block)[0]


def opened_tag(prompt: str) -> str:
    """Return the opening tag that a rendered prompt ends with, or "" if the chat template opened no block."""
    match = re.search(f"({OPEN})\\s*\\Z", prompt)
    return match[1] if match else ""


def inside_thinking(ids: Sequence[int], spell: Callable[[Sequence[int]], str], opened: str = "") -> NDArray[np.bool_]:
    """Return a mask, shaped [token], of the tokens that lie inside thinking blocks.

    `spell` turns tokens into text, and `opened` is the tag that the prompt ended with, if any.
    """

    def text_of_first(count: int) -> str:
        # A prefix is decoded whole, because a token may be only part of a character.
        return opened + spell(ids[:count])

    text = opened + spell(ids)
    inside = np.zeros(len(ids), bool)
    counts = range(len(ids) + 1)
    for start, stop in (block.span("thinking") for block in _BLOCK.finditer(text) if block["thinking"]):
        # Bisect for the fewest tokens that reach into the block, and for the fewest that cover it.
        reaching = bisect_left(counts, True, key=lambda count: len(text_of_first(count)) > start)
        covering = bisect_left(counts, True, key=lambda count: text_of_first(count).startswith(text[:stop]))
        inside[reaching - 1 : covering] = True
    return inside
