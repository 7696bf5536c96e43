"""What commit baec5b2 stored, beyond the first release's files. Every later release must open it whole."""

import importlib
import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from released import jobs_baec5b2 as jobs
from safetensors.torch import load_file

import tiltyard
from tiltyard import chess
from tiltyard.chess.playing.player import Player
from tiltyard.core.storage import read_log
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.serving.server import opened
from tiltyard.serving.settings import ServeSettings
from tiltyard.training.checkpoints import _named_tensors
from tiltyard.training.learner import Learner

FIXTURE = Path(__file__).parents[1] / "fixtures/stored-baec5b2"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch, offline):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored", symlinks=True))
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")  # Drawing is most of the time.


def assert_resumed(name, capsys):
    assert "Resuming after step 3 of 5" in capsys.readouterr().err
    assert tiny.column(Path(name), "loss") == pytest.approx(EXPECTED["losses"][name], rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("name", sorted(jobs.TRAINING.keys() - {"chess-teacher"}))
def test_a_run_resumes_to_the_losses_that_the_release_reached(name, capsys):
    jobs.TRAINING[name](name, 5)
    assert_resumed(name, capsys)


def test_a_distillation_resumes_and_pays_for_no_answer_twice(capsys):
    paid = Path("distill/teacher.jsonl").read_bytes()
    assert jobs.distill(EXPECTED["url"], "distill", 5).calls == 0
    assert_resumed("distill", capsys)
    assert Path("distill/teacher.jsonl").read_bytes() == paid


@pytest.mark.parametrize("name", jobs.QUESTIONS)
def test_a_model_keeps_its_labels_or_schema_and_gives_the_releases_answers(name):
    answers = read_log(jobs.predict(name, "answers.jsonl").out)
    for answer, expected in zip(answers, EXPECTED["predictions"][name], strict=True):
        assert answer["prediction"] == expected["prediction"]
        assert answer.get("confidence", 0) == pytest.approx(expected.get("confidence", 0), abs=1e-3)


def test_a_reward_model_gives_the_releases_scores(capsys):
    result = jobs.duel_by_reward()
    assert capsys.readouterr().err.count("Reusing 4 finished") == 2
    assert [result.challenger, result.king] == pytest.approx(EXPECTED["rewards"], abs=1e-3)


def test_a_duel_in_an_environment_reuses_every_episode(capsys):
    assert jobs.duel_with_environment().challenger == EXPECTED["duel"]
    assert capsys.readouterr().err.count("Reusing 4 finished") == 2


def test_a_recipe_with_keyword_arguments_runs_nothing_again(capsys):
    assert [stage.name for stage in jobs.recipe().stages] == EXPECTED["recipe"]
    printed = capsys.readouterr().err
    assert (printed.count("is skipped"), printed.count("has been played")) == (1, 1)


def test_a_search_keeps_its_trials_and_its_winner(capsys):
    result = jobs.tune("tune", minutes=0.02)
    assert {"best": result.best, "trials": len(result.trials), "loss": result.loss} == EXPECTED["tune"]
    assert "Trial " not in capsys.readouterr().err


def test_a_servers_log_is_data_and_is_served_on():
    with opened(ServeSettings.parse({"model": "encoder", "port": 0, "log": "requests.jsonl", "cpu": True})):
        assert Path("requests.jsonl").read_bytes() == (FIXTURE / "requests.jsonl").read_bytes()
    rows = read_rows("requests.jsonl", ReadSettings(), ReadReport())
    assert [[row.prompt[-1]["content"], row.answer] for row in rows] == EXPECTED["served"]


def test_a_squares_model_gives_the_logits_of_the_code_that_it_was_saved_with(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    released = importlib.import_module("chess-teacher.squares").SquaresModel.from_pretrained("chess-teacher")
    player = Player("chess-teacher", cpu=True)
    ids = torch.tensor([player.tokenizer("[BOS] WNg1f3 BNg8f6 WNf3g1 BNf6g8 WPa2a4")["input_ids"]])
    torch.testing.assert_close(player.model(ids).logits, released(ids).logits)


def test_a_taught_chess_run_goes_on_from_its_weights_and_their_momentum(capsys, monkeypatch):
    """Its positions and targets are today's, so its losses are not the release's."""
    saved = load_file("chess-teacher/checkpoints/step-00000003/state.safetensors")
    step, restored = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda own: restored.append(deepcopy(_named_tensors(own))) or step(own))
    assert jobs.TRAINING["chess-teacher"]("chess-teacher", 5).steps == 5
    assert "Resuming after step 3 of 5" in capsys.readouterr().err
    saved = {name: tensor for name, tensor in saved.items() if not name.startswith("objective/")}
    torch.testing.assert_close({name: restored[0][name] for name in saved}, saved)
    assert chess.duel("chess-teacher", "chess-teacher", "match", pairs=1).difference == 0


def test_a_finished_taught_chess_run_keeps_its_length_though_todays_positions_are_others(capsys):
    record = json.loads(Path("chess-teacher/run.json").read_text())
    record["settings"]["max_steps"] = None
    Path("chess-teacher/run.json").write_text(json.dumps(record))
    assert jobs.TRAINING["chess-teacher"]("chess-teacher", None).steps == 3
    assert "All 3 steps are already done" in capsys.readouterr().err


def test_a_lerobot_policy_gives_the_releases_actions():
    np.testing.assert_allclose(jobs.act("lerobot"), EXPECTED["actions"], atol=1e-4)


@pytest.mark.parametrize("name", [*jobs.TRAINING, "distill", "tune", "duel", "duel-by-reward"])
def test_a_report_is_drawn_from_the_stored_folder(name):
    record = json.loads(next(Path(name).glob("[rd]u*.json")).read_text())
    assert record.get("kind", record.get("metric")) in tiltyard.write_report(name).read_text()
