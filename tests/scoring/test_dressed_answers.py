"""A right answer is read behind `Label:` or a sentence, and an answer that hedges is not."""

import pytest

import tiltyard
from tiltyard.scoring.json_metrics import fields, parse_json, same_json
from tiltyard.scoring.label_reader import LabelReader
from tiltyard.scoring.metrics import label, set_f1

LABELS = ("spam", "not spam", "card_arrival", "1", "type: spam")


def labels_given(answer):
    reader = LabelReader(labels=LABELS)
    return [name for name in LABELS if reader.matches(answer, name)]


@pytest.mark.parametrize(
    ("answer", "given"),
    [
        ("Label: spam", "spam"),
        ("label:not spam", "not spam"),
        ("**Category:** Card arrival.", "card_arrival"),
        ("**Category**: **spam**", "spam"),
        ("**Label: spam**", "spam"),
        ('The correct label is "spam".', "spam"),
        ("Final answer:\n\n1.0", "1"),
        ("It sells watches.\nLabel: spam", "spam"),
        ("Label: spam\nReason: it sells watches.", "spam"),
        ('```json\n{"label": "spam", "confidence": 1}\n```', "spam"),
        ("<think>Label: not spam</think>Label: spam", "spam"),
        ("Type: spam", "type: spam"),
    ],
)
def test_a_label_that_is_introduced_as_one_is_read(answer, given):
    assert labels_given(answer) == [given]


@pytest.mark.parametrize(
    "answer",
    [
        "Label: spam or card arrival",
        "Label: spam, not spam",
        "Label: spam\nLabel: not spam",
        "Label: spam\nOr perhaps card_arrival.",
        '{"label": "spam", "otherwise": "card arrival"}',
        '{"label": ["spam", "not spam"]}',
        "Anything but: spam",
        "This is hardly spam",
        "Label:",
    ],
)
def test_an_answer_that_hedges_gives_no_label(answer):
    assert labels_given(answer) == []


def test_further_lines_count_as_a_hedge_where_the_other_labels_are_unknown():
    assert label("Label: spam", "spam") == 1
    assert label("Label: spam\nor ham", "spam") == 0


def test_one_json_value_among_sentences_is_read():
    reference = '{"a": [1], "b": "}"}'
    assert same_json(f"Here it is: {reference}. Anything else?", reference) == 1
    assert fields('Here it is:\n{"a": [1], "b": 2}', reference) == 0.5
    assert set_f1('The tags are ["b", "a"].', '["a", "b"]') == 1
    for answer in (f'Either {reference} or {{"a": 2}}', f'Here: {{"x": {reference}', f'Here: [{reference}, {{"a'):
        assert same_json(answer, reference) is None
    assert parse_json("A reference in words, as in [1].") is None


@pytest.mark.parametrize(
    ("metric", "references", "dressed"),
    [("label", ("a", "b"), "Label: {}"), ("json", ('{"a": 0}', '{"a": 1}'), "Here it is: {}")],
)
def test_a_king_that_dresses_its_answers_is_right(tmp_path, metric, references, dressed):
    rows = [
        {"text": f"ticket {index}", "label": reference, "new": references[0], "old": dressed.format(reference)}
        for index, reference in enumerate(references * 10)
    ]
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric=metric)
    assert (result.verdict, result.challenger, result.king) == ("no-go", 0.5, 1)
