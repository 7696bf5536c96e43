"""Gaffke's interval, held to the exact tests that it must equal and to its promised error rates."""

import numpy as np
import pytest
from scipy import stats

from tiltyard.arena.statistics.bounded import compare_bounded


def duel(wins, losses, ties, **options):
    return compare_bounded([1] * wins + [-1] * losses + [0] * ties, span=1, **options)


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (6, 0), (9, 2), (10, 2), (30, 18), (34, 18), (2, 10)])
def test_on_scores_of_0_and_1_it_is_the_exact_sign_test(wins, losses):
    exact = stats.binomtest(wins, wins + losses).pvalue
    found = duel(wins, losses, ties=40)
    assert found.p_value == pytest.approx(exact, abs=0.003)
    assert (found.verdict != "inconclusive") == (exact < 0.05)


@pytest.mark.parametrize(("losses", "items"), [(0, 10), (0, 100), (3, 200), (40, 2000)])
def test_among_ties_and_losses_it_is_clopper_and_pearsons_bound(losses, items):
    exact = stats.binomtest(losses, items).proportion_ci().high
    assert exact <= -duel(0, losses, items - losses).interval[0] <= 1.02 * exact


def chance_of_go(items, differ, lead, tolerance):
    """Exactly, for scores of 0 and 1 on which the sides differ this often."""
    chance = 0.0
    wins = 0
    low, high = stats.binom.interval(0.9999, items, differ)
    for untied in range(int(low), int(high) + 1):
        # The fewest wins that give `go` never falls as more items differ.
        while wins <= untied and duel(wins, untied - wins, items - untied, tolerance=tolerance).verdict != "go":
            wins += 1
        chance += stats.binom.pmf(untied, items, differ) * stats.binom.sf(wins - 1, untied, (1 + lead / differ) / 2)
    return chance


def test_equal_models_pass_a_tolerance_nine_times_in_ten_and_a_true_loss_of_it_once_in_forty():
    assert chance_of_go(500, differ=0.1, lead=0, tolerance=0.05) >= 0.9
    assert chance_of_go(200, differ=0.1, lead=-0.05, tolerance=0.05) <= 0.025


def test_small_wins_are_no_go_while_a_rare_large_loss_may_hide():
    """With a loss of 1 on 2% of the items, the true lead is 0. Three times in ten, 60 items hold no such loss."""
    assert compare_bounded(np.full(60, 0.02), span=1).verdict == "inconclusive"
    assert compare_bounded(np.full(400, 0.02), span=1).verdict == "go"


def test_the_items_that_it_asks_for_are_enough_for_ties():
    needed = duel(0, 0, 8, tolerance=0.05).items_needed
    assert needed < 90 and duel(0, 0, needed, tolerance=0.05).verdict == "go"
