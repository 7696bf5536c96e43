"""The threshold of a cascade, and the test that audits it."""

import numpy as np
from scipy.stats import beta

from tiltyard.arena.statistics.audit import DisagreementTest, ShareWatch
from tiltyard.arena.statistics.threshold import THRESHOLDS, lowest_threshold


def test_with_only_losses_the_threshold_is_the_last_that_clopper_and_pearson_allow():
    confidences = np.linspace(0, 1, 1000)
    wrong = (np.arange(1000) % 10 == 0) & (confidences < 0.8)

    def largest_loss(threshold):
        losses = np.sum(wrong & (confidences >= threshold))
        return beta.ppf(0.975, losses + 1, 1000 - losses)

    expected = min(threshold for threshold in THRESHOLDS if largest_loss(threshold) < 0.02)
    assert lowest_threshold(confidences, -1.0 * wrong, tolerance=0.02) == expected


def test_too_few_items_prove_no_threshold_and_repeats_count_once():
    assert lowest_threshold([1] * 100, [0] * 100, tolerance=0.02) is None
    assert lowest_threshold([1] * 500, [0] * 500, tolerance=0.02) == 0
    assert lowest_threshold([1] * 500, [0] * 500, tolerance=0.02, clusters=list("ab") * 250) is None


def test_a_rare_label_is_not_given_up_within_the_tolerance():
    confidences = [0.9] * 5 + [0.99] * 995
    differences = [-1] * 5 + [0] * 995
    assert lowest_threshold(confidences, differences, 0.02) == 0
    assert lowest_threshold(confidences, differences, 0.02, labels=["fraud"] * 5 + ["ok"] * 995) == 0.91


def requests_until_alarm(loss, most):
    random = np.random.default_rng(0)
    test = DisagreementTest(limit=0.02, usual_rate=0.05)
    draws = enumerate(random.random(most), start=1)
    return next((number for number, draw in draws if test.add(test.rate, draw < loss * test.rate)), None)


def test_an_audit_finds_a_loss_above_the_limit_and_none_at_it():
    assert requests_until_alarm(loss=0.02, most=50_000) is None
    assert requests_until_alarm(loss=0.2, most=500)
    assert requests_until_alarm(loss=0.04, most=50_000)


def test_a_drop_in_the_students_share_is_noticed_once():
    watch = ShareWatch()
    answered = [number % 5 > 0 for number in range(1000)] + [False] * 500
    (noticed,) = [number for number, one in enumerate(answered) if watch.add(one)]
    assert 1000 < noticed < 1100
