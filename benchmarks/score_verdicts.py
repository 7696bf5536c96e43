"""Simulate duels by mean absolute error, and count how often they give `go`: falsely, and when it is deserved.

    python benchmarks/score_verdicts.py [DUELS]

True scores run from 1 to 5. Each line also has the sign-flip test, which allows for no loss that it has not seen.
"""

import sys

import numpy as np

from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import compare

ITEMS = (60, 200, 1000)
# Differences are rounded to this step, which makes the test ten times faster.
STEP = 0.04


def narrow_truths(draw, size):
    """Most are near the middle, as ratings of ordinary sentences are."""
    return (3 + 0.25 * draw.standard_t(4, size)).clip(1, 5)


def noisy(challenger_error, king_error):
    """Both sides miss by normal noise with these mean absolute errors, and share half of its variance."""

    def duel(draw, size):
        shared, ours, theirs = draw.normal(0, np.sqrt(np.pi) / 2, (3, size))
        return narrow_truths(draw, size), king_error * abs(shared + theirs) - challenger_error * abs(shared + ours)

    return duel


def rarely_opposite(draw, size):
    """The challenger gains 0.08 on most items, and on 2% gives the other end of the scale. The mean lead is 0."""
    truths = draw.choice([1, 5], size)
    return truths, np.where(draw.random(size) < 0.02, -3.92, 0.08)


def rarely_extreme(draw, size):
    """The same on narrow truths, whose range in a few items is less than what the challenger can lose."""
    return narrow_truths(draw, size), np.where(draw.random(size) < 0.02, -1.96, 0.04)


# Each is (how to draw a duel, its tolerance).
CASES = {
    "false: equal errors": (noisy(0.2, 0.2), None),
    "false: worse by just the tolerance": (noisy(0.25, 0.2), 0.05),
    "false: small gains, and 2% at the other end of the scale": (rarely_opposite, None),
    "false: the same where the truths are narrow": (rarely_extreme, None),
    "deserved: an error of 0.17 against 0.2": (noisy(0.17, 0.2), None),
    "deserved: 0.14 against 0.2": (noisy(0.14, 0.2), None),
    "deserved: equal errors, with a tolerance of 0.05": (noisy(0.2, 0.2), 0.05),
}


def shares_of_go(draw, duel, tolerance, items, duels):
    """Return the share of `go` from the duel's own test, and from the sign-flip test."""
    ours = 0
    sign_flip = 0
    for _ in range(duels):
        truths, differences = duel(draw, items)
        differences = STEP * np.round(differences / STEP)
        span = max(np.ptp(truths), -differences.min())
        ours += compare_bounded(differences, span, tolerance=tolerance).verdict == "go"
        if items == ITEMS[0]:
            sign_flip += compare(differences + (tolerance or 0)).verdict == "go"
    return ours / duels, sign_flip / duels


if __name__ == "__main__":
    duel_count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    for name, (one_duel, allowed) in CASES.items():
        shares = [shares_of_go(np.random.default_rng(0), one_duel, allowed, items, duel_count) for items in ITEMS]
        by_items = ", ".join(f"{ours:.1%} of {items}" for (ours, _), items in zip(shares, ITEMS, strict=True))
        print(f"{name}: {by_items} (sign-flip: {shares[0][1]:.1%} of {ITEMS[0]})", flush=True)
