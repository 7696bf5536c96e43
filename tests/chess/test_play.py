import io
import json
import shutil
from itertools import islice
from random import Random

import chess
import chess.pgn
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from tiltyard import TiltyardError
from tiltyard.arena.statistics.paired import wilson
from tiltyard.chess import duel, evaluate
from tiltyard.chess.playing.evaluation import random_positions
from tiltyard.chess.playing.match import elo
from tiltyard.chess.playing.opponents import arena_move, arena_score, greedy_move, random_move
from tiltyard.chess.playing.player import ARENA, Player
from tiltyard.chess.playing.uci import serve_uci
from tiltyard.chess.stockfish import find_stockfish


@pytest.fixture
def scripted(monkeypatch):
    """Replace what models write with `script(player, board)`, a list of attempts."""
    return lambda script: monkeypatch.setattr(Player, "attempts", lambda self, board, *_: iter(script(self, board)))


def first_legal(board):
    return min(move.uci() for move in board.legal_moves)


def test_elo_has_a_sign_and_its_interval_is_wilsons():
    assert [elo(score) for score in (0, 1 / 11, 0.5, 10 / 11, 1)] == [
        None,
        pytest.approx(-400),
        0,
        pytest.approx(400),
        None,
    ]
    for wins in (0, 5, 100):
        assert wilson(wins / 100, 100) == pytest.approx(binomtest(wins, 100).proportion_ci(method="wilson"), abs=1e-6)


def test_the_arenas_opponent_is_a_full_search_of_two_plies():
    def value(board, depth):
        if not depth or board.is_game_over():
            return arena_score(board)
        return max(-value(after(board, move), depth - 1) for move in board.legal_moves)

    def after(board, move):
        board = board.copy(stack=False)
        board.push(move)
        return board

    for board in islice(random_positions(Random(0)), 5):
        ordered = sorted(board.legal_moves, key=lambda m: (board.is_capture(m), board.gives_check(m)), reverse=True)
        assert arena_move(board) == max(ordered, key=lambda move: -value(after(board, move), 1))
    # Black's 20 moves, less the 40 that White's pawn gained by going from e2 to e4.
    assert arena_score(after(chess.Board(), chess.Move.from_uci("e2e4"))) == -20


def test_the_greedy_mover_mates_or_takes_the_most():
    for fen, best in (("6k1/5ppp/8/8/1n6/P7/8/3R2K1 w", "d1d8"), ("6k1/5pp1/8/8/1q6/P7/8/1n1R2K1 w", "a3b4")):
        assert {greedy_move(chess.Board(fen), Random(seed)).uci() for seed in range(5)} == {best}


def test_rates_count_attempts_as_they_come(entries, scripted):
    # White is right at once. Black is right on the third attempt at even move numbers, and else never.
    def script(_, board):
        last = first_legal(board) if board.fullmove_number % 2 == 0 else None
        return [first_legal(board)] if board.turn else ["a1a1", None, last]

    scripted(script)
    result = evaluate(entries["board"], positions=60, games=0, cpu=True)
    boards = list(islice(random_positions(Random(42)), 60))
    assert all(5 <= board.ply() <= 40 for board in boards)
    assert result.random.greedy == sum(board.turn for board in boards) / 60
    assert result.random.with_retries == sum(board.turn or board.fullmove_number % 2 == 0 for board in boards) / 60
    assert (result.arena.first_try, result.arena.with_retries) == (1, 1) and result.arena.distinct <= 25


def test_agreement_is_with_the_next_move_and_trained_games_are_left_out(
    entries, data, games, scripted, capsys, tmp_path
):
    scripted(lambda _, board: [games[0][board.ply()].uci() if board.ply() < 7 else first_legal(board)[::-1]])
    untrained = shutil.copytree(entries["board"], tmp_path / "entry", ignore=shutil.ignore_patterns("lineage.json"))
    assert evaluate(untrained, data=data, max_games=1, positions=28, games=0).human.agreement == 7 / 28
    evaluate(entries["board"], data=data, positions=1, games=0)
    assert "Left out 20 of the 28 games" in capsys.readouterr().err


def test_a_missing_stockfish_is_an_error(cli, entries, tmp_path):
    code, out, error = cli("chess", "eval", "--model", entries["board"], "--stockfish", tmp_path / "absent")
    assert (code, out) == (1, "") and "apt-get install stockfish" in error


def test_stockfish_beats_a_random_mover(cli, entries, scripted):
    try:
        find_stockfish()
    except TiltyardError:
        pytest.skip("Stockfish is not installed")
    scripted(lambda _, board: [random_move(board, Random(board.ply())).uci()])
    flags = ["--positions", 1, "--games", 2, "--skill", 20, "--move-seconds", 0.01, "--json"]
    result = json.loads(cli("chess", "eval", "--model", entries["board"], *flags)[1])
    assert [one["opponent"].split()[-2] for one in result["ladder"]] == ["random", "greedy", "32", "256", "skill"]
    match = result["matches"][1]
    assert (match["losses"], match["elo"], match["interval"][0]) == (2, None, None)
    assert match["interval"][1] == pytest.approx(elo(binomtest(0, 2).proportion_ci(method="wilson").high))


def test_a_duel_swaps_colours_saves_its_games_and_shows_boards(cli, entries, scripted, tmp_path):
    scripted(lambda player, board: [first_legal(board) if player.entry.folder == entries["board"] else None])

    def run(challenger, king):
        sides = ["--challenger", entries[challenger], "--king", entries[king], "--out", tmp_path / challenger]
        code, out, _ = cli("chess", "duel", *sides, "--pairs", 7, "--opening-plies", 3, "--json")
        return code, *(json.loads(out)[key] for key in ("verdict", "score", "n"))

    assert run("board", "template") == (0, "go", 1, 7)
    assert run("template", "board") == (2, "no-go", 0, 7)
    with (tmp_path / "board/games.pgn").open() as file:
        played = list(iter(lambda: chess.pgn.read_game(file), None))
    assert [(game.headers["White"][:4], game.headers["Result"]) for game in played] == [
        ("chal", "1-0"),
        ("king", "0-1"),
    ] * 7
    assert all(game.end().comments for game in played)
    openings = [tuple(game.mainline_moves())[:3] for game in played]
    assert openings[::2] == openings[1::2] and len(set(openings)) == 7
    assert (tmp_path / "board/report.html").read_text().count("data:image/svg+xml") == 14


def test_a_model_ties_with_itself_and_a_duel_resumes(entries, tmp_path, monkeypatch):
    result = duel(entries["board"], entries["board"], tmp_path, pairs=6, cpu=True)
    assert (result.verdict, result.score, result.elo) == ("inconclusive", 0.5, 0)
    monkeypatch.setattr(Player, "attempts", None)
    assert duel(entries["board"], entries["board"], tmp_path, pairs=6, cpu=True) == result
    with pytest.raises(TiltyardError, match="another"):
        duel(entries["board"], entries["template"], tmp_path, pairs=6, cpu=True)


def test_a_game_in_the_terminal(cli, entries, scripted, monkeypatch):
    scripted(lambda _, board: [["f2f3", "g2g4"][board.ply() // 2]])
    monkeypatch.setattr("sys.stdin", io.StringIO("Ke7\n--\nnc6\nundo\nE7E5\nQh4\n"))
    code, out, _ = cli("chess", "play", "--model", entries["board"], "--color", "black")
    assert code == 0 and out.count("not one of") == 2
    assert out.endswith("0-1, by checkmate.\n1. f3 e5 2. g4 Qh4#\n")


def test_uci_answers_as_the_protocol_says(cli, entries, scripted, monkeypatch):
    scripted(lambda _, board: ["a1a1", "e7e5", "e2e4"])
    talk = [
        ("uci", "id name Tiltyard\nid author Tiltyard\nuciok\n"),
        ("setoption name go value stop\nnoise isready", "readyok\n"),
        ("position startpos moves e2e4\ngo wtime 1000", "bestmove e7e5\n"),
        (f"position fen {chess.STARTING_FEN}\ngo infinite\nisready\nstop\nstop", "readyok\nbestmove e2e4\n"),
        ("go searchmoves a2a3", "info string Three attempts failed, so this move is random.\nbestmove a2a3\n"),
        ("position startpos moves e2e5\ngo", "info string Move 1 of the position is not legal.\nbestmove 0000\n"),
        ("quit\nisready", ""),
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n".join(said for said, _ in talk)))
    assert cli("chess", "play", "--model", entries["board"], "--uci")[:2] == (0, "".join(reply for _, reply in talk))


@given(st.lists(st.sampled_from(["position", "startpos", "fen", "moves", "e2e4", "0000", "e7e5", "x", "\n", "stop"])))
def test_uci_answers_go_exactly_once_after_any_position(words):
    class Silent:
        def require_start(self, board):
            pass

        def attempts(self, board, random, evaluator=ARENA):
            return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO(f"position {' '.join(words)}\ngo\n"))
        patch.setattr("sys.stdout", out := io.StringIO())
        serve_uci(Silent(), Random(0))
    assert out.getvalue().count("bestmove") == 1
