"""The built-in rewards, each of which scores one answer.

A reward may name the arguments `answer`, `reference`, `alternatives` and `max_completion_len`, which are filled in for
it. Its other arguments are options, which the user sets in `rewards.kwargs` and which are checked by their annotations.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import PositiveInt

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.thinking import CLOSE, OPEN
from tiltyard.scoring.math_metric import TIMEOUT_SECONDS, math_matches
from tiltyard.scoring.metrics import best_of

_THINKING_THEN_ANSWER = re.compile(f"\\s*{OPEN}(.*?){CLOSE}(.*)", re.DOTALL)
_THINKING_TAG = re.compile(f"{OPEN}|{CLOSE}")


def correctness(
    answer: Answer, reference: str, alternatives: list[str], timeout: PositiveInt = TIMEOUT_SECONDS
) -> float:
    """Return 1 if the answer is mathematically equal to a reference, and 0 if it is not or cannot be read."""
    metric = partial(math_matches, seconds=timeout)
    return best_of(metric, answer.full_text, reference, alternatives) or 0.0


def think_format(answer: Answer) -> float:
    """Return 1 for exactly one thinking block with something in it, followed by an answer."""
    match = _THINKING_THEN_ANSWER.fullmatch(answer.full_text)
    if not match:
        return 0.0
    return float(all(part.strip() and not _THINKING_TAG.search(part) for part in match.groups()))


def length(answer: Answer, max_completion_len: PositiveInt, soft_punish_cache: PositiveInt | None = None) -> float:
    """Return 0 until the last `soft_punish_cache` tokens (a fifth, by default), and then fall evenly to -1."""
    ramp_tokens = soft_punish_cache or max(1, max_completion_len // 5)
    free_tokens = max_completion_len - ramp_tokens
    penalty = (free_tokens - len(answer.ids)) / ramp_tokens
    return min(0.0, max(-1.0, penalty))


def repetition(answer: Answer, ngram_size: PositiveInt = 3, max_penalty: float = -1.0) -> float:
    """Return `max_penalty` times the share of the answer's token n-grams that have come before."""
    shifted_ids = [answer.ids[offset:] for offset in range(ngram_size)]
    ngrams = list(zip(*shifted_ids, strict=False))
    if not ngrams:
        return 0.0
    repeated_share = 1 - len(set(ngrams)) / len(ngrams)
    return max_penalty * repeated_share


REWARDS: dict[str, Callable[..., float]] = {
    "correctness": correctness,
    "think_format": think_format,
    "length": length,
    "repetition": repetition,
}
# These read an answer's tokens, which only a local model has.
TOKEN_REWARDS = ("length", "repetition")


def reward_bounds(name: str, options: dict[str, Any]) -> tuple[float, float]:
    """Return the lowest and highest value of a built-in reward. One of them is always 0."""
    if name == "length":
        extreme = -1.0
    elif name == "repetition":
        extreme = float(options.get("max_penalty", -1))
    else:
        extreme = 1.0
    return min(0, extreme), max(0, extreme)
