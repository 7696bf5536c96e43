"""An answer that a model logged, or that a person marked bad, is no reference."""

import pytest

import tiltyard
from tiltyard.core.storage import read_record


def logged(number, answer, answered_by, **columns):
    request = {"model": "large", "messages": [{"role": "user", "content": f"ticket {number}"}]}
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
    return {"request": request, "response": {"answered_by": answered_by, "choices": [choice]}, **columns}


# The student said "a" to the first 30 and was wrong. The fallback gave the others their true labels.
LOG = [logged(n, "a", "model", new="a", old="b") for n in range(30)]
LOG += [logged(n, "ab"[n % 2], "fallback", new="ab"[n % 2], old="ab"[n % 2]) for n in range(30, 50)]


def test_a_duel_never_scores_a_student_against_its_own_answers(tmp_path):
    true_rows = [{"prompt": f"true {n}", "answer": "ab"[n % 2], "new": "a", "old": "b"} for n in range(10)]
    result = tiltyard.duel("column:new", "column:old", LOG + true_rows, tmp_path / "a")
    assert result.n == 10 and "50 rows with only a logged answer" in result.warnings[0]
    trusted = tiltyard.duel("column:new", "column:old", LOG, tmp_path / "b", answer_column="completion")
    assert (trusted.n, trusted.difference) == (20, 0)


def test_training_leaves_out_the_students_answers_and_a_log_gives_no_go(llama, tmp_path):
    result = tiltyard.sft(llama, LOG, tmp_path, max_steps=1, holdout=8, king_shots=0)
    record = read_record(tmp_path / "run.json")
    assert record["rows"] == 12 and "30 rows with a served model's own answer" in record["dropped"][0]
    items = result.duel.checks[0]
    assert not items.passed and "logged answers" in items.sentence


def test_an_answer_that_is_marked_bad_is_no_reference(tmp_path):
    rows = [{"prompt": f"q{n}", "answer": "a", "new": "a", "old": "b", "thumbs": "down"} for n in range(20)]
    rows += [{"prompt": f"r{n}", "answer": "b", "new": "a", "old": "b", "thumbs": "up"} for n in range(8)]
    assert tiltyard.duel("column:new", "column:old", rows, tmp_path).verdict == "no-go"


def test_a_challenger_is_not_its_own_reference(tmp_path):
    rows = [{"prompt": f"q{n}", "new": "ab"[n % 2], "old": "b"} for n in range(20)]
    with pytest.raises(tiltyard.TiltyardError, match="both the challenger and the references"):
        tiltyard.duel("column:new", "column:old", rows, tmp_path, answer_column="new")
