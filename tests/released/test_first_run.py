"""A run, a duel and a ledger of the first release, which every later release must open as they are."""

import shutil
from pathlib import Path

import pytest
import tiny

import tiltyard
from tiltyard.arena.text_task import TextTask

OPTIONS = {"lora_r": 2, "lora_targets": "q_proj,v_proj", "schedule": "constant", "warmup": 0, "lr": 1e-2, "holdout": 8}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_run_resumes_from_its_checkpoint(stored, capsys):
    earlier = tiny.column(Path("run"), "loss")
    result = tiltyard.sft("model", "rows.jsonl", "run", max_steps=4, cpu=True, **OPTIONS)
    assert "Resuming after step 2 of 4" in capsys.readouterr().err
    assert (result.steps, result.duel.n) == (4, 8)
    assert tiny.column(Path("run"), "loss")[:2] == earlier


def test_a_run_exports_and_draws_its_report(stored):
    assert tiltyard.export("run", "export").applied == 8 and tiltyard.check("export", "model").ok
    assert "lora_r" in tiltyard.write_report("run").read_text()


def test_a_duel_is_taken_up_without_playing_again(stored, monkeypatch):
    monkeypatch.setattr(TextTask, "play", None)
    result = tiltyard.duel("run", "model", "rows.jsonl", "duel", limit=8)
    assert (result.verdict, result.n, result.difference > 0) == ("inconclusive", 1, True)
    assert "Left out: 7 items that the challenger was trained on." in result.summary
    assert len((result.out / "challenger.jsonl").read_text().splitlines()) == 8


def test_a_ledger_restores_its_king(stored):
    assert tiltyard.king("recipe", restore=True).kings == ["model"]
