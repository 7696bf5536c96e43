import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import chess
import chess.engine
import numpy as np
import pytest
import torch
from chess_engine import engine_at
from full_disk import read_only
from safetensors.torch import load_file

from tiltyard import TiltyardError
from tiltyard.chess import train
from tiltyard.chess.data import teacher
from tiltyard.chess.data.boards import plies_of
from tiltyard.chess.data.notation import spell
from tiltyard.chess.data.positions import boards_of, fens, near_misses, positions_in
from tiltyard.chess.data.selection import sample_positions
from tiltyard.chess.data.teacher import MATE, TeacherEngine
from tiltyard.chess.playing.match import board_after
from tiltyard.chess.playing.player import Player
from tiltyard.chess.stockfish import find_stockfish
from tiltyard.core.errors import Interrupted
from tiltyard.core.storage import read_log
from tiltyard.training.objective import Objective

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def options(tiny_shape, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    own = {"teacher": engine_at(folder / "engine"), "cache_dir": folder, "positions": 300, "batch_size": 24}
    return tiny_shape | own | {"holdout": 2}


@pytest.fixture(scope="module")
def taught(data, options, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("taught"), max_steps=60, lr=0.02, **options).out


def test_labels_are_what_python_chess_reads_from_stockfish(games, tmp_path):
    try:
        program = find_stockfish()
    except TiltyardError:
        pytest.skip("Stockfish is not installed")
    positions = positions_in([plies_of(spell(moves)) for moves in games[2:4]])  # Promotions, and mates for and against.
    labels = TeacherEngine(program, 2, 40, tmp_path).label(positions)
    with chess.engine.SimpleEngine.popen_uci(program) as engine:
        for fen, label in zip(fens(positions), labels, strict=True):
            expected = {}
            for line in engine.analyse(chess.Board(fen), chess.engine.Limit(depth=2), multipv=40):
                pair, reply, *_ = [move.from_square * 64 + move.to_square for move in line["pv"]] + [-1]
                score = line["score"].white()
                value = np.sign(score.mate()) * MATE - 100 * score.mate() if score.is_mate() else score.score()
                expected.setdefault(pair, [pair, value, reply])
            assert label[:3, label[0] >= 0].T.tolist() == list(expected.values())
    assert labels[-1, :2, 0].tolist() == [chess.D1 * 64 + chess.H5, MATE - 100] and labels[-2, 1].min() < -MATE // 2


def test_a_pawn_becomes_a_queen_unless_another_piece_is_clearly_better():
    def promoted(*lines):
        columns = [teacher._column(b"cp", str(value), move[:4], move[4:], b"") for move, value in lines]
        return [column[teacher.PROMOTED] for column in teacher._one_for_each_pair(columns)]

    assert promoted((b"e7e8n", 600), (b"a1a2", 0), (b"e7e8q", -50)) == [chess.KNIGHT, 0]
    assert promoted((b"e7e8r", 20), (b"e7e8q", 10), (b"e7d8q", 0), (b"e7d8b", 0)) == [chess.QUEEN, chess.QUEEN]
    assert promoted((b"e7e8r", 900), (b"a1a2", 0)) == [chess.ROOK, 0]


def test_only_the_chunks_that_the_cache_lacks_are_searched(games, options, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "_CHUNK_SIZE", 20)
    positions, taker = (
        np.concatenate(sample_positions([plies_of(spell(moves)) for moves in games], 70, 0)),
        TeacherEngine(options["teacher"], 1, 4, tmp_path),
    )
    whole, searched, search = taker.label(positions), [], TeacherEngine._search
    lost, damaged, *_ = sorted((tmp_path / "labels").glob("*.npy"))
    lost.unlink(), damaged.write_bytes(damaged.read_bytes()[:-9])
    monkeypatch.setattr(TeacherEngine, "_search", lambda self, *asks: searched.append(asks) or search(self, *asks))
    assert np.array_equal(taker.label(positions), whole) and len(searched) == 2
    TeacherEngine(options["teacher"], 2, 4, tmp_path).label(positions)
    assert len(searched) == 6


def test_an_engine_that_gives_no_values_or_stops_is_an_error_and_nothing_is_cached(games, tmp_path):
    for old, new, message in (
        ('"score cp"', '"string"', "does not report"),
        ('print("bestmove", move)', "break", "stopped"),
    ):
        engine_at(path := tmp_path / "engine")
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(TiltyardError, match=message):
            TeacherEngine(str(path), 1, 4, tmp_path).label(positions_in([plies_of(spell(games[3]))]))
    assert not list(tmp_path.glob("labels/*.npy"))


def test_a_taught_model_learns_the_teachers_moves_on_unseen_games(taught):
    before, after = json.loads((taught / "run.json").read_text())["before"], read_log(taught / "metrics.jsonl")[-1]
    assert before["eval_legal"] < 0.2 < 0.6 < after["eval_legal"]
    assert after["eval_move_loss"] < before["eval_move_loss"] - 2


def test_resumed_equals_unbroken(data, options, tmp_path, monkeypatch):
    train(data, tmp_path / "whole", max_steps=6, **options)
    monkeypatch.setattr(Objective, "after_step", lambda _, done: done == 4 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(data, tmp_path / "broken", max_steps=6, **options)
    moved = options | {"teacher": engine_at(tmp_path / "moved"), "cache_dir": tmp_path / "empty"}
    train(data, tmp_path / "broken", max_steps=6, **moved)
    torch.testing.assert_close(
        *(load_file(tmp_path / one / "model.safetensors") for one in ("broken", "whole")), rtol=0, atol=0
    )
    with pytest.raises(TiltyardError, match="teacher"):
        train(data, tmp_path / "broken", max_steps=6, **options | {"teacher": engine_at(tmp_path / "new", "Taker 2")})


def test_micro_batches_do_not_change_a_step(data, options, tmp_path):
    for room in (5, 4096):
        train(data, tmp_path / str(room), max_steps=1, micro_batch_tokens=room, **options)
    (one,), (other,) = (read_log(tmp_path / str(room) / "metrics.jsonl") for room in (5, 4096))
    assert (one["loss"], one["grad_norm"]) == pytest.approx((other["loss"], other["grad_norm"]), rel=1e-4)


def test_a_teacher_in_this_folder_is_found_and_a_refused_folder_costs_no_labels(data, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir(), (tmp_path / "out/config.json").write_text("mine"), engine_at(tmp_path / "engine")
    with pytest.raises(TiltyardError, match=r"config\.json"):
        train(data, "out", **options | {"teacher": "./engine", "cache_dir": tmp_path})
    assert not (tmp_path / "labels").exists()


def test_a_read_only_cache_does_not_stop_a_run(data, options, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tiltyard.chess.data.games._MIN_GAMES_TO_CACHE", 1)
    with read_only(tmp_path / "cache"):
        assert train(data, tmp_path / "out", max_steps=1, **options | {"cache_dir": tmp_path / "cache"}).steps == 1
    said = capsys.readouterr().err
    assert "the games will be read again" in said and "will be labelled again" in said


def test_near_misses_change_only_what_the_rules_change():
    board = board_after([chess.Move.from_uci(move) for move in ["e2e4", "a7a6", "e4e5", "d7d5", "e5d6"]])
    passing = positions_in([plies_of(spell(board.move_stack))])[-1:].repeat(400)
    near = near_misses(passing, np.random.default_rng(0))
    taken = boards_of(near).after(near["ply"].astype(int)).cells[:, chess.D5 ^ 56] == 0
    same = (near["last_ply"] == passing["last_ply"]).all(1) & (near["ply"] == passing["ply"]).all(1)
    assert np.array_equal(taken & (near["ply"][:, 1] != chess.D5), same) and 0 < same.sum() < 40


def test_a_teacher_that_cannot_teach_is_named_before_any_game_is_read(cli, tmp_path):
    for flags, message in (
        (["--teacher", tmp_path / "absent"], "give its path to --teacher"),
        (["--teacher", engine_at(tmp_path / "plain", options="")], "cannot value several moves"),
        (["--teacher", "stockfish", "--preset", "board"], "go together"),
        (["--teacher-depth", 3], "needs --teacher"),
    ):
        code, _, error = cli("chess", "train", "--data", tmp_path / "absent.pgn", "--out", tmp_path / "out", *flags)
        assert code == 1 and message in " ".join(error.split())


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TILTYARD_TEST_OLD_PYTHON")], ids=["5", "4"])
def test_a_taught_entry_passes_the_scan_and_plays_the_same_moves_without_tiltyard(python, taught, games, tmp_path):
    if not python:
        pytest.skip("TILTYARD_TEST_OLD_PYTHON names no Python with transformers 4")
    banned = r"\.legal_moves|board\.is_legal\(|move\s+in\s.*legal|filter.*legal|legal.*filter|import chess"
    assert [re.search(banned, file.read_text(), re.IGNORECASE) for file in taught.glob("*.py")] == [None, None]
    histories = [[], games[0][:12], games[2]]
    command = [
        python,
        Path(__file__).with_name("arena_alone.py"),
        json.dumps([spell(one, "arena") for one in histories]),
    ]
    variables = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([*command, taught], capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    player, (result,) = Player(taught, cpu=True), json.loads(done.stdout)
    assert result["moves"] == [next(player.attempts(board_after(moves), Random(0))) for moves in histories]
    assert result["parameters"] == json.loads((taught / "run.json").read_text())["parameters"]


def test_a_fen_is_played_in_the_terminal_and_over_uci(cli, taught, entries, monkeypatch):
    fen = "r5k1/8/8/8/8/8/5PPP/6K1 b - - 0 30"
    monkeypatch.setattr("sys.stdin", io.StringIO("undo\nRa1\n"))
    code, out, _ = cli("chess", "play", "--model", taught, "--fen", fen, "--color", "black")
    assert code == 0 and out.endswith("0-1, by checkmate.\n30... Ra1#\n")
    for model, given, message in (
        (entries["board"], fen, "--teacher"),
        (taught, "8/8/8/8/8/8/8/K7 w", "missing king"),
    ):
        code, _, error = cli("chess", "play", "--model", model, "--fen", given)
        assert code == 1 and message in " ".join(error.split())
        monkeypatch.setattr("sys.stdin", io.StringIO(f"position fen {given}\ngo\n"))
        assert re.fullmatch(
            f"info string .*{message}.*\nbestmove 0000\n", cli("chess", "play", "--model", model, "--uci")[1]
        )
    monkeypatch.setattr("sys.stdin", io.StringIO(f"position fen {fen} moves a8a2 h2h3\ngo searchmoves a2a1\n"))
    assert cli("chess", "play", "--model", taught, "--uci")[1].endswith("bestmove a2a1\n")
