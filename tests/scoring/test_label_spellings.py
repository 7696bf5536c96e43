"""Two spellings that are both meant are two labels, and a slip or a habit of typing makes none."""

import pytest

import tiltyard
from tiltyard.data.answers.labels import label_key, read_labels
from tiltyard.targets.label import Label


def test_only_marks_that_come_in_pairs_are_dropped():
    assert len({*map(label_key, ["A", "A*", "A**", "5", "5'", '5"', "m²", "m2"])}) == 8
    assert {*map(label_key, ["A*", "**A***", '"A*".', "\u201ca*\u201d"])} == {"a*"}


@pytest.mark.parametrize(
    ("counts", "labels"),
    [
        ({"mW": 5, "MW": 100}, {"mW", "MW"}),
        ({"a": 9, "A": 9, "b": 9, "B": 9}, {"a", "A", "b", "B"}),
        (
            {"Polish": 9, "polish": 9, "paint": 9, "Paint.": 1, "wax": 9, "oil": 9},
            {"Polish", "polish", "paint", "wax", "oil"},
        ),
        ({"refund": 40, "Refund": 4, "late": 40}, {"refund", "late"}),
        ({"Yes": 9, "yes": 8, "No": 9, "NO": 8}, {"Yes", "No"}),
        ({"yes": 9, "yes.": 8, "no": 9}, {"yes", "no"}),
    ],
)
def test_frequent_spellings_stay_apart(counts, labels):
    found = read_labels("auto", [spelling for spelling, count in counts.items() for _ in range(count)])
    assert set(found) == labels
    assert read_labels(list(found), []) == found
    assert [Label(found).find_label(label) for label in found] == list(found)


def test_a_file_may_list_both_and_a_third_spelling_is_then_neither(tmp_path):
    (tmp_path / "labels.txt").write_text("mW\nMW\nmPa\nMPa\nkW\n")
    target = Label(read_labels(tmp_path / "labels.txt", []))
    assert target.labels == ("mW", "MW", "mPa", "MPa", "kW")
    assert target.find_label("KW") == "kW"
    with pytest.raises(ValueError, match="not among the labels"):
        target.find_label("mw")


@pytest.mark.parametrize(("lost", "kept"), [("A*", "A"), ("mW", "MW")])
def test_a_challenger_that_never_gives_one_of_the_two_loses(tmp_path, lost, kept):
    rows = [
        {"text": f"ticket {index}", "label": label, "new": kept if label == lost else label.lower(), "old": label}
        for index, label in enumerate([lost, "other"] * 10)
    ]
    rows += [{"text": f"note {index}", "label": kept, "new": kept, "old": kept} for index in range(20)]
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="label")
    assert (result.verdict, result.challenger, result.king) == ("no-go", 0.75, 1)
