"""The metric and the king of a duel whose user named neither."""

import json

import pytest

import tiltyard
from tiltyard.arena.default_metric import with_metric
from tiltyard.arena.settings import ScoreSettings
from tiltyard.core.storage import read_log
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.settings import ReadSettings

pytestmark = pytest.mark.usefixtures("no_charts")

SENTENCE = "Thank you for writing about order {}. You are entitled to a full refund within thirty days."
SUMS = [{"prompt": f"What is {number} and 3?", "answer": str(number + 3)} for number in range(20)]
QUICK = {"max_steps": 1, "holdout": 8, "max_new_tokens": 4}


def settings_for(answer):
    records = [{"prompt": f"question {number}", "answer": answer(number)} for number in range(200)]
    return with_metric(ScoreSettings(), None, read_rows(records, ReadSettings(), ReadReport()))


@pytest.mark.parametrize(
    ("answer", "metric"),
    [
        (lambda n: ["spam", "ham"][n % 2], "label"),
        (lambda n: "ok" if n % 20 else "fraud", "macro-f1"),
        (lambda n: str(n % 3), "label"),
        (lambda n: json.dumps(["a", "b", "c"][: n % 3 + 1]), "micro-f1"),
        (lambda n: str(n % 17 + 2), "number"),
        (lambda n: f"{n} and one more make {n + 1}.\n#### {n + 1}", "number"),
        (lambda n: f"{1900 + n}-06-20", "exact"),
        (lambda n: json.dumps({"count": n}), "json"),
        (lambda n: json.dumps([n, n + 1]), "json"),
        (lambda n: json.dumps({"summary": 2 * SENTENCE.format(n)}), "loss"),
        (SENTENCE.format, "loss"),
        (lambda n: f"感谢您就订单{n}与我们联系，您可以全额退款", "loss"),  # noqa: RUF001
    ],
)
def test_the_metric_follows_the_references(answer, metric):
    assert settings_for(answer).metric == metric


def test_an_answer_has_room_to_be_as_long_as_the_references():
    assert settings_for(lambda n: json.dumps(list(range(n, n + 200)))).max_new_tokens == 500


def duel_of_columns(folder, answer, new, old, **options):
    rows = [{"prompt": f"question {n}", "answer": answer(n), "new": new(n), "old": old(n)} for n in range(200)]
    return tiltyard.duel("column:new", "column:old", rows, folder, overwrite=True, **options)


def test_free_text_gets_no_go_unless_its_metric_is_named(tmp_path):
    sides = (SENTENCE.format, SENTENCE.format, lambda n: "No.")
    result = duel_of_columns(tmp_path, *sides)
    assert (result.metric, result.verdict, result.challenger) == ("f1", "inconclusive", 1)
    assert "only shows progress" in result.summary and "tiltyard judge" in result.summary
    assert duel_of_columns(tmp_path, *sides, metric="f1").verdict == "go"


def test_a_king_is_not_beaten_for_answering_in_a_sentence(tmp_path):
    date = "{}-06-20".format
    sides = (date, lambda n: date(n - n % 2), lambda n: f"The date is {date(n)}.")
    assert "--metric contains" in duel_of_columns(tmp_path, *sides).withheld
    assert duel_of_columns(tmp_path, *sides, metric="exact").verdict == "go"


def test_two_sides_that_never_match_the_references_pass_no_tolerance(tmp_path):
    result = duel_of_columns(tmp_path, "Title {}".format, lambda n: "zzz", "Heading {}".format, tolerance=0.05)
    assert "hardly any answer of either side is right" in result.withheld


def test_a_model_that_learnt_only_the_commonest_sum_gets_no_go(tmp_path):
    """That is all that training on shuffled answers can teach."""
    result = duel_of_columns(tmp_path, lambda n: str(min(n % 17, 12)), lambda n: "12", lambda n: "99")
    assert result.metric == "number" and "Always answering '12'" in result.withheld


def test_a_lower_loss_is_only_progress_unless_it_is_named_or_the_rows_are_plain_text(llama, tmp_path):
    rows = [{"prompt": f"Say {number}.", "answer": SENTENCE.format(number)} for number in range(24)]
    options = {"full": True, "lr": 1e-2, "max_steps": 4, "holdout": 8}
    progress = tiltyard.sft(llama, rows, tmp_path, **options).duel
    assert (progress.metric, progress.verdict) == ("loss", "inconclusive")
    assert progress.interval[0] > 0 and "--metric loss lets this figure decide" in progress.summary
    named = tiltyard.sft(llama, rows, tmp_path, **options, metric="loss", king_shots=0).duel
    assert (named.verdict, named.difference) == ("go", progress.difference)
    texts = [{"text": SENTENCE.format(number)} for number in range(100, 108)]
    assert tiltyard.duel(tmp_path, llama, texts, tmp_path / "texts").verdict == "go"


def test_the_default_king_is_the_starting_model_with_worked_examples(llama, tmp_path):
    rows = SUMS
    default = tiltyard.sft(llama, rows, tmp_path, **QUICK).duel
    assert default.metric == "number" and "with 12 worked examples" in default.summary
    answers = read_log(tmp_path / "duel/king.jsonl")
    tiltyard.sft(llama, rows, tmp_path, **QUICK, king=llama, king_shots=12)
    assert read_log(tmp_path / "duel/king.jsonl") == answers
    assert "weakest comparison" in tiltyard.sft(llama, rows, tmp_path, **QUICK, king_shots=0).duel.summary


def test_the_examples_leave_room_for_every_item(llama, tmp_path):
    result = tiltyard.sft(llama, SUMS, tmp_path, **QUICK, max_seq_len=160).duel
    assert "worked example" in result.summary and "with 12" not in result.summary
    assert "prompt too long" not in result.flags["king"]
