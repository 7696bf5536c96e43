"""Duels whose answers are scores."""

import json

import numpy as np
import pytest
from loopback import serving
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import mean_absolute_error

import tiltyard
from tiltyard.data.answers.scores import read_scores, score_in_answer


@pytest.fixture(autouse=True)
def no_report(monkeypatch, request):
    if "report" not in request.node.name:
        monkeypatch.setattr("tiltyard.arena.duel.write_report", lambda *_: None)


def rated(count=120, new=0.2, old=0.6):
    """Rows with true scores from 1 to 5, and two columns that miss them by noise of these sizes."""
    generator = np.random.default_rng(0)
    truths = generator.integers(2, 11, count) / 2
    columns = [(truths + generator.normal(0, noise, count)).clip(1, 5).round(1).tolist() for noise in (new, old)]
    return [
        {"text": f"review {number}", "score": truth, "new": ours, "old": theirs}
        for number, (truth, ours, theirs) in enumerate(zip(truths.tolist(), *columns, strict=True))
    ]


def duel(rows, out, challenger="column:new", king="column:old", **options):
    return tiltyard.duel(challenger, king, rows, out, task="score", answer_column="score", **options)


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("4", 4),
        (" -0.5\n", -0.5),
        ("\u22122,5", -2.5),
        ("$1,250.50", 1250.5),
        ("Score: 4/5", 4),
        ("**Rating:** 3.5 out of 5", 3.5),
        ("I would give it a 2 on a scale of 1 to 5.", 2),
        ("Text 1 and Text 2 are close: 4.5", 4.5),
        ('{"reason": "2 typos", "score": 4}', 4),
        ("<think>Maybe 2, or 3.</think>4", 4),
        ("3\nIt has 2 typos.", 3),
        ("3 or 4", None),
        ("3-4", None),
        ("As GPT-4, I cannot say.", None),
        ("nan", None),
        ("1e999", None),
        ("", None),
    ],
)
def test_an_answer_gives_one_score_or_none(answer, score):
    assert score_in_answer(answer) == score


def test_a_column_settles_what_its_commas_mean():
    assert read_scores(["1,250", "2,5"]) == [1.25, 2.5]
    assert read_scores(["1,250", "2.5"]) == [1250, 2.5]


def test_errors_and_correlations_are_the_libraries_and_the_report_draws_both_sides(tmp_path):
    rows = rated()
    result = duel([row | {"old": f"Score: {row['old']}/5"} for row in rows], tmp_path)
    assert (result.verdict, result.metric) == ("go", "mae")
    truths = [row["score"] for row in rows]
    for side, column in (("challenger", "new"), ("king", "old")):
        given = [row[column] for row in rows]
        assert getattr(result, side) == pytest.approx(mean_absolute_error(truths, given))
        expected = {"Pearson's r": pearsonr(truths, given)[0], "Spearman's rho": spearmanr(truths, given)[0]}
        assert result.figures[side] == pytest.approx(expected)
    page = (tmp_path / "report.html").read_text()
    assert [plot.split("</g>")[0].count("<use") for plot in page.split('id="dots"')[1:]] == [120, 120]


def test_the_unit_of_the_scores_changes_no_verdict(tmp_path):
    rows = rated(new=0.3, old=0.3)
    small = duel(rows, tmp_path / "small", tolerance=0.25)
    scaled = [row | {name: 1e4 * row[name] - 7e4 for name in ("score", "new", "old")} for row in rows]
    large = duel(scaled, tmp_path / "large", tolerance=2500)
    assert (small.verdict, large.verdict) == ("go", "go")
    assert large.interval == pytest.approx([1e4 * end for end in small.interval], rel=0.02)
    with pytest.raises(tiltyard.TiltyardError, match="own unit"):
        duel(rows, tmp_path / "wide", tolerance=5)


@pytest.mark.parametrize("answer", ["I cannot say.", "", "-1", "It dates from 2019."])
def test_a_king_that_gives_no_score_never_helps_the_challenger(tmp_path, answer):
    rows = [row | {"old": row["new"] if number % 4 else answer} for number, row in enumerate(rated())]
    assert duel(rows, tmp_path).verdict == "inconclusive"


@pytest.mark.parametrize("answer", ["I cannot say.", ""])
def test_a_challenger_that_gives_no_score_has_the_worst_error(tmp_path, answer):
    rows = [row | {"new": row["score"] if number % 4 else answer} for number, row in enumerate(rated())]
    result = duel(rows, tmp_path)
    assert (result.verdict, result.challenger) == ("no-go", pytest.approx(4 / 4))


def test_a_steady_small_lead_on_few_items_may_hide_a_rare_large_loss(tmp_path):
    rows = [row | {"new": row["score"], "old": row["score"] + 0.05} for row in rated(60)]
    assert duel(rows, tmp_path).verdict == "inconclusive"


def test_the_challenger_must_beat_the_best_constant(tmp_path):
    generator = np.random.default_rng(1)
    rows = [row | {"new": 3.2, "old": int(generator.choice([1, 5]))} for row in rated()]
    assert "Always answering 3" in duel(rows, tmp_path).withheld


def test_a_king_on_another_scale_is_not_beaten_but_a_biased_one_is(tmp_path):
    rows = [row | {"score": row["score"] - 1, "new": row["new"] - 1} for row in rated()]
    assert "Rescale" in duel([row | {"old": row["score"] / 4} for row in rows], tmp_path / "a").withheld
    assert duel([row | {"old": row["score"] + 0.7} for row in rows], tmp_path / "b").verdict == "go"


def test_an_endpoint_is_told_the_scale_and_a_function_may_return_a_number(tmp_path):
    rows = rated(20)
    truths = {row["text"]: row["score"] for row in rows}
    (tmp_path / "rule.py").write_text("def rate(messages):\n    return 3\n")

    def reply(request):
        return json.dumps({"score": truths[request["messages"][-1]["content"]]})

    with serving(reply) as server:
        result = duel(rows, tmp_path / "duel", f"{server.url}#rater", f"{tmp_path / 'rule.py'}:rate")
    assert "one number from 1 to 5" in server.requests[0]["messages"][0]["content"]
    assert (result.challenger, result.king) == (0, pytest.approx(mean_absolute_error([*truths.values()], [3] * 20)))


def test_a_challenger_that_misses_the_highest_scores_is_withheld(tmp_path):
    def rows(new_for_highest):
        usual = [(1 + at % 2 / 2, 1 + at % 2 / 2, 1.9) for at in range(380)]
        scores = [*usual, *[(5, new_for_highest, 4.8)] * 20]
        return [
            {"text": f"post {at}", "score": true, "new": new, "old": old} for at, (true, new, old) in enumerate(scores)
        ]

    assert "items with the highest scores" in duel(rows(1.5), tmp_path / "missed").withheld
    assert duel(rows(4), tmp_path / "found").verdict == "go"
