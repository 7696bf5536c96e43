import numpy as np
import pytest
from scipy import stats

import tiltyard
from tiltyard.arena.statistics.tolerance import compare_within


def gives_go(losses, items, size, tolerance):
    return compare_within([-size] * losses + [0] * (items - losses), tolerance, 1).verdict == "go"


@pytest.mark.parametrize("items", [10, 30, 200, 2000])
@pytest.mark.parametrize(("tolerance", "size"), [(0.01, 1), (0.05, 1), (0.14, 1), (0.3, 1), (0.05, 0.2)])
def test_among_ties_a_true_loss_of_the_tolerance_gets_go_at_most_one_time_in_40(items, tolerance, size):
    """Only the count of losses varies, so the chance is exact."""
    first_refused = next(losses for losses in range(items + 1) if not gives_go(losses, items, size, tolerance))
    assert stats.binom.cdf(first_refused - 1, items, tolerance / size) <= 0.025


def test_small_wins_do_not_hide_rare_large_losses():
    draw, chance = np.random.default_rng(0), (0.05 + 0.02) / 1.02
    duels = [np.where(draw.random(60) < chance, -1, draw.uniform(0, 0.04, 60)) for _ in range(300)]
    assert np.mean([compare_within(one, 0.05, 1).verdict == "go" for one in duels]) <= 0.025


def test_a_few_ties_of_nearly_equal_loss_prove_no_tolerance(llama, tmp_path):
    rows = [{"prompt": f"Say it, number {at}", "answer": "the very same long answer " * 4} for at in range(20)]
    result = tiltyard.duel(llama, llama, rows, tmp_path, metric="loss", tolerance=0.2)
    assert result.verdict == "inconclusive"
    assert result.interval == compare_within([0] * 20, 0.2, span=4).interval


def test_ties_bound_the_loss_nearly_as_well_as_can_be():
    best = 1 - 0.025 ** (1 / 100)  # Clopper and Pearson's bound, for no loss in 100.
    assert best < -compare_within([0] * 100, 0.05, 1).interval[0] < 1.3 * best
    short = compare_within([0] * 8, 0.05, 1)
    assert short.verdict == "inconclusive" and gives_go(0, short.items_needed, 1, 0.05)
    assert compare_within([-1] * 20 + [0] * 20, 0.05, 1).verdict == "no-go"
