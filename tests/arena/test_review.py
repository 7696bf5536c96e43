"""A duel with no references: agreement, a person's choices in a sheet, and the verdict that they give."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import binomtest

import tiltyard
from tiltyard.arena.statistics.disagreements import DisagreementTest
from tiltyard.arena.unreferenced.answers import AnswerReader
from tiltyard.cli.main import main
from tiltyard.core.storage import read_log, read_record

pytestmark = pytest.mark.usefixtures("no_charts")


def traffic(count, wins=0, losses=0):
    """Each prompt ends with its true label. The challenger alone is right on the first rows, and then the king."""
    rows = []
    for index in range(count):
        right, wrong = ("card", "loan") if index % 2 else ("loan", "card")
        new = wrong if wins <= index < wins + losses else right
        rows.append({"prompt": f"ticket {index} {right}", "new": new, "old": wrong if index < wins else right})
    return rows


def duel(rows, out, **options):
    return tiltyard.duel("column:new", "column:old", rows, out, **options)


def read_sheet(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_sheet(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def judge(out, positions=slice(None), **saving):
    """Write a sheet, fill in these rows of it truthfully, and return the verdict."""
    sheet = out.with_suffix(".csv")
    tiltyard.review(out, sheet=sheet)
    rows = read_sheet(sheet)
    for row in rows[positions]:
        truth = row["prompt"].split()[-1]
        row["choice"] = "A" if row["A"] == truth else "b " if row["B"] == truth else "Neither"
    save_sheet(sheet, rows, **saving)
    return tiltyard.review(out, sheet=sheet)


def test_the_test_is_the_bet_against_the_exact_bound_on_disagreement():
    test = DisagreementTest(20_000, 1200, threshold=-0.02)
    assert test.share_interval == pytest.approx(tuple(binomtest(1200, 20_000).proportion_ci(0.99)))
    shares = np.array([0.99, 0.7, 0.45, 0.25, 0.12, 0.05, 0.015])
    purses = np.array([0.3, 0.2, 0.15, 0.12, 0.1, 0.08, 0.05])
    t = 0.02 / test.share_interval[1]
    differences = np.random.default_rng(0).choice([1, 1, 1, -1, 0], 60)
    verdicts = []
    for count in range(1, 61):
        wealth = purses @ np.prod(1 + np.outer(shares, differences[:count] + t) / (1 - t), axis=1)
        verdicts.append(test.compare(differences[:count]).verdict)
        assert (verdicts[-1] == "go") == (wealth >= 50) == (test.progress(differences[:count]) == 1)
    assert set(verdicts) == {"go", "inconclusive"}


def test_sides_that_seldom_differ_need_no_review(tmp_path):
    rows = traffic(600, losses=6)
    results = [duel(rows, tmp_path, tolerance=tolerance, metric="label") for tolerance in (0.03, 0.02, None)]
    assert [result.verdict for result in results] == ["go", "inconclusive", "inconclusive"]
    assert results[0].interval[0] == pytest.approx(-binomtest(6, 600).proportion_ci(0.99).high)
    assert (results[1].review.agreement, results[1].review.labels["card"]) == (0.99, (300, 0.99))
    assert f"tiltyard review --run {tmp_path}" in results[1].summary
    with pytest.raises(tiltyard.TiltyardError, match="No row has a reference"):
        duel(rows, tmp_path, metric="macro-f1")


@pytest.mark.parametrize(("wins", "losses", "verdict"), [(55, 5, "go"), (2, 58, "no-go")])
def test_a_few_choices_in_a_sheet_give_the_duel_its_verdict(tmp_path, wins, losses, verdict):
    rows = traffic(400, wins, losses)
    out = tmp_path / "duel"
    duel(rows, out, tolerance=0.02)
    result = judge(out, slice(30), delimiter=";", encoding="utf-16")
    assert (result.verdict, len(result.review.choices)) == (verdict, 30)
    assert result.interval[0] < (wins - losses) / 400 < result.interval[1]
    assert all((who == "challenger") == (int(item) <= wins) for item, who in result.review.choices.items())
    tiltyard.review(out, sheet=tmp_path / "rest.csv")
    assert 7 < sum(row["A"] in row["prompt"] for row in read_sheet(tmp_path / "rest.csv")) < 23
    assert "A person judged 30" in (out / "report.html").read_text()
    assert read_record(out / "duel.json")["result"]["summary"] == duel(rows, out, tolerance=0.02).summary


def test_choices_after_a_gap_do_not_count_so_nobody_can_pick_the_easy_ones(tmp_path, capsys):
    duel(traffic(400, wins=30), tmp_path / "duel")
    assert judge(tmp_path / "duel", slice(1, None)).verdict == "inconclusive"
    assert "has no choice, and those after it" in capsys.readouterr().err
    assert judge(tmp_path / "duel", slice(1)).verdict == "go"


@pytest.mark.parametrize(("truth", "verdict"), [("fraud", "inconclusive"), ("card", "go")])
def test_a_label_that_the_challenger_never_gives_is_looked_at_alone(tmp_path, truth, verdict):
    rows = traffic(600) + [{"prompt": f"odd {n} {truth}", "new": "card", "old": "fraud"} for n in range(8)]
    assert "may be worse on 1 label: fraud" in duel(rows, tmp_path / "duel", tolerance=0.05).withheld
    result = judge(tmp_path / "duel", slice(5))
    assert (result.verdict, result.review.finished) == (verdict, True)


def test_a_slice_that_the_challenger_loses_withholds_the_verdict(tmp_path):
    rows = [row | {"lang": "de" if index < 10 else "en"} for index, row in enumerate(traffic(600, losses=10))]
    duel(rows, tmp_path / "duel", tolerance=0.05, by="lang")
    assert "is worse on 1 slice: de" in judge(tmp_path / "duel", slice(5)).withheld


@pytest.mark.parametrize(("truth", "verdict"), [("loan", "inconclusive"), ("card", "go")])
def test_a_disagreement_on_much_of_the_traffic_must_be_judged(tmp_path, truth, verdict):
    rows = traffic(300) + [{"prompt": f"where is my {truth}", "new": "card", "old": "loan"}] * 200
    assert "row by row the lead may be -40 points" in duel(rows, tmp_path / "duel", tolerance=0.05).withheld
    assert judge(tmp_path / "duel").verdict == verdict


def test_a_king_with_no_answer_is_not_beaten_for_it(tmp_path):
    duel([row | {"old": ""} if index < 30 else row for index, row in enumerate(traffic(200))], tmp_path / "duel")
    result = judge(tmp_path / "duel")
    assert (result.verdict, result.difference) == ("inconclusive", 0)


def test_only_differences_that_never_matter_are_ignored():
    same = [("Card arrival.", "card_arrival"), ("1", "1.0"), ("<think>so</think>C", "C")]
    labels = AnswerReader([answer for pair in same for answer in pair] + ["C++"] * 2)
    assert [labels.key(one) == labels.key(other) for one, other in [*same, ("C", "C++")]] == [True] * 3 + [False]
    tags = AnswerReader(['["a", "b"]', '["b","a"]', '["a"]'])
    assert (tags.key('["a", "b"]'), tags.labels('["b","a"]')) == (tags.key('["b","a"]'), ["a", "b"])
    text = AnswerReader(["x = -1", "x = 1", "[1, 2]", "[2, 1]", '{"a": 1, "b": 2}'])
    assert len(set(map(text.key, ["x = -1", "x = 1", "[1, 2]", "[2, 1]"]))) == 4
    assert text.key('{"a": 1, "b": 2}') == text.key('```json\n{"b":2,"a":1}\n```')


def test_rankings_in_another_order_disagree(tmp_path):
    rows = [{"prompt": f"query {n}", "new": '["c", "b", "a"]', "old": '["a", "b", "c"]'} for n in range(200)]
    result = duel(rows, tmp_path, tolerance=0.05)
    assert (result.verdict, result.review.agreement) == ("inconclusive", 0)


def test_a_sheet_is_never_rewritten_runs_no_formula_and_belongs_to_its_duel(tmp_path, capsys):
    rows = traffic(40, wins=8)
    rows[0]["prompt"] = "=1+1"
    duel(rows, tmp_path / "duel")
    sheet = tmp_path / "sheet.csv"
    command = ["review", "--run", str(tmp_path / "duel"), "--sheet", str(sheet), "--json"]
    assert (main(command), json.loads(capsys.readouterr().out)["verdict"]) == (2, "inconclusive")
    filled = read_sheet(sheet)
    assert (list(filled[0]), "'=1+1" in [row["prompt"] for row in filled]) == (
        ["id", "prompt", "A", "B", "choice"],
        True,
    )

    filled[0]["choice"], filled[1]["choice"] = "answer: Savings", "bth"
    save_sheet(sheet, filled)
    with pytest.raises(tiltyard.TiltyardError, match="line 3: the choice is 'bth'"):
        tiltyard.review(tmp_path / "duel", sheet=sheet)
    for second, judged in (("both", ["neither", "both"]), ("", ["neither"])):
        filled[1]["choice"] = second
        save_sheet(sheet, filled)
        saved = sheet.read_bytes()
        assert list(tiltyard.review(tmp_path / "duel", sheet=sheet).review.choices.values()) == judged
        assert sheet.read_bytes() == saved
    assert [row["messages"][-1]["content"] for row in read_log(tmp_path / "duel/references.jsonl")] == ["Savings"]

    retrained = [row | {"new": "other"} for row in rows]
    assert duel(retrained, tmp_path / "duel", overwrite=True).review.choices == {}
    with pytest.raises(tiltyard.TiltyardError, match="is no disagreement of the duel"):
        tiltyard.review(tmp_path / "duel", sheet=sheet)
    assert list(duel(rows, tmp_path / "duel", overwrite=True).review.choices.values()) == ["neither"]


def test_a_duel_that_a_metric_decided_keeps_its_verdict(tmp_path):
    rows = [row | {"answer": row["old"]} for row in traffic(100, wins=20)]
    assert duel(rows, tmp_path / "duel", metric="exact").verdict == "no-go"
    result = judge(tmp_path / "duel")
    assert (result.verdict, result.out) == ("go", tmp_path / "duel/review")
    assert read_record(tmp_path / "duel/duel.json")["result"]["verdict"] == "no-go"


def test_a_review_replaces_no_other_duel_and_no_file_of_the_users_and_reads_no_newer_choices(tmp_path):
    rows = traffic(40, wins=8)
    duel([row | {"answer": row["old"]} for row in rows], tmp_path / "duel", metric="exact")
    inner = duel(rows[:20], tmp_path / "duel/review").out
    with pytest.raises(tiltyard.TiltyardError, match="holds another duel"):
        judge(tmp_path / "duel")
    for name in ("choices.jsonl", "references.jsonl"):
        (inner / name).write_text("mine")
        with pytest.raises(tiltyard.TiltyardError, match=f"already holds {name}"):
            judge(inner)
        (inner / name).unlink()
    with pytest.raises(tiltyard.TiltyardError, match="is not a folder"):
        tiltyard.review(inner, sheet=inner / "items.jsonl/sheet.csv")
    assert judge(inner).n == 20
    choices = inner / "choices.jsonl"
    choices.write_text(choices.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(tiltyard.TiltyardError, match="newer Tiltyard"):
        judge(inner)


@pytest.mark.parametrize("command", ["sft", "distill"])
def test_the_answers_are_trained_on_and_are_then_no_items(llama, tmp_path, command):
    rows = traffic(24, wins=8)
    duel(rows, tmp_path / "duel")
    judge(tmp_path / "duel")
    options = {"reviewed": tmp_path / "duel", "holdout": 12, "max_steps": 1, "labels": "auto", "king_shots": 0}
    if command == "sft":
        run = tiltyard.sft(llama, rows, tmp_path / "run", answer_column="old", **options)
    else:
        run = tiltyard.distill("column:old", llama, rows, tmp_path / "run", **options)
        review = tiltyard.review(run.out, sheet=tmp_path / "run.csv").review
        assert review.agreement == pytest.approx(run.agreement.score)
    held_out = {row["prompt"] for row in read_log(run.out / "holdout.jsonl")}
    assert (len(held_out), held_out & {row["prompt"] for row in rows[:8]}) == (12, set())
    assert read_record(run.out / "run.json")["rows"] == 12
    again = tiltyard.duel(run.out, "column:old", rows, tmp_path / "again")
    assert {item["prompt"] for item in read_log(again.out / "items.jsonl")} == held_out


@pytest.mark.parametrize("has_eval_data", [False, True])
def test_a_student_is_not_tested_on_the_customers_of_reviewed_rows(llama, tmp_path, has_eval_data):
    # The first row of each of the first eight customers is reviewed.
    rows = [row | {"customer_id": index % 12} for index, row in enumerate(traffic(36, wins=8))]
    duel(rows, tmp_path / "duel", group="none")
    judge(tmp_path / "duel")
    options = {"reviewed": tmp_path / "duel", "max_steps": 1, "labels": "auto", "holdout": 9}
    if has_eval_data:
        options |= {"eval_data": rows, "holdout": None}
        rows = [row | {"prompt": f"old {row['prompt']}", "customer_id": 20 + row["customer_id"]} for row in rows]
    run = tiltyard.distill("column:old", llama, rows, tmp_path / "run", **options)
    customers = {row["customer_id"] for row in read_log(run.out / "holdout.jsonl")}
    assert len(customers) >= 3 and customers <= {8, 9, 10, 11}


def test_overwriting_a_run_keeps_the_choices_and_the_right_answers(llama, tmp_path):
    rows = [row | {"answer": row["prompt"].split()[-1]} for row in traffic(24, wins=24)]
    options = {"holdout": 12, "max_steps": 1, "labels": "auto", "king": "column:old", "overwrite": True}
    run = tiltyard.sft(llama, rows, tmp_path / "run", **options).out
    before = judge(run)
    files = {name: (before.out / name).read_bytes() for name in ("choices.jsonl", "references.jsonl")}
    tiltyard.sft(llama, rows, run, **options)
    assert {name: (before.out / name).read_bytes() for name in files} == files
    assert tiltyard.review(run, sheet=tmp_path / "again.csv").review.choices == before.review.choices != {}


def test_agreeing_on_the_usual_record_does_not_hide_that_all_others_are_lost(tmp_path):
    rows = [{"prompt": f"mail {at}", "new": "{}", "old": f'{{"order": {at}}}' if at < 8 else "{}"} for at in range(400)]
    assert 'Of 8 items in "the king\'s answers other than {}"' in duel(rows, tmp_path, tolerance=0.1).withheld


def test_a_king_whose_log_says_null_is_not_beaten_there(tmp_path):
    rows = [one | {"old": "NULL"} if at < 40 else one for at, one in enumerate(traffic(200))]
    duel(rows, tmp_path / "duel")
    sheet = tmp_path / "sheet.csv"
    tiltyard.review(tmp_path / "duel", sheet=sheet)
    choices = [line | {"choice": "B" if line["A"] == "NULL" else "A"} for line in read_sheet(sheet)]
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(choices[0]))
        writer.writeheader()
        writer.writerows(choices)
    assert tiltyard.review(tmp_path / "duel", sheet=sheet).verdict != "go"
