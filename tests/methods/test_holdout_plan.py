"""A run's holdout is sized for its question, keeps to its groups and dates, and stays the same when it resumes."""

import numpy as np
import pytest
import tiny

import tiltyard
from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rows.holdout import Split
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import SplitSettings
from tiltyard.methods.holdout_plan import DuelQuestion, plan_split, say_if_too_few
from tiltyard.scoring.score_metric import mae_scorer

pytestmark = pytest.mark.usefixtures("no_charts")


def labelled(*counts):
    return [Row(text=str(label)) for label, count in enumerate(counts) for _ in range(count)]


def question(metric="label", **parts):
    return DuelQuestion(metric, span=1, labels_of=lambda row: [row.text], **parts)


@pytest.mark.parametrize(
    ("counts", "asked", "size"),
    [
        ((15_000, 15_000), question(), 200),
        ((15_000, 15_000), question(tolerance=0.05), 371),
        ((15_000, 15_000), question(tolerance=0.02), 2109),
        ((15_000, 15_000), question(tolerance=0.001), 2500),
        ((15_000, 15_000), question(items_are_cheap=True), 2109),
        ((2000, 2000), question(items_are_cheap=True), 800),
        ((27_000, 3000), question("recall:1", tolerance=0.05, items_are_cheap=True), 3710),
        ((27_000, 3000), question("macro-f1", tolerance=0.05), 1031),
        ((8,) * 100, question(tolerance=0.02, items_are_cheap=True), 80),
    ],
)
def test_the_default_size_follows_the_question_the_cost_and_what_training_can_spare(counts, asked, size):
    assert plan_split(labelled(*counts), None, SplitSettings(), asked, None).size == pytest.approx(size, rel=0.005)


def test_a_tolerance_on_an_error_gets_the_items_with_which_equal_models_pass_it():
    tolerance = 0.15
    scores = [1, 2, 3, 4, 5] * 1000
    prompt = {"role": "user", "content": "Rate it."}
    rows = [Row(messages=[prompt, {"role": "assistant", "content": str(score)}]) for score in scores]
    asked = DuelQuestion.of(mae_scorer(), tolerance, None, rows)
    size = asked.items_for_tolerance
    assert plan_split(rows, None, SplitSettings(), asked, None).size == size
    errors = np.abs(np.random.default_rng(0).normal(0, np.std(scores) / 3**0.5, (30, 2, size)))
    verdicts = [compare_bounded(king - challenger, 4, tolerance=tolerance).verdict for challenger, king in errors]
    assert 0.7 < verdicts.count("go") / 30 < 0.95


def test_a_file_of_the_size_that_the_note_asks_for_is_large_enough(capsys):
    asked = question(tolerance=0.02)
    say_if_too_few(labelled(400), labelled(1600), Split(size=400), asked)
    assert "400 items, and needs about 2,200 to prove a tolerance of 0.02" in (note := capsys.readouterr().err)
    assert "11,000 as --data" in note
    split = plan_split(labelled(11_000), None, SplitSettings(), asked, None)
    say_if_too_few(labelled(split.size), labelled(11_000 - split.size), split, asked)
    assert not capsys.readouterr().err


def test_a_duel_counts_a_customer_once_and_keeps_its_answers_when_that_is_changed(tmp_path, capsys):
    def row(index):
        right, wrong = "ab" if index % 2 else "ba"
        answers = {"new": wrong if index // 20 == 3 else right, "old": wrong if index < 60 else right}
        return {"text": f"ticket {index}", "label": right, "customer_id": index // 20} | answers

    rows = list(map(row, range(200)))
    grouped = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="label")
    assert "Rows with the same customer_id count as one item." in capsys.readouterr().err
    by_row = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="label", group="none")
    assert [(duel.verdict, duel.n) for duel in (grouped, by_row)] == [("inconclusive", 10), ("go", 200)]
    assert "Reusing 200" in capsys.readouterr().err


def test_a_run_holds_out_its_newest_customers_and_keeps_them_when_its_question_changes(llama, tmp_path):
    rows = [{"prompt": f"{i} + 1", "answer": "yes", "user": i // 10, "day": i // 10} for i in range(700)]
    options = {"max_steps": 1, "metric": "exact", "max_new_tokens": 1}
    for tolerance in (None, 0.02):
        run = tiltyard.sft(llama, rows, tmp_path, tolerance=tolerance, **options)
        assert {row["user"] for row in read_log(tmp_path / "holdout.jsonl")} == set(range(56, 70))
        assert (run.duel.n, read_record(tmp_path / "run.json")["rows"]) == (14, 560)
    with pytest.raises(tiltyard.TiltyardError, match="group was None and is now 'none'"):
        tiltyard.sft(llama, rows, tmp_path, group="none", **options)


def test_a_student_learns_no_prompt_of_a_held_out_customer(llama, tmp_path):
    rows = [row | {"user": index % 6, "big": row["answer"]} for index, row in enumerate(tiny.sums())]
    rows += [{"prompt": f"unlabelled {index}", "user": index % 6, "big": "1"} for index in range(24)]
    tiltyard.distill("column:big", llama, rows, tmp_path, holdout=8, max_steps=1, metric="exact", max_new_tokens=1)
    record = read_record(tmp_path / "run.json")
    assert (record["rows"], record["held_out"], record["dropped"][0][:25]) == (32, 8, "8 rows of a held-out user")
