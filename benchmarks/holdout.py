"""How often the default holdout proves a tolerance, for two equally good models that differ on a tenth of the items.

python benchmarks/holdout.py
"""

from functools import cache

import numpy as np

from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import SplitSettings
from tiltyard.methods.holdout_plan import DuelQuestion, plan_split

DUELS = 1000
SHARE_DIFFERING = 0.1
# Each is (the rows in the file, the tolerance).
CASES = [(2000, 0.05), (2000, 0.02), (5000, 0.02), (11_000, 0.02), (50_000, 0.02)]


@cache
def is_go(wins: int, losses: int, items: int, tolerance: float) -> bool:
    differences = np.repeat([1, -1, 0], [wins, losses, items - wins - losses])
    return compare_bounded(differences, span=1, tolerance=tolerance).verdict == "go"


def share_of_go(items: int, tolerance: float) -> float:
    chances = [SHARE_DIFFERING / 2, SHARE_DIFFERING / 2, 1 - SHARE_DIFFERING]
    duels = np.random.default_rng(0).multinomial(items, chances, DUELS)
    return float(np.mean([is_go(wins, losses, items, tolerance) for wins, losses, _ in duels]))


def main() -> None:
    print("| rows | tolerance | held out | `go` | `go` with 200 held out |\n|--:|--:|--:|--:|--:|")
    for row_count, tolerance in CASES:
        question = DuelQuestion("label", span=1, tolerance=tolerance)
        size = plan_split([Row()] * row_count, None, SplitSettings(), question, run_folder=None).size
        shares = f"{share_of_go(size, tolerance):.0%} | {share_of_go(200, tolerance):.0%}"
        print(f"| {row_count:,} | {tolerance} | {size:,} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
