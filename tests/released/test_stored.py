"""What the first release, commit 0c775cb, stored. Every later release must open it whole."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from released import jobs
from robot import stores

import tiltyard
from tiltyard import chess, robot
from tiltyard.agent.datasets.packs import read_pack
from tiltyard.core.storage import read_log

FIXTURE = Path(__file__).parents[1] / "fixtures/stored-v1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch, offline):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored", symlinks=True))
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")  # Drawing is most of the time.


@pytest.mark.parametrize("name", jobs.TRAINING)
def test_a_run_resumes_to_the_losses_that_the_release_reached(name, capsys):
    jobs.TRAINING[name](name, 5)
    assert "Resuming after step 3 of 5" in capsys.readouterr().err
    assert tiny.column(Path(name), "loss") == pytest.approx(EXPECTED[name], rel=2e-3, abs=1e-5)


def test_a_tokenised_corpus_is_found_again(capsys):
    jobs.TRAINING["pretrain"]("pretrain", 3)
    assert "Reusing the tokens" in capsys.readouterr().err


def test_trained_models_load():
    assert [tiltyard.export(name, f"{name}-export", drift=False).applied for name in ("sft", "dpo", "grpo")] == [4] * 3
    assert tiltyard.predict("pretrain", "rows.jsonl", "more.jsonl", limit=2, max_new_tokens=2).rows == 2
    assert chess.duel("chess", "chess", "match", pairs=1).difference == 0
    assert robot.Policy.load("robot", cpu=True).act(stores.observation(stores.arrays())).shape[-1] == 8


def test_a_finished_recipe_runs_nothing_again(capsys):
    result = jobs.recipe()
    assert [stage.name for stage in result.stages] == EXPECTED["recipe"]
    # Its duel is on its own training rows, so the stored scores no longer earn a `go`.
    assert not result.passed and "The challenger was trained on" in result.stages[-1].summary
    err = capsys.readouterr().err
    assert (err.count("is skipped"), err.count("no longer wins")) == (2, 1)


def without_advice(summary):
    """The sentence on the items that would decide a duel is no stored result."""
    return re.sub(r" (About|It would take) .* decide it.*", "", summary)


def test_duels_reuse_every_outcome(capsys):
    assert without_advice(jobs.duel().summary) == without_advice(EXPECTED["duel"])
    assert without_advice(jobs.agent_duel().summary) == without_advice(EXPECTED["agent-duel"])
    err = capsys.readouterr().err
    assert (err.count("Reusing 12 finished"), err.count("Reusing 2 finished")) == (2, 2)


def test_judges_pay_for_nothing_twice():
    checklists = sorted(Path("space/cache").glob("checklist-*"))
    assert jobs.judge(EXPECTED["url"]).summary == EXPECTED["judge"]
    assert without_advice(jobs.agent_judge(EXPECTED["url"]).summary) == without_advice(EXPECTED["agent-judge"])
    assert sorted(Path("space/cache").glob("checklist-*")) == checklists != []


def test_a_stopped_prediction_goes_on(capsys):
    assert jobs.predict().out.read_bytes() == Path("expected.jsonl").read_bytes()
    assert "Reusing 6 finished answers" in capsys.readouterr().err


def test_a_pack_is_read_whole():
    pack = Path("space/packs", EXPECTED["pack"])
    assert [record.fields for record in read_pack(pack)] == read_log(pack) != []


def test_a_reward_that_is_edited_after_a_stored_recipe_was_seen_is_noticed():
    jobs.recipe()
    Path("plugins.py").write_text(Path("plugins.py").read_text().replace("< 100", "< 50"))
    stages = [stage.name for stage in jobs.recipe(metric="loss").stages]
    assert [one == other for one, other in zip(stages, EXPECTED["recipe"], strict=True)] == [True, False, False]
