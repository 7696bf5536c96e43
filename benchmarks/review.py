"""How many choices a review takes, and how often it gives a false `go`, by simulation.

python benchmarks/review.py
"""

import numpy as np

from tiltyard.arena.statistics.disagreements import DisagreementTest

RUNS = 1000
# Each is (items, the share that the sides differ on, the true lead, the tolerance).
HONEST = [(20_000, 0.06, 0.02, 0.02), (20_000, 0.06, 0.02, 0), (20_000, 0.06, 0, 0.02), (1000, 0.06, 0.02, 0.02)]
AT_THE_BOUNDARY = [
    (20_000, 0.06, -0.02, 0.02),
    (20_000, 0.06, 0, 0),
    (1000, 0.06, -0.02, 0.02),
    (1000, 0.02, -0.02, 0.02),
]
# The verdict is looked at after every choice up to this many, and after every tenth from then on.
EVERY_LOOK_UNTIL = 300


def choices_to_go(generator: np.random.Generator, items: int, share: float, lead: float, tolerance: float) -> float:
    """Return the choices after which one review gives `go`, or infinity. One side is right on each disagreement."""
    count = generator.binomial(items, share)
    differences = np.where(generator.random(count) < (1 + lead / share) / 2, 1, -1)
    test = DisagreementTest(items, count, threshold=-tolerance)
    for judged in [*range(min(count, EVERY_LOOK_UNTIL)), *range(EVERY_LOOK_UNTIL, count, 10), count]:
        if test.progress(differences[:judged]) == 1:
            return judged if test.compare(differences[:judged]).verdict == "go" else np.inf
    return np.inf


def main() -> None:
    generator = np.random.default_rng(0)
    print("| items | differ on | true lead | tolerance | `go` | median choices |\n|--:|--:|--:|--:|--:|--:|")
    for case in [*HONEST, *AT_THE_BOUNDARY]:
        choices = np.array([choices_to_go(generator, *case) for _ in range(RUNS)])
        items, share, lead, tolerance = case
        median = f"{np.median(choices):.0f}" if case in HONEST else ""
        print(f"| {items:,} | {share:.0%} | {lead:+g} | {tolerance} | {np.isfinite(choices).mean():.1%} | {median} |")


if __name__ == "__main__":
    main()
