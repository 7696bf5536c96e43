from itertools import product

import numpy as np
import pytest
from scipy import stats

from tiltyard.arena.statistics.paired import compare

SCORES = {
    "0/1": lambda draw, size: draw.random(size) < 0.3,
    "skewed": lambda draw, size: draw.lognormal(0, 2, size),
}


@pytest.mark.parametrize("size", [8, 30, 200])
@pytest.mark.parametrize("kind", SCORES)
def test_interchangeable_models_get_go_at_most_one_time_in_twenty(kind, size):
    draw = np.random.default_rng(0)
    verdicts = [compare(1.0 * SCORES[kind](draw, size) - SCORES[kind](draw, size)).verdict for _ in range(400)]
    assert verdicts.count("go") <= 0.05 * len(verdicts)


def test_the_p_value_is_scipys_and_the_interval_inverts_the_test():
    values = np.random.default_rng(1).normal(0.6, 1, 10)
    found, signs = compare(values), np.array(list(product([1, -1], repeat=10)))
    assert found.p_value == pytest.approx(stats.permutation_test([values], np.mean, permutation_type="samples").pvalue)

    def rejects(centre):
        totals = signs @ (values - centre)
        return min((totals >= totals[0]).mean(), (totals <= totals[0]).mean()) <= 0.025

    low, high = found.interval
    assert [rejects(at) for at in (low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6)] == [True, False, False, True]


def test_the_verdict_follows_the_interval_and_the_margin():
    lead = np.tile([0.05, 0.15], 20)
    assert [compare(lead, margin).verdict for margin in (0, 0.1, 0.105, 0.2)] == ["go", "go", "inconclusive", "no-go"]
    assert compare(-lead).verdict == "no-go"
    assert compare(np.zeros(200)).verdict == "inconclusive"
    assert [compare(np.ones(size)).verdict for size in (5, 6)] == ["inconclusive", "go"]


def test_the_number_of_items_it_asks_for_usually_decides():
    draw = np.random.default_rng(2)
    first = draw.normal(0, 1, 30)
    needed = compare(first - first.mean() + 0.25).items_needed
    assert 25 <= sum(compare(draw.normal(0.25, first.std(), needed)).verdict == "go" for _ in range(40)) <= 39
