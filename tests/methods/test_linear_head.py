"""A head's linear solution, its thresholds and its operating point, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve

from tiltyard.methods.supervised.linear_start import steady_under_dropout
from tiltyard.targets.label import LabelHead
from tiltyard.targets.linear import LinearFit
from tiltyard.targets.multi_label import MultiLabelHead
from tiltyard.targets.operating_point import OperatingPoint


def blobs(rows, shares=(0.7, 0.2, 0.1), seed=0):
    generator = np.random.default_rng(seed)
    truths = generator.choice(len(shares), rows, p=shares)
    features = 1.5 * np.eye(8)[truths] + generator.normal(size=(rows, 8))
    return torch.tensor(5 + features * np.geomspace(0.3, 3, 8)).float(), torch.tensor(truths)


def standardised(features):
    centred = features - features.mean(0)
    return centred / centred.square().sum(1).mean().sqrt()


def test_the_linear_solution_of_labels_is_weighted_logistic_regression():
    features, truths = blobs(300)
    weights = np.bincount(truths) ** -0.5
    weights /= weights[truths].mean()
    reference = LogisticRegression(C=10, class_weight=dict(enumerate(weights)), tol=1e-8, max_iter=1000)
    expected = reference.fit(standardised(features), truths).predict_proba(standardised(features))
    layer = LabelHead(("a", "b", "c")).for_training(truths).linear_solution(features, truths, penalty=0.1)
    assert layer(features).softmax(1).numpy() == pytest.approx(expected, abs=5e-3)


def test_the_linear_solution_of_tags_is_a_logistic_regression_for_each():
    features, classes = blobs(300)
    truths = torch.stack([classes == 0, classes != 2], dim=1).float()
    probabilities = MultiLabelHead(("a", "b")).linear_solution(features, truths, penalty=0.1)(features).sigmoid()
    for tag in range(2):
        reference = LogisticRegression(C=10, tol=1e-8).fit(standardised(features), truths[:, tag])
        expected = reference.predict_proba(standardised(features))[:, 1]
        assert probabilities[:, tag].numpy() == pytest.approx(expected, abs=5e-3)


def test_out_of_fold_logits_know_nothing_of_their_own_rows():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 256, generator=generator)
    truths = torch.randint(2, (200,), generator=generator)
    fit = LinearFit(LabelHead(("a", "b")), features, truths, folds=torch.arange(200) % 4)
    logits, tested = fit.out_of_fold()
    assert torch.equal(tested, truths)
    assert (
        (logits.argmax(1) == truths).float().mean()
        < 0.6
        < 0.75
        < (fit.layer(features).argmax(1) == truths).float().mean()
    )
    assert fit.penalty == 3, "noise gets the strongest penalty"


def rare_class(rows, seed):
    """Return the exact logits of a label that a tenth of the rows have."""
    generator = torch.Generator().manual_seed(seed)
    truths = (torch.rand(rows, generator=generator) < 0.1).long()
    signal = 2.5 * truths + torch.randn(rows, generator=generator)
    return torch.stack([torch.zeros(rows), 2.5 * signal - 2.5**2 / 2 - np.log(9)], dim=1).float(), truths


@pytest.mark.parametrize("measure", ["recall", "precision"])
def test_an_operating_point_meets_its_goal_on_new_rows_on_average(measure):
    head = LabelHead(("ok", "fraud"))
    new_logits, new_truths = rare_class(50_000, seed=1000)
    precisions, recalls, thresholds = precision_recall_curve(new_truths, new_logits[:, 1])
    reached = []
    for seed in range(100):
        offsets = head.offsets(*rare_class(600, seed), OperatingPoint("fraud", measure, 0.9))
        assert offsets[0] == 0
        reached.append((recalls if measure == "recall" else precisions)[np.searchsorted(thresholds, -offsets[1])])
    assert 0.89 < np.mean(reached) < 0.92


def test_a_goal_that_the_rows_cannot_show_is_warned_of(capsys):
    logits = torch.tensor([[0.0, 2], [0, 1], [0, -1], [0, -2]])
    truths = torch.tensor([0, 1, 1, 0])
    head = LabelHead(("ok", "fraud"))
    calibration = head.calibration(logits, truths, OperatingPoint("fraud", "recall", 0.9))
    assert calibration(logits).argmax(1).tolist() == [1, 1, 1, 0]
    assert "too few to show a recall of 0.9" in capsys.readouterr().err
    head.calibration(logits, truths, OperatingPoint("fraud", "precision", 0.9))
    assert "no threshold shows a precision of 0.9" in capsys.readouterr().err


def test_thresholds_undo_each_common_tags_bias_and_leave_an_unseen_tag_near_the_rest():
    def tags(rows, seed):
        generator = torch.Generator().manual_seed(seed)
        exact = 3 * torch.randn(rows, 5, generator=generator) - torch.tensor([2.0, 2, 2, 2, 30])
        truths = torch.bernoulli(exact.sigmoid(), generator=generator)
        return exact, exact + torch.tensor([2.0, -2, 1, -1, 0]), truths

    calibration = MultiLabelHead(tuple("abcde")).calibration(*tags(400, seed=0)[1:])
    exact, biased, truths = tags(5000, seed=1)
    best, before, after = (f1_score(truths, z > 0, average="micro") for z in (exact, biased, calibration(biased)))
    assert before + 0.04 < after > best - 0.005
    assert calibration.offsets[4] == pytest.approx(np.mean(calibration.offsets[:4]), abs=0.2)


def test_a_start_on_nearly_equal_features_keeps_its_mean_logits_and_survives_dropout():
    features, truths = blobs(3000)
    features = 1 + features / 1000
    fitted = LabelHead(("a", "b", "c")).linear_solution(features, truths, penalty=0.1)
    steady = steady_under_dropout(fitted, features)
    torch.manual_seed(0)
    noise = steady(torch.nn.functional.dropout(features, 0.1)) - steady(features)
    assert noise.std().item() == pytest.approx(1, abs=0.05)
    assert steady(features).mean(0).tolist() == pytest.approx(fitted(features).mean(0).tolist(), abs=0.01)
