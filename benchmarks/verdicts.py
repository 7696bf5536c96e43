"""Simulate duels, and count how often they give `go`: falsely, and when it is deserved.

    python benchmarks/verdicts.py [PART ...]

The parts are `better`, `tolerance`, `seeds`, `sets`, `checks` and `collapse`. By default all of them run, each from the
same seed.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import brentq

from tiltyard.arena.pairing import add_counts
from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.sequential import compare_so_far
from tiltyard.arena.statistics.whole_set import compare_sets, set_score
from tiltyard.arena.task import Item, Outcome, Task
from tiltyard.arena.verdict import Hypothesis, decide
from tiltyard.scoring.label_scorers import is_imbalanced
from tiltyard.scoring.set_metrics import SetMetric, count_matches

DUELS = 1000
TOLERANCE = 0.05


def share_of_go(comparisons):
    return np.mean([comparison.verdict == "go" for comparison in comparisons])


def stopping_early(differences):
    """Return whether a duel that may stop early gives `go`, and how many items it plays."""
    size = 16
    while size < len(differences) and compare_so_far(differences[:size]).verdict == "inconclusive":
        size += size // 2
    return compare_so_far(differences[:size]).verdict == "go", min(size, len(differences))


def better(draw):
    """Is it better? Interchangeable models, and then what --stop-early saves on a real lead."""
    kinds = {"0/1": lambda size: 1.0 * (draw.random(size) < 0.3), "skewed": lambda size: draw.lognormal(0, 2, size)}
    for name, scores in kinds.items():
        for items in (8, 30, 200):
            duels = [scores(items) - scores(items) for _ in range(DUELS)]
            fixed = share_of_go(compare_bounded(one, span=1) if name == "0/1" else compare(one) for one in duels)
            early = np.mean([stopping_early(one)[0] for one in duels])
            print(f"{name}, {items} items: false go {fixed:.1%}, or {early:.1%} with --stop-early")
    for rate in (0.4, 0.5, 0.7):
        duels = [(draw.random(1000) < rate) - kinds["0/1"](1000) for _ in range(DUELS // 5)]
        go, played = np.mean([stopping_early(one) for one in duels], 0)
        print(f"{rate:.0%} right against 30%, 1,000 items: go {go:.0%}, after {played:.0f} items on average")


def tolerance(draw):
    """Is it no worse? Each kind of loss has a mean of exactly the tolerance, so every `go` is false."""
    losses = {
        "ties and whole losses": lambda size: -1.0 * (draw.random(size) < TOLERANCE),
        "0/1, a fifth of the items differ": lambda size: draw.choice([-1, 0, 1], size, p=[0.125, 0.8, 0.075]),
        "small wins and rare large losses": lambda size: np.where(draw.random(size) < 0.07 / 1.02, -1, 0.02),
    }
    for name, differences in losses.items():
        for items in (30, 200, 2000):
            go = share_of_go(compare_bounded(differences(items), 1, tolerance=TOLERANCE) for _ in range(DUELS))
            print(f"{name}, {items} items: false go {go:.1%} with --tolerance")
    for items in (100, 500, 2000):
        duels = [draw.choice([-1, 0, 1], items, p=[0.05, 0.9, 0.05]) for _ in range(DUELS)]
        go = share_of_go(compare_bounded(one, 1, tolerance=TOLERANCE) for one in duels)
        print(f"equal models that differ on a tenth of {items} items: go {go:.0%} with --tolerance")


def seeds(draw):
    """A training gets 70% right, give or take its seed's luck. The king is one more training of the same recipe."""
    for luck in (0.01, 0.03, 0.1):
        duels = [1.0 * (draw.random((6, 200)) < draw.normal(0.7, luck, (6, 1))) for _ in range(DUELS)]
        for count in (1, 2, 3, 5):
            comparisons = []
            for king, *trainings in duels:
                challengers = np.array(trainings[:count])
                on_items = compare_bounded(challengers.mean(0) - king, 1)
                comparisons.append(across_seeds(on_items, challengers.mean(1), 0, None))
            print(f"seeds differ by {luck}, --seeds {count}: false go {share_of_go(comparisons):.1%}")


def labels_population(shares, loss):
    """Return each kind of item as (its probability, the challenger's counts, the king's counts).

    Both sides miss 5% of a label's items, and each misses 5% more on its own, for the next commoner label. The
    challenger also misses the share `loss` of the rarest label's items, which is where a loss is hardest to see.
    """
    kinds = []
    for label, share in enumerate(np.divide(shares, sum(shares))):
        right = count_matches([str(label)], [str(label)])
        wrong = count_matches([str(abs(label - 1))], [str(label)])
        # The commonest label is seldom missed, or its misses would outnumber a rare label's items.
        rate = 0.05 if label else 0.005
        lost = loss if label == len(shares) - 1 else 0
        kinds += [
            (share * (1 - 3 * rate - lost), right, right),
            (share * rate, wrong, wrong),
            (share * (rate + lost), wrong, right),
            (share * rate, right, wrong),
        ]
    return kinds


def spans_population(loss):
    """Texts have one span, and one in fifty has twenty. The challenger misses the share `loss` of the dense ones."""
    found = {"name": [1, 0, 0]}
    missed = {"name": [0, 0, 1]}
    all_found = {"name": [20, 0, 0]}
    return [
        (0.98 * 0.85, found, found),
        (0.98 * 0.05, missed, missed),
        (0.98 * 0.05, missed, found),
        (0.98 * 0.05, found, missed),
        (0.02 * (1 - loss), all_found, all_found),
        (0.02 * loss, {"name": [0, 0, 20]}, all_found),
    ]


def true_lead(metric, population):
    """Return the challenger's lead on endless items."""

    challenger = add_counts((share, counts) for share, counts, _ in population)
    king = add_counts((share, counts) for share, _, counts in population)
    return set_score(metric, [challenger]) - set_score(metric, [king])


def sets(draw):
    """Metrics of a whole set, between equal models and with a true loss of exactly the tolerance."""
    ten_labels = 0.65 ** np.arange(10)
    jobs = {
        "macro-f1, 10 labels, the rarest 0.7%": ("macro-f1", lambda loss: labels_population(ten_labels, loss)),
        "macro-f1, a label of 5%": ("macro-f1", lambda loss: labels_population([95, 5], loss)),
        "f1 of a label of 5%": ("f1:1", lambda loss: labels_population([95, 5], loss)),
        "recall of a label of 5%": ("recall:1", lambda loss: labels_population([95, 5], loss)),
        "micro-f1, a few dense texts": ("micro-f1", spans_population),
    }

    def share_passed(metric, population, items, allowed):
        comparisons = []
        for _ in range(DUELS // 2):
            drawn = draw.choice(len(population), items, p=[kind[0] for kind in population])
            _, challenger, king = zip(*(population[index] for index in drawn), strict=True)
            comparisons.append(compare_sets(metric, challenger, king, tolerance=allowed))
        return share_of_go(comparisons)

    for job, (name, population) in jobs.items():
        metric = SetMetric.named(name)
        loss = brentq(lambda loss, m=metric, p=population: true_lead(m, p(loss)) + TOLERANCE, 0, 0.84)
        for items in (200, 2000):
            print(
                f"{job}, {items} items: false go {share_passed(metric, population(0), items, None):.1%}, "
                f"or {share_passed(metric, population(loss), items, TOLERANCE):.1%} with --tolerance, "
                f"which equal models pass in {share_passed(metric, population(0), items, TOLERANCE):.0%}"
            )


class Labels(Task):
    """Only what the verdict reads of a duel on labels."""

    metric = "label"
    bounds = (0, 1)
    identity = play = None


def verdicts_on_labels(draw, shares, rows_per_customer, challenger_errs, king_errs, allowed, lost_label=None):
    """Return whether the test alone gives `go` on 500 rows, and whether it does with the checks.

    Half of the king's mistakes are on hard rows that both sides get wrong, and the others are independent. A mistake
    is a label drawn by its share. Customers have `rows_per_customer` rows on average, and some have far more.
    With a `lost_label`, the challenger gets none of that label's rows right, and accuracy decides.
    """
    rows = 500
    shares = np.divide(shares, sum(shares))
    truths = draw.choice(len(shares), rows, p=shares)
    customers = np.repeat(np.arange(rows), draw.geometric(1 / rows_per_customer, rows))[:rows]
    hard = (draw.random(rows) < king_errs / 2)[customers]

    outcomes = {}
    for side, errs in (("challenger", challenger_errs), ("king", king_errs)):
        wrong = hard | (draw.random(rows) < (errs - king_errs / 2) / (1 - king_errs / 2))
        if side == "challenger":
            wrong |= truths == lost_label
        outcomes[side] = {}
        for row, truth in enumerate(truths):
            answer = truth
            while wrong[row] and answer == truth:
                answer = draw.choice(len(shares), p=shares)
            details = {"label": str(answer), "truth": str(truth)}
            outcomes[side][str(row)] = Outcome(str(row), float(answer == truth), details=details)

    task = Labels()
    task.labels = {str(row): str(truth) for row, truth in enumerate(truths)}
    if lost_label is None and is_imbalanced(task.labels.values()):
        task.set_metric = SetMetric("macro-f1")
    items = [Item(str(row), cluster=str(customer)) for row, customer in enumerate(customers)]
    result = decide(task, items, outcomes, Hypothesis(tolerance=allowed), Path())
    return result.verdict == "go" or bool(result.withheld), result.verdict == "go"


def checks(draw):
    """What the four checks cost on honest wins and honest ties, under the default metric."""
    jobs = {
        "4 even labels": ([1] * 4, 1),
        "77 even labels": ([1] * 77, 1),
        "20 labels by Zipf's law": (1 / np.arange(1, 21), 1),
        "labels of 78%, 20% and 2%": ([78, 20, 2], 1),
        "4 even labels, 3 rows a customer": ([1] * 4, 3),
    }
    questions = {
        "94% against 90%": (0.06, 0.1, None),
        "70% against 60%": (0.3, 0.4, None),
        "equal at 90%, --tolerance": (0.1, 0.1, TOLERANCE),
    }
    for job, data in jobs.items():
        for question, sides in questions.items():
            alone, checked = np.mean([verdicts_on_labels(draw, *data, *sides) for _ in range(DUELS // 4)], 0)
            print(f"{job}, {question}: go {alone:.1%} by the test, and {checked:.1%} with the checks")


def collapse(draw):
    """What the checks catch: a challenger that is more accurate overall, and never gives a label of 2%."""
    duels = [verdicts_on_labels(draw, [49, 49, 2], 1, 0.05, 0.1, TOLERANCE, lost_label=2) for _ in range(DUELS // 4)]
    alone, checked = np.mean(duels, 0)
    print(f"a lost label of 2%, --tolerance: go {alone:.1%} by the test, and {checked:.1%} with the checks")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (better, tolerance, seeds, sets, checks, collapse)}
    for name in sys.argv[1:] or parts:
        parts[name](np.random.default_rng(0))
