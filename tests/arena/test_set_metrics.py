"""Macro-F1, micro-F1 and one label's F1 or recall, as the metrics that decide a duel."""

import json

import numpy as np
import pytest
from scipy.stats import beta, binomtest
from sklearn.metrics import f1_score, precision_recall_fscore_support, recall_score
from sklearn.preprocessing import MultiLabelBinarizer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.arena.statistics.whole_set import compare_sets
from tiltyard.report.items import read_items
from tiltyard.scoring.set_metrics import SetMetric, count_matches

NAMES = ["ok", "spam", "Fraud", "other"]
REFERENCES = {
    "macro-f1": lambda truths, answers, _: f1_score(truths, answers, average="macro"),
    "micro-f1": lambda truths, answers, _: f1_score(truths, answers, average="micro"),
    "f1:fraud": lambda truths, answers, fraud: f1_score(truths, answers, labels=[fraud], average="macro"),
    "recall:Fraud": lambda truths, answers, fraud: recall_score(truths, answers, labels=[fraud], average="macro"),
}


@pytest.fixture
def duel(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.charts.interval", lambda *_: "")

    def play(truths, new, old, **options):
        rows = [
            {"text": f"ticket {at}", "label": truth, "new": ours, "old": theirs}
            for at, (truth, ours, theirs) in enumerate(zip(truths, new, old, strict=True))
        ]
        return tiltyard.duel("column:new", "column:old", rows, tmp_path, overwrite=True, **options)

    return play


def expanded(*groups):
    """Each group is (its number of rows, the label, the challenger's answer, the king's answer)."""
    return zip(*(group[1:] for group in groups for _ in range(group[0])), strict=True)


@pytest.mark.parametrize("metric", REFERENCES)
def test_scores_on_labels_are_scikit_learns(duel, metric):
    draw = np.random.default_rng(0)
    truths = draw.choice(NAMES, 400, p=[0.6, 0.2, 0.1, 0.1])
    new, old = (np.where(draw.random(400) < errs, draw.choice(NAMES, 400), truths) for errs in (0.05, 0.5))
    result = duel(truths.tolist(), new.tolist(), old.tolist(), metric=metric)
    expected = [REFERENCES[metric](truths, answers, "Fraud") for answers in (new, old)]
    assert [result.challenger, result.king] == pytest.approx(expected)
    assert (result.verdict, result.difference) == ("go", pytest.approx(expected[0] - expected[1]))

    table = read_items(result.out, False, metric).class_scores
    for side, answers in (("challenger", new), ("king", old)):
        precision, recall, f1, rows = precision_recall_fscore_support(truths, answers, labels=["spam"])
        assert table[side]["spam"][1:] == pytest.approx((*rows, *precision, *recall, *f1))
    assert "right</b>" not in (result.out / "report.html").read_text()


@pytest.mark.parametrize("metric", REFERENCES)
def test_scores_on_tags_are_scikit_learns_however_a_side_lists_them(duel, metric):
    draw = np.random.default_rng(1)
    truths = draw.random((300, 4)) < 0.3
    new, old = (truths ^ (draw.random((300, 4)) < errs) for errs in (0.02, 0.3))
    binarizer = MultiLabelBinarizer(classes=NAMES).fit([])
    true_tags, new_tags, old_tags = (binarizer.inverse_transform(marks.astype(int)) for marks in (truths, new, old))
    result = duel(
        map(list, true_tags),
        [f"Here they are: {json.dumps(tags[::-1])}" for tags in new_tags],
        [", ".join(tags).upper() or "none" for tags in old_tags],
        metric=metric,
    )
    expected = [REFERENCES[metric](truths, answers, 2) for answers in (new, old)]
    assert (result.verdict, [result.challenger, result.king]) == ("go", pytest.approx(expected))


def test_a_tag_that_is_never_found_withholds_a_go(duel):
    result = duel(*expanded((90, ["a"], '["a"]', "[]"), (10, ["a", "b"], '["a"]', '["a", "b"]')), metric="micro-f1")
    assert "Of 10 items labelled 'b' it finds 0, and the king 10" in result.withheld


def test_a_label_that_no_reference_has_is_refused(duel):
    with pytest.raises(TiltyardError, match=r"no reference has the label 'fraut'\. Did you mean 'fraud'"):
        duel(["ok", "fraud"], ["ok", "ok"], ["ok", "ok"], metric="recall:fraut")


def test_always_giving_a_label_does_not_win_on_its_recall(duel):
    result = duel(*expanded((90, "ok", "bad", "ok"), (30, "bad", "bad", "ok")), metric="recall:bad")
    assert (result.challenger, result.verdict) == (1, "inconclusive") and "labelled 'ok' it finds 0" in result.withheld


def test_giving_no_answer_does_not_spare_the_challenger_false_positives(duel):
    result = duel(*expanded((40, "ok", "", "bad"), (60, "ok", "ok", "ok"), (40, "bad", "bad", "bad")), metric="f1:bad")
    assert result.challenger == result.king


def test_a_useful_model_may_be_less_accurate_than_the_commonest_label(duel):
    sides = expanded(
        (50, "bad", "bad", "ok"), (10, "bad", "ok", "bad"), (70, "ok", "bad", "bad"), (870, "ok", "ok", "ok")
    )
    result = duel(*sides, metric="macro-f1")
    assert (result.verdict, result.figures["challenger"]["accuracy"]) == ("go", 0.92)


def test_a_tie_on_a_rare_label_proves_no_tolerance_and_names_the_label(duel):
    result = duel(*expanded((3, "bad", "bad", "bad"), (997, "ok", "ok", "ok")), metric="macro-f1", tolerance=0.05)
    assert result.verdict == "inconclusive" and "The label 'bad' has only 3 items" in result.summary


def counts_of(truths, *sides):
    return [[count_matches([answer], [truth]) for answer, truth in zip(side, truths, strict=True)] for side in sides]


@pytest.mark.parametrize(("wins", "losses"), [(6, 0), (7, 1), (9, 1), (19, 10), (22, 8)])
def test_on_one_labels_recall_the_permutation_test_is_the_sign_test(wins, losses):
    sides = counts_of(*expanded((wins, "a", "a", "b"), (losses, "a", "b", "a"), (20, "a", "a", "a")))
    found = compare_sets(SetMetric("recall", "a"), *sides)
    exact = binomtest(wins, wins + losses).pvalue
    assert (found.verdict == "go", found.p_value) == (exact < 0.05, pytest.approx(exact, abs=0.01))


def test_with_only_ties_and_losses_a_recalls_bound_is_clopper_and_pearsons():
    sides = counts_of(*expanded((3, "a", "b", "a"), (57, "a", "a", "a"), (500, "b", "b", "b")))
    low, _ = compare_sets(SetMetric("recall", "a"), *sides, tolerance=0.05).interval
    assert low == pytest.approx(-beta.ppf(0.975, 4, 57), abs=0.005)
