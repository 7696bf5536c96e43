import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from tiltyard import TiltyardError
from tiltyard.chess import train
from tiltyard.chess.data.notation import spell
from tiltyard.chess.models.entry import new_model, parameter_budget
from tiltyard.chess.playing.match import board_after
from tiltyard.chess.playing.player import Player
from tiltyard.chess.settings import TrainSettings
from tiltyard.core.errors import Interrupted
from tiltyard.core.storage import read_log
from tiltyard.training.objective import Objective

pytestmark = pytest.mark.usefixtures("no_charts")


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_the_defaults_are_the_originals():
    settings = TrainSettings()
    assert (settings.data, settings.context) == ("dlouapre/lichess_2025-01_1M", 256)
    assert settings.out == Path("my_model/final_model")
    assert sum(parameter_budget(new_model(settings, 86)).values()) <= 1_000_000


@pytest.mark.parametrize(
    ("layers", "vocabulary", "size"), [(4, 1200, 848_128), (4, 1682, 909_824), (6, 1200, 1_178_880)]
)
def test_the_template_has_the_challenges_own_sizes(layers, vocabulary, size):
    assert (
        sum(parameter_budget(new_model(TrainSettings(preset="template", layers=layers), vocabulary)).values()) == size
    )


def test_a_model_over_the_cap_is_refused_before_the_games_are_read(cli, tmp_path):
    code, _, error = cli("chess", "train", "--data", tmp_path / "absent.pgn", "--out", tmp_path / "out", "--layers", 4)
    assert code == 1 and "over the cap of 1,000,000" in error and "move head" in error
    assert not (tmp_path / "out").exists()


def test_training_puts_probability_on_legal_moves_of_unseen_games(entries):
    before = json.loads((entries["board"] / "run.json").read_text())["before"]
    assert (
        before["eval_legal_share"] < 0.05 < 0.3 < read_log(entries["board"] / "metrics.jsonl")[-1]["eval_legal_share"]
    )


@pytest.mark.parametrize("preset", ["board", "template"])
def test_resumed_equals_unbroken_across_an_epoch(preset, data, tiny_shape, tmp_path, monkeypatch):
    options = tiny_shape | {"preset": preset, "max_steps": 5, "max_games": 10, "holdout": 0, "context": 32}
    train(data, tmp_path / "whole", **options)
    monkeypatch.setattr(Objective, "after_step", lambda _, done: done == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(data, tmp_path / "broken", **options)
    train(data, tmp_path / "broken", **options)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [row["step"] for row in read_log(tmp_path / "broken/metrics.jsonl")] == [1, 2, 3, 4, 5]
    with pytest.raises(TiltyardError, match="the data changed"):
        train(data, tmp_path / "broken", **options | {"max_games": 9})


def test_micro_batches_do_not_change_a_step(data, tiny_shape, tmp_path):
    for room in (1, 4096):
        train(data, tmp_path / str(room), max_steps=1, micro_batch_tokens=room, context=32, **tiny_shape)
    (one,), (other,) = (read_log(tmp_path / str(room) / "metrics.jsonl") for room in (1, 4096))
    for name in ("loss", "grad_norm", "eval_loss"):
        assert one[name] == pytest.approx(other[name], rel=1e-4)


def test_a_users_own_model_py_is_not_overwritten(data, tiny_shape, tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(TiltyardError, match=r"already holds model\.py"):
        train(data, tmp_path, **tiny_shape)


def test_an_entry_has_the_challenges_files_and_passes_its_scan(entries):
    for folder in entries.values():
        assert {"config.json", "model.safetensors", "tokenizer_config.json", "vocab.json"} <= {
            file.name for file in folder.iterdir()
        }
    banned = r"\.legal_moves|board\.is_legal\(|move\s+in\s.*legal|filter.*legal|legal.*filter|import chess"
    assert not re.search(banned, (entries["board"] / "model.py").read_text(), re.IGNORECASE)


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TILTYARD_TEST_OLD_PYTHON")], ids=["5", "4"])
def test_entries_load_without_tiltyard_and_play_the_same_moves(python, entries, data, tiny_shape, games, tmp_path):
    if not python:
        pytest.skip("TILTYARD_TEST_OLD_PYTHON names no Python with transformers 4")
    again = {"board": {"max_steps": 60}, "template": {"max_steps": 3}}
    for preset, folder in entries.items():
        shutil.copytree(folder, tmp_path / preset)
        train(data, tmp_path / preset, preset=preset, holdout=8, weights="bin", **again[preset], **tiny_shape)
        assert not (tmp_path / preset / "model.safetensors").exists()
    plain = train(data, tmp_path / "plain", preset="template", tokenizer="spelled", max_steps=1, **tiny_shape).out
    folders, histories = [*entries.values(), *(tmp_path / one for one in entries), plain], [[], games[0][:12], games[2]]
    prompts = json.dumps([spell(moves, "arena") for moves in histories])
    done = subprocess.run(
        [python, Path(__file__).with_name("arena_alone.py"), prompts, *folders],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results[:2] == results[2:4] and all(results[0]["moves"])
    for folder, result in zip(folders, results, strict=True):
        player = Player(folder, cpu=True)
        assert result["moves"] == [next(player.attempts(board_after(moves), Random(0))) for moves in histories]
        assert result["parameters"] == json.loads((folder / "run.json").read_text())["parameters"]


def test_code_in_a_folder_runs_only_when_trusted(entries, tmp_path):
    folder = shutil.copytree(entries["board"], tmp_path / "entry")
    (folder / "model.py").write_text("raise SystemExit")
    assert Player(folder, cpu=True).model.config.n_embd == 32
    config = json.loads((folder / "config.json").read_text())
    for change, message in (({"model_type": "theirs"}, "--trust-remote-code"), ({"tiltyard_format": 9}, "newer")):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(TiltyardError, match=message):
            Player(folder, cpu=True)
