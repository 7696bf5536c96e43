"""Simulate duels: how often interchangeable models get `go`, and how many items --stop-early saves on a real lead."""

import numpy as np

from tiltyard.arena.sequential import compare_so_far, is_settled
from tiltyard.arena.statistics import compare

DUELS = 1000
draw = np.random.default_rng(0)
SCORES = {"0/1": lambda size: 1.0 * (draw.random(size) < 0.3), "skewed": lambda size: draw.lognormal(0, 2, size)}


def stopping_early(differences):
    size = 16
    while size < len(differences) and not is_settled(compare_so_far(differences[:size]), 0):
        size += size // 2
    return compare_so_far(differences[:size]).verdict == "go", min(size, len(differences))


for name, scores in SCORES.items():
    for items in (8, 30, 200):
        duels = [scores(items) - scores(items) for _ in range(DUELS)]
        fixed, early = np.mean([(compare(one).verdict == "go", stopping_early(one)[0]) for one in duels], 0)
        print(f"{name}, {items} items: false go {fixed:.1%}, or {early:.1%} with --stop-early")
for rate in (0.4, 0.5, 0.7):
    duels = [(draw.random(1000) < rate) - SCORES["0/1"](1000) for _ in range(DUELS // 5)]
    go, played = np.mean([stopping_early(one) for one in duels], 0)
    print(f"{rate:.0%} right against 30%, 1,000 items: go {go:.0%}, after {played:.0f} items on average")
