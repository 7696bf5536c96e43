"""Simulate duels: how often interchangeable models get `go`, and how many items --stop-early saves on a real lead."""

import numpy as np

from tiltyard.arena.statistics.paired import compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.statistics.tolerance import compare_within

DUELS = 1000
draw = np.random.default_rng(0)
SCORES = {"0/1": lambda size: 1.0 * (draw.random(size) < 0.3), "skewed": lambda size: draw.lognormal(0, 2, size)}


def stopping_early(differences):
    size = 16
    while size < len(differences) and compare_so_far(differences[:size]).verdict == "inconclusive":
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

# Each has a mean difference of exactly -0.05, so every `go` at --tolerance 0.05 is false.
LOSSES = {
    "ties and whole losses": lambda size: -1.0 * (draw.random(size) < 0.05),
    "0/1, a fifth of the items differ": lambda size: draw.choice([-1, 0, 1], size, p=[0.125, 0.8, 0.075]),
    "small wins and rare large losses": lambda size: np.where(draw.random(size) < 0.07 / 1.02, -1, 0.02),
}
for name, differences in LOSSES.items():
    for items in (10, 30, 100, 500, 2000):
        go = np.mean([compare_within(differences(items), 0.05, 1).verdict == "go" for _ in range(2 * DUELS)])
        print(f"{name}, {items} items: false go {go:.1%} with --tolerance")
for items in (100, 500, 2000):
    duels = [draw.choice([-1, 0, 1], items, p=[0.05, 0.9, 0.05]) for _ in range(DUELS // 5)]
    go = np.mean([compare_within(one, 0.05, 1).verdict == "go" for one in duels])
    print(f"equal models that differ on a tenth of {items} items: go {go:.0%} with --tolerance 0.05")


# A training gets 70% right, give or take its seed's luck. The king is one more training of the same recipe.
draw = np.random.default_rng(0)
for luck in (0.01, 0.03, 0.1):
    duels = [1.0 * (draw.random((6, 200)) < draw.normal(0.7, luck, (6, 1))) for _ in range(DUELS)]
    for seeds in (1, 2, 3, 5):
        tests = (
            across_seeds(compare(one[1:][:seeds].mean(0) - one[0]), one[1:][:seeds].mean(1), 0, None) for one in duels
        )
        print(
            f"seeds differ by {luck}, --seeds {seeds}: false go {np.mean([one.verdict == 'go' for one in tests]):.1%}"
        )
