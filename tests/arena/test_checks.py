"""Each of these once gave `go`. The sides are columns of logged answers, so no model is loaded."""

import re

import pytest
import tiny

import tiltyard
from tiltyard import TiltyardError
from tiltyard.scoring.metrics import METRICS


@pytest.fixture
def duel(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.charts.interval", lambda *_: "")
    monkeypatch.setattr("tiltyard.report.charts.coverage", lambda *_: "")

    def play(rows, metric="label", **options):
        return tiltyard.duel("column:new", "column:old", rows, tmp_path, metric=metric, overwrite=True, **options)

    return play


def row(number, label, new, old, **more):
    return {"text": f"ticket {number}", "label": label, "new": new, "old": old, **more}


def honest_win(count=200):
    """Two labels. The challenger is always right, and the king misses every fifth row."""
    labels = ["ab"[number % 2] for number in range(count)]
    return [row(at, label, label, "ba"[at % 2] if at % 5 == 0 else label) for at, label in enumerate(labels)]


def failed(result):
    return [check.name for check in result.checks if not check.passed]


def test_an_honest_win_passes_all_four_and_the_report_says_so(duel):
    result = duel(honest_win())
    assert (result.verdict, len(result.checks), failed(result)) == ("go", 4, [])
    assert (result.out / "report.html").read_text().count("Passed:") == 4


@pytest.mark.parametrize(("false_alarms", "options"), [(2, {"tolerance": 0.05}), (45, {})])
def test_a_model_that_never_finds_the_rare_label_is_withheld(duel, false_alarms, options):
    def king(number):
        return "fraud" if number < 18 or 20 <= number < 20 + false_alarms else "ok"

    result = duel([row(at, "fraud" if at < 20 else "ok", "ok", king(at)) for at in range(1000)], **options)
    assert (result.verdict, failed(result)) == ("inconclusive", ["collapse"])
    assert "Of 20 items labelled 'fraud' it finds 0, and the king 18" in result.summary
    assert "Failed:" in (result.out / "report.html").read_text()


def test_a_label_that_is_found_far_less_often_is_withheld(duel):
    """The challenger finds 17 of 111 and the king 39, but the king's false alarms cost it more."""
    rare = [row(at, "hate", "hate" if at < 17 else "ok", "hate" if at < 39 else "ok") for at in range(111)]
    common = [row(at, "ok", "ok", "hate" if at < 211 else "ok") for at in range(111, 2000)]
    assert "it finds 17, and the king 39" in duel(rare + common).withheld


def test_a_model_must_beat_the_commonest_answer(duel):
    rows = [row(at, "b" if at < 20 else "a", "a", "b" if 20 <= at < 60 else "a") for at in range(200)]
    assert "Always answering 'a' would get 90.0% right" in duel(rows).withheld


def test_a_slice_that_falls_is_withheld_unless_it_is_proven_within_the_tolerance(duel):
    english = [one | {"language": "en"} for one in honest_win(600)]
    labels = ["ab"[at % 2] for at in range(400)]
    german = [
        row(1000 + at, label, "ba"[at % 2] if at < 12 else label, label, language="de")
        for at, label in enumerate(labels)
    ]
    assert "worse on 1 slice: de" in duel(english + german, by="language").withheld
    assert duel(english + german, by="language", tolerance=0.01).withheld
    assert duel(english + german, by="language", tolerance=0.1).verdict == "go"


def test_a_prompt_that_is_most_of_the_traffic_counts_by_its_rows_too(duel):
    frequent = [{"text": "Where is my card?", "label": "a", "new": "b", "old": "a"}] * 500
    result = duel(frequent + honest_win())
    assert (result.n, result.verdict, failed(result)) == (201, "inconclusive", ["items"])


def test_the_king_is_credited_where_its_log_has_gaps(duel):
    gaps = [row(1000 + at, "a", "b", "") for at in range(90)]
    assert "hindered on 90 of 290" in duel(honest_win() + gaps).withheld


def test_a_king_whose_answers_cannot_be_read_had_no_fair_attempt(duel):
    rows = [one | {"old": f"category number {'ab'.index(one['label'])}"} for one in honest_win()]
    assert "could not read 200 of its 200 answers" in duel(rows).withheld


def test_a_tolerance_is_read_as_a_percentage_and_one_that_passes_anything_is_refused(duel):
    assert duel(honest_win(), tolerance="2%").tolerance == 0.02
    with pytest.raises(TiltyardError, match=r"would pass any challenger.* write 2% or 0\.02"):
        duel(honest_win(), tolerance=2)


def test_an_open_duel_names_the_least_tolerance_that_it_would_pass(duel):
    rows = [one | {"old": one["new"]} for one in honest_win(100)]
    assert "no worse by more than 3.7 points" in duel(rows).summary
    assert [duel(rows, tolerance=limit).verdict for limit in (0.036, 0.037)] == ["inconclusive", "go"]


def test_the_rows_that_the_challenger_was_trained_on_are_left_out(llama, tmp_path):
    rows = tiny.sums(50)
    tuned = tiltyard.sft(llama, rows[:30], tmp_path / "run", lr=1e-2, epochs=4, holdout=0).out
    seen, mixed = (
        tiltyard.duel(tuned, llama, rows[:count], tmp_path / str(count), metric="loss") for count in (30, 50)
    )
    assert (seen.verdict, failed(seen)) == ("inconclusive", ["items"])
    fresh = tiltyard.duel(tuned, llama, rows[30:], tmp_path / "fresh", metric="loss")
    assert "trained on all 30 items" in seen.withheld and "Left out: 30 items" in mixed.summary
    assert (mixed.verdict, mixed.n, mixed.difference) == ("go", 20, pytest.approx(fresh.difference, rel=1e-4))


def test_a_score_outside_the_metrics_bounds_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(METRICS, "exact", (lambda *_: -3.0, METRICS["exact"][1]))
    with pytest.raises(TiltyardError, match="gave -3, outside its bounds of 0 to 1"):
        tiltyard.duel("column:new", "column:old", honest_win(8), tmp_path, metric="exact")


def test_a_tolerance_that_passes_anything_is_refused_before_training(llama, tmp_path):
    with pytest.raises(TiltyardError, match="would pass any challenger"):
        tiltyard.sft(llama, tiny.sums(), tmp_path / "run", metric="exact", tolerance=2, holdout=8)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def rows_of(*groups):
    """Each group is (its number of rows, the label, the challenger's answer, the king's answer)."""
    answers = [group[1:] for group in groups for _ in range(group[0])]
    return [row(number, *three) for number, three in enumerate(answers)]


@pytest.mark.parametrize("metric", ["exact", "contains", "f1"])
def test_references_that_repeat_are_checked_as_labels_under_other_metrics(duel, metric):
    rows = rows_of((60, "ok", "ok", "fraud"), (300, "ok", "ok", "ok"), (20, "fraud", "ok", "fraud"))
    assert "Of 20 items labelled 'fraud' it finds 0" in duel(rows, metric).withheld


def test_gaps_in_the_kings_log_do_not_count_as_readable_answers(duel):
    rows = rows_of((50, "x", "x", ""), (25, "x", "x", "It is x, I think"), (25, "y", "y", "It is y, I think"))
    assert failed(duel(rows)) == ["king"]


def test_stopping_early_waits_for_a_rare_label(duel):
    rows = rows_of((400, "x", "x", "y"), (400, "y", "y", "x"), (20, "z", "x", "z"))
    assert failed(duel(rows, stop_early=True)) == ["collapse"]


def test_tiny_slices_do_not_hide_one_that_fell(duel):
    rows = rows_of((8, "x", "y", "x"), (30, "x", "x", "y"), (30, "y", "y", "x"), (10, "x", "x", "x"))
    teams = ["fell"] * 8 + ["rose"] * 60 + [f"tiny {number}" for number in range(10)]
    rows = [one | {"team": team} for one, team in zip(rows, teams, strict=True)]
    assert "worse on 1 slice: fell" in duel(rows, by="team").withheld


def test_among_many_labels_two_ordinary_errors_are_no_collapse(duel):
    groups = [(2, "rare", "label 0", "rare")]
    for number in range(40):
        label = f"label {number}"
        groups += [(3, label, label, label), (3, label, label, "rare"), (2, label, "rare", "rare")]
    assert duel(rows_of(*groups)).verdict == "go"


def test_a_little_recall_that_is_traded_for_precision_is_no_collapse(duel):
    rows = rows_of((7, "a", "b", "a"), (493, "a", "a", "a"), (200, "b", "b", "a"), (300, "b", "b", "b"))
    assert duel(rows).verdict == "go"
    rows = rows_of((50, "a", "b", "a"), (450, "a", "a", "a"), (200, "b", "b", "a"), (300, "b", "b", "b"))
    assert failed(duel(rows)) == ["collapse"]


@pytest.mark.parametrize(
    ("metric", "wording"),
    [("number", "seven"), ("label", "seven"), ("label", "7, for reason {}")],
)
def test_a_lead_may_not_rest_on_what_the_king_words_its_own_way(duel, metric, wording):
    rows = rows_of((60, "7", "7", wording), (70, "1", "1", "1"), (70, "2", "2", "2"))
    result = duel([one | {"old": one["old"].format(at)} for at, one in enumerate(rows)], metric)
    assert (result.verdict, failed(result)) == ("inconclusive", ["king"])


@pytest.mark.parametrize("reply", ["I cannot tell", "Errors happen"])
def test_a_king_that_gives_no_label_whatever_the_reference_is_beaten(duel, reply):
    rows = rows_of((20, "x", "x", reply), (20, "y", "y", reply), (80, "x", "x", "x"), (80, "y", "y", "y"))
    assert duel(rows).verdict == "go"


def test_stopping_early_waits_for_a_label_that_is_partly_lost(duel):
    rows = rows_of((400, "x", "x", "y"), (400, "y", "y", "x"), (20, "z", "x", "z"), (20, "z", "z", "z"))
    assert failed(duel(rows, stop_early=True)) == ["collapse"]


def test_an_open_duel_gives_a_range_of_fresh_items(duel):
    close = duel(rows_of((18, "x", "x", "y"), (9, "y", "x", "y"), (100, "x", "x", "x"), (100, "y", "y", "y")))
    fewest, most = (
        int(number.replace(",", "")) for number in re.findall(r"About (\S+) to (\S+) fresh", close.summary)[0]
    )
    assert close.n < fewest < close.items_needed < most
    level = duel(rows_of((10, "x", "x", "y"), (9, "y", "x", "y"), (100, "x", "x", "x"), (100, "y", "y", "y")))
    assert "and perhaps far more" in level.summary


@pytest.mark.parametrize("gap", ["N/A", "NULL", "ERROR", "[timeout]", "openai.RateLimitError: 429"])
def test_a_missing_value_in_the_kings_log_is_a_gap_unless_it_is_a_label(duel, gap):
    rows = rows_of((20, "x", "x", gap), (20, "y", "y", gap), (80, "x", "x", "x"), (80, "y", "y", "y"))
    assert f"{gap!r} in place of an answer on 40 of 200" in duel(rows).withheld
    assert duel([*rows, *(row(1000 + at, gap, gap, gap) for at in range(20))]).verdict == "go"


@pytest.mark.parametrize("numbers", ["123", "102"])
@pytest.mark.parametrize("metric", ["label", "macro-f1"])
def test_a_king_that_numbers_the_labels_another_way_is_compared_again(duel, numbers, metric):
    def rows(king_errors):
        groups = []
        for at, label in enumerate("012"):
            groups += [(60, label, label, numbers[at]), (king_errors, label, label, numbers[at - 1])]
        return rows_of(*groups)

    assert "number the labels in another way" in duel(rows(king_errors=0), metric).withheld
    assert duel(rows(king_errors=20), metric).verdict == "go"


def test_a_king_whose_spans_end_a_character_early_had_no_fair_attempt(duel):
    def name(end):
        return [{"start": 0, "end": end, "label": "PER"}]

    rows = [{"text": f"Ada left at {at}", "spans": name(3), "new": name(3), "old": name(2)} for at in range(30)]
    assert "30 of its spans miss a true one by a single character" in duel(rows, "span-f1").withheld


def test_a_challenger_that_always_gives_the_usual_record_is_withheld(duel):
    records = [f'{{"order": {at}}}' if at < 8 else "{}" for at in range(400)]
    rows = [{"text": f"mail {at}", "answer": record, "new": "{}", "old": record} for at, record in enumerate(records)]
    assert "worse on the 8 items with another" in duel(rows, "json", tolerance=0.1).withheld
    assert duel([one | {"new": one["old"]} for one in rows], "json", tolerance=0.1).verdict == "go"


def test_customers_that_the_challenger_was_trained_on_are_left_out(llama, tmp_path):
    rows = [one | {"customer_id": at % 10 if at < 40 else at} for at, one in enumerate(tiny.sums(50))]
    tuned = tiltyard.sft(llama, rows[:30], tmp_path / "run", lr=1e-2, epochs=4, holdout=0).out

    def play(items, **options):
        return tiltyard.duel(tuned, llama, items, tmp_path / "duel", metric="loss", overwrite=True, **options)

    mixed = play(rows[30:])
    assert mixed.n == 10 and "Left out: 10 items from groups" in mixed.summary
    assert "Every item is from a group" in play(rows[30:40]).withheld
    assert play(rows[30:40], group="none").verdict == "go"
