"""Two columns that could both be the answer must agree, unless a flag says which it is."""

import pytest

import tiltyard
from tiltyard import TiltyardError
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings


def answer_of(record, **options):
    [row] = read_rows([record], ReadSettings(**options), ReadReport())
    return row.answer


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "?", "answer": "a", "response": "b"},
        {"prompt": "?", "Target": "spam", "Output": "not spam"},
        {"prompt": "?", "answer": 12, "completion": "Adding them up gives 120."},
        {"prompt": "?", "solution": "Six and six make 12.", "response": "Six and six make 13."},
        {"prompt": "?", "solution": "13", "answer": "12"},
        {"text": "?", "label": "a", "response": "b"},
    ],
)
@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_columns_that_disagree_are_an_error(record, skip_bad_rows):
    with pytest.raises(TiltyardError, match=r"row 1: the columns \w+ and \w+ could both be .* --answer-column"):
        answer_of(record, skip_bad_rows=skip_bad_rows)


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        (
            {"problem": "?", "solution": "So it is $\\boxed{\\frac12}$.", "answer": "1/2"},
            "So it is $\\boxed{\\frac12}$.",
        ),
        ({"prompt": "?", "response": "Adding them up gives 12.", "answer": 12}, "Adding them up gives 12."),
        ({"prompt": "?", "response": "Yes.", "answer": "yes"}, "Yes."),
        ({"prompt": "?", "output": "1", "target": 1.0}, "1"),
        ({"prompt": "?", "response": "", "answer": "a"}, "a"),
        ({"prompt": "?", "response": "a", "answer": None}, "a"),
        ({"prompt": "?", "response": "a", "label": True, "category": "b"}, "a"),
    ],
)
def test_ordinary_data_sets_are_read(record, answer):
    assert answer_of(record) == answer


def test_a_flag_settles_it_and_predict_needs_none(tmp_path):
    rows = [{"prompt": f"Q{index}", "answer": "a", "response": "b", "new": "b", "old": "a"} for index in range(8)]
    with pytest.raises(TiltyardError, match="response and answer"):
        tiltyard.duel("column:new", "column:old", rows, tmp_path / "a", metric="label")
    named = tiltyard.duel("column:new", "column:old", rows, tmp_path / "b", metric="label", answer_column="answer")
    assert (named.challenger, named.king) == (0, 1)

    (tmp_path / "model.py").write_text("def pick(messages):\n    return 'c'\n")
    assert tiltyard.predict(f"{tmp_path / 'model.py'}:pick", rows, tmp_path / "out.jsonl").rows == 8
