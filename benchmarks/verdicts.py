"""Simulate duels: how often interchangeable models get `go`, and how many items --stop-early saves on a real lead."""

from pathlib import Path

import numpy as np

from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.task import Item, Outcome, Task
from tiltyard.arena.verdict import Hypothesis, decide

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
        tests = (compare_bounded(one, span=1) if name == "0/1" else compare(one) for one in duels)
        fixed = np.mean([test.verdict == "go" for test in tests])
        early = np.mean([stopping_early(one)[0] for one in duels])
        print(f"{name}, {items} items: false go {fixed:.1%}, or {early:.1%} with --stop-early")
for rate in (0.4, 0.5, 0.7):
    duels = [(draw.random(1000) < rate) - SCORES["0/1"](1000) for _ in range(DUELS // 5)]
    go, played = np.mean([stopping_early(one) for one in duels], 0)
    print(f"{rate:.0%} right against 30%, 1,000 items: go {go:.0%}, after {played:.0f} items on average")

# Each has a mean difference of exactly -0.05, so every `go` at --tolerance 0.05 is false.
draw = np.random.default_rng(0)
LOSSES = {
    "ties and whole losses": lambda size: -1.0 * (draw.random(size) < 0.05),
    "0/1, a fifth of the items differ": lambda size: draw.choice([-1, 0, 1], size, p=[0.125, 0.8, 0.075]),
    "small wins and rare large losses": lambda size: np.where(draw.random(size) < 0.07 / 1.02, -1, 0.02),
}
for name, differences in LOSSES.items():
    for items in (30, 200, 2000):
        go = np.mean([compare_bounded(differences(items), 1, tolerance=0.05).verdict == "go" for _ in range(DUELS)])
        print(f"{name}, {items} items: false go {go:.1%} with --tolerance")
for items in (100, 500, 2000):
    duels = [draw.choice([-1, 0, 1], items, p=[0.05, 0.9, 0.05]) for _ in range(DUELS)]
    go = np.mean([compare_bounded(one, 1, tolerance=0.05).verdict == "go" for one in duels])
    print(f"equal models that differ on a tenth of {items} items: go {go:.0%} with --tolerance 0.05")


# A training gets 70% right, give or take its seed's luck. The king is one more training of the same recipe.
draw = np.random.default_rng(0)
for luck in (0.01, 0.03, 0.1):
    duels = [1.0 * (draw.random((6, 200)) < draw.normal(0.7, luck, (6, 1))) for _ in range(DUELS)]
    for seeds in (1, 2, 3, 5):
        tests = (
            across_seeds(compare_bounded(one[1:][:seeds].mean(0) - one[0], 1), one[1:][:seeds].mean(1), 0, None)
            for one in duels
        )
        print(
            f"seeds differ by {luck}, --seeds {seeds}: false go {np.mean([one.verdict == 'go' for one in tests]):.1%}"
        )


class Labels(Task):
    """Only what the checks read of a duel on labels."""

    metric = "label"
    bounds = (0, 1)
    identity = play = None


def verdicts_on_labels(shares, items, challenger_errs, king_errs, tolerance):
    """Return whether the test alone gives `go`, and whether it does with the checks.

    Half of the weaker side's mistakes are on hard items that both get wrong, and the others are independent.
    """
    truths = draw.choice(len(shares), items, p=np.divide(shares, sum(shares)))
    hard = draw.random(items) < king_errs / 2
    outcomes = {}
    for side, errs in (("challenger", challenger_errs), ("king", king_errs)):
        wrong = hard | (draw.random(items) < (errs - king_errs / 2) / (1 - king_errs / 2))
        outcomes[side] = {str(at): Outcome(str(at), float(not wrong[at])) for at in range(items)}
    played = [Item(str(at), str(at)) for at in range(items)]
    task = Labels()
    task.labels = {str(at): str(truth) for at, truth in enumerate(truths)}
    result = decide(task, played, outcomes, Hypothesis(tolerance=tolerance), Path())
    return result.verdict == "go" or bool(result.withheld), result.verdict == "go"


draw = np.random.default_rng(0)
JOBS = {
    "4 even labels": [1] * 4,
    "77 even labels": [1] * 77,
    "77 labels by Zipf's law": 1 / np.arange(1, 78),
    "a label of 20% and one of 2%": [78, 20, 2],
}
QUESTIONS = {
    "94% against 90%": (0.06, 0.1, None),
    "70% against 60%": (0.3, 0.4, None),
    "equal at 90%, --tolerance 0.05": (0.1, 0.1, 0.05),
}
for job, shares in JOBS.items():
    for question, sides in QUESTIONS.items():
        alone, checked = np.mean([verdicts_on_labels(shares, 500, *sides) for _ in range(DUELS // 2)], 0)
        print(f"{job}, 500 items, {question}: go {alone:.1%} by the test, and {checked:.1%} with the checks")
