"""Under the metric `label`, a list is a set of tags, and not a choice of answers."""

import pytest

import tiltyard
from tiltyard.scoring.metrics import label


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ('["Urgent", "billing"]', '["billing", "urgent"]', 1),
        ("urgent, billing", "['billing', 'urgent']", 1),
        ('Labels: ["urgent", "billing"]', '["billing", "urgent"]', 1),
        ("billing", '["billing"]', 1),
        ("[5, 3.0]", "[3, 5]", 1),
        ("[]", "[]", 1),
        ("billing", '["billing", "urgent"]', 0),
        ('["billing", "urgent"]', "billing", 0),
        ("billing, urgent", "billing", 0),
        ('["billing", "urgent", "late"]', '["billing", "urgent"]', 0),
        ("[1, 0, 0]", "[0, 1, 0]", 0),
    ],
)
def test_all_the_tags_are_needed_in_any_order(answer, reference, right):
    assert label(answer, reference) == right


def test_one_tag_of_two_does_not_beat_a_king_that_gives_both(tmp_path):
    cells = {"label": ["billing", "urgent"], "new": "billing", "old": ["urgent", "billing"]}
    rows = [{"text": f"ticket {index}"} | cells for index in range(20)]
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="label")
    assert (result.verdict, result.challenger, result.king) == ("no-go", 0, 1)
